"""Joins the records of all of a server's processes into journeys.

The sockets are not ordered against each other, either side may be missing, and a record may
come twice. Time is an argument: nothing here reads a clock.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from vllm_tracing.daemon.causes.prefixes import Prefixes
from vllm_tracing.daemon.causes.step_timing import StepTiming
from vllm_tracing.daemon.journeys.completed import CompletedSpans
from vllm_tracing.daemon.journeys.core import CoreRequest
from vllm_tracing.daemon.journeys.engine import EngineLog, StepSummary
from vllm_tracing.daemon.journeys.journey import (
    DIED,
    FRONTEND_GRACE,
    KEPT_GRACE,
    SECOND,
    SHORT_GRACE,
    Journey,
)
from vllm_tracing.daemon.journeys.open_journeys import OpenJourneys
from vllm_tracing.daemon.journeys.settling import Settling
from vllm_tracing.daemon.journeys.source import OF_ONE_REQUEST, Source
from vllm_tracing.daemon.journeys.stand_in import api_end_of, handoff_on
from vllm_tracing.schema import records as r
from vllm_tracing.schema import settings
from vllm_tracing.schema.endings import Ending
from vllm_tracing.schema.steps import ranks_in_lock_step

# Past these, start records are ignored, and end records alone give partial traces.
MAX_OPEN = 250_000
MAX_CHILDREN = 25_000  # Of one journey.


class JourneyTable:
    def __init__(
        self,
        origin: str,
        on_journey: Callable[[Journey], None],
        on_step: Callable[[EngineLog, StepSummary], None],
        on_timed: Callable[[EngineLog, StepTiming], None] | None = None,
    ) -> None:
        """`on_step` is called when a step ends, and `on_timed` up to some seconds later."""
        self.open = OpenJourneys()
        self.settling = Settling()
        self.engines: list[EngineLog] = []  # Those that still run.
        self.abandoned = 0  # Requests that get no trace.
        self.unfollowed = 0  # Engine requests that came past the limits.
        self._origin, self._on_journey = origin, on_journey
        self._on_step, self._on_timed = on_step, on_timed
        self._completed = CompletedSpans()
        self._prefixes = [Prefixes(by_tenant=not settings.names_culprits())]
        if settings.shields_tenants():
            self._prefixes.append(Prefixes(by_tenant=True))
        self._stops: deque[int] = deque(maxlen=16)
        self._crashed_at: int | None = None
        self._lost_a_core: dict[Source, int] = {}  # API processes, until their orphans are closed.
        # When an engine died, and since when it had been in a step.
        self._died_in_step: deque[tuple[int, int]] = deque(maxlen=16)
        self._has_api_side = False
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
            r.ApiInfo: self._api_introduced,
            r.EngineInfo: self._engine_introduced,
            r.EngineGone: self._engine_gone,
            r.Prefix: self._prefix_known,
            r.Plan: Source.planned,
            r.FirstTokens: Source.first_tokens,
            r.Kept: self._kept,
            r.Interval: Source.measured,
            r.WorkerMarks: Source.worker_passed,
            r.LoopBlocked: lambda source, record: source.loop.add(record),
            r.RendererJob: lambda source, record: source.loop.add_job(record),
            r.Blocker: lambda source, record: source.loop.name(record),
            **dict.fromkeys(OF_ONE_REQUEST, Source.pass_on),
        }

    def feed(self, source: Source, record: r.Record, now: int) -> None:
        self._now = now
        self._handlers[type(record)](source, record)
        if self.open.is_crowded:
            self.open.trim()

    def tick(self, now: int, *, hurry_before: int = 0) -> None:
        """Completes those whose grace is over, and those that ended before `hurry_before`."""
        self._now = now
        for engine in self.engines:
            engine.history.flush_if_due(now)
        for source, died in list(self._lost_a_core.items()):
            if now - died >= FRONTEND_GRACE:
                del self._lost_a_core[source]
                self._close_orphans(source, died)
        for key in self.settling.due(now, hurry_before):
            since, _ = self.settling[key]
            if (journey := self.open.get(key)) is None:
                del self.settling[key]
            elif hurry_before <= since and now < since + KEPT_GRACE and journey.keeps_others_out:
                self.settling.wait(key, now, KEPT_GRACE)
            else:
                self._complete(journey)

    def source_gone(self, source: Source, now: int, *, on_purpose: bool = False) -> None:
        self._now = now
        ending, error = (Ending.SHUTDOWN, None) if on_purpose else (Ending.ENGINE_ERROR, DIED)
        if source.core_requests and not on_purpose:
            self._crashed_at = now
        for engine in source.engines.values():
            self._retire(engine)
        for serial in list(source.core_requests):
            if (core_request := source.request(serial)) is not None:
                core_request.cut_off(now, Ending.SHUTDOWN if on_purpose else Ending.ERROR, error)
                self._core_request_ended(core_request, died_at=None if on_purpose else now)
                self.open.trim()
        self._lost_a_core.pop(source, None)
        for journey in self.open.of_source(source):
            journey.end_api_side(now, ending, error, {})
            self._review(journey)

    def _close_orphans(self, source: Source, died: int) -> None:
        snapshot = source.snapshot
        tokens = dict(snapshot.rows) if snapshot and snapshot.time >= died else {}
        for journey in self.open.of_source(source):
            if journey.is_orphan(died):
                journey.is_cut_short = True
                journey.end_api_side(died, Ending.ENGINE_ERROR, DIED, tokens)
                self._review(journey)

    def _journey(self, key: str, began: int, *, must: bool) -> Journey | None:
        """`must` is for an end record, which opens a journey even past the limit."""
        journey = self.open.get(key)
        if journey is None and key not in self._completed and (must or len(self.open) < MAX_OPEN):
            if began <= self._completed.forgotten_until:
                self.abandoned += must
                return None
            self.open.add(journey := Journey(key))
        return journey

    def _journey_of(self, join_key: str, began: int, *, must: bool) -> Journey | None:
        request, core = join_key[r.REQUEST_SPAN_ID], join_key[r.CORE_SPAN_ID]
        journey = self.open.get(request)
        if journey is not None and join_key in journey.children and not journey.remote_cores:
            return journey
        if core in self._completed:
            return None
        foreign = join_key[r.ORIGIN] != self._origin
        if not foreign and (journey or request not in self._completed) and core not in self.open:
            journey = journey or self._journey(request, began, must=must)
            if journey is None or must or len(journey.children) < MAX_CHILDREN:
                return journey
            return journey if join_key in journey.children else None
        journey = self._journey(core, began, must=must)
        if journey is not None:
            journey.only_cores, journey.foreign = True, foreign
        return journey

    def _attach(self, journey: Journey, source: Source) -> None:
        if journey.source is None:
            self._has_api_side = True
            journey.source, journey.losses_before = source, source.losses
        if source.frontend is not None and source.frontend.remote_cores:
            journey.remote_cores = True

    def _api_introduced(self, source: Source, record: r.ApiInfo) -> None:
        source.frontend, self._has_api_side = record, True

    def _engine_introduced(self, source: Source, record: r.EngineInfo) -> None:
        engine = source.engines[record.engine]
        engine.introduce(record)
        engine.peers, engine.on_timed = self.engines, self._on_timed or engine.on_timed
        if engine not in self.engines:
            self.engines.append(engine)
            self._group_ranks()

    def _engine_gone(self, source: Source, record: r.EngineGone) -> None:
        if (engine := source.engines.pop(record.engine, None)) is not None:
            self._retire(engine)

    def _retire(self, engine: EngineLog) -> None:
        engine.history.flush()
        if engine in self.engines:
            self.engines.remove(engine)
            self._group_ranks()
            if since := engine.in_step_since:
                self._died_in_step.append((self._now, since))

    def _group_ranks(self) -> None:
        group = [e for e in self.engines if ranks_in_lock_step(e.history.settings) > 1]
        ranks = [engine.history for engine in group]
        for history in ranks:
            history.ranks = ranks
            peers = [engine for engine in group if engine.history is not history]
            history.timer.evidence.peers = {e.rank or 0: e.history.timer.evidence for e in peers}

    def _call_started(self, source: Source, record: r.CallStart) -> None:
        journey = self._journey(record.request_key[r.REQUEST_SPAN_ID], record.time, must=False)
        if journey is not None and journey.call_end is None:
            is_resent, journey.call = journey.call is not None, record
            if not is_resent:
                self._attach(journey, source)
                self._review(journey)

    def _call_ended(self, source: Source, record: r.CallEnd) -> None:
        start = record.start
        if journey := self._journey(start.request_key[r.REQUEST_SPAN_ID], start.time, must=True):
            self._attach(journey, source)
            journey.lost_records |= journey.call is None and start.route is not None
            journey.call_ended(record)
            self._review(journey)

    def _handed_off(self, source: Source, record: r.Handoff) -> None:
        if journey := self._journey_of(record.join_key, record.time, must=False):
            self._attach(journey, source)
            if journey.first is None and (call := journey.call) is not None:
                source.loop.attribute_wait(call.time, record.time, call.request_key)
                journey.call = replace(call, request_id=record.request_id, tenant=record.tenant)
            journey.handed_off(record)
            self._review(journey)

    def _api_ended(self, source: Source, record: r.ApiEnd) -> None:
        join_key, began = record.start.join_key, record.start.time
        journey = self._journey_of(join_key, began, must=True)
        # Its llm_core may have been exported alone, after waiting too long for this.
        if journey is None and join_key[r.CORE_SPAN_ID] in self._completed:
            if journey := self._journey(join_key[r.REQUEST_SPAN_ID], began, must=True):
                journey.remote_cores = True
        if journey is not None:
            self._attach(journey, source)
            journey.api_ended(record)
            self._review(journey)

    def _queued(self, source: Source, record: r.Queued, *, must: bool = False) -> None:
        if record.serial in source.core_requests:
            return
        source.unpack = self.open.get
        if journey := self._journey_of(record.join_key, record.time, must=must):
            engine = source.engines[record.engine]
            if record.stand_in and self._has_api_side:
                # Its join key did not get through, and the API side has an llm_request for it.
                journey.only_cores = journey.foreign = True
            elif record.stand_in:
                journey.has_stand_in = True
                journey.handed_off(handoff_on(engine, record.stand_in))
            journey.queued(record, engine)
            self._review(journey)
        elif not must and record.join_key[r.CORE_SPAN_ID] not in self._completed:
            self.unfollowed += 1

    def _prefix_known(self, source: Source, record: r.Prefix) -> None:
        if core_request := source.request(record.serial):
            core_request.prefix_known(record, self._prefixes)

    def _kept(self, source: Source, record: r.Kept) -> None:
        if released := source.engines[record.engine].kept.pop(record.serial, None):
            released.unpark(record.time)
            if journey := self._journey_with(released):
                self._review(journey)
        elif core_request := source.request(record.serial):
            core_request.kept_tokens = record.tokens

    def _core_ended(self, source: Source, record: r.CoreEnd) -> None:
        serial = record.start.serial
        core_request = source.request(serial)
        if core_request is None:
            self._queued(source, record.start, must=True)
            if (core_request := source.request(serial)) is not None:
                core_request.partial = True
        if record.error_type:
            self._crashed_at = record.at[1]
        if step := source.engines[record.start.engine].last_step:
            step.finished += 1
        if core_request is not None:
            core_request.ended(record)
            self._core_request_ended(core_request)

    def _journey_with(self, core_request: CoreRequest) -> Journey | None:
        join_key = core_request.queued.join_key
        for span_id in (join_key[r.REQUEST_SPAN_ID], join_key[r.CORE_SPAN_ID]):
            journey = self.open.get(span_id)
            child = journey.children.get(join_key) if journey else None
            if child is not None and child.core is core_request:
                return journey
        return None

    def _core_request_ended(self, core_request: CoreRequest, died_at: int | None = None) -> None:
        if (journey := self._journey_with(core_request)) is None:
            return
        if died_at is not None and journey.source is not None:
            self._lost_a_core.setdefault(journey.source, died_at)
        journey.ended_cores += 1
        if journey.has_stand_in:
            if handoff := journey.children[core_request.queued.join_key].handoff:
                journey.api_ended(api_end_of(handoff, core_request))
        self._review(journey)

    def _step_done(self, source: Source, record: r.StepDone) -> None:
        if summary := source.step_done(record):
            self._on_step(source.engines[record.engine], summary)

    def _stopping(self, source: Source, record: r.Stopping) -> None:
        if record.leaving:
            self.source_gone(source, max(record.time, 0), on_purpose=True)
        elif self._crashed_at is None or not 0 < record.time - self._crashed_at < 5 * SECOND:
            self._stops.append(record.time)  # Otherwise it is the clean-up after a crash.

    def _health(self, source: Source, record: r.Health) -> None:
        if record.dropped:
            source.lost_records()

    def _reconcile(self, source: Source, snapshot: r.Snapshot) -> None:
        """Forgets what the process no longer holds: an end record was lost, or an engine freed."""
        source.snapshot = snapshot
        if not snapshot.complete:
            return
        held, before = {key for key, _ in snapshot.rows}, snapshot.time - SECOND
        # Missing once may be a race with its end record, so it must be missing twice.
        previous, source.suspected = source.suspected, set()
        for core_request in map(source.request, list(source.core_requests)):
            if core_request is not None and core_request.queued.time < before:
                if (join_key := core_request.queued.join_key) not in held:
                    source.suspected.add(join_key)
                    if join_key in previous:
                        core_request.partial = True
                        core_request.cut_off(core_request.milestones[-1].time, None, None)
                        self._core_request_ended(core_request)
            self.open.trim()
        for journey in self.open.of_source(source):
            start = journey.call or journey.first
            keys = {*journey.children, journey.call.request_key if journey.call else ""}
            if start and start.time < before and journey.key not in self.settling:
                if held.isdisjoint(keys):
                    source.suspected.add(journey.key)
                    if journey.key in previous:
                        self.abandoned += 1
                        self._forget(journey)
                        journey.close()

    def _review(self, journey: Journey) -> None:
        grace = journey.grace()
        if grace == 0 and journey.call and journey.source is not None:
            # It blocked the event loop, and what that cost the others is not all counted yet.
            if journey.source.loop.blocking_by(journey.call.request_key):
                grace = SHORT_GRACE
        if grace is None:
            self.settling.pop(journey.key, None)
        elif grace == 0:
            self._complete(journey)
        else:
            self.settling.wait(journey.key, self._now, grace)

    def _forget(self, journey: Journey) -> None:
        self.open.remove(journey)
        waited = self.settling.pop(journey.key, None) is not None and journey.grace() != 0
        span_ids = [journey.key] if journey.call or journey.first or journey.only_cores else []
        began = 0
        for join_key, child in journey.children.items():
            span_ids.append(join_key[r.CORE_SPAN_ID])
            began = max(began, child.start.time)
            if child.core is not None and child.core.end is None:
                child.core.cut_off(child.api_end.time if child.api_end else self._now, None, None)
        if waited or journey.is_cut_short:
            self._completed.add_incomplete(span_ids, began)
        else:
            self._completed.add(span_ids)

    def _complete(self, journey: Journey) -> None:
        self._forget(journey)
        if journey.source is not None:
            journey.lost_records |= journey.source.losses != journey.losses_before
        if self._stops:
            journey.stopped = any(_ended_by(journey, stop, self._now) for stop in self._stops)
        if journey.ended_cores < len(journey.children):
            began = min(child.start.time for child in journey.children.values())
            busy = [engine.in_step_since for engine in self.engines]
            busy += [since for died, since in self._died_in_step if died >= began]
            if busy and all(busy):
                journey.cores_in_step_since = max(filter(None, busy))
        self._on_journey(journey)


def _ended_by(journey: Journey, stop: int, now: int) -> bool:
    """Another engine may be built in the process later, so a stop explains only its own time."""
    api_ends = [child.api_end.time for child in journey.children.values() if child.api_end]
    end = max(api_ends, default=journey.call_end.time if journey.call_end else now)
    began_in_time = journey.in_call or journey.first is None or journey.first.time <= stop
    return began_in_time and -SECOND <= end - stop <= 30 * SECOND
