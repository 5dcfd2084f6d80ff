"""What one vLLM process has reported of its schedulers."""

from collections import defaultdict
from collections.abc import Callable

from vllm_tracing.daemon.causes.finished_step import Prefill
from vllm_tracing.daemon.causes.slow_steps import CpuProbe, Evidence, Stall
from vllm_tracing.daemon.causes.step_timing import UNTRACED
from vllm_tracing.daemon.causes.usage import KEPT, RequestUsage
from vllm_tracing.daemon.journeys.core import CoreRequest
from vllm_tracing.daemon.journeys.engine import EngineLog, PendingStep, StepSummary
from vllm_tracing.daemon.journeys.event_loop import LoopLog
from vllm_tracing.schema.records import (
    CACHE_RESET,
    ApiInfo,
    Blocked,
    FirstTokens,
    Interval,
    Kept,
    LoadFailed,
    Loading,
    Plan,
    Preempted,
    Snapshot,
    StepDone,
    Turn,
    WorkerMarks,
)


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
        self.last_ended: tuple[int, RequestUsage] | None = None  # With its serial.
        self.loop = LoopLog()
        self.frontend: ApiInfo | None = None
        self.snapshot: Snapshot | None = None
        self.suspected: set[str] = set()  # Missing from the last snapshot.
        self.losses = 0  # How often it has reported lost records.

    def request(self, serial: int) -> CoreRequest | None:
        found = self.core_requests.get(serial)
        if isinstance(found, str):
            self.unpack(found)
            found = self.core_requests.get(serial)
        return None if isinstance(found, str) else found

    def planned(self, plan: Plan) -> None:
        engine = self.engines[plan.engine]
        pending = engine.plan(plan)
        if pending is None:
            return
        for chunk in plan.chunks:
            if (request := self.request(chunk[0])) is not None:
                recomputes = request.chunk_planned(chunk, (plan.step, plan.time))
                pending.chunks.append((request, chunk, request.preemptions, recomputes))
        if len(pending.chunks) < len(plan.chunks) or (plan.running or 0) > engine.running:
            pending.hidden_work = UNTRACED

    def step_done(self, record: StepDone) -> StepSummary | None:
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

    def first_tokens(self, record: FirstTokens) -> None:
        for serial, count in record.counts:
            if request := self.request(serial):
                request.got_first_token(record.at, count)

    def preempted(self, record: Preempted) -> None:
        if request := self.request(record.serial):
            request.preempted(record)

    def blocked(self, record: Blocked) -> None:
        if request := self.request(record.serial):
            request.block(record.reason, record.time)

    def loading(self, record: Loading) -> None:
        if request := self.request(record.serial):
            request.began_to_load(record.tokens, record.time)

    def load_failed(self, record: LoadFailed) -> None:
        if request := self.request(record.serial):
            request.load_has_failed = True

    def kept(self, record: Kept) -> None:
        engine = self.engines[record.engine]
        if (allocation := engine.kept.pop(record.serial, None)) is not None:
            engine.unpark(allocation, record.time)
        if record.tokens and self.last_ended and self.last_ended[0] == record.serial:
            usage = self.last_ended[1]
            engine.kept[record.serial] = engine.park(usage, record.time, record.tokens, KEPT)

    def turned(self, record: Turn) -> None:
        if request := self.request(record.serial):
            request.turned(record)

    def measured(self, record: Interval) -> None:
        if record.name == CACHE_RESET:
            for engine in self.engines.values():
                engine.cache_resets += 1
        else:
            cause, more = f"slow_step_{record.name}", record.attributes or {}
            self.evidence.add(Stall(cause, record.start, record.end, self.rank, **more))

    def worker_passed(self, record: WorkerMarks) -> None:
        if self.rank is not None:
            self.evidence.passed(self.rank, record.latest, record.times)

    def lost_records(self) -> None:
        self.losses += 1
        for engine in self.engines.values():
            engine.losses += 1
            while engine.kept:  # The record of their release may be among the lost.
                engine.unpark(engine.kept.popitem()[1], 0)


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
