"""One destination for traces: a backlog, and a thread that delivers it in batches and retries."""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.daemon.export.otlp.backlog import Backlog, Entry
from vllm_tracing.daemon.export.otlp.clients import Client, SendFailure, backoff
from vllm_tracing.daemon.export.otlp.instruments import Instruments
from vllm_tracing.daemon.export.otlp.model import Attributes, Span
from vllm_tracing.daemon.export.otlp.trace_file import FILE
from vllm_tracing.schema import names

# A destination that takes more seconds than this over one batch is not making progress.
PROGRESS_SECONDS = 3.0
# An exit waits out an outage until the newest failure is this old, as the traces of a crash are
# the ones that will be looked for. Kubernetes allows a stop 30 s.
FAILURE_WAIT = 20.0
# A trace above this goes in parts, to stay under gRPC's 4 MB with the resource added.
_LARGEST_ENTRY = 3_500_000
# Why a destination lost spans: the keys of its `dropped_by`, and the words for them.
DROP_REASONS = {
    "queue_full": f"its queue was full ({otel.QUEUE_SIZE.variable})",
    "refused": "the destination refused them",
    "encoding": "they could not be encoded",
    "closed": "they were still waiting when it was closed",
    "processor": "the span processor raised or timed out",
}


class Sink:
    """It logs under its lock, which is safe as our log never blocks."""

    def __init__(self, client: Client, resource: Attributes, metrics: Instruments) -> None:
        self.client, self.name, self._metrics = client, client.name, metrics
        self._encoder, self._backlog = client.encoder(resource), Backlog(client.batch_bytes)
        self._log, self._delay = _Log(client), otel.SCHEDULE_DELAY.get() / 1000
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._dropped: Counter[str] = Counter()
        self._last_error: str | None = None
        self._sent = self._failures = self._failures_in_a_row = 0
        self.newest = self._newest_failure = self._flush_through = 0  # Entry numbers.
        # These are all monotonic times.
        self._due_at = 0.0  # When a batch that is not full goes anyway.
        self._retry_at = 0.0  # The end of our own backoff.
        self._paused_until = 0.0  # The end of the pause that the server asked for.
        self._attempt_at = self._delivered_at = self._failure_queued_at = -math.inf
        self._patience = PROGRESS_SECONDS  # For one attempt.
        self.closed = False
        metrics.add(names.SPANS_SENT, (self.name,), 0)
        metrics.add(names.SPANS_DROPPED, (self.name, "queue_full"), 0)
        threading.Thread(target=self._run, name=f"vllm-tracing-{self.name}", daemon=True).start()

    def is_half_full(self) -> bool:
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
            return self._backlog.holds(number)

    def put(self, spans: list[Span], important: bool) -> None:
        try:
            data = self._encoder.trace(spans)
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

    def lose(self, spans: int, reason: str) -> None:
        if spans:
            with self._lock:
                self._dropped[reason] += spans
            self._metrics.add(names.SPANS_DROPPED, (self.name, reason), spans)

    def start_flush(self, attempts: float) -> Callable[[float], bool]:
        """Send now. The result waits until a monotonic deadline, and says if all arrived.

        It gives up earlier when this many new attempts have failed.
        """
        with self._lock:
            through = self._flush_through = self.newest
            dropped = self._dropped.total()
            most_failures = self._failures + bool(self._backlog.in_flight) + attempts
            self._retry_at = self._failures_in_a_row = 0
            self._changed.notify_all()

        def wait(deadline: float) -> bool:
            with self._lock:
                while self.holds(through):
                    left = deadline - time.monotonic()
                    if (
                        left <= 0
                        or self._paused_until > deadline
                        or self._failures >= most_failures
                    ):
                        return False
                    self._changed.wait(min(left, 3600))
                return self._dropped.total() == dropped and self._last_error is None

        return wait

    def close(self) -> None:
        """Give up on what is left. A thread that is stuck in an attempt is left behind."""
        with self._lock:
            if self.closed:
                return
            self.closed, backlog, self._backlog = True, self._backlog, Backlog(0)
            self.lose(backlog.spans + backlog.spans_in_flight, "closed")
            if self._dropped:
                causes = "; ".join(DROP_REASONS[reason] for reason in self._dropped)
                cause = self._last_error or ("no answer" if backlog.in_flight else causes)
                self._log.final_count(cause, self._dropped.total())
            self._changed.notify_all()

    def health(self) -> dict[str, Any]:
        with self._lock:
            self._notice_if_stuck()
            return self.client.health() | {
                "sent": self._sent,
                "dropped": self._dropped.total(),
                "dropped_by": dict(self._dropped),
                "queued": self._backlog.spans + self._backlog.spans_in_flight,
                "last_error": self._last_error,
            }

    def _queue(self, data: bytes, spans: int, important: bool, failed: bool) -> None:
        with self._lock:
            backlog = self._backlog
            if was_empty := not backlog.spans:
                self._due_at = time.monotonic() + self._delay
            self.newest += 1
            if failed:
                self._newest_failure, self._failure_queued_at = self.newest, time.monotonic()
            shed = backlog.add(Entry(self.newest, data, spans, important))
            if backlog.in_flight:
                self._notice_if_stuck()
            elif was_empty or (backlog.has_a_batch and not self._failures_in_a_row):
                self._changed.notify_all()
            if shed:
                self.lose(shed, "queue_full")
                self._log.overflowed(self._last_error, self._dropped.total())

    def _run(self) -> None:
        while batch := self._next_batch():
            failure: SendFailure | None = SendFailure("a fault in the exporter")
            with guard.guarded("delivery"):
                failure = self.client.send(self._encoder.batch([entry.data for entry in batch]))
            with self._lock:
                if not self.closed:
                    self._settle(failure)
                    self._changed.notify_all()
        self.client.close()

    def _next_batch(self) -> list[Entry]:
        with self._lock:
            while not self.closed:
                is_urgent = self._backlog.has_a_batch or self.holds(self._flush_through)
                start = max(self._retry_at, self._paused_until, 0 if is_urgent else self._due_at)
                if start <= (now := time.monotonic()) and self._backlog.spans:
                    self._attempt_at = now
                    return self._backlog.take()
                self._changed.wait(start - now if self._backlog.spans else None)
        return []

    def _settle(self, failure: SendFailure | None) -> None:
        now, spans = time.monotonic(), self._backlog.spans_in_flight
        if failure and failure.retry:
            self._failures += 1
            self._failures_in_a_row += 1
            self._due_at, self._retry_at = now, now + backoff(self._failures_in_a_row)
            self._paused_until, self._last_error = now + failure.pause, failure.cause
            self.lose(self._backlog.put_back(), "queue_full")
            self._log.will_retry(failure.cause, self._dropped.total())
            return
        self._failures_in_a_row, self._backlog.in_flight = 0, []
        lost = min(spans, spans if failure.rejected is None else failure.rejected) if failure else 0
        self.lose(lost, "refused")
        if lost < spans:
            # One that is slow but steady is making progress too.
            self._patience = max(PROGRESS_SECONDS, 3 * (now - self._attempt_at))
            self._delivered_at = now
        self._sent += spans - lost
        self._metrics.add(names.SPANS_SENT, (self.name,), spans - lost)
        if failure and lost:
            self._last_error = failure.cause
            self._log.refused(failure.cause, self._dropped.total())
        else:
            self._last_error = None
            self._log.delivered(failure.cause if failure else None, self._dropped.total())

    def _has_taken(self, seconds: float) -> bool:
        """Whether an attempt is under way, and has lasted this long."""
        return bool(self._backlog.in_flight) and time.monotonic() - self._attempt_at > seconds

    def _notice_if_stuck(self) -> None:
        """A write to a dead mount or a full pipe never returns, so it cannot report itself."""
        if self._has_taken(self.client.stuck_after) and not self._last_error:
            self._last_error = f"blocked for over {self.client.stuck_after:g} s"
            self._log.will_retry(self._last_error, self._dropped.total())


