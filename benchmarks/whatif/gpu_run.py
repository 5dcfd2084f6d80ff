"""Replays a published vLLM run on a real GPU, with the step model fitted to that card's tables.

    python -m benchmarks.whatif.gpu_run DIRECTORY

DIRECTORY holds files of casys-kaist/LLMServingSim (MIT) for Llama-3.1-8B on an RTX PRO 6000: the
profile's dense.csv, attention.csv and per_sequence.csv, and the vLLM run's meta.json and
requests.jsonl, renamed to run_meta.json and run_requests.jsonl.
"""

import argparse
import csv
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import mean, median

import numpy as np

from vllm_tracing.daemon.causes.step_curve import Fit, Observation, Work, attention_of
from vllm_tracing.daemon.causes.step_fit import fit_steps
from vllm_tracing.replay.jobs import Arrival, Job, Segment
from vllm_tracing.replay.process import replayer

_BLOCKS = 32  # Of the model.
_ONCE_A_STEP = {"embedding": 1, "final_layernorm": 1, "layernorm": 2 * _BLOCKS}
# The run does not give the cache's size. About 70 GB are free, at 2 MB a block, and never fill.
_KV_BLOCKS = 35_000


def _rows(path: Path) -> list[list[str]]:
    with path.open(newline="") as file:
        return list(csv.reader(file))[1:]


def _steps(directory: Path, settings: dict[str, int], longest: float) -> Iterator[Observation]:
    """A step for each row of the attention table that these settings and lengths allow."""
    by_tokens, by_sequences = defaultdict(float), defaultdict(float)
    for layer, tokens, microseconds in _rows(directory / "dense.csv"):
        by_tokens[int(tokens)] += _ONCE_A_STEP.get(layer, _BLOCKS) * float(microseconds)
    for _, sequences, microseconds in _rows(directory / "per_sequence.csv"):
        by_sequences[int(sequences)] += float(microseconds)
    dense, heads = (np.array(sorted(each.items())).T for each in (by_tokens, by_sequences))
    for *shape, microseconds in _rows(directory / "attention.csv"):
        chunk, position, decoders, context = map(int, shape)
        tokens, sequences = chunk + decoders, decoders + bool(chunk)
        if (
            tokens <= settings["max_num_batched_tokens"]
            and sequences <= settings["max_num_seqs"]
            and max(position + chunk, context) <= longest
        ):
            total = np.interp(tokens, *dense) + np.interp(sequences, *heads)
            total += _BLOCKS * float(microseconds)
            work = Work(
                sequences, tokens, attention_of(position, chunk), decoders * context, chunk > 0
            )
            yield Observation(work, float(total) / 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args().directory
    given = json.loads((directory / "run_meta.json").read_text())["engine_kwargs"]
    settings = {name: given[name] for name in ("max_num_seqs", "max_num_batched_tokens")}
    settings |= {"max_model_len": 131072, "block_size": 16, "num_gpu_blocks_override": _KV_BLOCKS}
    settings |= {"async_scheduling": True, "enable_chunked_prefill": True}  # vLLM 0.19's defaults.
    rows = list(map(json.loads, (directory / "run_requests.jsonl").read_text().splitlines()))
    rows.sort(key=lambda row: row["arrival_time"])
    # Arrivals are on the wall clock, and the rest on the monotonic one.
    offset = min(row["queued_ts"] - row["arrival_time"] for row in rows)
    start = rows[0]["arrival_time"]
    arrivals = [
        Arrival(r["arrival_time"] - start, [Segment(n, r["input_toks"])], r["output_toks"], n)
        for n, r in enumerate(rows, start=1)
    ]
    longest = max(row["input_toks"] + row["output_toks"] for row in rows)
    fits = {"the whole table": float("inf"), f"contexts up to the run's {longest:,}": longest}
    curves = [fit_steps(list(_steps(directory, settings, most))).curve for most in fits.values()]
    with replayer() as run:
        results = run([Job(settings, Fit(curve), arrivals) for curve in curves], lambda share: None)
    for name, curve, result in zip(fits, curves, results, strict=True):
        print(f"Fitted to {name}: {curve}")
        for measure, key, field in (
            ("duration", "last_token_ts", "end"),
            ("TTFT", "first_token_ts", "first_token"),
        ):
            true = [row[key] - row["arrival_time"] - offset for row in rows]
            pairs = zip(result.served, arrivals, strict=True)
            replayed = [getattr(served, field) - arrival.time for served, arrival in pairs]
            for average in (mean, median):
                a, b = average(true), average(replayed)
                print(f"  {average.__name__} {measure}: {a:.3f} s, replayed {b / a - 1:+.1%}")


if __name__ == "__main__":
    main()
