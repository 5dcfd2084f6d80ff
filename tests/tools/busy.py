"""A made-up server: continuous batching on the simulated device, in virtual time.

It gives a timeline and requests whose speed and load a test knows, in a few milliseconds.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass

from benchmarks import workload
from tests.tools import tracefile
from vllm_tracing import timeline
from vllm_tracing.schema import names
from vllm_tracing.schema.steps import EngineSecond
from vllm_tracing.simulator.curves import Member
from vllm_tracing.simulator.timing import Device, DeviceSettings


@dataclass
class _Running:
    arrival: workload.Arrival
    position: int = 0
    first_token: float = 0.0


def _batch(running, budget=2048):
    for each in running:
        left = each.arrival.prompt_tokens - each.position
        if tokens := min(max(left, 1), budget):
            budget -= tokens
            yield each, Member(each.position, tokens, is_prefill=left > 0)


def _note(second, members, seconds):
    prefills = [each for each in members if each.is_prefill]
    second.busy += seconds
    second.running += seconds * len(members)
    second.work_time += seconds
    second.work_steps += 1
    second.work_prefills += bool(prefills)
    second.work_sequences += len(members)
    second.work_tokens += sum(each.tokens for each in members)
    second.work_attention += round(sum(m.tokens * (m.position + m.tokens / 2) for m in prefills))
    second.work_context += sum(each.position for each in members if not each.is_prefill)


def serve(seed, seconds=60, *, rate=2.0, slow=lambda time: 1.0, start=0, curve="stairs"):
    """Its journeys. `slow` gives the factor on each step's time."""
    device = Device(DeviceSettings(curve, scale=2, noise=0.03, seed=seed, eager_ms=80))
    arrivals = workload.conversations(seed=seed, rate=rate)
    due = [*itertools.takewhile(lambda each: each.time < seconds, arrivals)][::-1]
    now, running, journeys, by_second = 0.0, [], [], defaultdict(EngineSecond)
    while due or running:
        now = now if running else max(now, due[-1].time)
        while due and due[-1].time <= now:
            running.append(_Running(due.pop()))
        batch = list(_batch(running))
        members = [member for _, member in batch]
        device.slow_down(slow(now), until=now + 1)
        began, now = now, device.book(now, members).end
        _note(by_second[int(now)], members, now - began)
        for each, member in batch:
            at, prompt, output, _ = each.arrival
            each.position += member.tokens
            if each.position == prompt:
                each.first_token = now
            if each.position > prompt + output // 4:
                running.remove(each)
                own = each.first_token - at, now - each.first_token
                options = {"own": own, "tokens": (prompt, output // 4 + 2)}
                journeys.append(tracefile.decided(f"r{len(journeys)}", start + at, **options))
    return [*journeys, timeline_of([by_second[at] for at in range(int(now) + 1)], start)]


def timeline_of(seconds, start=0):
    attributes = timeline.encode(seconds)
    return tracefile.engine_span(names.TIMELINE_SPAN, start, start + len(seconds), attributes)


def on(tmp_path, host, journeys, **resource):
    labels = {name.replace("_", "."): value for name, value in resource.items()}
    path = tmp_path / "-".join([host, *resource.values()])
    return tracefile.write(path, journeys, {"host.name": host, **labels})
