"""Reports an engine that died, and marks each request that it ended with its part in that."""

import weakref
from collections import deque

from vllm_tracing import guard
from vllm_tracing.daemon import kernel
from vllm_tracing.daemon.dumps import Dumps
from vllm_tracing.daemon.engine_traces import EngineTraces
from vllm_tracing.daemon.export.otlp.exporter import Exporter
from vllm_tracing.daemon.export.otlp.model import Span
from vllm_tracing.daemon.export.spans.crash_spans import ObservedCrash
from vllm_tracing.daemon.intake import Intake, Sender
from vllm_tracing.daemon.journeys.engine import EngineLog, StepSummary
from vllm_tracing.daemon.journeys.journey import SECOND
from vllm_tracing.daemon.journeys.summary import Summary
from vllm_tracing.daemon.journeys.table import JourneyTable
from vllm_tracing.daemon.part import Part
from vllm_tracing.daemon.publisher import wall_offset
from vllm_tracing.schema import names
from vllm_tracing.schema.records import CoresEnding, EngineInfo, Failure, Record, StepDone, Stopping

_STEPS_BEFORE = 16
# A killed core's parent says a moment later what ended it.
_WAIT_FOR_THE_PARENT = SECOND
# Longer than the join waits for the API side of a dead core's requests.
_WAIT_FOR_REQUESTS = 8 * SECOND
# After a stop has been announced, a core that vanishes within this time was stopped.
_STOP_TAKES = 120 * SECOND
_REMEMBERED_FOR = 60 * SECOND
_COUNT_KILLS_EVERY = 5 * SECOND


class _Watched:
    def __init__(self, since: int) -> None:
        self.since = since
        self.steps: deque[StepSummary] = deque(maxlen=_STEPS_BEFORE)
        self.has_crashed = False


class Crashes(Part):
    record_types = (EngineInfo, StepDone, Failure)

    def __init__(
        self,
        exporter: Exporter,
        traces: EngineTraces,
        dumps: Dumps,
        table: JourneyTable,
        intake: Intake,
    ) -> None:
        self._exporter, self._traces, self._dumps = exporter, traces, dumps
        self._table, self._intake = table, intake
        self._watched: weakref.WeakKeyDictionary[EngineLog, _Watched] = weakref.WeakKeyDictionary()
        self._recent: list[ObservedCrash] = []
        self._unreported: list[ObservedCrash] = []
        self._save_by: int | None = None
        self._stops: deque[int] = deque(maxlen=16)
        self._dismissed: deque[int | None] = deque(maxlen=1024)  # Process ids.
        self._exits: deque[tuple[int, int]] = deque(maxlen=1024)
        # Two readings, as the newer may already count the kill.
        self._memory_kills = deque([kernel.out_of_memory_kills()], maxlen=2)
        self._count_kills_at = 0

    def has_crashed(self, engine: EngineLog) -> bool:
        return engine in self._watched and self._watched[engine].has_crashed

    def on_arrival(self, sender: Sender, record: Record | None) -> None:
        if isinstance(record, CoresEnding):
            self._dismissed += record.alive
            self._exits += record.exits
        elif isinstance(record, Stopping):
            self._stops.append(record.time)
        elif isinstance(record, EngineInfo):
            while sender.pid in self._dismissed:  # That was about an earlier engine.
                self._dismissed.remove(sender.pid)

    def on_record(self, sender: Sender, record: EngineInfo | StepDone | Failure) -> None:
        if isinstance(record, Failure):
            engines = [e for e in sender.source.engines.values() if e in self._watched]
            # A process can hold several engines. The one that ran last is the one that failed.
            if engines and not record.in_startup:
                engine = max(engines, key=lambda e: e.last_plan.time if e.last_plan else 0)
                self._crashed(sender, engine, record)
            return
        engine = sender.source.engines[record.engine]
        if (watched := self._watched.get(engine)) is not None:
            step = engine.last_step
            if step is not None and not (watched.steps and watched.steps[-1] is step):
                watched.steps.append(step)
        elif isinstance(record, EngineInfo):
            self._watched[engine] = _Watched(self._intake.clock)
            # An alert on a counter's increase needs it to have been 0.
            self._exporter.metrics.add(names.CRASHES, (record.model,), 0)

    def on_sender_gone(self, sender: Sender) -> None:
        if sender.leaving or sender.pid in self._dismissed:
            return
        now = self._intake.clock
        for engine in sender.source.engines.values():
            if (watched := self._watched.get(engine)) is not None:
                since = max(watched.since, now - _STOP_TAKES)
                if not any(since <= stop <= now - SECOND // 10 for stop in self._stops):
                    self._crashed(sender, engine, None)

    def tick(self, now: int) -> None:
        clock = self._intake.clock
        if self._recent:
            self._report(before=clock - _WAIT_FOR_THE_PARENT)
            if self._save_by and not self._unreported:
                if clock >= self._save_by or not self._table.open:
                    self._save()
            self._recent = [crash for crash in self._recent if clock - crash.time < _REMEMBERED_FOR]
        if now >= self._count_kills_at:
            self._count_kills_at = now + _COUNT_KILLS_EVERY
            self._memory_kills.append(kernel.out_of_memory_kills())

    def finish(self) -> None:
        self._report(before=None)
        if self._save_by:
            self._save()

    def mark(self, summary: Summary, spans: list[Span]) -> list[Span]:
        """A request's spans, with its part in the crash that ended it."""
        if self._recent:
            with guard.guarded("the marks of a crash"):
                crash = max(self._recent, key=lambda crash: crash.closeness(summary))
                if crash.closeness(summary):
                    return crash.mark(summary, spans, link=self._traces.enabled)
        return spans

    def _crashed(self, sender: Sender, engine: EngineLog, failure: Failure | None) -> None:
        watched, now = self._watched[engine], self._intake.clock
        if watched.has_crashed:
            return
        watched.has_crashed = True
        crash = ObservedCrash(engine, sender.pid or 0, failure, now, list(watched.steps))
        if failure is None:
            before, after = self._memory_kills[0], kernel.out_of_memory_kills()
            crash.out_of_memory = before is not None and after is not None and after > before
        self._recent.append(crash)
        self._unreported.append(crash)
        self._save_by = self._save_by or now + _WAIT_FOR_REQUESTS
        self._exporter.metrics.add(names.CRASHES, (crash.model,), 1)

    def _report(self, before: int | None) -> None:
        for crash in list(self._unreported):
            crash.exit_code = dict(self._exits).get(crash.pid)
            if crash.failure or crash.exit_code or before is None or crash.time < before:
                self._unreported.remove(crash)
                guard.log.error(crash.text())
                self._traces.publish([crash.span(wall_offset())])
                self._traces.deliver_now()

    def _save(self) -> None:
        self._save_by = None
        self._dumps.save("crash")
