"""The export process: one for each server and host. It imports neither vLLM nor torch."""

import contextlib
import gc
import json
import logging
import os
import signal
import socket
import sys
import threading
import time
from time import monotonic_ns
from typing import Any

from vllm_tracing import guard, names, settings
from vllm_tracing.daemon.publisher import Publisher, wall_offset
from vllm_tracing.daemon.receipts import Receipts
from vllm_tracing.journeys import live
from vllm_tracing.journeys.journey import SECOND, SHORT_GRACE
from vllm_tracing.journeys.source import Source
from vllm_tracing.journeys.table import JourneyTable
from vllm_tracing.otlp.exporter import Exporter
from vllm_tracing.records import Flush, Health, Record, StatusQuery, Stopping
from vllm_tracing.telemetry.step_spans import StepSpans
from vllm_tracing.transport import address, frames
from vllm_tracing.transport.listener import Listener, Peer

# Sleeping between reads, rather than blocking on the socket, spares the engine our wake-up.
_NAP = 0.02
_LAST_WORDS = 2.0
# For a sender that waits at its exit; a little under its patience.
_EXIT_FLUSH = 2.5
_RECONCILE_EVERY = 30 * SECOND
_SNAPSHOT_WAIT = SECOND // 2


def main() -> None:
    # It ends when its last sender has, so that their last records are not lost.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if settings.DEBUG.get():
        guard.log.setLevel(logging.DEBUG)
    *_, descriptor, path = sys.argv
    listener = Listener(socket.socket(fileno=int(descriptor)), path)
    with guard.guarded("the export process"):
        try:
            process = ExportProcess(listener, address.origin_of(path))
            # Journeys make no cycles, and full collections over thousands of them are slow.
            gc.freeze()
            gc.set_threshold(50_000)
            process.serve()
        finally:
            listener.stop_listening()
        process.finish()
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.flush()
    for peer in listener.peers:
        if peer.leaving:
            peer.tell(frames.GOODBYE)
    listener.close()
    os._exit(0)  # A thread stuck on a hanging collector must not keep us.


