"""The traced `vllm serve` of a run, whose records are saved."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from benchmarks.blame import recording, tee
from benchmarks.serving import Server
from benchmarks.serving import serving as forked
from vllm_tracing import simulator

MAX_MODEL_LEN = 32768


def serving(
    directory: Path, setup: recording.Setup, seed: int
) -> contextlib.AbstractContextManager[Server]:
    device = simulator.device(**msgspec.structs.asdict(setup.device(seed)))
    return started(directory, _arguments(setup), device)


@contextlib.contextmanager
def started(
    directory: Path, arguments: list[str], variables: Mapping[str, str], *, real: bool = False
) -> Iterator[Server]:
    variables = {**variables, tee.FILE: str(directory.absolute() / recording.RECORDS)}
    with forked(directory, arguments, variables, real=real, prepare=tee.install) as server:
        yield server.ready()


def _arguments(setup: recording.Setup) -> list[str]:
    overrides = {"max_position_embeddings": MAX_MODEL_LEN}
    overrides |= simulator.EXPERTS if setup.ranks > 1 else {}
    ngram = {"method": "ngram", "num_speculative_tokens": setup.drafts, "prompt_lookup_max": 4}
    return [
        f"--served-model-name={simulator.MODEL}",  # Offline, vLLM would take its directory's.
        f"--max-model-len={MAX_MODEL_LEN}",
        f"--hf-overrides={json.dumps(overrides)}",
        f"--max-num-seqs={setup.slots}",
        f"--max-num-batched-tokens={setup.token_budget}",
        f"--num-gpu-blocks-override={setup.kv_tokens // recording.BLOCK_SIZE}",
        f"--pipeline-parallel-size={setup.stages}",
        *([f"--data-parallel-size={setup.ranks}", "--api-server-count=1"] * (setup.ranks > 1)),
        f"--scheduling-policy={'priority' if setup.priorities else 'fcfs'}",
        *([] if setup.overlapped else ["--no-async-scheduling"]),
        *([f"--speculative-config={json.dumps(ngram)}"] if setup.drafts else []),
    ]
