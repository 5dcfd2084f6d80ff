"""What others' decoding costs where two batches share the device: in lock step or a pipeline."""

import random
import statistics
from collections import Counter

from msgspec.structs import replace

from tests.unit.busy import Busy, Verdict
from tests.unit.scenario import MS, START, World
from vllm_tracing.daemon.journeys.source import Source
from vllm_tracing.simulator.curves import Member

SECOND = 1000 * MS


class Pair:
    """Two batching loops on one clock. The core sees each end `lateness` late on average."""

    def __init__(self, curve, rate, lateness, seed, **settings):
        self.loops = [Busy(curve, **settings) for _ in range(2)]
        self.loops[1].script._numbers = self.loops[0].script._numbers
        self.random, self.rate, self.lateness = random.Random(seed), rate, lateness
        self.due, self.lost = START, Counter()

    def plan(self, loop, now):
        """Its next batch, with that batch's price, and the price of its decoders alone."""
        rng = self.random
        while self.due <= min(now, START + 60 * SECOND):
            prompt = min(int(rng.lognormvariate(6.7, 0.8)) + 2, 8000)
            answer = min(int(rng.lognormvariate(5.1, 0.7)) + 2, 1000)
            chosen = rng.choice(self.loops)
            chosen.script.now = max(chosen.script.now, now)
            chosen.arrive(prompt, answer)
            self.due += rng.expovariate(self.rate) * SECOND
        decoding, chunks = plan = loop.plan()
        decoders = [Member(request.computed, 1, False) for request in decoding]
        prefills = [Member(request.computed, count, True) for request, count in chunks.items()]
        price = loop.curve.seconds(decoders + prefills) * rng.lognormvariate(0, 0.03)
        return plan, price * bool(decoding or chunks), loop.curve.seconds(decoders) * bool(decoders)

    def late(self):
        return round(self.random.expovariate(1) * self.lateness * SECOND)

    def charge(self, loop, decoding, without_prefills):
        for request in decoding:
            alone = loop.curve.seconds([Member(request.computed, 1, False)])
            self.lost[request.name] += without_prefills - alone

    def is_busy(self, now):
        return now < START + 60 * SECOND or any(one.running or one.waiting for one in self.loops)

    def error_at_p90(self, world):
        spans = world.wait(10**6).named("llm_request")
        verdicts = {one.attributes["gen_ai.request.id"]: Verdict(one.attributes) for one in spans}
        errors = [
            abs(verdicts[name].time("others_decode") - lost) / max(lost, 0.05)
            for name, lost in self.lost.items()
        ]
        return statistics.quantiles(errors, n=10)[-1]


def in_lock_step(curve, rate, lateness, seed):
    pair = Pair(curve, rate, lateness, seed, is_moe=True, data_parallel_size=2)
    world, now = World(), START
    sources = [world.sources["core"], Source()]
    while pair.is_busy(now):
        plans, prices, bases = zip(*[pair.plan(loop, now) for loop in pair.loops], strict=True)
        length = (max(prices) or 0.01) + max(pair.late(), pair.late()) / SECOND
        for loop, plan, source in zip(pair.loops, plans, sources, strict=True):
            pair.charge(loop, plan[0], max(bases))
            loop.script.now = now
            if any(plan):
                loop.step(plan, length)
            world.sources["core"] = source
            world.hear(loop.script.notes, now)
            loop.script.notes.clear()
        now += round(length * SECOND)
        world.table.tick(now)
    return pair.error_at_p90(world)


def in_a_pipeline(curve, rate, lateness, seed):
    pair = Pair(curve, rate, lateness, seed, pipeline_parallel_size=2)
    notes, now, steps, under_way, free = [], START, 0, {}, [0, 0]
    bases = [0.0, 0.0]
    while pair.is_busy(now):
        for lane, loop in enumerate(pair.loops):
            if lane in under_way:
                continue
            plan, price, bases[lane] = pair.plan(loop, now)
            if price:
                half = round(price * SECOND / 2)
                free[0] = max(free[0], now) + half
                free[1] = max(free) + half
                under_way[lane] = plan, now, free[1], (steps := steps + 1)
                pair.charge(loop, plan[0], max(bases))
        if not under_way:
            now += 10 * MS
            continue
        lane = next(iter(under_way))
        (plan, began, end, step), loop = under_way.pop(lane), pair.loops[lane]
        now = max(now + 1000, end + pair.late())
        arrivals = loop.script.notes[:]
        loop.script.notes.clear()
        loop.script.now, loop.script.steps = began, step - 1
        loop.step(plan, (now - began) / SECOND)
        (_, planned), *rest = loop.script.notes
        loop.script.notes.clear()
        notes += [(min(getattr(note[1], "time", 0), began), 1, note) for note in arrivals]
        notes.append((began, 2, ("core", replace(planned, lane=lane))))
        notes += [(now, 0, note) for note in rest]
    notes.sort(key=lambda note: note[:2])
    return pair.error_at_p90(World().hear([note for *_, note in notes]))


def test_in_lock_step():
    assert in_lock_step("stairs", rate=12, lateness=0.001, seed=2) < 0.15


def test_in_a_pipeline():
    assert in_a_pipeline("stairs", rate=9, lateness=0, seed=1) < 0.2


def test_a_hosts_jitter_is_not_taken_for_a_drift_of_speed():
    """That would rescale the small batches, which a busy server never shows again."""
    assert in_a_pipeline("stairs", rate=9, lateness=0.003, seed=3) < 0.3
