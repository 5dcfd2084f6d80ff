"""What one vLLM process has reported of its schedulers."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from vllm_tracing.daemon.causes.finished_step import Prefill
from vllm_tracing.daemon.causes.slow_steps import CpuProbe, Evidence, Stall
from vllm_tracing.daemon.causes.step_timing import UNTRACED
from vllm_tracing.daemon.journeys.core import CoreRequest
from vllm_tracing.daemon.journeys.engine import EngineLog, PendingStep, StepSummary
from vllm_tracing.daemon.journeys.event_loop import LoopLog
from vllm_tracing.schema import records as r

# What an engine request does with the records that are about it alone.
OF_ONE_REQUEST: dict[type, Callable[[CoreRequest, Any], None]] = {
    r.Preempted: CoreRequest.preempted,
    r.Blocked: CoreRequest.blocked,
    r.Loading: CoreRequest.began_to_load,
    r.LoadFailed: CoreRequest.load_failed,
    r.Turn: CoreRequest.turned,
}


class Source:
    def __init__(self, time_without_cpu: CpuProbe | None = None) -> None:
        # By serial. A request whose journey is packed away has that journey's key here.
        core_requests: dict[int, CoreRequest | str] = {}
        evidence = Evidence(time_without_cpu)
        self.core_requests, self.evidence = core_requests, evidence
        self.rank: int | None = None  # Of a worker, whose `evidence` is then its core's.
        self.engines: defaultdict[int, EngineLog] = defaultdict(
            lambda: EngineLog(core_requests, evidence)
        )
        self.unpack: Callable[[str], object] = lambda key: None
        self.loop = LoopLog()
        self.frontend: r.ApiInfo | None = None
        self.snapshot: r.Snapshot | None = None
        self.suspected: set[str] = set()  # Missing from the last snapshot.
        self.losses = 0  # How often it has reported lost records.

    def request(self, serial: int) -> CoreRequest | None:
        found = self.core_requests.get(serial)
        if not isinstance(found, str):
            return found
        self.unpack(found)
        found = self.core_requests.get(serial)
        return None if isinstance(found, str) else found

    def planned(self, plan: r.Plan) -> None:
        engine = self.engines[plan.engine]
        pending = engine.plan(plan)
        if pending is None:
            return
        at = plan.step, plan.time
        for chunk in plan.chunks:
            if (request := self.request(chunk.serial)) is not None:
                recomputes = request.chunk_planned(chunk, at)
                pending.chunks.append((request, chunk, request.preemptions, recomputes))
        if len(pending.chunks) < len(plan.chunks) or (plan.running or 0) > engine.running:
            pending.hidden_work = UNTRACED

    def step_done(self, record: r.StepDone) -> StepSummary | None:
        engine = self.engines[record.engine]
        pending = engine.take_step(record.step, record.time)
        if pending is None:
            return None
        plan = pending.plan
        for request in (*pending.leaving, *map(self.request, (*plan.left, *plan.joined))):
            if request is not None and request.tokens is not None:
                request.tokens.leave()
        lane = engine.step_done(
            pending, record.time, _prefills(engine, pending) if plan.chunks else ()
        )
        for request in map(self.request, plan.joined):
            if request is not None and request.tokens is not None:
                request.tokens.join(lane, decoded=True)
        for request, chunk, preemptions, _ in pending.chunks:
            if request.end is None:
                request.chunk_done(chunk, lane, preemptions)
        return engine.last_step

    def first_tokens(self, record: r.FirstTokens) -> None:
        for serial, count in record.counts:
            if request := self.request(serial):
                request.got_first_token(record.at, count)

    def pass_on(self, record: Any) -> None:
        if request := self.request(record.serial):
            OF_ONE_REQUEST[type(record)](request, record)

    def measured(self, record: r.Interval) -> None:
        if record.name == r.CACHE_RESET:
            for engine in self.engines.values():
                engine.cache_resets += 1
        else:
            cause, more = f"slow_step_{record.name}", record.attributes or {}
            self.evidence.add(Stall(cause, record.start, record.end, self.rank, **more))

    def worker_passed(self, record: r.WorkerMarks) -> None:
        if self.rank is not None:
            self.evidence.passed(self.rank, record.latest, record.times)

    def lost_records(self) -> None:
        self.losses += 1
        for engine in self.engines.values():
            engine.losses += 1
            while engine.kept:  # The record of their release may be among the lost.
                engine.kept.popitem()[1].unpark(0)


def _prefills(engine: EngineLog, pending: PendingStep) -> list[Prefill]:
    by_request: dict[int, Prefill] = {}
    for request, (_, position, tokens, _), _, recomputes in pending.chunks:
        # A single token, as on a decode node or after a full cache hit, is decoding.
        if tokens > 1:
            usage = request.usage
            prefill = by_request.get(id(usage))
            if prefill is None:
                prefill = by_request[id(usage)] = Prefill(usage, usage.state)
            prefill.sequences += 1
            prefill.tokens += tokens
            prefill.attention += engine.history.holders.attention(position, tokens)
            prefill.recomputes |= recomputes
    return list(by_request.values())