class _Log:
    """Each kind of trouble at most once a minute, with the running count.

    The trace file, and an endpoint that is no URL, get only one warning for a whole outage.
    """

    def __init__(self, client: Client) -> None:
        self._target, self._warned = client.target, bool(client.problem)
        self._repeats = client.name != FILE and not client.problem
        action = "write the trace file" if client.name == FILE else "send traces to"
        self._cannot = f"Cannot {action} {client.target}"
        self._quiet_until: dict[str, float] = {}

    def will_retry(self, cause: str, dropped: int) -> None:
        self._warn("retry", f"{self._cannot}: {cause}. Traces wait and are retried;", dropped)

    def refused(self, cause: str, dropped: int) -> None:
        self._warn("refused", f"{self._cannot}: {cause}.", dropped)

    def overflowed(self, cause: str | None, dropped: int) -> None:
        full = f"The queue for {self._target} is full ({cause or 'it takes traces too slowly'})"
        self._warn("overflow", f"{full}, and {otel.QUEUE_SIZE.variable} sets its size;", dropped)

    def delivered(self, remark: str | None, dropped: int) -> None:
        if remark:
            guard.warn_once(self._target, f"{self._target} took the traces, but {remark}.")
        if self._warned:
            self._warned = False
            guard.log.info(f"Traces reach {self._target} again; {dropped} spans dropped so far.")

    def final_count(self, cause: str, dropped: int) -> None:
        is_known = not self._repeats and (self._warned or self._quiet_until)
        message = f"{dropped} spans dropped in all, never sent to {self._target}: {cause}."
        guard.log.log(logging.INFO if is_known else logging.WARNING, message)

    def _warn(self, kind: str, message: str, dropped: int) -> None:
        """Remembers whether it was shown, so that a flapping collector cannot flood the log."""
        now = time.monotonic()
        if now >= self._quiet_until.get(kind, 0) and (self._repeats or not self._warned):
            self._quiet_until[kind], self._warned = now + guard.REPEAT_AFTER_SECONDS, True
            guard.log.warning(f"{message} {dropped} spans dropped so far.")
