"""Puts together each engine's start from its own records and its launcher's."""

import weakref

from vllm_tracing.daemon.engine_traces import EngineTraces
from vllm_tracing.daemon.export.spans.startup_spans import ObservedStartup, startup_spans
from vllm_tracing.daemon.intake import Intake, Sender
from vllm_tracing.daemon.journeys.engine import EngineLog
from vllm_tracing.daemon.journeys.journey import DIED, SECOND
from vllm_tracing.daemon.part import Part
from vllm_tracing.daemon.publisher import wall_offset
from vllm_tracing.schema import names
from vllm_tracing.schema.records import Building, EngineInfo, Failure, StartupStage

# The sockets are not ordered against each other, so another process's part may still come.
_GRACE = SECOND
# A core's failure also fails the process that waits for it, which is no second failed start.
_SAME_FAILURE = 60 * SECOND
_BEFORE_THE_CORE = ("imports", "configure")


class Startups(Part):
    record_types = (Building, StartupStage, Failure, EngineInfo)

    def __init__(self, traces: EngineTraces, intake: Intake) -> None:
        self._traces, self._intake = traces, intake
        self._building: dict[Sender, ObservedStartup] = {}
        self._ended: list[
            tuple[int, ObservedStartup]
        ] = []  # Each with the time at which it is due.
        self._before_the_core: dict[str, StartupStage] = {}
        self._has_started: set[int | None] = set()  # Ranks.
        self._known: weakref.WeakSet[EngineLog] = weakref.WeakSet()
        self._core_failed_at: int | None = None

    def on_record(
        self, sender: Sender, record: Building | StartupStage | Failure | EngineInfo
    ) -> None:
        if isinstance(record, Building):
            time = record.time
            startup = ObservedStartup(time, time, record.rank, record.model, record.settings)
            self._building[sender] = startup
            # With a slow export process, the scheduler's introduction overtakes its start.
            for due, other in list(self._ended):
                if not other.observed and other.rank == record.rank:
                    self._ended.remove((due, other))
                    self._known -= sender.source.engines.values()
        elif isinstance(record, EngineInfo):
            self._introduced(sender, record)
        elif isinstance(record, Failure):
            if record.in_startup:
                self._failed(sender, record)
        elif record.name in _BEFORE_THE_CORE:
            # Each of several API servers goes through these again.
            earlier = self._before_the_core.get(record.name)
            if earlier is None or record.error_type or record.start < earlier.start:
                self._before_the_core[record.name] = record
        elif sender in self._building:
            self._building[sender].add(record)

    def on_sender_gone(self, sender: Sender) -> None:
        if (startup := self._building.pop(sender, None)) is not None:
            self._core_failed_at = startup.end = max(self._intake.clock, startup.end)
            startup.error_type = DIED
            self._end(startup)

    def tick(self, now: int) -> None:
        while self._ended and self._ended[0][0] <= self._intake.clock:
            self._publish(self._ended.pop(0)[1])

    def finish(self) -> None:
        while self._ended:
            self._publish(self._ended.pop(0)[1])

    def _introduced(self, sender: Sender, about: EngineInfo) -> None:
        engine, now = sender.source.engines[about.engine], self._intake.clock
        if engine not in self._known:
            self._known.add(engine)
            startup = self._building.pop(sender, None) or ObservedStartup(now, now, observed=False)
            startup.rank, startup.model = about.rank, about.model
            startup.settings = about.settings or {}
            self._end(startup)

    def _failed(self, sender: Sender, failure: Failure) -> None:
        startup = self._building.pop(sender, None)
        if startup is not None:
            self._core_failed_at = failure.time
        else:
            startup = ObservedStartup(failure.time, failure.time)
        startup.end, startup.error_type = failure.time, failure.error_type
        startup.stack = failure.stack
        self._end(startup)

    def _end(self, startup: ObservedStartup) -> None:
        self._ended.append((self._intake.clock + _GRACE, startup))

    def _publish(self, startup: ObservedStartup) -> None:
        failed_at = self._core_failed_at
        if startup.error_type and not startup.settings and failed_at is not None:
            if abs(startup.end - failed_at) < _SAME_FAILURE:
                return
        if startup.observed:
            self._add_earlier_stages(startup)
        self._traces.publish(
            startup_spans(startup, wall_offset()),
            # The back end has the settings from the export process before this one.
            file_only=not startup.observed,
            repeat_as=None if startup.error_type else f"{names.STARTUP_SPAN} {startup.rank}",
        )

    def _add_earlier_stages(self, startup: ObservedStartup) -> None:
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
