"""Notes in the trace file and in dumps that say when they do not hold the whole traffic."""

from collections import Counter
from time import monotonic_ns
from typing import Any

from vllm_tracing.daemon.export.otlp.exporter import Exporter
from vllm_tracing.daemon.export.otlp.model import Span
from vllm_tracing.daemon.export.otlp.routes import FILE
from vllm_tracing.daemon.export.spans.values import new_trace, span_of
from vllm_tracing.daemon.health import Losses
from vllm_tracing.daemon.intake import Intake
from vllm_tracing.daemon.journeys.journey import SECOND
from vllm_tracing.daemon.live_settings import Control
from vllm_tracing.daemon.part import Part
from vllm_tracing.daemon.publisher import Publisher, wall_offset
from vllm_tracing.daemon.recorder import Recorder
from vllm_tracing.schema import names, settings
from vllm_tracing.schema.coverage import CoverageNote

_PERIOD = 10 * SECOND
_RECORDER: dict[str, Any] = {"sampler": "recorder", "ratio": 1.0}


class Coverage(Part):
    def __init__(
        self,
        exporter: Exporter,
        recorder: Recorder,
        intake: Intake,
        *,
        control: Control,
        publisher: Publisher,
        losses: Losses,
    ) -> None:
        self._exporter, self._recorder, self._intake = exporter, recorder, intake
        self._control, self._publisher, self._losses = control, publisher, losses
        self._revision = -1
        self._state: dict[str, Any] = {}
        self._since = intake.clock
        self._counted: Counter[str] = Counter()
        self._file_only = not settings.EXPORT_TIMELINE.get()

    def tick(self, now: int) -> None:
        if self._control.revision != self._revision:
            self._revision, sampling = self._control.revision, self._publisher.keeper.status()
            state: dict[str, Any] = {"sampler": sampling["sampler"], "ratio": sampling["ratio"]}
            state["paused"] = self._control.paused
            if state != self._state:
                self.close_period(now)
                self._state = state
                self._write(_note(now, now, state), repeat_as=names.COVERAGE_SPAN)
        if self._intake.clock - self._since >= _PERIOD:
            self.close_period(self._intake.clock)

    def finish(self) -> None:
        self.close_period(monotonic_ns())

    def close_period(self, end: int | None = None) -> None:
        """Note what has gone missing since the previous call, if anything has."""
        start, totals = self._since, self._totals()
        self._recorder.pin(names.COVERAGE_SPAN, _note(start, start, _RECORDER))
        self._since = end = max(end or self._intake.clock, start)
        missing, self._counted = totals - self._counted, totals
        paused = self._state.get("paused", False)
        unrecorded = missing.pop("unrecorded", 0)
        if missing or paused:
            self._write(_note(start, end, {**self._state, **missing}))
        # The recorder ignores the ratio, and does not depend on the file.
        missing["unsampled_requests"], missing["dropped_spans"] = unrecorded, 0
        if +missing or paused:
            self._recorder.add(_note(start, end, {**_RECORDER, "paused": paused, **+missing}))

    def _totals(self) -> Counter[str]:
        sinks = self._exporter.health()["sinks"]
        return Counter(
            unsampled_requests=self._publisher.unsampled,
            unrecorded=self._publisher.unrecorded,
            shed_requests=self._publisher.shed,
            dropped_records=self._losses.records_dropped,
            dropped_spans=sum(sink["dropped"] for sink in sinks if sink["name"] == FILE),
        )

    def _write(self, note: list[Span], repeat_as: str | None = None) -> None:
        self._exporter.export(note, important=True, file_only=self._file_only, repeat_as=repeat_as)


def _note(start: int, end: int, facts: dict[str, Any]) -> list[Span]:
    wall = wall_offset()
    return [span_of(CoverageNote(*new_trace(), start + wall, end + wall, **facts))]
