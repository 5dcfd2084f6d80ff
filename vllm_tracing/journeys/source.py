"""What one vLLM process has told us of its schedulers."""

from collections import defaultdict

from vllm_tracing.journeys.core import CoreRequest
from vllm_tracing.journeys.engine import EngineLog, StepSummary
from vllm_tracing.records import (
    ApiInfo,
    Blocked,
    FirstTokens,
    Plan,
    Preempted,
    Snapshot,
    StepDone,
    Turn,
)

_TRIM_EVERY = 256


class Source:
    def __init__(self) -> None:
        core_requests: dict[int, CoreRequest] = {}
        self.core_requests = core_requests
        self.engines: defaultdict[int, EngineLog] = defaultdict(lambda: EngineLog(core_requests))
        self.frontend: ApiInfo | None = None
        self.snapshot: Snapshot | None = None
        self.suspected: set[str] = set()  # Missing from the last snapshot.

    def planned(self, plan: Plan) -> None:
        pending = self.engines[plan.engine].plan(plan)
        if pending is None:
            return
        for chunk in plan.chunks:
            core_request = self.core_requests.get(chunk[0])
            pending.prefills.append((core_request.ref if core_request else None, chunk[2]))
            if core_request is not None:
                core_request.chunk_planned(chunk, (plan.step, plan.time), pending.number)
                pending.prefilling.append((core_request, chunk, core_request.preemptions))
        for serial in plan.left_out:
            if core_request := self.core_requests.get(serial):
                core_request.left_out(pending.number)

    def step_done(self, record: StepDone) -> StepSummary | None:
        engine = self.engines[record.engine]
        pending = engine.done(record.step, record.time)
        if pending is None:
            return None
        for core_request, chunk, preemptions in pending.prefilling:
            if core_request.end is None:
                core_request.chunk_done(chunk, record.time, preemptions)
        if pending.number % _TRIM_EVERY == 0:
            needed = (s.oldest_step for s in self.core_requests.values() if s.engine is engine)
            oldest = min((index for index in needed if index is not None), default=pending.number)
            engine.history.forget_before(oldest)
        return engine.last_step

    def first_tokens(self, record: FirstTokens) -> None:
        for serial, count in record.counts:
            if core_request := self.core_requests.get(serial):
                core_request.got_first_token(record.at, count)

    def preempted(self, record: Preempted) -> None:
        if core_request := self.core_requests.get(record.serial):
            core_request.engine.preempted += 1
            core_request.preempted(record)

    def blocked(self, record: Blocked) -> None:
        if core_request := self.core_requests.get(record.serial):
            core_request.block(record.reason, record.time)

    def turned(self, record: Turn) -> None:
        if core_request := self.core_requests.get(record.serial):
            core_request.turned(record)

    def lost_records(self) -> None:
        for core_request in self.core_requests.values():
            core_request.partial = True
        for engine in self.engines.values():
            engine.history.trusted_from = engine.planned
