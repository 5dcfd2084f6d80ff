"""Notes in the trace file and in dumps that say when they do not hold the whole traffic."""

from collections import Counter
from dataclasses import asdict
from time import monotonic_ns
from typing import Any

from vllm_tracing.daemon.engine_traces import wall_offset
from vllm_tracing.daemon.export.otlp.model import Span
from vllm_tracing.daemon.export.otlp.trace_file import FILE
from vllm_tracing.daemon.export.spans.values import new_trace, span_of
from vllm_tracing.daemon.journeys.journey import SECOND
from vllm_tracing.daemon.part import Hub, Part
from vllm_tracing.daemon.sampling import sampler_in_force
from vllm_tracing.schema import names, settings
from vllm_tracing.schema.coverage import CoverageNote

_SIGN_OF_LIFE_EVERY = 60 * SECOND  # An idle server writes nothing else, and its GPUs cost money.
_RECORDER: dict[str, Any] = {"sampler": "recorder", "ratio": 1.0}


class CoverageNotes(Part):
    period = 10 * SECOND

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._in_force: dict[str, Any] = {}
        self._since = self._noted = self.intake.clock
        self._counted: Counter[str] = Counter()
        self._file_only = not settings.EXPORT_TIMELINE.get()
        settings.follow(self._read_settings)

    def _read_settings(self) -> None:
        in_force, now = {**sampler_in_force(), "paused": settings.is_paused()}, monotonic_ns()
        if in_force != self._in_force:
            self._close_period(now)
            self._in_force = in_force
            self._write(_note(now, now, in_force), repeat_as=names.COVERAGE_SPAN)

    def tick(self, now: int) -> None:
        self.write_now()
        if now - self._noted >= _SIGN_OF_LIFE_EVERY:
            self._noted = now
            self._write(_note(now, now, self._in_force))

    def write_now(self) -> None:
        self._close_period(self.intake.clock)

    def finish(self) -> None:
        self._close_period(now := monotonic_ns())
        self._write(_note(now, now, self._in_force))

    def _close_period(self, end: int) -> None:
        """Note what has gone missing since the previous call, if anything has."""
        sinks, start = self.exporter.health()["sinks"], self._since
        dropped_spans = sum(sink["dropped"] for sink in sinks if sink["name"] == FILE)
        totals = Counter(asdict(self.missing) | {"dropped_spans": dropped_spans})
        self.recorder.pin(names.COVERAGE_SPAN, _note(start, start, _RECORDER))
        self._since = end = max(end, start)
        missing, self._counted = totals - self._counted, totals
        paused = self._in_force.get("paused", False)
        unrecorded = missing.pop("unrecorded", 0)
        if missing or paused:
            self._write(_note(start, end, {**self._in_force, **missing}))
        # The recorder ignores the ratio, and does not depend on the file.
        missing["unsampled_requests"], missing["dropped_spans"] = unrecorded, 0
        if +missing or paused:
            self.recorder.add(_note(start, end, {**_RECORDER, "paused": paused, **+missing}))

    def _write(self, note: list[Span], repeat_as: str | None = None) -> None:
        self.exporter.export(note, important=True, file_only=self._file_only, repeat_as=repeat_as)


def _note(start: int, end: int, facts: dict[str, Any]) -> list[Span]:
    wall = wall_offset()
    return [span_of(CoverageNote(*new_trace(), start + wall, end + wall, **facts))]
