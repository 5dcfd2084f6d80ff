"""What one vLLM process has reported of its schedulers."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from inspect import isfunction
from typing import Any

from vllm_tracing.daemon.causes.finished_step import Prefill
from vllm_tracing.daemon.causes.slow_steps import CpuProbe, Evidence, Stall
from vllm_tracing.daemon.causes.step_timing import UNTRACED
from vllm_tracing.daemon.causes.usage import RequestUsage
from vllm_tracing.daemon.journeys.core import CoreRequest
from vllm_tracing.daemon.journeys.engine import EngineLog, PendingStep, StepSummary
from vllm_tracing.daemon.journeys.event_loop import LoopLog
from vllm_tracing.schema import records as r


def handlers_of(owner: type) -> dict[type, Callable[..., None]]:
    """Its methods that have a parameter `record`, by that parameter's type."""
    methods = [each for each in vars(owner).values() if isfunction(each)]
    return {kind: each for each in methods if (kind := each.__annotations__.get("record"))}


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
        self.losses = 0  # The records that it has reported as lost.

    def feed(self, any_record: Any) -> None:
        """To its own handler, its event loop's, or that of the engine request that it is about."""
        kind = type(any_record)
        if kind in _OF_SOURCE:
            _OF_SOURCE[kind](self, any_record)
        elif kind in _OF_LOOP:
            _OF_LOOP[kind](self.loop, any_record)
        elif kind in _OF_REQUEST and (request := self.request(any_record.serial)):
            _OF_REQUEST[kind](request, any_record)

    def request(self, serial: int) -> CoreRequest | None:
        found = self.core_requests.get(serial)
        if type(found) is str:
            self.unpack(found)
            found = self.core_requests[serial]
        return found if type(found) is CoreRequest else None

    def planned(self, record: r.Plan) -> None:
        engine, at = self.engines[record.engine], (record.step, record.time)
        if (pending := engine.plan(record)) is None:
            return
        for chunk in record.chunks:
            if (request := self.request(chunk.serial)) is not None:
                recomputes = request.chunk_planned(chunk, at)
                pending.chunks.append((request, chunk, request.preemptions, recomputes))
        if len(pending.chunks) < len(record.chunks) or (record.running or 0) > engine.running:
            pending.hidden_work = UNTRACED

    def step_done(self, done: r.StepDone) -> StepSummary | None:
        engine = self.engines[done.engine]
        if (pending := engine.take_step(done.step, done.time)) is None:
            return None
        left, joined = self._admitted(pending.plan.left), self._admitted(pending.plan.joined)
        for request in (*pending.leaving, *left, *joined):
            request.tokens.leave()
        lane = engine.step_done(pending, done.time, _prefills(engine, pending))
        for request in joined:
            request.tokens.join(lane, decoded=True)
        for request, chunk, preemptions, _ in pending.chunks:
            if request.end is None:
                request.chunk_done(chunk, lane, preemptions)
        return engine.last_step

    def _admitted(self, serials: Sequence[int]) -> list[CoreRequest]:
        return [request for request in map(self.request, serials) if request and request.scheduled]

    def first_tokens(self, record: r.FirstTokens) -> None:
        for serial, count in record.counts:
            if request := self.request(serial):
                request.got_first_token(record.at, count)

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

    def reported_losses(self, record: r.Health) -> None:
        self.losses += record.dropped
        for engine in self.engines.values() if record.dropped else ():
            engine.losses += 1
            while engine.kept:  # The record of their release may be among the lost.
                engine.kept.popitem()[1].unpark(0)


_OF_SOURCE, _OF_LOOP, _OF_REQUEST = map(handlers_of, (Source, LoopLog, CoreRequest))


def _prefills(engine: EngineLog, pending: PendingStep) -> list[Prefill]:
    by_request: dict[RequestUsage, Prefill] = {}
    for request, (_, position, tokens, _), _, recomputes in pending.chunks:
        # A single token, as on a decode node or after a full cache hit, is decoding.
        if tokens > 1:
            if (prefill := by_request.get(usage := request.usage)) is None:
                prefill = by_request[usage] = Prefill(usage, usage.state)
            prefill.sequences += 1
            prefill.tokens += tokens
            prefill.attention += engine.history.holders.attention(position, tokens)
            prefill.recomputes |= recomputes
    return list(by_request.values())
