"""Takes all that the senders write, at once, and hands it out later at the join's pace."""

import math
import os
import select
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from time import monotonic_ns
from typing import Any, NamedTuple, TypeVar

from vllm_tracing import guard
from vllm_tracing.daemon.causes.slow_steps import Worker
from vllm_tracing.daemon.cpu_watch import CpuWatch
from vllm_tracing.daemon.journeys.engine import EngineLog
from vllm_tracing.daemon.journeys.journey import SECOND
from vllm_tracing.daemon.journeys.source import Source
from vllm_tracing.schema import settings
from vllm_tracing.schema.records import EngineInfo, Query, Record, Stopping, WorkerInfo
from vllm_tracing.transport import frames
from vllm_tracing.transport.commands import Command, Heartbeat
from vllm_tracing.transport.listener import Listener, Peer
from vllm_tracing.transport.spool import Spool

R = TypeVar("R", bound=Record)

_RECORDS_AT_ONCE = 128  # Between these, the loop can attend to the sockets.
_OVERLOADED_AT, _ACCEPTS_AGAIN_AT = 0.5, 0.75  # Shares of the spool.
# Waiting for a slow destination also delays the metrics and every other destination.
_MAX_LAG = 300 * SECOND
_MAX_AFTER_EXIT = 1800 * SECOND
_SLOW_EXIT = 5 * SECOND // 2  # Longer than an exit with nothing left to deliver takes.


class Sender:
    """One of vLLM's processes, as the export process knows it."""

    def __init__(self, peer: Peer) -> None:
        self.peer, self.pid = peer, peer.pid
        # These are current, however far behind the join is.
        self.leaving = False
        self.urgent: dict[type, Any] = {}  # The latest record of each kind.
        self.cpu_watch: CpuWatch | None = None  # For a process that holds an engine.
        # These follow the join.
        self.source = Source(time_without_cpu=self._time_without_cpu)
        self.ended = 0  # Requests whose end it has sent.

    @property
    def engines(self) -> list[EngineLog]:
        """Those that have introduced themselves."""
        return [engine for engine in self.source.engines.values() if engine.about]

    def latest(self, kind: type[R]) -> R | None:
        return self.urgent.get(kind)

    def _time_without_cpu(self, start: int, end: int, worker: int | None = None) -> float:
        return self.cpu_watch.time_without_cpu(start, end, worker) if self.cpu_watch else 0.0

    def adopt(self, worker: "Sender", place: WorkerInfo) -> None:
        """What this worker notes from now on is evidence for our steps."""
        worker.source.evidence, worker.source.rank = self.source.evidence, place.rank
        without_cpu = partial(self._time_without_cpu, worker=worker.pid)
        self.source.evidence.workers[place.rank] = Worker(place.stage, without_cpu)


class _Label(NamedTuple):
    sender: Sender
    arrived: int


