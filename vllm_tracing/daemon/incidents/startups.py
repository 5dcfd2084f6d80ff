"""Puts together each engine's start from its own records and its launcher's."""

import weakref
from typing import Any

from msgspec import Struct

from vllm_tracing.daemon.engine_traces import wall_offset
from vllm_tracing.daemon.export.otlp.model import Span
from vllm_tracing.daemon.export.spans.timeline_spans import vllm_version
from vllm_tracing.daemon.export.spans.values import new_id, new_trace, span_of
from vllm_tracing.daemon.intake import Sender
from vllm_tracing.daemon.journeys.engine import EngineLog
from vllm_tracing.daemon.journeys.journey import DIED, SECOND
from vllm_tracing.daemon.part import Hub, Part
from vllm_tracing.schema import names
from vllm_tracing.schema.engine import Incident, Startup
from vllm_tracing.schema.records import Building, EngineInfo, Failure, Record, StartupStage

# The sockets are not ordered against each other, so another process's part may still come.
_GRACE = SECOND
# A core's failure also fails the process that waits for it, which is no second failed start.
_SAME_FAILURE = 60 * SECOND
_BEFORE_THE_CORE = ("imports", "configure")


class _Start(Struct):
    start: int
    end: int
    rank: int | None = None
    model: str | None = None
    settings: dict[str, Any] = {}
    stages: list[StartupStage] = []
    observed: bool = True
    error_type: str | None = None
    stack: str | None = None

    def add(self, stage: StartupStage) -> None:
        """A stage's end takes the place of its beginning."""
        self.stages = [s for s in self.stages if (s.name, s.start) != (stage.name, stage.start)]
        self.stages.append(stage)
        self.end = max(self.end, stage.end or stage.start)

    @property
    def failed_stage(self) -> str | None:
        """The innermost stage of those that the failure ended."""
        if self.error_type is None:
            return None
        went_on_at = max((s.start for s in self.stages if s.end and not s.error_type), default=0)
        broken = [s for s in self.stages if not s.end or (s.error_type and s.end > went_on_at)]
        return max(broken, key=lambda stage: stage.start).name if broken else None


def _spans_of(startup: _Start, wall: int) -> list[Span]:
    stages = sorted(startup.stages, key=lambda stage: (stage.start, -(stage.end or startup.end)))
    start = min(startup.start, stages[0].start) if stages else startup.start
    written = Startup(
        *new_trace(),
        start_ns=start + wall,
        end_ns=startup.end + wall,
        engine=startup.rank,
        error_type=startup.error_type,
        version=vllm_version(),
        config={"model": startup.model, **startup.settings},
        failed_stage=startup.failed_stage,
        stack=startup.stack,
        observed=startup.observed,
    )
    root = span_of(written, failed=bool(startup.error_type))
    spans, enclosing = [root], [root]
    for stage in stages:
        times = stage.start + wall, (stage.end or startup.end) + wall
        while len(enclosing) > 1 and enclosing[-1].end_ns < times[1]:
            enclosing.pop()
        error_type = stage.error_type if stage.end else startup.error_type
        ids = root.trace_id, new_id(), enclosing[-1].span_id
        part = Incident(*ids, *times, error_type=error_type)
        spans.append(span_of(part, names.STAGE_SPAN_PREFIX + stage.name, failed=bool(error_type)))
        enclosing.append(spans[-1])
    return spans


class Startups(Part):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._building: dict[Sender, _Start] = {}
        self._ended: list[tuple[int, _Start]] = []  # Each with when it is due.
        self._before_the_core: dict[str, StartupStage] = {}
        self._has_started: set[int | None] = set()  # Ranks.
        self._known: weakref.WeakSet[EngineLog] = weakref.WeakSet()
        self._core_failed_at: int | None = None

    def on_record(self, sender: Sender, record: Record) -> None:
        if isinstance(record, Building):
            time = record.time
            startup = _Start(time, time, record.rank, record.model, record.settings)
            self._building[sender] = startup
            # With a slow export process, the scheduler's introduction overtakes its start.
            for due, other in list(self._ended):
                if not other.observed and other.rank == record.rank:
                    self._ended.remove((due, other))
                    self._known -= sender.source.engines.values()
        elif isinstance(record, EngineInfo):
            self._introduced(sender, record)
        elif isinstance(record, Failure) and record.in_startup:
            self._failed(sender, record)
        elif isinstance(record, StartupStage) and record.name in _BEFORE_THE_CORE:
            # Each of several API servers goes through these again.
            earlier = self._before_the_core.get(record.name)
            if earlier is None or record.error_type or record.start < earlier.start:
                self._before_the_core[record.name] = record
        elif isinstance(record, StartupStage) and sender in self._building:
            self._building[sender].add(record)

    def on_sender_gone(self, sender: Sender) -> None:
        if (startup := self._building.pop(sender, None)) is not None:
            self._core_failed_at = startup.end = max(self.intake.clock, startup.end)
            startup.error_type = DIED
            self._end(startup)

    def tick(self, now: int) -> None:
        while self._ended and self._ended[0][0] <= self.intake.clock:
            self._publish(self._ended.pop(0)[1])

    def finish(self) -> None:
        while self._ended:
            self._publish(self._ended.pop(0)[1])

    def _introduced(self, sender: Sender, about: EngineInfo) -> None:
        engine, now = sender.source.engines[about.engine], self.intake.clock
        if engine not in self._known:
            self._known.add(engine)
            startup = self._building.pop(sender, None) or _Start(now, now, observed=False)
            startup.rank, startup.model = about.rank, about.model
            startup.settings = about.settings or {}
            self._end(startup)

    def _failed(self, sender: Sender, failure: Failure) -> None:
        startup = self._building.pop(sender, None)
        if startup is not None:
            self._core_failed_at = failure.time
        else:
            startup = _Start(failure.time, failure.time)
        startup.end, startup.error_type = failure.time, failure.error_type
        startup.stack = failure.stack
        self._end(startup)

    def _end(self, startup: _Start) -> None:
        self._ended.append((self.intake.clock + _GRACE, startup))

    def _publish(self, startup: _Start) -> None:
        failed_at = self._core_failed_at
        if startup.error_type and not startup.settings and failed_at is not None:
            if abs(startup.end - failed_at) < _SAME_FAILURE:
                return
        if startup.observed:
            self._add_earlier_stages(startup)
        self.traces.publish(
            _spans_of(startup, wall_offset()),
            # The back end has the settings from the export process before this one.
            file_only=not startup.observed,
            repeat_as=None if startup.error_type else f"{names.STARTUP_SPAN} {startup.rank}",
        )

    def _add_earlier_stages(self, startup: _Start) -> None:
        """They belong to the first engine of each rank, not to one that is built hours later."""
        earlier = [stage for stage in self._before_the_core.values() if stage.end]
        if any(stage.error_type for stage in earlier):
            if startup.settings:
                return
            self._before_the_core.clear()
        elif startup.rank in self._has_started or (self._has_started and not startup.settings):
            return
        if startup.settings:
            self._has_started.add(startup.rank)
        earlier = [stage for stage in earlier if (stage.end or 0) <= startup.start]
        if earlier and not any(stage.error_type for stage in earlier):
            launched = max(stage.end or 0 for stage in earlier)
            error_type = None if startup.settings else startup.error_type
            earlier.append(StartupStage("launch", launched, startup.start, error_type))
        startup.stages += earlier
