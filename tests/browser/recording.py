"""Five minutes of mixed traffic with two incidents, as a real export process writes them.

A toy scheduler makes the records and keeps its own account of what happened, which the tests
compare the page with. Neither vLLM nor a device runs.
"""

import os
import random
from collections import deque
from dataclasses import dataclass, field
from unittest import mock

from msgspec.structs import replace

from tests.faults.rig import running_rig, spans_in
from vllm_tracing.schema import records

SECONDS, RATE, SLOTS, TOKEN_BUDGET, KV_TOKENS = 290, 18, 48, 2048, 200_000
LONG_PROMPTS = (90, 110)  # The tenant "batch" sends them.
SLOW_DEVICE = (200, 215)
LONGEST = "request-1"  # It decodes for most of the recording.


@dataclass(eq=False)
class Served:
    """Times are seconds from the first arrival."""

    tenant: str
    start: float
    prompt: int
    output: int
    outcome: str = "success"
    end: float = 0.0
    first_token: float | None = None
    script: object = None

    @property
    def id(self):
        return self.script.name


@dataclass
class Recording:
    path: str
    requests: list[Served]
    origin: float = 0.0  # The first arrival, in Unix seconds.
    steps: list[tuple[float, int, int, float]] = field(default_factory=list)

    def in_flight(self, start, end):
        return [each for each in self.requests if each.start <= end and each.end >= start]


def _arrivals(rng):
    arrivals, now = [Served("code", 0.0, prompt=300, output=9000)], 0.0
    while (now := now + rng.expovariate(RATE)) < SECONDS:
        tenant = rng.choices(["chat", "code", "batch"], [12, 6, 1])[0]
        prompt, output = int(rng.lognormvariate(5, 0.7)) + 1, int(rng.lognormvariate(3.6, 0.7)) + 4
        outcome = rng.choices(["success", "client_disconnect", "engine_error"], [985, 12, 3])[0]
        arrivals.append(Served(tenant, now, prompt, output, outcome))
    times = [LONG_PROMPTS[0] + n * 1.25 for n in range(13)]
    arrivals += [Served("batch", time, prompt=16_000, output=4) for time in times]
    return sorted(arrivals, key=lambda each: each.start)


class _Engine:
    def __init__(self, rig, recording, rng):
        self.rig, self.script, self.recording, self.rng = rig, rig.script, recording, rng
        self.origin_ns = self.script.now
        self.waiting, self.running = deque(), []

    @property
    def now(self):
        return (self.script.now - self.origin_ns) / 1e9

    def arrive(self, served):
        served.script = request = self.rig.arrive(prompt=served.prompt)
        served.start = self.now - 0.002  # The script gives each call 2 ms of preprocessing.
        request.call = replace(request.call, tenant=served.tenant)
        request.handoff = replace(request.handoff, tenant=served.tenant)
        request.queued = replace(request.queued, tenant=served.tenant)
        notes = [("api", request.call), ("api", request.handoff), ("core", request.queued)]
        self.script.notes[-3:] = notes
        self.waiting.append(served)

    def step(self):
        decoding = [each.script for each in self.running if each.script.tokens]
        budget, prefill = TOKEN_BUDGET - len(decoding), {}
        prefilling = deque(each for each in self.running if not each.script.tokens)
        while budget and (prefilling or (self.waiting and len(self.running) < SLOTS)):
            if not prefilling:
                self.running.append(self.waiting.popleft())
            request = (prefilling.popleft() if prefilling else self.running[-1]).script
            prefill[request] = min(budget, request.prompt - request.computed)
            budget -= prefill[request]
        ms = (15 + 0.06 * (TOKEN_BUDGET - budget)) * self.rng.gauss(1, 0.02)
        ms *= 5 if SLOW_DEVICE[0] <= self.now < SLOW_DEVICE[1] else 1
        reason = ("max_num_seqs" if budget else "token_budget") if self.waiting else None
        state = {
            "running": len(self.running),
            "waiting": len(self.waiting),
            "kv_usage": sum(each.script.computed for each in self.running) / KV_TOKENS,
        }
        self.recording.steps.append((self.now, *state.values()))
        at = len(self.script.notes)
        self.script.step(decoding, prefill, ms=round(ms), reason=reason)
        assert isinstance(plan := self.script.notes[at][1], records.Plan)
        self.script.notes[at] = ("core", replace(plan, **state))
        for each in list(self.running):
            if each.script.tokens and each.first_token is None:
                each.first_token = self.now - each.start
            if each.script.tokens >= each.output:
                self.finish(each)

    def finish(self, served):
        core, api = {
            "success": ("length", "length"),
            "client_disconnect": ("core_abort", "client_disconnect"),
            "engine_error": ("error", "error"),
        }[served.outcome]
        self.script.core_ends(served.script, core)
        self.script.api_ends(served.script, api)
        served.end = self.now + 0.001
        self.running.remove(served)


def record(path, seed=0):
    rng = random.Random(seed)
    recording = Recording(str(path), _arrivals(rng))
    with mock.patch.dict(os.environ), running_rig(TRACE_VLLM_FILE=path) as rig:
        engine, coming = _Engine(rig, recording, rng), deque(recording.requests)
        while coming or engine.running or engine.waiting:
            while coming and coming[0].start <= engine.now:
                engine.arrive(coming.popleft())
            if engine.running or engine.waiting:
                engine.step()
            else:
                engine.script.now += 1_000_000
            if len(engine.script.notes) > 2000:
                rig.send()
        rig.send()
        assert rig.flush(600)
    with open(path) as file:
        starts = [s["startTimeUnixNano"] for s in spans_in(file) if s["name"] == "llm_request"]
    assert len(starts) == len(recording.requests)
    recording.origin = min(map(int, starts)) / 1e9 - recording.requests[0].start
    return recording
