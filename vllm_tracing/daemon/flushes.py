"""Lets the senders know when their ended requests have left the export process."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple

from vllm_tracing import guard
from vllm_tracing.daemon.intake import Sender
from vllm_tracing.daemon.journeys.journey import SECOND, SHORT_GRACE
from vllm_tracing.daemon.journeys.table import JourneyTable
from vllm_tracing.daemon.part import Hub, Part
from vllm_tracing.schema.records import Flush, Record
from vllm_tracing.transport.commands import FlushResult, Receipt

# One more read brings in what other processes sent before the flush was asked for.
_ONE_READ = SECOND // 50
# At an exit: for a destination that fails, and for one that keeps taking traces.
LAST_DELIVERY, LONGEST_LAST_DELIVERY = 2.0, 600.0
# A receipt wakes a thread in vLLM's process.
_SHORTEST_ROUND = SECOND // 4


def _is_published(table: JourneyTable, moment: int) -> bool:
    """Whether every request that had ended by then has gone to the exporter."""
    oldest = next(iter(table.settling.values()), None)
    return oldest is None or oldest[0] > moment


class _Asked(NamedTuple):
    sender: Sender
    flush: Flush
    time: int


class Flushes(Part):
    """Answers `flush()`: true if nothing is left or was lost since the sender's previous one."""

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._waiting: deque[_Asked] = deque()
        self._attempted: deque[tuple[_Asked, bool]] = deque()  # Filled by threads.
        self._losses_known: defaultdict[Sender, int] = defaultdict(int)

    @property
    def hurry_before(self) -> int:
        """Journeys that ended before this need not wait out their whole grace."""
        clock = self.intake.clock
        return max((a.time for a in self._waiting if clock - a.time > SHORT_GRACE), default=0)

    def on_record(self, sender: Sender, record: Record) -> None:
        if isinstance(record, Flush):
            self._waiting.append(_Asked(sender, record, self.intake.clock))

    def on_sender_gone(self, sender: Sender) -> None:
        self._losses_known.pop(sender, None)

    def tick(self, now: int) -> None:
        while self._waiting:
            asked = self._waiting[0]
            if self.intake.clock - asked.time < _ONE_READ:
                break
            if not _is_published(self.table, asked.time):
                break
            self._waiting.popleft()
            self.parts.tell(Part.write_now)
            arguments = asked, self.exporter.mark()
            threading.Thread(target=self._deliver, args=arguments, daemon=True).start()
        while self._attempted:
            (sender, flush, _), left_queues = self._attempted.popleft()
            if sender.peer in self.intake.senders:
                known, self._losses_known[sender] = self._losses_known[sender], self._losses()
                delivered = left_queues and self._losses_known[sender] == known
                sender.peer.send(FlushResult(flush.number, delivered))

    def _losses(self) -> int:
        """Grows with every loss of a record, a span or a trace."""
        spans: int = sum(sink["dropped"] for sink in self.exporter.health()["sinks"])
        return self.missing.records + self.missing.shed + spans

    def _deliver(self, asked: _Asked, left_queues: Callable[[], bool]) -> None:
        with guard.guarded("a flush"):
            if asked.sender.leaving:
                self.exporter.drain(LAST_DELIVERY, LONGEST_LAST_DELIVERY)
                self.exporter.flush_metrics(LAST_DELIVERY / 2)
            else:
                deadline = asked.time / SECOND + asked.flush.timeout
                self.exporter.flush(deadline - time.monotonic(), retry=True)
        self._attempted.append((asked, left_queues()))


class Receipts(Part):
    """Sends each sender the number of its ended requests that have left.

    If this process is killed, the sender reports the rest as dropped. That is an upper bound: it
    includes requests that were not sampled, and those delivered since the last receipt. Each round
    notes the counts, then waits until those requests are published, then until they are sent.
    """

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._confirmed: dict[Sender, int] = {}
        self._counts: dict[Sender, int] | None = None
        self._counted_at = 0
        self._are_sent: Callable[[], bool] | None = None

    def tick(self, now: int) -> None:
        if self._counts is None:
            if self.intake.clock - self._counted_at < _SHORTEST_ROUND:
                return
            self._counts = {sender: sender.ended for sender in self.intake.senders.values()}
            self._counted_at = self.intake.clock
        if self._are_sent is None and _is_published(self.table, self._counted_at):
            self._are_sent = self.exporter.mark()
        if self._are_sent is not None and self._are_sent():
            for sender, count in self._counts.items():
                if count > self._confirmed.get(sender, 0):
                    sender.peer.send(Receipt(count))
            self._confirmed, self._counts, self._are_sent = self._counts, None, None
