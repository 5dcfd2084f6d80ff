"""The incidents, each staged inside ordinary traffic, and the order of a run."""

import asyncio
import os
import signal
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple

from benchmarks import workload
from benchmarks.blame.load import Load
from benchmarks.blame.recording import Period

ORDINARY, RUSH = "ordinary traffic", "rush"
RUSH_SECONDS, SETTLE_SECONDS, CALM_SECONDS = 12, 10, 3
# More requests than this in flight are the backlog of an incident.
USUAL_IN_FLIGHT = 90


async def rush(load: Load) -> None:
    """From the server's first step on, a prompt is always waiting, so every step holds one."""
    arrivals = workload.conversations(seed=load.rng.randrange(1 << 30), rate=1)
    load.send("documents", 6000, 40)
    end = time.monotonic() + RUSH_SECONDS
    while time.monotonic() < end:
        waiting = load.not_yet_scheduled()
        if len(waiting) < 2 or sum(request.prompt_tokens for request in waiting) < 1200:
            arrival = next(arrivals)
            # Short answers leave slots free, without which the steps would only decode.
            load.send(arrival.tenant, arrival.prompt_tokens, load.rng.randint(15, 70))
        else:
            await asyncio.sleep(0.003)


async def long_prompt(load: Load) -> None:
    await load.send("research", load.rng.randint(16_000, 28_000), 10)


async def slot_holders(load: Load) -> None:
    count = load.setup.slots - load.rng.randint(10, 30)
    await asyncio.wait([load.send("batch", 40, load.rng.randint(130, 170)) for _ in range(count)])


async def full_kv_cache(load: Load) -> None:
    """Their prompts fill the cache, and their answers then outgrow it."""
    length = load.rng.randint(2000, 3000)
    count = round(0.8 * load.setup.kv_tokens / load.setup.cached_tokens(length))
    tasks = [load.send("agents", length, load.rng.randint(180, 220)) for _ in range(count)]
    # While the cache fills, others would wait for the token budget, which is another incident.
    load.admitting = False
    await asyncio.sleep(5)
    load.admitting = True
    await asyncio.wait(tasks)


async def priority(load: Load) -> None:
    """Urgent requests take every slot that comes free, ahead of those that came earlier."""
    end = time.monotonic() + load.rng.uniform(5.5, 6.5)

    async def one_after_another() -> None:
        while time.monotonic() < end:
            await load.send("urgent", 40, load.rng.randint(40, 100), priority=-1)

    await asyncio.gather(*(one_after_another() for _ in range(load.setup.slots - 15)))


async def siblings(load: Load) -> None:
    """One request with many prompts, as a rerank is, waits mostly behind its own."""
    await load.send("rerank", load.rng.randint(300, 500), 1, prompts=200)


async def _probe(load: Load) -> None:
    """Sends requests with short answers, which an incident costs more than all else does."""
    for _ in range(50):
        await asyncio.sleep(0.25)
        if load.admitting:
            load.send("probe", load.rng.randint(30, 100), load.rng.randint(1, 8), staged=False)


async def _among_short_requests(load: Load) -> None:
    """Starts requests so short that a slow step will be the largest loss of each."""
    for _ in range(5):
        load.send("probe", load.rng.randint(30, 100), load.rng.randint(10, 16), staged=False)
    while any(request.tenant == "probe" for request in load.not_yet_scheduled()):
        await asyncio.sleep(0.02)


async def frozen_step(load: Load) -> None:
    await _among_short_requests(load)
    await load.send("bystander", 300, 5, sim_freeze_after=0, sim_freeze_seconds=2)


async def garbage_collection(load: Load) -> None:
    await _among_short_requests(load)
    seconds = load.rng.uniform(0.5, 1.2)
    await load.send("bystander", 300, 5, sim_gc_after=0, sim_gc_seconds=seconds)


async def stopped_core(load: Load) -> None:
    await _among_short_requests(load)
    bystander = load.send("bystander", 600, 5)
    while any(request.tenant == "bystander" for request in load.not_yet_scheduled()):
        await asyncio.sleep(0.005)
    start = time.time()
    os.kill(load.server.core_pid, signal.SIGSTOP)
    try:
        await asyncio.sleep(load.rng.uniform(1, 2))
    finally:
        os.kill(load.server.core_pid, signal.SIGCONT)
    load.periods[-1].stopped = (start, time.time())
    await bystander


async def throttled_card(load: Load) -> None:
    await _among_short_requests(load)
    load.send("bystander", 300, 5, sim_slow_after=0, sim_slow_factor=2, sim_slow_seconds=6)
    await asyncio.sleep(6)


class Incident(NamedTuple):
    stage: Callable[[Load], Awaitable[None]]
    causes: tuple[str, ...]  # What it makes other requests lose time to.
    fills_an_engine: bool = False  # With several ranks, vLLM would spread it over them.


INCIDENTS = {
    "long prompt": Incident(long_prompt, ("others_prefill", "queue_token_budget")),
    "slot holders": Incident(slot_holders, ("queue_max_num_seqs",), fills_an_engine=True),
    "full KV cache": Incident(full_kv_cache, ("queue_kv_cache", "preempted"), fills_an_engine=True),
    "priority": Incident(priority, ("queue_priority",)),
    "many prompts": Incident(
        siblings, ("others_prefill", "queue_token_budget"), fills_an_engine=True
    ),
    "frozen step": Incident(frozen_step, ("slow_step_unexplained",)),
    "garbage collection": Incident(garbage_collection, ("slow_step_gc",)),
    "stopped core": Incident(stopped_core, ("slow_step_cpu",)),
    "throttled card": Incident(throttled_card, ("slow_step_unexplained",)),
}


async def run(load: Load, arrivals: Iterator[workload.Arrival], ordinary_seconds: float) -> None:
    """A rush on the cold server, then ordinary traffic, then each incident in a seeded order."""

    async def period(kind: str, play: Callable[[Load], Awaitable[None]]) -> None:
        print(f"  {kind}, with {len(load.in_flight)} in flight", flush=True)
        load.periods.append(Period(kind, start=time.time()))
        await play(load)
        load.periods[-1].end = time.time()
        load.check()

    await period(RUSH, rush)
    traffic = asyncio.create_task(load.play(arrivals))
    await asyncio.sleep(SETTLE_SECONDS)
    await period(ORDINARY, lambda _: asyncio.sleep(ordinary_seconds))
    kinds = [kind for kind in INCIDENTS if kind != "priority" or load.setup.priorities]
    kinds = [kind for kind in kinds if load.setup.ranks == 1 or not INCIDENTS[kind].fills_an_engine]
    load.rng.shuffle(kinds)
    for kind in kinds:
        await load.drain_to(USUAL_IN_FLIGHT)
        probes = asyncio.create_task(_probe(load))
        await period(kind, INCIDENTS[kind].stage)
        probes.cancel()
        await load.drain_to(USUAL_IN_FLIGHT - 20)
        await asyncio.sleep(CALM_SECONDS)
    traffic.cancel()
    await load.drain_to(0)
    load.check()
