"""Writes each engine's timeline and step model, and logs a lasting change of its speed."""

from dataclasses import dataclass

from vllm_tracing import guard
from vllm_tracing.daemon.causes.step_timing import StepTiming
from vllm_tracing.daemon.engine_traces import EngineTraces
from vllm_tracing.daemon.export.spans.timeline_spans import EngineTimeline, step_model_span
from vllm_tracing.daemon.intake import Intake, Sender
from vllm_tracing.daemon.journeys.engine import EngineLog
from vllm_tracing.daemon.journeys.journey import SECOND
from vllm_tracing.daemon.journeys.table import JourneyTable
from vllm_tracing.daemon.part import Part
from vllm_tracing.daemon.publisher import wall_offset
from vllm_tracing.schema import names, settings
from vllm_tracing.schema.attributes import name_of
from vllm_tracing.schema.records import EngineInfo, StepDone
from vllm_tracing.schema.steps import EngineSecond

_WRITE_EVERY = 10 * SECOND
_MODEL_EVERY = 60 * SECOND


@dataclass(slots=True)
class _Followed:
    timeline: EngineTimeline
    # When its step model was last written, and from how many steps that had learned.
    model_at: int = 0
    model_steps: int = 0


class Timelines(Part):
    record_types = (EngineInfo, StepDone)

    def __init__(self, traces: EngineTraces, table: JourneyTable, intake: Intake) -> None:
        self._traces, self._table, self._intake = traces, table, intake
        self._file_only = not settings.EXPORT_TIMELINE.get()
        self._engines: dict[EngineLog, _Followed] = {}
        self._written_at = self._caught_up_at = intake.clock

    def on_record(self, sender: Sender, record: EngineInfo | StepDone) -> None:
        engine = sender.source.engines[record.engine]
        if (followed := self._engines.get(engine)) is not None:
            if engine.last_step is not None:
                followed.timeline.add_step(engine.last_step)
        elif isinstance(record, EngineInfo):
            timeline = EngineTimeline(engine, self._intake.clock, wall_offset())
            self._engines[engine] = _Followed(timeline)

    def on_timed(self, engine: EngineLog, step: StepTiming) -> None:
        if (followed := self._engines.get(engine)) is None:
            return
        followed.timeline.add_timing(step)
        if (factor := step.speed_change) is not None:
            followed.model_at = 0
            guard.warn(
                f"speed of engine {engine.rank}, {factor > 1}",
                f"Engine {engine.rank or 0} has changed speed: the same work now takes "
                f"{factor:.2g} times as long. From here on, that counts as its normal speed.",
            )

    def tick(self, now: int) -> None:
        clock = self._intake.clock
        if clock - self._written_at >= _WRITE_EVERY:
            self._written_at = clock
            self.publish(everything=False)
        elif clock - self._caught_up_at >= SECOND // 2:
            self._catch_up()

    def finish(self) -> None:
        self.publish(everything=True)

    def publish(self, *, everything: bool = True) -> None:
        self._catch_up()
        clock, wall = self._intake.clock, wall_offset()
        for engine, followed in list(self._engines.items()):
            is_gone = engine not in self._table.engines
            for span in followed.timeline.take(clock, wall, everything=everything or is_gone):
                self._traces.hide_tenants(span, name_of(EngineSecond, "holder"))
                self._traces.publish([span], file_only=self._file_only)
            steps = engine.history.model.steps
            is_due = (
                is_gone
                or steps >= 2 * followed.model_steps
                or clock - followed.model_at >= (_MODEL_EVERY if engine.running else _WRITE_EVERY)
            )
            if steps > followed.model_steps and is_due:
                followed.model_at, followed.model_steps = clock, steps
                self._traces.publish(
                    [step_model_span(engine, clock + wall)],
                    file_only=self._file_only,
                    repeat_as=f"{names.STEP_MODEL_SPAN} {engine.rank}",
                )
            if is_gone:
                del self._engines[engine]

    def _catch_up(self) -> None:
        self._caught_up_at = self._intake.clock
        for engine, followed in self._engines.items():
            if engine in self._table.engines:
                followed.timeline.catch_up(self._intake.clock)
