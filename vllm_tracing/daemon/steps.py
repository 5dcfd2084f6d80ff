"""Exports a sample of scheduler steps, as events on spans of a bounded size, and measures all."""

import random
from collections import defaultdict

from vllm_tracing.daemon.causes.step_timing import StepTiming
from vllm_tracing.daemon.engine_traces import wall_offset
from vllm_tracing.daemon.export.metrics.measure import measure_step
from vllm_tracing.daemon.export.otlp import otel_settings
from vllm_tracing.daemon.export.otlp.model import Event
from vllm_tracing.daemon.export.spans.values import new_trace, span_of
from vllm_tracing.daemon.journeys.engine import EngineLog, StepSummary
from vllm_tracing.daemon.journeys.journey import SECOND
from vllm_tracing.daemon.part import Hub, Part
from vllm_tracing.schema import names, settings
from vllm_tracing.schema.attributes import to_attributes
from vllm_tracing.schema.steps import SampledSteps, StepEvent

_MAX_EVENTS = 100
_MAX_AGE = 2 * SECOND


class Steps(Part):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._most = min(_MAX_EVENTS, otel_settings.EVENT_COUNT.get() or _MAX_EVENTS)
        self._held: defaultdict[int | None, list[StepSummary]] = defaultdict(list)  # By rank.
        settings.follow(self._read_settings)

    def _read_settings(self) -> None:
        self._rate = settings.STEP_SAMPLE_RATE.get()

    def on_step(self, engine: EngineLog, step: StepSummary) -> None:
        if self._rate and random.random() < self._rate:
            self._held[engine.rank].append(step)

    def on_timed(self, engine: EngineLog, step: StepTiming) -> None:
        measure_step(self.metrics, engine, step)

    def tick(self, now: int) -> None:
        clock = self.intake.clock
        for rank, steps in self._held.items():
            # The newest step's finishes may still be on their way.
            while steps and (ready := len(steps) - (clock - steps[-1].end < _MAX_AGE // 4)):
                if ready < self._most and clock - steps[0].end <= _MAX_AGE:
                    break
                self._export(rank, min(ready, self._most))

    def write_now(self) -> None:
        for rank, steps in self._held.items():
            while steps:
                self._export(rank, self._most)

    def _export(self, rank: int | None, count: int) -> None:
        steps, wall = self._held[rank][:count], wall_offset()
        del self._held[rank][:count]
        times = min(step.start for step in steps) + wall, max(step.end for step in steps) + wall
        events = [step_event(step, step.end + wall) for step in steps]
        span = span_of(SampledSteps(*new_trace(), *times, engine=rank), events=events)
        self.exporter.export([span], important=False)


def step_event(step: StepSummary, unix_time: int) -> Event:
    plan = step.plan
    facts = StepEvent(
        step=plan.step,
        seconds=(step.end - step.start) / 1e9,
        running=plan.running,
        waiting=plan.waiting,
        prefill_tokens=step.prefill_tokens,
        decode_tokens=None if plan.tokens is None else plan.tokens - step.prefill_tokens,
        finished=step.finished,
        preempted=step.preempted,
        kv_usage=plan.kv_usage,
    )
    return Event(names.STEP_EVENT, unix_time, to_attributes(facts))
