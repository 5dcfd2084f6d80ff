"""The way out for traces that are about an engine, and not about one request."""

import threading
import time

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp.exporter import Exporter
from vllm_tracing.daemon.export.otlp.model import Span
from vllm_tracing.daemon.recorder import Recorder
from vllm_tracing.schema import settings
from vllm_tracing.schema.versions import version_of

VLLM_VERSION = version_of("vllm")  # Read now, as an upgrade leaves a running server as it was.
_DELIVERY_TIMEOUT = 5.0


def wall_offset() -> int:
    """What turns a monotonic time into Unix time right now. One trace uses one reading."""
    # A pause between the two clocks lowers a reading, and would look like the clock stepping back.
    return max(time.time_ns() - time.monotonic_ns(), time.time_ns() - time.monotonic_ns())


class EngineTraces:
    """They are few, so no ratio applies. A sampler that declines every root leaves the file."""

    def __init__(self, exporter: Exporter, recorder: Recorder) -> None:
        self._exporter, self._recorder = exporter, recorder
        self._withheld: dict[str, list[Span]] = {}
        settings.follow(self._read_settings)

    def _read_settings(self) -> None:
        is_off = settings.SAMPLER.get().endswith("always_off")
        self.enabled = not is_off or settings.EXPORT_TIMELINE.get()
        if self.enabled:
            withheld, self._withheld = self._withheld, {}
            for name, spans in withheld.items():
                self.publish(spans, repeat_as=name)

    def publish(
        self, spans: list[Span], *, file_only: bool = False, repeat_as: str | None = None
    ) -> None:
        """With `repeat_as`, it also begins each later file and dump, until it is replaced."""
        if not self.enabled:
            if repeat_as is not None and not file_only:  # `set` may yet change the sampler.
                self._withheld[repeat_as] = spans
            file_only = True
        self._exporter.export(spans, important=True, file_only=file_only, repeat_as=repeat_as)
        if repeat_as is None:
            self._recorder.add(spans)
        else:
            self._recorder.pin(repeat_as, spans)

    def deliver_now(self) -> None:
        """Send the queued traces and the metrics ahead of their timers, without waiting."""
        self._exporter.flush_metrics(0)
        threading.Thread(target=self._deliver, daemon=True).start()

    def _deliver(self) -> None:
        with guard.guarded("a flush"):
            self._exporter.flush(_DELIVERY_TIMEOUT)
