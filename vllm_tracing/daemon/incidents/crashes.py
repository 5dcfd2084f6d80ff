"""Reports an engine that died, and marks each request that it ended with its part in that."""

import weakref
from collections import deque

from vllm_tracing import guard
from vllm_tracing.daemon.dumps import Dumps
from vllm_tracing.daemon.export.otlp.model import Span
from vllm_tracing.daemon.incidents import kernel
from vllm_tracing.daemon.incidents.crash_report import CrashReport
from vllm_tracing.daemon.intake import Sender
from vllm_tracing.daemon.journeys.engine import EngineLog
from vllm_tracing.daemon.journeys.journey import SECOND
from vllm_tracing.daemon.journeys.summary import Summary
from vllm_tracing.daemon.part import Hub, Part, Task
from vllm_tracing.schema import names
from vllm_tracing.schema.records import CoresEnding, EngineInfo, Failure, Record, Stopping

# A killed core's parent says a moment later what ended it.
_WAIT_FOR_THE_PARENT = SECOND
# Longer than the join waits for the API side of a dead core's requests.
_WAIT_FOR_REQUESTS = 8 * SECOND
# After a stop has been announced, a core that vanishes within this time was stopped.
_STOP_TAKES = 120 * SECOND
_REMEMBERED_FOR = 60 * SECOND


class Crashes(Part):
    period = 5 * SECOND

    def __init__(self, hub: Hub, dumps: Dumps) -> None:
        super().__init__(hub)
        self._dumps = dumps
        self._recent: list[CrashReport] = []
        self._stops: deque[int] = deque(maxlen=16)
        self._dismissed: deque[int | None] = deque(maxlen=1024)  # Process ids.
        self._exits: deque[tuple[int, int]] = deque(maxlen=1024)
        # Two readings, as the newer may already count the kill.
        self._memory_kills = deque([kernel.out_of_memory_kills()], maxlen=2)
        self._out_of_memory = weakref.WeakSet[Sender]()

    def on_arrival(self, sender: Sender, record: Record | None) -> None:
        if record is None:  # Judged now, as the join may come to it minutes later.
            before, after = self._memory_kills[0], kernel.out_of_memory_kills()
            if before is not None and (after or 0) > before:
                self._out_of_memory.add(sender)
        elif isinstance(record, CoresEnding):
            self._dismissed += record.alive
            self._exits += record.exits
        elif isinstance(record, Stopping):
            self._stops.append(record.time)
        elif isinstance(record, EngineInfo):
            # An alert on a counter's increase needs it to have been 0.
            self.metrics.add(names.CRASHES, (record.model,), 0)
            while sender.pid in self._dismissed:  # That was about an earlier engine.
                self._dismissed.remove(sender.pid)

    def on_record(self, sender: Sender, record: Record) -> None:
        if isinstance(record, Failure) and not record.in_startup and sender.engines:
            # A process can hold several engines. The one that ran last is the one that failed.
            engine = max(sender.engines, key=lambda e: e.last_plan.time if e.last_plan else 0)
            self._crashed(sender, engine, record)

    def on_sender_gone(self, sender: Sender) -> None:
        if sender.leaving or sender.pid in self._dismissed:
            return
        now = self.intake.clock
        for engine in sender.engines:
            since = max(engine.introduced_at, now - _STOP_TAKES)
            if not any(since <= stop <= now - SECOND // 10 for stop in self._stops):
                self._crashed(sender, engine, None)

    def tick(self, now: int) -> None:
        self._memory_kills.append(kernel.out_of_memory_kills())
        self._recent = [c for c in self._recent if self.intake.clock - c.time < _REMEMBERED_FOR]

    def mark(self, summary: Summary, spans: list[Span]) -> list[Span]:
        """A request's spans, with its part in the crash that ended it."""
        if self._recent:
            with guard.guarded("the marks of a crash"):
                crash = max(self._recent, key=lambda crash: crash.closeness(summary))
                return crash.mark(summary, spans, link=self.traces.enabled)
        return spans

    def _crashed(self, sender: Sender, engine: EngineLog, failure: Failure | None) -> None:
        if engine.has_crashed:
            return
        engine.has_crashed = True
        crash = CrashReport(engine, sender.pid or 0, failure, self.intake.clock)
        crash.facts.out_of_memory = failure is None and sender in self._out_of_memory
        self.metrics.add(names.CRASHES, (engine.about.model if engine.about else None,), 1)
        self._recent.append(crash)
        self.parts.tasks.append(self._report(crash))

    def _report(self, crash: CrashReport) -> Task:
        def exit_code() -> int | None:
            return dict(self._exits).get(crash.pid)

        def is_all_known() -> bool:
            return not self.table.open and all(each.facts.text for each in self._recent)

        yield from self.wait(_WAIT_FOR_THE_PARENT, until=lambda: crash.failure or exit_code())
        self.traces.publish([crash.complete(exit_code())])
        guard.log.error(crash.facts.text)
        self.traces.deliver_now()
        yield from self.wait(_WAIT_FOR_REQUESTS, until=is_all_known)
        yield  # At the end, the other crashes are reported meanwhile.
        self._dumps.save("crash")
