"""Stages each loss on a live server, restarts that as the victim's trace advises, and tries again.

Times are the client's. Exits with 1 if some advice did not take a quarter off, or none was given.
"""

import argparse
import asyncio
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.blame.recording import request_spans
from benchmarks.remedies import scenes
from benchmarks.remedies.scenes import Client, Timed
from benchmarks.serving import TRACES, serving
from vllm_tracing import simulator

HELPS = 0.75
# Of a flag that is given twice, the later one holds.
LIMITS = (
    "--max-model-len=32000 --max-num-seqs=16 --max-num-batched-tokens=2048"
    " --num-gpu-blocks-override=2001 --max-loras=1 --max-num-inflight-kv-loads=1"
)
SETUPS = {
    "usual": "",
    "many slots": "--max-num-seqs=64",
    "small budget": "--max-num-seqs=64 --max-num-batched-tokens=128",
    "no chunks": "--no-enable-chunked-prefill --max-num-batched-tokens=32000",
    "interval": "--prefill-schedule-interval=40",
    "window": "--num-gpu-blocks-override=8000",
}


class Trial(NamedTuple):
    scene: Callable[[Client], Awaitable[Timed]]
    measure: str = "ttft"  # A field of Timed: what the advice promises to shorten.
    setup: str = "usual"

    @property
    def name(self) -> str:
        return f"{self.scene.__name__}.{self.setup.replace(' ', '_')}"


TRIALS = (
    Trial(scenes.behind_a_long_prompt),
    Trial(scenes.beside_a_long_prompt, "duration"),
    Trial(scenes.behind_slot_holders),
    Trial(scenes.behind_a_full_cache),
    Trial(scenes.preempted, "duration"),
    Trial(scenes.evicted),
    Trial(scenes.behind_another_adapter),
    Trial(scenes.behind_a_load),
    Trial(scenes.behind_a_long_text),
    Trial(scenes.behind_many_prompts, setup="many slots"),
    Trial(scenes.behind_many_prompts, setup="small budget"),
    Trial(scenes.beside_a_long_prompt, "longest_gap", "no chunks"),
    Trial(scenes.between_prefill_steps, setup="interval"),
    Trial(scenes.second_use_of_a_prefix, setup="window"),
)


def as_advised(advice: str) -> tuple[str, ...]:
    """The arguments that a sentence asks for: the value that it names, or a fourfold change."""
    pattern = r"(?:(--[a-z-]+) with a|A) (higher|lower) (--[a-z-]+) \(now ([\d,]+)\)"
    if found := re.match(pattern, advice):
        switch, direction, flag, now = found.groups()
        value = int(now.replace(",", ""))
        changed = f"{flag}={value * 4 if direction == 'higher' else value // 4}"
        return (switch, changed) if switch else (changed,)
    found = re.match(r"(--[a-z-]+) (\w+)", advice)
    return (f"{found[1]}={found[2]}",) if found else ()


def play(trials: list[Trial], change: tuple[str, ...], directory: Path) -> dict[Trial, Timed]:
    import aiohttp  # vLLM depends on it.

    setup = trials[0].setup
    window = 512 if setup == "window" else 0
    adapter = simulator.make_adapter(directory.parent / "adapter")
    arguments = [*LIMITS.split(), *SETUPS[setup].split(), *change]
    arguments += [
        f"--served-model-name={scenes.MODEL}",
        *([] if window else simulator.CONNECTOR_ARGS),
    ]
    arguments += [f"--hf-overrides={json.dumps({'max_position_embeddings': 32_768})}"]
    arguments += ["--enable-lora", "--lora-modules", *[f"{n}={adapter}" for n in scenes.ADAPTERS]]

    async def play_all(url: str) -> dict[Trial, Timed]:
        results = {}
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with aiohttp.ClientSession(connector=connector) as session:
            await scenes.warm_up(Client(session, url, "warm_up"))
            for trial in trials:
                results[trial] = await trial.scene(Client(session, url, trial.name))
                await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        return results

    device = simulator.device("stairs", sliding_window=window, eager_ms=40)
    with serving(directory, arguments, device) as server:
        results = asyncio.run(play_all(server.ready().url))
        time.sleep(2)  # For the last traces to be written.
        return results


def try_advice(trials: list[Trial], directory: Path) -> bool:
    """For trials with one setup. Those that get the same advice share a server."""
    before = play(trials, (), directory / "before")
    spans = request_spans(directory / "before" / TRACES)
    verdicts = {span["gen_ai.request.id"]: span for span in spans}
    by_change: dict[tuple[str, ...], list[Trial]] = {}
    for trial in trials:
        advice = verdicts[before[trial].id].get("vllm.cause.advice", "")
        by_change.setdefault(as_advised(advice), []).append(trial)
    all_helped = True
    for change, same in by_change.items():
        after = play(same, change, directory / change[0].lstrip("-")) if change else {}
        for trial in same:
            verdict, old = verdicts[before[trial].id], getattr(before[trial], trial.measure)
            result = f"{old:.2f} s, and no flag is advised"
            if change:
                new = getattr(after[trial], trial.measure)
                result = f"{old:.2f} s, and {new:.2f} s with {' '.join(change)}"
            all_helped &= new <= HELPS * old if change else "vllm.cause.advice" in verdict
            print(f"{trial.name}: {trial.measure} {result} (load {os.getloadavg()[0]:.1f})")
            print(f"    {verdict.get('vllm.cause.text')}\n    {verdict.get('vllm.cause.advice')}")
    return all_helped


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the trials whose names hold one of these")
    parser.add_argument("--keep", type=Path, metavar="DIRECTORY", help="for logs and traces")
    args = parser.parse_args()
    trials = [trial for trial in TRIALS if any(part in trial.name for part in args.names or [""])]
    if not trials:
        parser.error(f"no such trial. There are: {', '.join(trial.name for trial in TRIALS)}")
    with tempfile.TemporaryDirectory() as scratch:
        directory = (args.keep or Path(scratch)).absolute()
        helped = [
            try_advice([trial for trial in trials if trial.setup == setup], directory / setup)
            for setup in dict.fromkeys(trial.setup for trial in trials)
        ]
    return 0 if all(helped) else 1


if __name__ == "__main__":
    sys.exit(main())
