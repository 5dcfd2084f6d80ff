"""Record a server, predict its capacity, and run it live at 0.9 and 1.1 of the prediction.

    python -m benchmarks.capacity DIRECTORY           # Six pairs on the simulated device.
    python -m benchmarks.capacity DIRECTORY --real    # A real model, in vLLM's CPU build.

If the first run meets the SLO and the second misses it, a live search would end within 10%. With
--real the runs are at 0.8 and 1.2. Tuned settings are run at 0.9 of what they promise. The truth is
the clock of a streaming client. What DIRECTORY holds already is kept.
"""

import argparse
import asyncio
import contextlib
import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.capacity import cases
from benchmarks.serving import TRACES, Server
from benchmarks.whatif import live
from vllm_tracing.analysis.reader import read_traces
from vllm_tracing.replay.capacity import Capacity
from vllm_tracing.replay.experiment import Experiment
from vllm_tracing.replay.process import replayer
from vllm_tracing.schema.slo import parse_slo

_ATTAINMENT, _PREDICTION = 0.95, "prediction.json"
_STEPS = ("record", "predict", "verify")


class Plan(NamedTuple):
    """One server, and the runs that it gets in turn."""

    case: cases.Case
    flags: dict[str, Any]
    runs: Sequence[Sequence[cases.Sent]]


def serve(plans: Mapping[Path, Plan], *, real: bool) -> None:
    due = {path: plan for path, plan in plans.items() if not (path / live.CLIENT_LOG).exists()}
    if not due:
        return
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(live.sampled_server(path, plan.flags, plan.case.device, real=real))
            for path, plan in due.items()
        ]
        logs = asyncio.run(_play_all(servers, list(due.values())))
    for path, log in zip(due, logs, strict=True):
        (path / live.CLIENT_LOG).write_text(json.dumps(log))


async def _play_all(servers: Sequence[Server], plans: Sequence[Plan]) -> Any:
    async def play(url: str, plan: Plan, delay: float) -> list[Any]:
        logs = []
        for requests in plan.runs:
            start = time.time() + delay  # Servers with the same bursts get them apart.
            logs.append(await asyncio.gather(*(_stream(http, url, r, start) for r in requests)))
        return logs

    async with live.connected(servers) as http:
        pairs = enumerate(zip(servers, plans, strict=True))
        return await asyncio.gather(*(play(each.url, plan, 0.7 * n) for n, (each, plan) in pairs))


async def _stream(http: Any, url: str, request: cases.Sent, start: float) -> dict[str, float]:
    await asyncio.sleep(start + request.time - time.time())
    body = {"prompt": request.prompt, "max_tokens": request.output_tokens, "ignore_eos": True}
    sent = time.time()
    async with http.post(f"{url}/v1/completions", json=body | {"stream": True}) as response:
        response.raise_for_status()
        await response.content.readany()
        first = time.time()
        await response.read()
    end = time.time()
    per_token = (end - first) / (request.output_tokens - 1)
    return {"sent": sent, "ttft": first - sent, "tpot": per_token, "duration": end - sent}


def predict(suite: Mapping[str, cases.Case], directory: Path) -> None:
    """What the command would do. Here, all predictions share one import of vLLM."""
    due = [name for name in suite if not (directory / name / _PREDICTION).exists()]
    with replayer() as run:
        for name in due:
            case, home = suite[name], directory / name
            traces = read_traces([str(home / "recorded" / TRACES)], for_replay=True)
            [log] = json.loads((home / "recorded" / live.CLIENT_LOG).read_text())
            period = round(log[0]["sent"] * 1e9), 2**62  # Without the request that warmed it up.
            aim = {"slo": parse_slo(case.slo), "attainment": _ATTAINMENT}
            found = Capacity(Experiment(traces, traces, period, run, **aim), tune=case.is_tuned)
            if found.recorded is None:
                print(f"{name}: {' '.join(found.check.doubts)}")
                continue
            limit = found.recorded
            answer = {"load": limit.max_load, "range": [limit.low, limit.high]}
            answer |= {"gives_way": limit.gives_way(), "flags": found.tuned_flags}
            answer |= {"tuned": found.tuned and found.tuned.max_load}
            print(name, answer, flush=True)
            (home / _PREDICTION).write_text(json.dumps(answer))


def _predictions(suite: Mapping[str, cases.Case], directory: Path) -> dict[str, Any]:
    paths = {name: directory / name / _PREDICTION for name in suite}
    return {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}


def verify(suite: Mapping[str, cases.Case], directory: Path, *, real: bool) -> None:
    plans, factors = {}, (0.8, 1.2) if real else (0.9, 1.1)
    predictions = _predictions(suite, directory)
    for name, answer in predictions.items():
        case, home = suite[name], directory / name
        runs = [cases.at_load(case, factor * answer["load"]) for factor in factors]
        plans[home / "loaded"] = Plan(case, case.flags, runs)
        if answer["tuned"]:
            flags = case.flags | {k.replace("_", "-"): v for k, v in answer["flags"].items()}
            plans[home / "tuned"] = Plan(case, flags, [cases.at_load(case, 0.9 * answer["tuned"])])
    serve(plans, real=real)
    print(f"| Pair | Gives way | Predicted | Met at {factors[0]} | At {factors[1]} | Tuned |")
    print("|---|---|--:|--:|--:|---|")
    for name, answer in predictions.items():
        below, above = _attainments(suite[name], directory / name / "loaded")
        tuned = ""
        if answer["tuned"]:
            [met] = _attainments(suite[name], directory / name / "tuned")
            tuned = f"{answer['flags']}: {answer['tuned']}x, and {met:.1%} met at 0.9"
        low, high = answer["range"]
        mark = "" if below >= _ATTAINMENT > above else ", a miss"
        cells = [
            name,
            " ".join(answer["gives_way"]),
            f"{answer['load']}x ({low:.2f} to {high:.2f})",
        ]
        print(f"| {' | '.join(cells)} | {below:.1%} | {above:.1%}{mark} | {tuned} |")


def _attainments(case: cases.Case, directory: Path) -> list[float]:
    limits = parse_slo(case.slo).limits.items()
    return [
        sum(all(request[name] <= limit for name, limit in limits) for request in log) / len(log)
        for log in json.loads((directory / live.CLIENT_LOG).read_text())
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("--real", action="store_true")
    parser.add_argument("--step", choices=_STEPS, help="only this step")
    parser.add_argument("--only", nargs="+", metavar="PAIR")
    args = parser.parse_args()
    suite = cases.REAL if args.real else cases.SIMULATED
    suite = {name: suite[name] for name in args.only or suite}
    if args.step in (None, "record"):
        plans = {
            args.directory / name / "recorded": Plan(case, case.flags, [cases.recorded(case)])
            for name, case in suite.items()
        }
        serve(plans, real=args.real)
    if args.step in (None, "predict"):
        predict(suite, args.directory)
    if args.step in (None, "verify"):
        verify(suite, args.directory, real=args.real)


if __name__ == "__main__":
    main()
