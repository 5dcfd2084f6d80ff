"""What is staged. A run plays its scenes in turn on one server.

The short scenes' server is half the size: steps take twice as long, and there are half as many
arrivals and output tokens. So several fit side by side on two cores.
"""

import asyncio
import dataclasses
import importlib.metadata
import itertools
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import workload
from benchmarks.blame import recording, server
from benchmarks.blame.load import Load
from benchmarks.blame.recording import Period, Recording, Setup

FULL = Setup("stairs", rate=7.0, priorities=False, kv_tokens=400_000)
HALF = Setup("stairs", 3.5, priorities=False, scale=2, eager_ms=80, slots=64, kv_tokens=400_000)
STRETCH_SECONDS = 40
_SCENE = "scene "

Stage = Callable[[Load], Awaitable[None]]


class Scene(NamedTuple):
    name: str
    seconds: float
    # When each is staged, and its kind.
    incidents: Sequence[tuple[float, str, Stage]] = ()
    rate: float = HALF.rate
    # More options for an ordinary request, from its tenant and whether anything is staged yet.
    options: Callable[[str, bool], dict[str, Any]] = lambda tenant, is_staged: {}
    drains: bool = True  # Else the next scene begins with this one's requests in flight.


class Run(NamedTuple):
    setup: Setup
    scenes: Sequence[Scene]
    seed: int  # That of the first scene's arrivals. Each later scene has the next.


def hold_slots(free: int, tokens: int) -> Stage:
    async def stage(load: Load) -> None:
        await asyncio.wait([load.send("batch", 40, tokens) for _ in range(load.setup.slots - free)])

    return stage


def throttle(factors: Sequence[float], seconds_each: float) -> Stage:
    async def stage(load: Load) -> None:
        for factor in factors:
            orders = {"sim_slow_factor": factor, "sim_slow_seconds": seconds_each}
            load.send("bystander", 30, 2, sim_slow_after=0, **orders)
            await asyncio.sleep(seconds_each)

    return stage


def long_prompts(count: int, seconds_each: float) -> Stage:
    async def stage(load: Load) -> None:
        for _ in range(count):
            load.send("research", load.rng.randint(10_000, 16_000), 10)
            await asyncio.sleep(seconds_each)

    return stage


def last_for(seconds: float) -> Stage:
    return lambda load: asyncio.sleep(seconds)


def ten_minutes(seed: int, *, has_incidents: bool) -> Run:
    incidents = (
        (110, "slot holders", hold_slots(free=30, tokens=900)),
        (270, "throttled card", throttle([2.5], 25)),
        (430, "long prompts", long_prompts(30, 1)),
    )
    return Run(FULL, [Scene("ten minutes", 600, incidents * has_incidents, FULL.rate)], seed)


def three_incidents(number: int) -> Scene:
    incidents = (
        (STRETCH_SECONDS, "slot holders", hold_slots(free=10, tokens=350)),
        (100, "throttled card", throttle([2.5], 15)),
        (150, "long prompts", long_prompts(9, 2)),
    )
    return Scene(f"incidents {number}", 190, incidents)


def stretches(kind: str, count: int, *, slow: float = 1.0, load: float = 1.0) -> list[Scene]:
    """Calm traffic. Each request renews the order that slows the device."""
    orders = {"sim_slow_after": 0, "sim_slow_factor": slow, "sim_slow_seconds": 5}
    one = Scene("", STRETCH_SECONDS, rate=HALF.rate * load, options=lambda *_: orders, drains=False)
    return [one._replace(name=f"{kind} {number}") for number in range(count)]


def _system_prompt(tenant: str, has_timestamp: bool) -> dict[str, Any]:
    first = 1000 + has_timestamp * time.time_ns() // 1000 % 30_000
    return {"prefix": [first, *[2000] * 2500]} if tenant == "support" else {}


TIMESTAMP = Scene("timestamp", 90, [(50, "timestamp", last_for(40))], options=_system_prompt)
SMALL = Scene("small server", 80, [(45, "every slot", hold_slots(free=0, tokens=600))], rate=0.4)
DRIFT = Scene(
    "drift", 110, [(40, "drift", throttle([1 + n / 7 for n in range(1, 15)], 5))], rate=1.5
)
DRAFTS = Scene(
    "drafts",
    90,
    [(50, "bad drafts", last_for(40))],
    rate=2,
    options=lambda tenant, is_staged: {"sim_right_drafts": 0 if is_staged else 3},
)


def scene_runs(seed: int) -> dict[str, Run]:
    ten, first = [three_incidents(number) for number in range(10)], 1000 * (seed - 1)
    drafting = dataclasses.replace(HALF, drafts=3, overlapped=False)
    return {
        f"scenes-{seed}/incidents-a": Run(HALF, ten[:4], first + 100),
        f"scenes-{seed}/incidents-b": Run(HALF, [*ten[4:7], TIMESTAMP, SMALL], first + 200),
        f"scenes-{seed}/incidents-c": Run(HALF, [*ten[7:], DRIFT], first + 300),
        f"scenes-{seed}/drafts": Run(drafting, [DRAFTS], first + 400),
    }


def stretch_runs(seed: int) -> dict[str, Run]:
    every = stretches("equal", 28) + stretches("slower", 10, slow=1.15)
    every += stretches("slow", 2, slow=1.3) + stretches("loaded", 2, load=1.5)
    return {
        f"fleet-{seed}/{n}": Run(HALF, every[7 * n : 7 * n + 7], 1000 * seed - 500 + 10 * n)
        for n in range(6)
    }


async def _play(load: Load, scene: Scene, seed: int) -> None:
    whole, start = Period(_SCENE + scene.name, start=time.time()), time.monotonic()
    load.periods.append(whole)

    async def traffic() -> None:
        for at, prompt, output, tenant in workload.conversations(seed=seed, rate=scene.rate):
            await asyncio.sleep(start + at - time.monotonic())
            options = scene.options(tenant, load.periods[-1] is not whole)
            output = max(round(output / load.setup.scale), 2)
            load.send(tenant, prompt, output, staged=False, **options)

    playing = asyncio.create_task(traffic())
    for at, kind, stage in scene.incidents:
        await asyncio.sleep(start + at - time.monotonic())
        load.periods.append(Period(kind, start=time.time()))
        await stage(load)
        load.periods[-1].end = time.time()
    await asyncio.sleep(start + scene.seconds - time.monotonic())
    playing.cancel()
    if scene.drains:
        await load.drain_to(0)
        await asyncio.sleep(2)
    whole.end = time.time()


def record(directory: Path, run: Run) -> None:
    import aiohttp  # vLLM depends on it.

    setup, scenes, seed = run

    async def play(running: server.Server) -> Load:
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with aiohttp.ClientSession(connector=connector) as session:
            load = Load(session, running, setup, seed, directory / recording.DEVICE_LOG)
            for scene, its_seed in zip(scenes, itertools.count(seed)):
                await _play(load, scene, its_seed)
            await load.drain_to(0)
            load.close()
            load.check()
            return load

    with server.serving(directory, setup, seed) as running:
        load = asyncio.run(play(running))
    release = importlib.metadata.version("vllm")
    Recording(directory, setup, seed, release, load.requests, load.periods).save()


class Played(NamedTuple):
    name: str
    start: float
    end: float
    staged: list[Period]


def played_in(run: Recording) -> Iterator[Played]:
    for whole in run.periods:
        if whole.kind.startswith(_SCENE):
            staged = [each for each in run.periods if whole.start < each.start < whole.end]
            yield Played(whole.kind.removeprefix(_SCENE), whole.start, whole.end, staged)