class Intake:
    """`on_arrival` gets each urgent record as it comes, and None for a sender's end-of-file."""

    def __init__(
        self,
        listener: Listener,
        on_arrival: Callable[[Sender, Record | None], None],
        on_query: Callable[[Peer, Query], None],
        is_delivering: Callable[[], bool],
    ) -> None:
        self.listener = listener
        self.senders: dict[Peer, Sender] = {}
        self.spool: Spool[_Label] = Spool(os.path.dirname(listener.path), settings.SPOOL_SIZE.get())
        # When the record that the join is at arrived. Graces run on this clock, so that none
        # expires only because we are behind.
        self.clock = self.last_arrival = monotonic_ns()
        self.deserted_at: int | None = None  # When the last sender left.
        self.refusing = False
        self.times_full = 0
        self.decoder = frames.Decoder[Record](Record)
        self._exit_notice_at: float | None = None
        self._on_arrival, self._on_query = on_arrival, on_query
        self._is_delivering = is_delivering
        self._read_at = self._next_heartbeat = self.clock

    @property
    def lag(self) -> int:
        return self._read_at - self.clock

    @property
    def is_over(self) -> bool:
        """The last sender stays connected while it waits, in case its exit ends the container."""
        return not self.spool and all(
            peer in self.senders and self.senders[peer].leaving for peer in self.listener.peers
        )

    @property
    def is_exiting(self) -> bool:
        """A script waits at its exit while its core is still connected."""
        return self.deserted_at is not None or any(s.leaving for s in self.senders.values())

    @property
    def is_overloaded(self) -> bool:
        """Whether traces must be shed to catch up. Once vLLM has exited, there is no hurry."""
        if self.deserted_at is not None:
            return self._read_at - self.deserted_at > _MAX_AFTER_EXIT
        return self.spool.fill >= _OVERLOADED_AT

    @property
    def can_wait(self) -> bool:
        """Whether the join may stand still for a slow destination."""
        return not self.is_overloaded and (self.is_exiting or self.lag < _MAX_LAG)

    def workers_of(self, core: Sender) -> dict[Sender, WorkerInfo]:
        places = {sender: sender.latest(WorkerInfo) for sender in self.senders.values()}
        return {s: place for s, place in places.items() if place and place.core_pid == core.pid}

    def broadcast(self, command: Command) -> None:
        for peer in self.senders:
            peer.send(command)

    def send_heartbeat(self) -> None:
        self.broadcast(Heartbeat(spool_is_full=self.refusing, is_delivering=self._is_delivering()))
        if monotonic_ns() >= (self._exit_notice_at or math.inf):
            self._exit_notice_at = math.inf
            guard.log.info(
                f"vLLM is exiting, and traces are still on their way. Process {os.getpid()} goes "
                "on delivering them while a destination takes them. Ctrl-C ends vLLM's wait for "
                "that."
            )

    def nap(self, seconds: float) -> None:
        """Records do not end it, which spares the engine our wake-up. A process's end does."""
        poller = select.poll()
        for peer in self.listener.peers:
            poller.register(peer.connection, select.POLLRDHUP)
        poller.poll(seconds * 1000)

    def receive(self, timeout: float) -> None:
        # A step may be judged as soon as its end is read, so the workers' evidence goes first.
        workers = {peer for peer, sender in self.senders.items() if sender.latest(WorkerInfo)}
        arrivals = sorted(self.listener.read(timeout), key=lambda read: read[0] not in workers)
        now = self._read_at = monotonic_ns()
        for peer, data in arrivals:
            if not frames.is_only_a_pulse(data):
                self.last_arrival = now
            with guard.guarded("the arrival of records"):
                self._arrived(peer, data, now)
        for sender in self.senders.values():
            if sender.cpu_watch is not None:
                sender.cpu_watch.tick(now)
        was_refusing = self.refusing
        self.refusing = self.spool.fill >= (_ACCEPTS_AGAIN_AT if was_refusing else 1)
        self.times_full += self.refusing and not was_refusing
        if now >= self._next_heartbeat or self.refusing != was_refusing:
            self._next_heartbeat = now + SECOND
            self.send_heartbeat()

    def take(self) -> Iterator[tuple[Sender, list[Record] | None]]:
        """The records of the oldest read, from every sender. None is a sender's end-of-file."""
        self.clock = self.spool.oldest.arrived if self.spool else self._read_at
        while self.spool and self.spool.oldest.arrived == self.clock:
            (sender, _), data = self.spool.take()
            if not data:
                yield sender, None
            decoded = iter(self.decoder.decode(data))
            while records := list(islice(decoded, _RECORDS_AT_ONCE)):
                yield sender, records
                sender.ended += frames.count_ends(records)

    def _arrived(self, peer: Peer, data: bytes, now: int) -> None:
        urgent = list(frames.urgent_records(data))
        if urgent and isinstance(urgent[0], Query):
            self._on_query(peer, urgent[0])
            return
        sender = self.senders.get(peer)
        if sender is None:
            if not data:
                return
            sender = self.senders[peer] = Sender(peer)
        self.spool.put(_Label(sender, now), data)
        for record in urgent:
            sender.urgent[type(record)] = record
            if isinstance(record, Stopping):
                sender.leaving |= record.leaving
            elif isinstance(record, EngineInfo) and sender.pid and sender.cpu_watch is None:
                sender.cpu_watch = CpuWatch(sender.pid)
            if isinstance(record, EngineInfo | WorkerInfo):  # Either may connect first.
                for core in self.senders.values():
                    for worker, place in self.workers_of(core).items():
                        core.adopt(worker, place)
            self._on_arrival(sender, record)
        if not data:
            del self.senders[peer]
            self._on_arrival(sender, None)
        deserted = all(each.leaving for each in self.senders.values())
        self.deserted_at = (self.deserted_at or now) if deserted else None
        notice_at = self._exit_notice_at or now + _SLOW_EXIT
        self._exit_notice_at = notice_at if self.is_exiting else None
