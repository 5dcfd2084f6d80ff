"""One destination for traces: a backlog, and a thread that delivers it in batches and retries."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.daemon.export.otlp.backlog import Backlog, Entry
from vllm_tracing.daemon.export.otlp.clients import SendFailure, backoff
from vllm_tracing.daemon.export.otlp.instruments import Instruments
from vllm_tracing.daemon.export.otlp.model import Span
from vllm_tracing.daemon.export.otlp.routes import Route
from vllm_tracing.daemon.export.otlp.sink_log import DROP_REASONS, DropReason
from vllm_tracing.daemon.export.otlp.trace_file import TraceFile
from vllm_tracing.schema import names

# A destination that takes more seconds than this over one batch is not making progress.
PROGRESS_SECONDS = 3.0
# Enough to ride out a blip at exit, and few enough that a dead collector barely delays it.
_ATTEMPTS_AT_EXIT = 4
# An exit waits out an outage until the newest failure is this old, as the traces of a crash are
# the ones that will be looked for. Kubernetes allows a stop 30 s.
FAILURE_WAIT = 20.0
# A trace above this goes in parts, to stay under gRPC's 4 MB with the resource added.
_LARGEST_ENTRY = 3_500_000


class Sink:
    """It logs under its lock, which is safe as our log never blocks."""

    def __init__(self, route: Route, metrics: Instruments) -> None:
        self.route, self.name, self._log, self._metrics = route, route.name, route.log, metrics
        self._delay = otel.SCHEDULE_DELAY.get() / 1000
        self._backlog = Backlog(route.batch_bytes)
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._sent = 0
        self._dropped: Counter[DropReason] = Counter()
        self._last_error: str | None = None
        self.newest = self._newest_failure = self._flush_through = 0  # Entry numbers.
        self._attempts = self._last_failed_attempt = self._failures_in_a_row = 0
        # These are all monotonic times.
        self._due_at = 0.0  # When a batch that is not full goes anyway.
        self._retry_at = 0.0  # The end of our own backoff.
        self._paused_until = 0.0  # The end of the pause that the server asked for.
        self._attempt_at = self._delivered_at = self._failure_queued_at = -math.inf
        self._patience = PROGRESS_SECONDS  # For one attempt.
        self._skip_backoff = self.closed = False
        metrics.add(names.SPANS_SENT, (self.name,), 0)
        metrics.add(names.SPANS_DROPPED, (self.name, "queue_full"), 0)
        name = f"vllm-tracing-{self.name}"
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    @property
    def half_full(self) -> bool:
        """Read without the lock, as it is asked before every trace."""
        return self._backlog.half_full

    def is_working(self) -> bool:
        """Whether the last attempt succeeded, and the current one is not overdue."""
        return not (self._has_taken(self._patience) or self._last_error or self.closed)

    def is_worth_waiting_for(self) -> bool:
        """At an exit. Unlike `is_working`, this holds through a short run of failed attempts."""
        now = time.monotonic()
        if self.is_working() or now - self._delivered_at < PROGRESS_SECONDS:
            return True
        is_recent = now - self._failure_queued_at < FAILURE_WAIT
        # One that has never taken a trace is not in an outage: there is no collector.
        return self.holds(self._newest_failure) and is_recent and self._sent > 0

    def holds(self, number: int) -> bool:
        """Whether any entry up to this one is neither sent nor counted as dropped."""
        with self._lock:
            return self._backlog.oldest_number <= number

    def put(self, spans: list[Span], important: bool) -> None:
        try:
            data = self.route.encoder.trace(spans)
        except Exception as error:
            guard.failed("span encoding", error)
            self.lose(len(spans), "encoding")
            return
        if len(data) > _LARGEST_ENTRY and (half := len(spans) // 2):
            self.put(spans[:half], important)
            self.put(spans[half:], important)
        elif self.closed or not spans:
            self.lose(len(spans), "closed")
        else:
            self._queue(data, len(spans), important, important and any(s.failed for s in spans))

    def lose(self, spans: int, reason: DropReason) -> None:
        if spans:
            with self._lock:
                self._dropped[reason] += spans
            self._metrics.add(names.SPANS_DROPPED, (self.name, reason), spans)

    def start_flush(self, *, closing: bool, retry: bool) -> Callable[[float], bool]:
        """Send now. The result waits until a monotonic deadline, and says if all arrived."""
        with self._lock:
            through = self._flush_through = self.newest
            attempts, dropped = self._attempts, self._dropped.total()
            self._skip_backoff = True
            if closing:
                self._failures_in_a_row = 0
            self._changed.notify_all()

        def wait(deadline: float) -> bool:
            with self._lock:
                while self.holds(through):
                    left = deadline - time.monotonic()
                    has_failed = self._last_failed_attempt > attempts
                    goes_on = retry or (closing and self._failures_in_a_row < _ATTEMPTS_AT_EXIT)
                    if left <= 0 or self._paused_until > deadline or (has_failed and not goes_on):
                        return False
                    self._changed.wait(min(left, 3600))
                return self._dropped.total() == dropped and self._last_error is None

        return wait

    def close(self) -> None:
        """Give up on what is left. A thread that is stuck in an attempt is left behind."""
        with self._lock:
            if self.closed:
                return
            self.closed, is_busy = True, bool(self._backlog.in_flight)
            self.lose(self._backlog.all_spans, "closed")
            self._backlog = Backlog(0)
            if self._dropped:
                causes = "; ".join(DROP_REASONS[reason] for reason in self._dropped)
                cause = self._last_error or ("no answer" if is_busy else causes)
                self._log.final_count(cause, self._dropped.total())
            self._changed.notify_all()
        self._thread.join(0 if is_busy else 0.1)

    def health(self) -> dict[str, Any]:
        with self._lock:
            self._notice_if_stuck()
            health: dict[str, Any] = {
                "name": self.name,
                "target": self._log.target,
                "sent": self._sent,
                "dropped": self._dropped.total(),
                "dropped_by": dict(self._dropped),
                "queued": self._backlog.all_spans,
                "last_error": self._last_error,
            }
        if isinstance(self.route.client, TraceFile):
            health["traces_deleted_by_rotation"] = self.route.client.rotation.traces_deleted
        return health

    def _queue(self, data: bytes, spans: int, important: bool, failed: bool) -> None:
        with self._lock:
            backlog = self._backlog
            if was_empty := not backlog.spans:
                self._due_at = time.monotonic() + self._delay
            self.newest += 1
            if failed:
                self._newest_failure, self._failure_queued_at = self.newest, time.monotonic()
            shed = backlog.add(Entry(self.newest, data, spans, important))
            if was_empty or (backlog.has_a_batch and not self._failures_in_a_row):
                self._changed.notify_all()
            self._notice_if_stuck()
            if shed:
                self.lose(shed, "queue_full")
                self._log.overflowed(self._last_error, self._dropped.total())

    def _run(self) -> None:
        client, encoder = self.route.client, self.route.encoder
        while batch := self._next_batch():
            failure: SendFailure | None = SendFailure("a fault in the exporter")
            with guard.guarded("delivery"):
                failure = client.send(encoder.batch([entry.data for entry in batch]))
            with self._lock:
                if not self.closed:
                    self._settle(failure)
                    self._changed.notify_all()
        client.close()

    def _next_batch(self) -> list[Entry]:
        with self._lock:
            while not self.closed:
                if not self._backlog.spans:
                    self._changed.wait()
                    continue
                is_urgent = self._backlog.has_a_batch or self.holds(self._flush_through)
                retry_at = 0 if self._skip_backoff else self._retry_at
                start = max(retry_at, self._paused_until, 0 if is_urgent else self._due_at)
                if start <= (now := time.monotonic()):
                    self._attempts += 1
                    self._attempt_at, self._retry_at, self._skip_backoff = now, 0, False
                    return self._backlog.take()
                self._changed.wait(start - now)
        return []

    def _settle(self, failure: SendFailure | None) -> None:
        now = time.monotonic()
        if failure and failure.retry:
            self._failures_in_a_row += 1
            self._due_at, self._retry_at = now, now + backoff(self._failures_in_a_row)
            self._paused_until = now + failure.pause
            self._last_failed_attempt, self._last_error = self._attempts, failure.cause
            self.lose(self._backlog.put_back(), "queue_full")
            self._log.will_retry(failure.cause, self._dropped.total())
            return
        self._failures_in_a_row, spans = 0, self._backlog.let_go()
        lost = min(spans, spans if failure.rejected is None else failure.rejected) if failure else 0
        self.lose(lost, "refused")
        if lost < spans:
            # One that is slow but steady is making progress too.
            self._patience = max(PROGRESS_SECONDS, 3 * (now - self._attempt_at))
            self._delivered_at = now
        self._sent += spans - lost
        self._metrics.add(names.SPANS_SENT, (self.name,), spans - lost)
        if failure and lost:
            self._last_failed_attempt, self._last_error = self._attempts, failure.cause
            self._log.refused(failure.cause, self._dropped.total())
        else:
            self._last_error = None
            self._log.delivered(failure.cause if failure else None, self._dropped.total())

    def _has_taken(self, seconds: float) -> bool:
        """Whether an attempt is under way, and has lasted this long."""
        return bool(self._backlog.in_flight) and time.monotonic() - self._attempt_at > seconds

    def _notice_if_stuck(self) -> None:
        """A write to a dead mount or a full pipe never returns, so it cannot report itself."""
        if self._has_taken(self.route.stuck_after) and not self._last_error:
            self._last_error = f"blocked for over {self.route.stuck_after:g} s"
            self._log.will_retry(self._last_error, self._dropped.total())
