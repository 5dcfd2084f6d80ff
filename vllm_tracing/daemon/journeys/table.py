"""Joins the records of all of a server's processes into journeys.

The sockets are not ordered against each other, either side may be missing, and a record may
come twice. Time is an argument: nothing here reads a clock.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from itertools import takewhile

from msgspec.structs import replace

from vllm_tracing.daemon.causes.prefixes import Prefixes
from vllm_tracing.daemon.causes.step_timing import StepTiming
from vllm_tracing.daemon.journeys.core import CoreRequest
from vllm_tracing.daemon.journeys.engine import EngineLog, StepSummary
from vllm_tracing.daemon.journeys.journey import DIED, FRONTEND_GRACE, SECOND, SHORT_GRACE, Journey
from vllm_tracing.daemon.journeys.open_journeys import CompletedSpans, OpenJourneys
from vllm_tracing.daemon.journeys.source import Source, handlers_of
from vllm_tracing.schema import records as r
from vllm_tracing.schema import settings
from vllm_tracing.schema.endings import Ending
from vllm_tracing.schema.steps import ranks_in_lock_step

# Past these, start records are ignored, and end records alone give partial traces.
MAX_OPEN = 250_000
MAX_CHILDREN = 25_000  # Of one journey.
# For a connector to free a journey's blocks, if after its usual grace the queue waits for blocks.
KEPT_GRACE = 60 * SECOND


class JourneyTable:
    """A method with a parameter `record` handles that type of record. `Source` has the others."""

    def __init__(
        self,
        origin: str,
        on_journey: Callable[[Journey], None],
        on_step: Callable[[EngineLog, StepSummary], None],
        on_timed: Callable[[EngineLog, StepTiming], None] | None = None,
    ) -> None:
        """`on_step` is called when a step ends, and `on_timed` up to some seconds later."""
        self.open = OpenJourneys()
        # Since when and until when each ended journey waits for more records. The oldest first.
        self.settling: OrderedDict[str, tuple[int, int]] = OrderedDict()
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

    def feed(self, source: Source, any_record: r.Record, now: int) -> None:
        self._now = now
        if handle := _HANDLERS.get(type(any_record)):
            handle(self, source, any_record)
        else:
            source.feed(any_record)
        if self.open.is_crowded:
            self.open.trim()

    def tick(self, now: int, *, hurry_before: int = 0) -> None:
        """Completes those whose grace is over, and those that ended before `hurry_before`."""
        self._now = now
        for engine in self.engines:
            engine.history.flush_if_due(now)
        for source, died in list(self._lost_a_core.items()):
            if now - died >= FRONTEND_GRACE:
                self._close_orphans(source, self._lost_a_core.pop(source))
        latest = max(now - SHORT_GRACE, hurry_before)  # No grace is shorter.
        old = takewhile(lambda item: item[1][0] <= latest, self.settling.items())
        due = [(until, key) for key, (since, until) in old if until <= now or since < hurry_before]
        for _, key in sorted(due):
            if journey := self.open.get(key):
                since, _ = self.settling[key]
                if hurry_before <= since and now < since + KEPT_GRACE and journey.keeps_others_out:
                    self.settling[key] = since, since + KEPT_GRACE
                else:
                    self._complete(journey)

    def source_gone(self, source: Source, now: int, *, on_purpose: bool = False) -> None:
        self._now = now
        ending, error = (Ending.SHUTDOWN, None) if on_purpose else (Ending.ENGINE_ERROR, DIED)
        if source.core_requests and not on_purpose:
            self._crashed_at = now
        for engine in source.engines.values():
            self._retire(engine)
        for core in self._core_requests(source):
            core.cut_off(now, Ending.SHUTDOWN if on_purpose else Ending.ERROR, error)
            self._left_its_core(core, died_at=None if on_purpose else now)
        self._lost_a_core.pop(source, None)
        for journey in self.open.of_source(source):
            journey.end_api_side(now, ending, error, {})
            self._review(journey)

    def _core_requests(self, source: Source) -> Iterator[CoreRequest]:
        for core in filter(None, map(source.request, list(source.core_requests))):
            yield core
            self.open.trim()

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
        journey = self.open.get(request := join_key[r.REQUEST_SPAN_ID])
        if journey is not None and join_key in journey.children and not journey.remote_cores:
            return journey
        if (core := join_key[r.CORE_SPAN_ID]) in self._completed:
            return None
        foreign = join_key[r.ORIGIN] != self._origin
        if not foreign and (journey or request not in self._completed) and not self.open.get(core):
            journey = journey or self._journey(request, began, must=must)
            if journey is None or must or len(journey.children) < MAX_CHILDREN:
                return journey
            return journey if join_key in journey.children else None
        if journey := self._journey(core, began, must=must):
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
            engine.introduced_at = self._now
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
            self._attach(journey, source)
            journey.call = record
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
            if record.stand_in and self._has_api_side:
                # Its join key did not get through, and the API side has an llm_request for it.
                journey.only_cores = journey.foreign = True
            elif record.stand_in:
                journey.stand_in(record.stand_in, source.engines[record.engine])
            journey.queued(record, source.engines[record.engine])
            self._review(journey)
        elif not must and record.join_key[r.CORE_SPAN_ID] not in self._completed:
            self.unfollowed += 1

    def _prefix_known(self, source: Source, record: r.Prefix) -> None:
        if core := source.request(record.serial):
            core.prefix_known(record, self._prefixes)

    def _kept(self, source: Source, record: r.Kept) -> None:
        if released := source.engines[record.engine].kept.pop(record.serial, None):
            released.unpark(record.time)
            if journey := self.open.get(released.journey_key):
                self._review(journey)
        elif core := source.request(record.serial):
            core.kept_tokens = record.tokens

    def _core_ended(self, source: Source, record: r.CoreEnd) -> None:
        if (core := source.request(record.start.serial)) is None:
            self._queued(source, record.start, must=True)
            if core := source.request(record.start.serial):
                core.partial = True
        if record.error_type:
            self._crashed_at = record.at[1]
        if step := source.engines[record.start.engine].last_step:
            step.finished += 1
        if core is not None:
            core.ended(record)
            self._left_its_core(core)

    def _left_its_core(self, core: CoreRequest, died_at: int | None = None) -> None:
        if journey := self.open.get(core.journey_key):
            if died_at is not None and journey.source is not None:
                self._lost_a_core.setdefault(journey.source, died_at)
            journey.core_ended(core)
            self._review(journey)

    def _step_done(self, source: Source, record: r.StepDone) -> None:
        if summary := source.step_done(record):
            self._on_step(source.engines[record.engine], summary)

    def _stopping(self, source: Source, record: r.Stopping) -> None:
        if record.leaving:
            self.source_gone(source, max(record.time, 0), on_purpose=True)
        elif self._crashed_at is None or not 0 < record.time - self._crashed_at < 5 * SECOND:
            self._stops.append(record.time)  # Otherwise it is the clean-up after a crash.

    def _reconcile(self, source: Source, record: r.Snapshot) -> None:
        """Forgets what the process no longer holds: an end record was lost, or an engine freed."""
        source.snapshot = record
        if not record.complete:
            return
        held, before = {key for key, _ in record.rows}, record.time - SECOND
        # Missing once may be a race with its end record, so it must be missing twice.
        previous, source.suspected = source.suspected, set()
        for core in self._core_requests(source):
            if core.queued.time < before and (join_key := core.queued.join_key) not in held:
                source.suspected.add(join_key)
                if join_key in previous:
                    core.partial = True
                    core.cut_off(core.milestones[-1].time, None, None)
                    self._left_its_core(core)
        for journey in self.open.of_source(source):
            start = journey.call or journey.first
            keys = {*journey.children, journey.call.request_key if journey.call else ""}
            is_running = start and start.time < before and journey.key not in self.settling
            if is_running and held.isdisjoint(keys):
                source.suspected.add(journey.key)
                if journey.key in previous:
                    self.abandoned += 1
                    self._forget(journey)
                    journey.close()

    def _review(self, journey: Journey) -> None:
        if (grace := journey.grace()) == 0:
            self._complete(journey)
        elif grace is not None:
            since, _ = self.settling.get(journey.key, (self._now, None))
            self.settling[journey.key] = since, since + grace
        elif journey.key in self.settling:
            del self.settling[journey.key]

    def _forget(self, journey: Journey) -> None:
        self.open.remove(journey)
        waited = self.settling.pop(journey.key, None) is not None and journey.grace() != 0
        span_ids = [journey.key] if journey.call or journey.first or journey.only_cores else []
        for join_key, child in journey.children.items():
            span_ids.append(join_key[r.CORE_SPAN_ID])
            if child.core is not None and child.core.end is None:
                child.core.cut_off(child.api_end.time if child.api_end else self._now, None, None)
            if child.core and child.core.end and child.core.end.at[1] > journey.last_core_end:
                journey.last_core_end = child.core.end.at[1]
        if waited or journey.is_cut_short:
            began = max([child.start.time for child in journey.children.values()], default=0)
            self._completed.add_incomplete(span_ids, began)
        else:
            self._completed.add(span_ids)

    def _complete(self, journey: Journey) -> None:
        self._forget(journey)
        if journey.source is not None:
            journey.lost_records |= journey.source.losses != journey.losses_before
        if self._stops:
            journey.stopped = any(journey.was_ended_by(stop, self._now) for stop in self._stops)
        if journey.ended_cores < len(journey.children):
            began = min(child.start.time for child in journey.children.values())
            busy = [engine.in_step_since for engine in self.engines]
            busy += [since for died, since in self._died_in_step if died >= began]
            if busy and all(busy):
                journey.cores_in_step_since = max(filter(None, busy))
        self._on_journey(journey)


_HANDLERS = handlers_of(JourneyTable)
