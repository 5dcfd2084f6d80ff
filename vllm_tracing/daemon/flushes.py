"""Lets the senders know when their ended requests have left the export process."""

import math
import threading
import time
import weakref

from vllm_tracing import guard
from vllm_tracing.daemon.intake import Sender
from vllm_tracing.daemon.journeys.journey import SECOND, SHORT_GRACE
from vllm_tracing.daemon.journeys.table import JourneyTable
from vllm_tracing.daemon.part import Hub, Part, Task
from vllm_tracing.schema.records import Flush, Record
from vllm_tracing.transport.commands import FlushResult, Receipt

# One more read brings in what other processes sent before the flush was asked for.
_ONE_READ = SECOND // 50
# At an exit: for a destination that fails, and for one that keeps taking traces.
LAST_DELIVERY, LONGEST_LAST_DELIVERY = 2.0, 600.0


def _is_published(table: JourneyTable, moment: int) -> bool:
    """Whether every request that had ended by then has gone to the exporter."""
    oldest = next(iter(table.settling.values()), None)
    return oldest is None or oldest[0] > moment


class Flushes(Part):
    """Answers `flush()`: true if nothing is left or was lost since the sender's previous one."""

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._asked_at: list[int] = []  # Of those that wait for the join.
        self._losses_known = weakref.WeakKeyDictionary[Sender, int]()

    @property
    def hurry_before(self) -> int:
        """Journeys that ended before this need not wait out their whole grace."""
        clock = self.intake.clock
        return max((asked for asked in self._asked_at if clock - asked > SHORT_GRACE), default=0)

    def on_record(self, sender: Sender, record: Record) -> None:
        if isinstance(record, Flush):
            self.parts.tasks.append(self._answer(sender, record, self.intake.clock))

    def _answer(self, sender: Sender, flush: Flush, asked: int) -> Task:
        self._asked_at.append(asked)
        yield from self.wait(_ONE_READ)
        yield from self.wait(math.inf, until=lambda: _is_published(self.table, asked))
        self._asked_at.remove(asked)
        if self.parts.is_ending:
            return  # The last delivery follows, and a goodbye.
        self.parts.tell(Part.write_now)
        left_queues, deadline = self.exporter.mark(), asked / SECOND + flush.timeout
        delivery = threading.Thread(target=self._deliver, args=(sender, deadline), daemon=True)
        delivery.start()
        yield from self.wait(math.inf, until=lambda: not delivery.is_alive())
        if sender.peer in self.intake.senders and not self.parts.is_ending:
            known, self._losses_known[sender] = self._losses_known.get(sender, 0), self._losses()
            delivered = left_queues() and self._losses_known[sender] == known
            sender.peer.send(FlushResult(flush.number, delivered))

    def _losses(self) -> int:
        """Grows with every loss of a record, a span or a trace."""
        spans: int = sum(sink["dropped"] for sink in self.exporter.health()["sinks"])
        return self.missing.dropped_records + self.missing.shed_requests + spans

    def _deliver(self, sender: Sender, deadline: float) -> None:
        with guard.guarded("a flush"):
            if sender.leaving:
                self.exporter.drain(LAST_DELIVERY, LONGEST_LAST_DELIVERY)
                self.exporter.flush_metrics(LAST_DELIVERY / 2)
            else:
                self.exporter.flush(deadline - time.monotonic(), retry=True)


class Receipts(Part):
    """Sends each sender the number of its ended requests that have left.

    If this process is killed, the sender reports the rest as dropped. That is an upper bound: it
    includes requests that were not sampled, and those delivered since the last receipt.
    """

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._rounds = self._confirm()

    def tick(self, now: int) -> None:
        next(self._rounds)

    def _confirm(self) -> Task:
        counts: dict[Sender, int] = {}
        while True:
            confirmed, counted_at = counts, self.intake.clock
            counts = {sender: sender.ended for sender in self.intake.senders.values()}
            while not _is_published(self.table, counted_at):
                yield
            are_sent = self.exporter.mark()
            while not are_sent():
                yield
            for sender, count in counts.items():
                if count > confirmed.get(sender, 0):
                    sender.peer.send(Receipt(count))
            yield
