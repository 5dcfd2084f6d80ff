"""What the operator reads when a destination is in trouble."""

import time
from typing import Literal

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp import otel_settings as otel

# Why a destination lost spans: the keys of a sink's `dropped_by`, and the words for them.
DropReason = Literal["queue_full", "refused", "encoding", "closed", "processor"]
DROP_REASONS: dict[str, str] = {
    "queue_full": f"its queue was full ({otel.QUEUE_SIZE.variable})",
    "refused": "the destination refused them",
    "encoding": "they could not be encoded",
    "closed": "they were still waiting when it was closed",
    "processor": "the span processor raised or timed out",
}


class SinkLog:
    """For a collector: each kind of trouble at most once a minute, with the running count."""

    def __init__(self, target: str) -> None:
        self.target = target
        self._warned = False
        self._quiet_until: dict[str, float] = {}

    def will_retry(self, cause: str, dropped: int) -> None:
        self._warn(
            "retry",
            f"Cannot send traces to {self.target}: {cause}. They wait in memory and are retried; "
            f"{dropped} spans dropped so far.",
        )

    def refused(self, cause: str, dropped: int) -> None:
        message = f"Cannot send traces to {self.target}: {cause}. {dropped} spans dropped so far."
        self._warn("refused", message)

    def overflowed(self, cause: str | None, dropped: int) -> None:
        self._warn(
            "overflow",
            f"The queue for {self.target} is full ({cause or 'it takes traces too slowly'}): "
            f"{dropped} spans dropped so far. {otel.QUEUE_SIZE.variable} sets its size.",
        )

    def delivered(self, remark: str | None, dropped: int) -> None:
        if remark:
            guard.warn_once(self.target, f"{self.target} took the traces, but {remark}.")
        if self._warned:
            self._warned = False
            guard.log.info(f"Traces reach {self.target} again; {dropped} spans dropped so far.")

    def final_count(self, cause: str, dropped: int) -> None:
        guard.log.warning(f"{dropped} spans dropped in all, never sent to {self.target}: {cause}.")

    def _warn(self, kind: str, message: str) -> None:
        """Remembers whether it was shown, so that a flapping collector cannot flood the log."""
        now = time.monotonic()
        if now >= self._quiet_until.get(kind, 0):
            self._quiet_until[kind] = now + guard.REPEAT_AFTER_SECONDS
            self._warned = True
            guard.log.warning(message)


class FileLog(SinkLog):
    """For the trace file: one warning for each outage, however long it lasts."""

    def will_retry(self, cause: str, dropped: int) -> None:
        if not self._warned:
            self._warn(
                "retry",
                f"Cannot write the trace file {self.target}: {cause}. Serving and other exports "
                "go on; traces wait in memory, the oldest dropped first, until it can be written.",
            )

    def overflowed(self, cause: str | None, dropped: int) -> None:
        if not self._warned and not cause:
            super().overflowed(cause, dropped)

    def final_count(self, cause: str, dropped: int) -> None:
        if self._quiet_until:
            guard.log.info(f"{dropped} spans dropped in all, never written.")
        else:
            super().final_count(cause, dropped)


class MisconfiguredLog(SinkLog):
    """For an endpoint that is no URL, which has had its one warning at start-up."""

    def refused(self, cause: str, dropped: int) -> None:
        """Nothing new to say."""

    def final_count(self, cause: str, dropped: int) -> None:
        guard.log.info(f"{dropped} spans dropped in all, for want of a valid endpoint.")