class ExportProcess:
    def __init__(self, listener: Listener, origin: str) -> None:
        self._listener = listener
        self._exporter = Exporter()
        self._publisher = Publisher(self._exporter)
        self._steps = StepSpans()
        self._table = JourneyTable(origin, self._publisher.accept, self._steps.offer)
        self._receipts = Receipts(listener.peers, self._is_published, self._exporter.mark)
        self._sources: dict[Peer, Source] = {}
        self._flushes: list[tuple[Peer, int, int]] = []
        self._queries: list[tuple[Peer, int]] = []
        self._dropped = self._failures = self._own_failures = self._abandoned = 0
        self._started = self._next_beat = monotonic_ns()
        self._next_reconcile = self._started + _RECONCILE_EVERY

    def serve(self) -> None:
        last_record = monotonic_ns()
        while True:
            now = monotonic_ns()
            idle = now - last_record > SECOND and not self._publisher and not self._flushes
            for peer, record in self._listener.read(0.25 if idle else 0):
                last_record = now = monotonic_ns() if idle else now
                try:
                    self._handle(peer, record, now)
                except Exception as error:
                    guard.failed(f"a {type(record).__name__} record", error)
            with guard.guarded("the export loop"):
                self._work(monotonic_ns())
            # The last sender waits for our end, in case its exit ends the container.
            if not self._listener.behind and all(peer.leaving for peer in self._listener.peers):
                return
            if not (idle or self._listener.behind or self._publisher):
                time.sleep(_NAP)

    def finish(self) -> None:
        deadline = time.monotonic() + _LAST_WORDS
        now = monotonic_ns()
        self._table.tick(now, hurry_before=now + 1)
        self._exporter.metrics.set(names.OPEN_JOURNEYS, (), len(self._table.open))
        self._publish(now, _LAST_WORDS / 2, everything=True)
        self._publisher.shed_the_rest()
        self._report_health()
        self._exporter.shutdown(deadline - time.monotonic())

    def _handle(self, peer: Peer, record: Record | None, now: int) -> None:
        if record is None:
            self._dropped_records(peer.decoder.unreadable)
            if gone := self._sources.pop(peer, None):
                held_requests = bool(gone.core_requests)
                self._table.source_gone(gone, monotonic_ns())
                if held_requests:
                    self._ask_for_snapshots()  # Only the API side still knows their progress.
            return
        if isinstance(record, StatusQuery):
            self._queries.append((peer, monotonic_ns()))
            self._ask_for_snapshots()
            return
        if isinstance(record, Flush):
            self._flushes.append((peer, record.number, monotonic_ns()))
            return
        if isinstance(record, Health):
            self._failures += record.guard_failures
            self._exporter.metrics.add(names.GUARD_FAILURES, (), record.guard_failures)
            self._dropped_records(record.dropped)
            self._lost_with_predecessor(record.unconfirmed)
        if isinstance(record, Stopping) and record.leaving:
            peer.leaving = True
        source = self._sources.get(peer)
        if source is None:
            source = self._sources[peer] = Source()
        self._table.feed(source, record, now)

    def _dropped_records(self, count: int) -> None:
        if count:
            self._dropped += count
            self._exporter.metrics.add(names.RECORDS_DROPPED, (), count)
            self._next_reconcile = min(self._next_reconcile, monotonic_ns() + SECOND)
            guard.warn(
                "dropped", f"{self._dropped} records dropped so far; some traces are partial."
            )

    def _lost_with_predecessor(self, requests: int) -> None:
        if requests:
            self._dropped += requests  # Each one's end record.
            self._exporter.metrics.add(names.RECORDS_DROPPED, (), requests)
            guard.log.warning(
                f"Up to {requests} traces of finished requests were dropped with the previous "
                "export process."
            )

    def _work(self, now: int) -> None:
        overdue = [asked for _, _, asked in self._flushes if now - asked > SHORT_GRACE]
        self._table.tick(now, hurry_before=max(overdue, default=0))
        self._exporter.metrics.set(names.OPEN_JOURNEYS, (), len(self._table.open))
        # While records wait, reading comes first: a sender's backlog drops blindly.
        self._publish(now, 0.005 if self._listener.behind else 0.05, everything=bool(self._flushes))
        if self._flushes and not self._listener.behind:
            self._answer_flushes(now)
        self._receipts.tick(now)
        if self._queries:
            self._answer_queries(now)
        if now >= self._next_beat:
            self._next_beat = now + SECOND
            self._report_health()
            for peer in self._listener.peers:
                peer.tell(frames.READY, os.getpid())
        if now >= self._next_reconcile:
            self._next_reconcile = now + _RECONCILE_EVERY
            if self._table.open:
                self._ask_for_snapshots()

    def _publish(self, now: int, seconds: float, *, everything: bool) -> None:
        self._publisher.publish(seconds)
        for span in self._steps.take(now, wall_offset(), everything=everything):
            self._exporter.export([span], important=False)

    def _report_health(self) -> None:
        metrics = self._exporter.metrics
        failures = guard.failures.total()
        metrics.add(names.GUARD_FAILURES, (), failures - self._own_failures)
        self._own_failures = failures
        self._dropped_records(self._table.abandoned - self._abandoned)
        self._abandoned = self._table.abandoned
        for peer in self._listener.peers:
            self._dropped_records(peer.decoder.unreadable)
            peer.decoder.unreadable = 0

    def _ask_for_snapshots(self) -> None:
        for peer in self._sources:
            peer.tell(frames.ASK_SNAPSHOT)

    def _is_published(self, moment: int) -> bool:
        """Whether every request that had ended by then has gone to the exporter."""
        settled = all(since > moment for since, _ in self._table.settling.values())
        return settled and self._publisher.is_past(moment)

    def _answer_flushes(self, now: int) -> None:
        for flush in list(self._flushes):
            peer, number, asked = flush
            # One more round of reads brings in what other processes sent before the request.
            if now - asked > _NAP * SECOND and self._is_published(asked):
                self._flushes.remove(flush)
                self._report_health()
                threading.Thread(target=self._deliver, args=flush, daemon=True).start()

    def _deliver(self, peer: Peer, number: int, asked: int) -> None:
        with guard.guarded("a flush"):
            deadline = asked / SECOND + (_EXIT_FLUSH if peer.leaving else 60)
            delivered = self._exporter.flush(deadline - time.monotonic())
            if peer.leaving:
                self._exporter.flush_metrics(deadline - time.monotonic())
            peer.tell(frames.DELIVERED if delivered else frames.UNDELIVERED, number)

    def _answer_queries(self, now: int) -> None:
        for query in list(self._queries):
            peer, asked = query
            fresh = {
                p: s for p, s in self._sources.items() if s.snapshot and s.snapshot.time > asked
            }
            if len(fresh) == len(self._sources) or now - asked > _SNAPSHOT_WAIT:
                self._queries.remove(query)
                peer.answer(json.dumps(self._status(fresh, now)).encode() + b"\n")

    def _status(self, fresh: dict[Peer, Source], now: int) -> dict[str, Any]:
        sources = list(self._sources.values())
        engines = [engine for source in sources for engine in source.engines.values()]
        snapshots = {peer: source.snapshot for peer, source in fresh.items() if source.snapshot}
        tokens: dict[str, int] = {}
        for snapshot in snapshots.values():
            for join_key, count in snapshot.rows:
                if count is not None:
                    tokens[join_key] = max(count, tokens.get(join_key, 0))
        introductions = [*(s.frontend for s in sources), *(engine.about for engine in engines)]
        return {
            "export_pid": os.getpid(),
            "model": next((known.model for known in introductions if known), None),
            "uptime": (now - self._started) / 1e9,
            "open_journeys": len(self._table.open),
            "records_dropped": self._dropped,
            "guard_failures": self._failures + guard.failures.total(),
            "traces_shed": self._publisher.shed,
            "export": self._exporter.health(),
            "processes": [
                {
                    "pid": peer.pid,
                    "responsive": peer in snapshots,
                    "open": snapshots[peer].entries if peer in snapshots else None,
                }
                for peer in self._sources
            ],
            "engines": [live.engine_row(engine, now) for engine in engines],
            "requests": live.request_rows(self._table.open.values(), engines, tokens, now),
        }
