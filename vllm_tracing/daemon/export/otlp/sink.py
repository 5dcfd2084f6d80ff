"""One destination for traces: a backlog, and a thread that delivers it in batches and retries."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp import drops
from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.daemon.export.otlp.attempts import SendFailure, backoff
from vllm_tracing.daemon.export.otlp.backlog import Backlog, Entry
from vllm_tracing.daemon.export.otlp.instruments import Instruments
from vllm_tracing.daemon.export.otlp.routes import Route
from vllm_tracing.daemon.export.otlp.trace_file import TraceFile
from vllm_tracing.schema import names

# A destination that takes more seconds than this over one batch is not making progress.
PROGRESS_SECONDS = 3.0
# Enough to ride out a blip at exit, and few enough that a dead collector barely delays it.
_ATTEMPTS_AT_EXIT = 4
# An exit waits out an outage until the newest failure is this old, as the traces of a crash are
# the ones that will be looked for. Kubernetes allows a stop 30 s.
FAILURE_WAIT = 20.0


class Sink:
    """Log lines are composed under the lock and written after it, as a write can block."""

    def __init__(self, route: Route, metrics: Instruments) -> None:
        self.route, self.name = route, route.log.name
        self._log, self._client, self._metrics = route.log, route.client, metrics
        self._batch_bytes, self._stuck_after = route.batch_bytes, route.stuck_after
        self._batch_spans = otel.MAX_BATCH_SPANS.get() or math.inf
        self._delay = otel.SCHEDULE_DELAY.get() / 1000
        self._backlog = Backlog(otel.QUEUE_SIZE.get(), otel.MAX_QUEUE_SPANS.get() or math.inf)
        self._changed = threading.Condition(threading.Lock())
        self._has_logged = threading.Event()
        self._has_logged.set()
        self._in_flight: list[Entry] = []
        self._sent = self._dropped = 0
        self._dropped_by: Counter[str] = Counter()
        self._last_error: str | None = None
        self._newest = self._newest_failure = self._flush_through = 0  # Entry numbers.
        self._attempts = self._last_failed_attempt = self._failures_in_a_row = 0
        # These are all monotonic times.
        self._due_at = 0.0  # When a batch that is not full goes anyway.
        self._retry_at = 0.0  # The end of our own backoff.
        self._paused_until = 0.0  # The end of the pause that the server asked for.
        self._attempt_at = self._delivered_at = self._failure_queued_at = -math.inf
        self._patience = PROGRESS_SECONDS  # For one attempt.
        self._skip_backoff = self._close_when_empty = self._closed = False
        metrics.add(names.SPANS_SENT, (self.name,), 0)
        metrics.add(names.SPANS_DROPPED, (self.name, drops.QUEUE_FULL), 0)
        self._thread = threading.Thread(
            target=self._run, name=f"vllm-tracing-{self.name}", daemon=True
        )
        self._thread.start()

    @property
    def closed(self) -> bool:
        return self._closed

    @property
    def half_full(self) -> bool:
        """Read without the lock, as it is asked before every trace."""
        return self._backlog.half_full

    @property
    def queued(self) -> int:
        with self._changed:
            return self._queued()

    def is_working(self) -> bool:
        """Whether the last attempt succeeded, and the current one is not overdue."""
        overdue = self._in_flight and time.monotonic() - self._attempt_at > self._patience
        return not (overdue or self._last_error or self._closed)

    def is_worth_waiting_for(self) -> bool:
        """At an exit. Unlike `is_working`, this holds through a short run of failed attempts."""
        now = time.monotonic()
        if self.is_working() or now - self._delivered_at < PROGRESS_SECONDS:
            return True
        with self._changed:
            holds_a_failure = self._oldest_number() <= self._newest_failure
        # One that has never taken a trace is not in an outage: there is no collector.
        return holds_a_failure and self._sent > 0 and now - self._failure_queued_at < FAILURE_WAIT

    def put(self, data: bytes, spans: int, *, important: bool, failed: bool) -> None:
        with self._changed:
            if self._closed:
                self._drop(spans, drops.CLOSED)
                return
            was_empty = not self._backlog.spans
            if was_empty:
                self._due_at = time.monotonic() + self._delay
            self._newest += 1
            if failed:
                self._newest_failure, self._failure_queued_at = self._newest, time.monotonic()
            shed = self._backlog.add(Entry(self._newest, data, spans, important))
            if was_empty or (self._batch_is_ready() and not self._failures_in_a_row):
                self._changed.notify_all()
            self._notice_if_stuck()
            if shed:
                self._drop(shed, drops.QUEUE_FULL)
                self._log.overflowed(self._dropped, self._last_error)
        self._log.write()

    def lose(self, spans: int, reason: str) -> None:
        """Count spans that never reached the queue. The reason is one of those in `drops`."""
        with self._changed:
            self._drop(spans, reason)

    def mark(self) -> Callable[[], bool]:
        """The result says whether all that is queued now has been sent or counted as dropped."""
        through = self._newest

        def passed() -> bool:
            with self._changed:
                return self._oldest_number() > through

        return passed

    def start_flush(self, *, closing: bool, retry: bool) -> Callable[[float], bool]:
        """Send now. The result waits until a monotonic deadline, and says if all arrived."""
        with self._changed:
            through = self._flush_through = self._newest
            attempts, dropped = self._attempts, self._dropped
            self._skip_backoff = True
            if closing:
                self._failures_in_a_row = 0
            self._changed.notify_all()
        allowed = _ATTEMPTS_AT_EXIT if closing else 1

        def wait(deadline: float) -> bool:
            delivered = wait_for_attempts(deadline)
            # A process that exits after its flush must not lose the line that gives the cause.
            self._has_logged.wait(max(min(deadline - time.monotonic(), 1.0), 0))
            return delivered

        def wait_for_attempts(deadline: float) -> bool:
            with self._changed:
                while self._oldest_number() <= through:
                    left = deadline - time.monotonic()
                    failed = self._last_failed_attempt > attempts
                    if left <= 0 or self._paused_until > deadline:
                        return False
                    if failed and not retry and (not closing or self._failures_in_a_row >= allowed):
                        return False
                    self._changed.wait(min(left, 3600))
                return self._dropped == dropped and self._last_error is None

        return wait

    def close_when_empty(self) -> None:
        """Deliver what is queued in the background, then close. A failure ends it sooner."""
        with self._changed:
            self._close_when_empty = self._skip_backoff = True
            self._flush_through, self._failures_in_a_row = self._newest, 0
            self._changed.notify_all()

    def close(self) -> None:
        """Give up on what is left. A thread that is stuck in an attempt is left behind."""
        with self._changed:
            if self._closed:
                return
            self._closed = True
            busy = bool(self._in_flight)
            self._drop(self._queued(), drops.CLOSED)
            self._backlog, self._in_flight = Backlog(0), []
            if self._dropped:
                causes = [drops.EXPLANATIONS[reason] for reason in self._dropped_by]
                cause = self._last_error or ("no answer" if busy else "; ".join(causes))
                self._log.final_count(self._dropped, cause)
            self._changed.notify_all()
        self._log.write()
        if not busy and self._thread is not threading.current_thread():
            self._thread.join(0.1)

    def health(self) -> dict[str, Any]:
        with self._changed:
            self._notice_if_stuck()
            health: dict[str, Any] = {
                "name": self._log.name,
                "target": self._log.target,
                "sent": self._sent,
                "dropped": self._dropped,
                "dropped_by": dict(self._dropped_by),
                "queued": self._queued(),
                "last_error": self._last_error,
            }
        self._log.write()
        if isinstance(self._client, TraceFile):
            health["traces_deleted_by_rotation"] = self._client.rotation.traces_deleted
        return health

    def _run(self) -> None:
        while batch := self._next_batch():
            failure: SendFailure | None = SendFailure("a fault in the exporter")
            with guard.guarded("delivery"):
                failure = self._client.send(self.route.payload_of([e.data for e in batch]))
            with self._changed:
                if not self._closed:
                    self._in_flight = []
                    self._settle(batch, failure)
                    self._has_logged.clear()
                    self._changed.notify_all()
            self._log.write()
            self._has_logged.set()
        self.close()
        self._client.close()

    def _next_batch(self) -> list[Entry]:
        with self._changed:
            while not self._closed:
                hopeless = self._failures_in_a_row >= _ATTEMPTS_AT_EXIT
                if self._close_when_empty and (hopeless or not self._backlog.spans):
                    break
                if not self._backlog.spans:
                    self._changed.wait()
                    continue
                urgent = self._batch_is_ready() or self._oldest_number() <= self._flush_through
                now = time.monotonic()
                retry_at = 0 if self._skip_backoff else self._retry_at
                start = max(retry_at, self._paused_until, 0 if urgent else self._due_at)
                if start > now:
                    self._changed.wait(start - now)
                    continue
                self._attempts += 1
                self._attempt_at, self._retry_at, self._skip_backoff = now, 0, False
                self._in_flight = self._backlog.take(self._batch_bytes, self._batch_spans)
                return self._in_flight
        return []

    def _settle(self, batch: list[Entry], failure: SendFailure | None) -> None:
        spans = sum(entry.spans for entry in batch)
        if failure and failure.retry:
            self._failures_in_a_row += 1
            now = self._due_at = time.monotonic()
            self._retry_at = now + backoff(self._failures_in_a_row)
            self._paused_until = now + failure.pause
            self._last_failed_attempt, self._last_error = self._attempts, failure.cause
            self._drop(self._backlog.put_back(batch), drops.QUEUE_FULL)
            self._log.will_retry(failure.cause, self._dropped)
            return
        self._failures_in_a_row = 0
        lost = min(spans, spans if failure.rejected is None else failure.rejected) if failure else 0
        self._drop(lost, drops.REFUSED)
        if lost < spans:
            self._delivered_at = time.monotonic()
            # One that is slow but steady is making progress too.
            self._patience = max(PROGRESS_SECONDS, 3 * (self._delivered_at - self._attempt_at))
        self._sent += spans - lost
        self._metrics.add(names.SPANS_SENT, (self._log.name,), spans - lost)
        if failure and lost:
            self._last_failed_attempt, self._last_error = self._attempts, failure.cause
            self._log.refused(failure.cause, self._dropped)
        else:
            self._last_error = None
            self._log.delivered(self._dropped, remark=failure.cause if failure else "")

    def _notice_if_stuck(self) -> None:
        """A write to a dead mount or a full pipe never returns, so it cannot report itself."""
        if not self._in_flight or self._last_error:
            return
        if time.monotonic() - self._attempt_at > self._stuck_after:
            self._last_error = f"blocked for over {self._stuck_after:g} s"
            self._log.will_retry(self._last_error, self._dropped)

    def _batch_is_ready(self) -> bool:
        backlog = self._backlog
        full = backlog.bytes >= self._batch_bytes or backlog.spans >= self._batch_spans
        return full or backlog.half_full

    def _oldest_number(self) -> float:
        return self._in_flight[0].number if self._in_flight else self._backlog.oldest_number

    def _queued(self) -> int:
        return self._backlog.spans + sum(entry.spans for entry in self._in_flight)

    def _drop(self, spans: int, reason: str) -> None:
        if spans:
            self._dropped += spans
            self._dropped_by[reason] += spans
            self._metrics.add(names.SPANS_DROPPED, (self._log.name, reason), spans)
