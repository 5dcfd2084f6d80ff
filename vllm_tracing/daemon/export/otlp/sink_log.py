"""What the operator reads when a destination is in trouble."""

import logging
import time
from collections import deque
from contextlib import suppress

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp import otel_settings as otel


class SinkLog:
    """For a collector: each kind of trouble at most once a minute, with the running count.

    The methods only compose lines, as they are called under the sink's lock. `write` logs them.
    """

    def __init__(self, name: str, target: str) -> None:
        self.name, self.target = name, target
        self._warned = False
        self._quiet_until: dict[str, float] = {}
        self._unwritten: deque[tuple[int, str]] = deque()
        self._remarked = False

    def write(self) -> None:
        while self._unwritten:
            with suppress(IndexError):  # Another thread took the last one.
                guard.log.log(*self._unwritten.popleft())

    def will_retry(self, cause: str, dropped: int) -> None:
        self._warn(
            "retry",
            f"Cannot send traces to {self.target}: {cause}. They wait in memory and are retried; "
            f"{dropped} spans dropped so far.",
        )

    def refused(self, cause: str, dropped: int) -> None:
        self._warn(
            "refused",
            f"Cannot send traces to {self.target}: {cause}. {dropped} spans dropped so far.",
        )

    def overflowed(self, dropped: int, cause: str | None) -> None:
        self._warn(
            "overflow",
            f"The queue for {self.target} is full ({cause or 'it takes traces too slowly'}): "
            f"{dropped} spans dropped so far. {otel.QUEUE_SIZE.variable} sets its size.",
        )

    def delivered(self, dropped: int, remark: str) -> None:
        if remark and not self._remarked:
            self._remarked = True
            self._add(logging.WARNING, f"{self.target} took the traces, but {remark}.")
        if self._warned:
            self._warned = False
            self._add(
                logging.INFO, f"Traces reach {self.target} again; {dropped} spans dropped so far."
            )

    def final_count(self, dropped: int, cause: str) -> None:
        self._add(
            logging.WARNING,
            f"{dropped} spans dropped in all, never sent to {self.target}: {cause}.",
        )

    def _add(self, level: int, message: str) -> None:
        self._unwritten.append((level, message))

    def _warn(self, kind: str, message: str) -> None:
        """Remembers whether it was shown, so that a flapping collector cannot flood the log."""
        now = time.monotonic()
        if now >= self._quiet_until.get(kind, 0):
            self._quiet_until[kind] = now + guard.REPEAT_AFTER_SECONDS
            self._warned = True
            self._add(logging.WARNING, message)


class FileLog(SinkLog):
    """For the trace file: one warning for each outage, however long it lasts."""

    def will_retry(self, cause: str, dropped: int) -> None:
        if not self._warned:
            self._warn(
                "retry",
                f"Cannot write the trace file {self.target}: {cause}. Serving and other exports "
                "go on; traces wait in memory, the oldest dropped first, until it can be written.",
            )

    def overflowed(self, dropped: int, cause: str | None) -> None:
        if not self._warned and not cause:
            super().overflowed(dropped, cause)

    def final_count(self, dropped: int, cause: str) -> None:
        if self._quiet_until:
            self._add(logging.INFO, f"{dropped} spans dropped in all, never written.")
        else:
            super().final_count(dropped, cause)


class MisconfiguredLog(SinkLog):
    """For an endpoint that is no URL, which has had its one warning at start-up."""

    def refused(self, cause: str, dropped: int) -> None:
        """Nothing new to say."""

    def final_count(self, dropped: int, cause: str) -> None:
        self._add(logging.INFO, f"{dropped} spans dropped in all, for want of a valid endpoint.")
