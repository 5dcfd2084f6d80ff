"""What the export process counts and says about itself."""

from typing import Any

from vllm_tracing import guard
from vllm_tracing.daemon.intake import Sender
from vllm_tracing.daemon.journeys.journey import SECOND
from vllm_tracing.daemon.journeys.table import MAX_CHILDREN, MAX_OPEN
from vllm_tracing.daemon.part import Part
from vllm_tracing.schema import names, settings
from vllm_tracing.schema.records import Health, Record
from vllm_tracing.transport.commands import SendSnapshot


class Upkeep(Part):
    """Keeps the socket in place, and counts dropped records and caught faults."""

    _senders_failures = _own_failures = _unfollowed = 0

    def on_arrival(self, sender: Sender, record: Record | None) -> None:
        if not isinstance(record, Health):
            return
        self._senders_failures += record.guard_failures
        self.metrics.add(names.GUARD_FAILURES, (), record.guard_failures)
        self._dropped(record.dropped)
        self.missing.shed_requests += record.shed
        if record.unconfirmed:
            self.missing.dropped_records += record.unconfirmed  # Each one's end record.
            self.metrics.add(names.RECORDS_DROPPED, (), record.unconfirmed)
            guard.log.warning(
                f"Up to {record.unconfirmed} traces of finished requests were dropped with the "
                "previous export process."
            )

    def tick(self, now: int) -> None:
        self.intake.listener.repair()
        self.write_now()

    def write_now(self) -> None:
        table, decoder, failures = self.table, self.intake.decoder, guard.failures.total()
        self.metrics.set(names.OPEN_JOURNEYS, (), len(table.open))
        self.metrics.set(names.UP, (), not self.intake.is_exiting)
        self.metrics.add(names.GUARD_FAILURES, (), failures - self._own_failures)
        self._own_failures = failures
        self._dropped(table.abandoned + decoder.unreadable)
        table.abandoned = decoder.unreadable = 0
        if table.unfollowed > self._unfollowed:
            self._unfollowed = table.unfollowed
            guard.warn(
                "too many",
                f"Over {MAX_OPEN:,} requests are in flight, or {MAX_CHILDREN:,} in one call: "
                f"{self._unfollowed} so far get partial traces.",
            )

    def finish(self) -> None:
        self.metrics.set(names.UP, (), 0)
        if self.missing.dropped_records:
            guard.log.info(f"{self.missing.dropped_records} records dropped in all.")

    def status(self) -> dict[str, Any]:
        return {
            "records_dropped": self.missing.dropped_records,
            "traces_shed": self.missing.shed_requests,
            "requests_past_limit": self.table.unfollowed,
            "guard_failures": self._senders_failures + guard.failures.total(),
        }

    def _dropped(self, count: int) -> None:
        if count:
            self.missing.dropped_records += count
            self.metrics.add(names.RECORDS_DROPPED, (), count)
            cause = f" The spool is full ({settings.SPOOL_SIZE.variable})." * self.intake.refusing
            so_far = f"{self.missing.dropped_records} records dropped so far"
            guard.warn("dropped", f"{so_far}; some traces are partial.{cause}")


class Reconciler(Part):
    """Asks for snapshots, by which the join finds requests whose end it will never get."""

    period = 30 * SECOND

    def on_arrival(self, sender: Sender, record: Record | None) -> None:
        if record is None and not sender.leaving:
            # If a core has died, only the API side still knows how far its requests had come.
            self.intake.broadcast(SendSnapshot())
        elif isinstance(record, Health) and record.dropped:
            self.due = min(self.due, self.intake.last_arrival + SECOND)

    def tick(self, now: int) -> None:
        if self.table.open:
            self.intake.broadcast(SendSnapshot())
