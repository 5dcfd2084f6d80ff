"""Times `vllm-tracing capacity` on an hour's file.

    python -m benchmarks.capacity.hour FILE [--workload azure_2023_conv.csv] [--whole]

No server runs for an hour. FILE is written from a replay of chat traffic, or of the rows of one of
Azure's CSV files, so it shows the command's time, and with --whole what stretches cost in accuracy.
"""

import argparse
import contextlib
import itertools
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil  # vLLM depends on it.

from benchmarks import workload
from tests.replay import support
from vllm_tracing.daemon.causes.step_curve import Fit, StepCurve
from vllm_tracing.replay.jobs import Arrival, Job, Segment
from vllm_tracing.replay.process import replayer

_RATE, _SECONDS = 5.5, 3500  # As in Azure's conversation trace.
_CURVE = StepCurve(
    constant=0.0135, per_attention=2.74e-9, per_context=8.2e-8, knees=((256, 3.68e-5),)
)
_SETTINGS = {"max_num_seqs": 256, "max_model_len": 16384, "async_scheduling": True}
_BLOCKS = 30_000


def write(path: Path, source: Path | None) -> None:
    made = workload.conversations(seed=1, rate=_RATE)
    rows = workload.from_file(source, seed=1, rate=_RATE) if source else made
    arrivals = [
        Arrival(each.time, [Segment(number, each.prompt_tokens)], each.output_tokens, number)
        for number, each in enumerate(itertools.takewhile(lambda a: a.time < _SECONDS, rows), 1)
    ]
    settings = support.SETTINGS | _SETTINGS | {"num_gpu_blocks_override": _BLOCKS}
    with replayer() as run:
        [result] = run([Job(settings, Fit(_CURVE), arrivals)], lambda share: None)
    engine = support.engine(curve=_CURVE, num_gpu_blocks=_BLOCKS, **_SETTINGS)
    support.tracefile.write(path, [*engine, *map(support.as_served, arrivals, result.served)])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path)
    parser.add_argument("--workload", type=Path)
    args, more = parser.parse_known_args()
    if not args.file.exists():
        write(args.file, args.workload)
    words = ["capacity", str(args.file), "--slo=ttft=1s,tpot=50ms", "--json", *more]
    start, cpu = time.monotonic(), {}
    with tempfile.TemporaryFile() as output:
        command = psutil.Popen([sys.executable, "-m", "vllm_tracing", *words], stdout=output)
        while command.poll() is None:
            with contextlib.suppress(psutil.Error):
                for each in (command, *command.children(recursive=True)):
                    cpu[each.pid] = sum(each.cpu_times()[:2])
            time.sleep(0.5)
        output.seek(0)
        answer = json.load(output)
    seconds, load = time.monotonic() - start, os.getloadavg()[0]
    print(f"{answer['requests']:,} requests in {seconds:.0f} s, at a load of {load:.1f}.")
    print(f"Its processes took {sum(cpu.values()):.0f} s of CPU time.")
    print({name: answer[name] for name in ("max_load", "max_load_range", "peak_max_load")})


if __name__ == "__main__":
    main()
