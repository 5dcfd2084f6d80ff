"""Writes each engine's timeline and step model, and logs a lasting change of its speed."""

from vllm_tracing import guard
from vllm_tracing.daemon.causes.step_timing import StepTiming
from vllm_tracing.daemon.engine_traces import wall_offset
from vllm_tracing.daemon.export.spans.timeline_spans import WRITE_EVERY, EngineTimeline
from vllm_tracing.daemon.intake import Sender
from vllm_tracing.daemon.journeys.engine import EngineLog, StepSummary
from vllm_tracing.daemon.journeys.journey import SECOND
from vllm_tracing.daemon.part import Hub, Part
from vllm_tracing.schema import names, settings
from vllm_tracing.schema.attributes import name_of
from vllm_tracing.schema.records import EngineInfo, Record
from vllm_tracing.schema.request import Request
from vllm_tracing.schema.steps import EngineSecond

_HOLDER, _TENANT = name_of(EngineSecond, "holder"), name_of(Request, "tenant")


class Timelines(Part):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._file_only = not settings.EXPORT_TIMELINE.get()
        self._timelines: dict[EngineLog, EngineTimeline] = {}
        self._written_at = self._caught_up_at = self.intake.clock

    def on_record(self, sender: Sender, record: Record) -> None:
        if isinstance(record, EngineInfo):
            if (engine := sender.source.engines[record.engine]) not in self._timelines:
                self._timelines[engine] = EngineTimeline(engine, self.intake.clock, wall_offset())

    def on_step(self, engine: EngineLog, step: StepSummary) -> None:
        if (timeline := self._timelines.get(engine)) is not None:
            timeline.add_step(step)

    def on_timed(self, engine: EngineLog, step: StepTiming) -> None:
        if (timeline := self._timelines.get(engine)) is None:
            return
        timeline.add_timing(step)
        if (factor := step.speed_change) is not None:
            guard.warn(
                f"speed of engine {engine.rank}, {factor > 1}",
                f"Engine {engine.rank or 0} has changed speed: the same work now takes "
                f"{factor:.2g} times as long. From here on, that counts as its normal speed.",
            )

    def tick(self, now: int) -> None:
        clock = self.intake.clock
        if clock - self._written_at >= WRITE_EVERY:
            self._written_at = clock
            self._write(everything=False)
        elif clock - self._caught_up_at >= SECOND // 2:
            self._catch_up()

    def write_now(self) -> None:
        self._write(everything=True)

    def _write(self, *, everything: bool) -> None:
        self._catch_up()
        clock, wall = self.intake.clock, wall_offset()
        for engine, timeline in list(self._timelines.items()):
            if is_gone := engine not in self.table.engines:
                del self._timelines[engine]
            for span in timeline.take(clock, wall, everything=everything or is_gone):
                if isinstance(holders := span.attributes.get(_HOLDER), list):
                    span.attributes[_HOLDER] = [name and self._redacted(name) for name in holders]
                self.traces.publish([span], file_only=self._file_only)
            if (model := timeline.take_model(clock, is_last=is_gone)) is not None:
                name = f"{names.STEP_MODEL_SPAN} {engine.rank}"
                self.traces.publish([model], file_only=self._file_only, repeat_as=name)

    def _catch_up(self) -> None:
        self._caught_up_at = self.intake.clock
        for engine, timeline in self._timelines.items():
            if engine in self.table.engines:
                timeline.catch_up(self.intake.clock)

    def _redacted(self, tenant: str) -> str:
        """A span processor knows a tenant by its usual attribute, and may hide it."""
        return str(self.exporter.redact({_TENANT: tenant}).get(_TENANT) or "")
