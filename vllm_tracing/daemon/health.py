"""What the export process counts and says about itself."""

import os
import threading
from typing import Any

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp.exporter import Exporter
from vllm_tracing.daemon.intake import Intake, Sender
from vllm_tracing.daemon.journeys.journey import SECOND
from vllm_tracing.daemon.journeys.table import MAX_CHILDREN, MAX_OPEN, JourneyTable
from vllm_tracing.daemon.part import Part
from vllm_tracing.daemon.publisher import Publisher
from vllm_tracing.schema import names, settings
from vllm_tracing.schema.records import Health, Record
from vllm_tracing.transport.commands import SendSnapshot

_RECONCILE_EVERY = 30 * SECOND
# Longer than an exit with nothing left to deliver takes.
_NOTICE_AFTER = 2.5


class Losses(Part):
    """Counts dropped records and caught faults, for the metrics, the log and `status`."""

    def __init__(
        self, exporter: Exporter, table: JourneyTable, intake: Intake, publisher: Publisher
    ) -> None:
        self.records_dropped = 0
        self._exporter, self._table, self._intake = exporter, table, intake
        self._publisher = publisher
        self._senders_failures = self._own_failures = self._next_count = 0
        self._abandoned = self._unfollowed = 0

    def total(self) -> int:
        """Grows with every loss of a record, a span or a trace."""
        sinks = self._exporter.health()["sinks"]
        dropped_spans: int = sum(sink["dropped"] for sink in sinks)
        return self.records_dropped + self._publisher.shed + dropped_spans

    def on_arrival(self, sender: Sender, record: Record | None) -> None:
        if not isinstance(record, Health):
            return
        self._senders_failures += record.guard_failures
        self._exporter.metrics.add(names.GUARD_FAILURES, (), record.guard_failures)
        self._dropped(record.dropped)
        self._publisher.shed += record.shed
        if record.unconfirmed:
            self.records_dropped += record.unconfirmed  # Each one's end record.
            self._exporter.metrics.add(names.RECORDS_DROPPED, (), record.unconfirmed)
            guard.log.warning(
                f"Up to {record.unconfirmed} traces of finished requests were dropped with the "
                "previous export process."
            )

    def on_sender_gone(self, sender: Sender) -> None:
        self._count_unreadable(sender)

    def tick(self, now: int) -> None:
        if now >= self._next_count:
            self._next_count = now + SECOND // 4
            self.count()

    def finish(self) -> None:
        self.count()
        self._exporter.metrics.set(names.UP, (), 0)
        if self.records_dropped:
            guard.log.info(f"{self.records_dropped} records dropped in all.")

    def count(self) -> None:
        metrics, failures = self._exporter.metrics, guard.failures.total()
        metrics.set(names.OPEN_JOURNEYS, (), len(self._table.open))
        metrics.set(names.UP, (), not self._intake.is_exiting)
        metrics.add(names.GUARD_FAILURES, (), failures - self._own_failures)
        self._own_failures = failures
        self._dropped(self._table.abandoned - self._abandoned)
        self._abandoned = self._table.abandoned
        if self._table.unfollowed > self._unfollowed:
            self._unfollowed = self._table.unfollowed
            guard.warn(
                "too many",
                f"Over {MAX_OPEN:,} requests are in flight, or {MAX_CHILDREN:,} in one call: "
                f"{self._unfollowed} so far get partial traces.",
            )
        for sender in self._intake.senders.values():
            self._count_unreadable(sender)

    def status(self) -> dict[str, Any]:
        return {
            "records_dropped": self.records_dropped,
            "requests_past_limit": self._table.unfollowed,
            "guard_failures": self._senders_failures + guard.failures.total(),
        }

    def _count_unreadable(self, sender: Sender) -> None:
        self._dropped(sender.decoder.unreadable)
        sender.decoder.unreadable = 0

    def _dropped(self, count: int) -> None:
        if count:
            self.records_dropped += count
            self._exporter.metrics.add(names.RECORDS_DROPPED, (), count)
            cause = f" The spool is full ({settings.SPOOL_SIZE.variable})." * self._intake.refusing
            guard.warn(
                "dropped",
                f"{self.records_dropped} records dropped so far; some traces are partial.{cause}",
            )


class Reconciler(Part):
    """Asks for snapshots, by which the join finds requests whose end it will never get."""

    def __init__(self, table: JourneyTable, intake: Intake) -> None:
        self._table, self._intake = table, intake
        self._due = intake.clock + _RECONCILE_EVERY

    def on_arrival(self, sender: Sender, record: Record | None) -> None:
        if record is None and not sender.leaving:
            # If a core has died, only the API side still knows how far its requests had come.
            self._intake.broadcast(SendSnapshot())
        elif isinstance(record, Health) and record.dropped:
            self._due = min(self._due, self._intake.last_arrival + SECOND)

    def tick(self, now: int) -> None:
        if now >= self._due:
            self._due = now + _RECONCILE_EVERY
            if self._table.open:
                self._intake.broadcast(SendSnapshot())


class ExitNotice(Part):
    """Explains an exit that takes a while. A timer does it, as the last deliveries block."""

    def __init__(self, intake: Intake) -> None:
        self._intake = intake
        self._timer: threading.Timer | None = None

    def tick(self, now: int) -> None:
        if self._intake.is_exiting and self._timer is None:
            self._timer = threading.Timer(_NOTICE_AFTER, self._say)
            self._timer.daemon = True
            self._timer.start()
        elif not self._intake.is_exiting and self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _say(self) -> None:
        guard.log.info(
            f"vLLM is exiting, and traces are still on their way. Process {os.getpid()} goes on "
            "delivering them while a destination takes them. Ctrl-C ends vLLM's wait for that."
        )
