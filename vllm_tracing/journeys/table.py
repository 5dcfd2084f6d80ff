"""Joins the records of all of a server's processes into journeys.

The sockets are not ordered against each other, either side may be missing, and a record may
come twice. Time is an argument: nothing here reads a clock.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from typing import Any

from vllm_tracing import records as r
from vllm_tracing.journeys.core import CoreRequest
from vllm_tracing.journeys.engine import EngineLog, StepSummary
from vllm_tracing.journeys.journey import DIED, FRONTEND_GRACE, SECOND, Journey
from vllm_tracing.journeys.orphans import orphans
from vllm_tracing.journeys.source import Source

# Past this, start records are ignored and end records tell their requests alone, as partial.
MAX_OPEN = 25_000
_REMEMBERED = 8192
_MAX_ENGINES = 64


class JourneyTable:
    def __init__(
        self,
        origin: str,
        on_journey: Callable[[Journey], None],
        on_step: Callable[[StepSummary], None],
    ) -> None:
        self.open: dict[str, Journey] = {}
        self.settling: dict[str, tuple[int, int]] = {}  # Since when, and until when.
        self.abandoned = 0
        self._origin, self._on_journey, self._on_step = origin, on_journey, on_step
        self._completed: OrderedDict[str, None] = OrderedDict()  # Span ids, newest last.
        self._stops: deque[int] = deque(maxlen=16)
        self._crashed_at: int | None = None
        self._core_died_at: int | None = None  # Until its orphans are closed.
        self._engines: deque[EngineLog] = deque(maxlen=_MAX_ENGINES)
        self._now = 0
        self._handlers: dict[type, Callable[[Source, Any], None]] = {
            r.CallStart: self._call_started,
            r.CallEnd: self._call_ended,
            r.Handoff: self._handed_off,
            r.ApiEnd: self._api_ended,
            r.Queued: self._queued,
            r.CoreEnd: self._core_ended,
            r.StepDone: self._step_done,
            r.Stopping: self._stopping,
            r.Snapshot: self._reconcile,
            r.Health: self._health,
            r.ApiInfo: self._introduced,
            r.EngineInfo: self._engine_introduced,
            r.Plan: Source.planned,
            r.FirstTokens: Source.first_tokens,
            r.Preempted: Source.preempted,
            r.Blocked: Source.blocked,
            r.Turn: Source.turned,
        }

    def feed(self, source: Source, record: r.Record, now: int) -> None:
        self._now = now
        self._handlers[type(record)](source, record)

    def tick(self, now: int, *, hurry_before: int = 0) -> None:
        """Tell those whose grace is over, and those that ended before `hurry_before`."""
        self._now = now
        if (died := self._core_died_at) is not None and now - died >= FRONTEND_GRACE:
            self._core_died_at = None
            for journey, tokens in orphans(self.open.values(), died):
                self._end_api_side(journey, died, "engine_error", DIED, tokens)
        for key, (since, until) in list(self.settling.items()):
            if until <= now or since < hurry_before:
                self._complete(self.open[key])

    def source_gone(self, source: Source, now: int, *, on_purpose: bool = False) -> None:
        self._now = now
        ending, error = ("shutdown", None) if on_purpose else ("engine_error", DIED)
        if source.core_requests and not on_purpose:
            self._crashed_at = self._core_died_at = now
        while source.core_requests:
            core_request = next(reversed(source.core_requests.values()))
            core_request.cut_off(now, "shutdown" if on_purpose else "error", error)
            self._core_request_ended(core_request)
        for journey in [j for j in self.open.values() if j.source is source]:
            self._end_api_side(journey, now, ending, error, {})

    def _end_api_side(
        self,
        journey: Journey,
        time: int,
        ending: str,
        error: str | None,
        tokens: Mapping[str, int | None],
    ) -> None:
        """In place of the end records that will never come."""
        for child in journey.children.values():
            if child.handoff and not child.api_end:
                known = (
                    None,
                    child.handoff.prompt_tokens,
                    tokens.get(child.join_key),
                    None,
                    None,
                )
                journey.api_ended(r.ApiEnd(child.handoff, time, ending, *known, error, None))
        if journey.call is not None:
            journey.call_ended(r.CallEnd(journey.call, time, None, ending, error))
        journey.core_only |= journey.call is None and journey.in_call
        self._review(journey)

    def _journey(self, key: str, *, must: bool) -> Journey | None:
        if (
            key not in self.open
            and key not in self._completed
            and (must or len(self.open) < MAX_OPEN)
        ):
            self.open[key] = Journey(key)
        return self.open.get(key)

    def _journey_of(self, join_key: str, *, must: bool) -> Journey | None:
        request, core = join_key[r.REQUEST_SPAN_ID], join_key[r.CORE_SPAN_ID]
        if core in self._completed:
            return None
        foreign = join_key[r.ORIGIN] != self._origin
        if not foreign and request not in self._completed and core not in self.open:
            return self._journey(request, must=must)
        journey = self._journey(core, must=must)
        if journey is not None:
            journey.core_only, journey.foreign = True, foreign
        return journey

    def _attach(self, journey: Journey, source: Source) -> None:
        journey.source = source
        journey.remote_cores |= source.frontend is not None and source.frontend.remote_cores

    def _introduced(self, source: Source, record: r.ApiInfo) -> None:
        source.frontend = record

    def _engine_introduced(self, source: Source, record: r.EngineInfo) -> None:
        engine = source.engines[record.engine]
        engine.about = record
        if engine not in self._engines:
            self._engines.append(engine)

    def _call_started(self, source: Source, record: r.CallStart) -> None:
        journey = self._journey(record.request_key[r.REQUEST_SPAN_ID], must=False)
        if journey is not None and journey.call_end is None:
            self._attach(journey, source)
            journey.call = record
            self._review(journey)

    def _call_ended(self, source: Source, record: r.CallEnd) -> None:
        if journey := self._journey(record.start.request_key[r.REQUEST_SPAN_ID], must=True):
            self._attach(journey, source)
            journey.lost_records |= journey.call is None and record.start.route is not None
            journey.call_ended(record)
            self._review(journey)

    def _handed_off(self, source: Source, record: r.Handoff) -> None:
        if journey := self._journey_of(record.join_key, must=False):
            self._attach(journey, source)
            journey.handed_off(record)
            self._review(journey)

    def _api_ended(self, source: Source, record: r.ApiEnd) -> None:
        join_key = record.start.join_key
        journey = self._journey_of(join_key, must=True)
        # Its llm_core may have been told alone, after waiting too long for this.
        if journey is None and (journey := self._journey(join_key[r.REQUEST_SPAN_ID], must=True)):
            journey.remote_cores = True
        if journey is not None:
            self._attach(journey, source)
            journey.api_ended(record)
            self._review(journey)

    def _queued(self, source: Source, record: r.Queued, *, must: bool = False) -> None:
        if record.serial in source.core_requests or (
            len(source.core_requests) >= MAX_OPEN and not must
        ):
            return
        if journey := self._journey_of(record.join_key, must=must):
            journey.queued(record, source.engines[record.engine])
            self._review(journey)

    def _core_ended(self, source: Source, record: r.CoreEnd) -> None:
        serial = record.start.serial
        if serial not in source.core_requests:
            self._queued(source, record.start, must=True)
            if serial in source.core_requests:
                source.core_requests[serial].partial = True
        if record.error_type:
            self._crashed_at = record.at[1]
        if step := source.engines[record.start.engine].last_step:
            step.finished += 1
        if core_request := source.core_requests.get(serial):
            core_request.ended(record)
            self._core_request_ended(core_request)

    def _core_request_ended(self, core_request: CoreRequest) -> None:
        join_key = core_request.queued.join_key
        journey = self.open.get(join_key[r.CORE_SPAN_ID]) or self.open.get(
            join_key[r.REQUEST_SPAN_ID]
        )
        if (
            journey is not None
            and join_key in journey.children
            and journey.children[join_key].core is core_request
        ):
            journey.ended_cores += 1
            self._review(journey)

    def _step_done(self, source: Source, record: r.StepDone) -> None:
        if summary := source.step_done(record):
            self._on_step(summary)

    def _stopping(self, source: Source, record: r.Stopping) -> None:
        if record.leaving:
            self.source_gone(source, max(record.time, 0), on_purpose=True)
        elif self._crashed_at is None or not 0 < record.time - self._crashed_at < 5 * SECOND:
            self._stops.append(record.time)  # Otherwise it is the clean-up after a crash.

    def _health(self, source: Source, record: r.Health) -> None:
        if record.dropped:
            source.lost_records()
            for journey in self.open.values():
                journey.lost_records |= journey.source is source

    def _reconcile(self, source: Source, snapshot: r.Snapshot) -> None:
        """Forget what the process no longer holds: its end record was lost, or its engine freed."""
        source.snapshot = snapshot
        if not snapshot.complete:
            return
        held, before = {join_key for join_key, _ in snapshot.rows}, snapshot.time - SECOND
        previous, source.suspected = source.suspected, set()
        for core_request in list(source.core_requests.values()):
            join_key = core_request.queued.join_key
            if (
                core_request.end is None
                and join_key not in held
                and core_request.queued.time < before
            ):
                source.suspected.add(join_key)
                if join_key in previous:  # Once may be a race with its end record.
                    core_request.partial = True
                    core_request.cut_off(core_request.milestones[-1].time, None, None)
                    self._core_request_ended(core_request)
        for journey in [j for j in self.open.values() if j.source is source]:
            start = journey.call or journey.first
            names = {*journey.children, journey.call.request_key if journey.call else ""}
            if start and start.time < before and journey.key not in self.settling:
                if held.isdisjoint(names):
                    source.suspected.add(journey.key)
                    if journey.key in previous:
                        self.abandoned += 1
                        self._forget(journey)

    def _review(self, journey: Journey) -> None:
        grace = journey.grace()
        if grace is None:
            self.settling.pop(journey.key, None)
        elif grace == 0:
            self._complete(journey)
        else:
            since = self.settling.get(journey.key, (self._now,))[0]
            self.settling[journey.key] = since, since + grace

    def _forget(self, journey: Journey) -> None:
        del self.open[journey.key]
        self.settling.pop(journey.key, None)
        if journey.call or journey.first or journey.core_only:
            self._completed[journey.key] = None
        for join_key, child in journey.children.items():
            self._completed[join_key[r.CORE_SPAN_ID]] = None
            if child.core is not None and child.core.end is None:
                child.core.cut_off(child.api_end.time if child.api_end else self._now, None, None)
        while len(self._completed) > _REMEMBERED:
            self._completed.popitem(last=False)

    def _complete(self, journey: Journey) -> None:
        self._forget(journey)
        if self._stops:
            journey.stopped = any(_ended_by(journey, stop, self._now) for stop in self._stops)
        if journey.ended_cores < len(journey.children):
            busy = [engine.in_step_since for engine in self._engines]
            if busy and all(busy):
                journey.cores_in_step_since = max(filter(None, busy))
        self._on_journey(journey)


def _ended_by(journey: Journey, stop: int, now: int) -> bool:
    """Another engine may be built in the process later, so a stop explains only its own time."""
    api_ends = [child.api_end.time for child in journey.children.values() if child.api_end]
    end = max(api_ends, default=journey.call_end.time if journey.call_end else now)
    began_in_time = journey.in_call or journey.first is None or journey.first.time <= stop
    return began_in_time and -SECOND <= end - stop <= 30 * SECOND
