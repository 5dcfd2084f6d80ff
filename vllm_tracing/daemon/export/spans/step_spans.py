"""A sample of scheduler steps, as events on spans of a bounded size."""

import random
from collections import defaultdict
from collections.abc import Iterator

from vllm_tracing.daemon.export.otlp import otel_settings
from vllm_tracing.daemon.export.otlp.model import Event, Span
from vllm_tracing.daemon.export.spans.values import new_trace, span_of
from vllm_tracing.daemon.journeys.engine import StepSummary
from vllm_tracing.schema import names, settings
from vllm_tracing.schema.attributes import to_attributes
from vllm_tracing.schema.steps import SampledSteps, StepEvent

MAX_EVENTS = 100
_MAX_AGE = 2_000_000_000


class StepSpans:
    def __init__(self) -> None:
        self._most = min(MAX_EVENTS, otel_settings.limits().events or MAX_EVENTS)
        self._held: defaultdict[int | None, list[StepSummary]] = defaultdict(list)
        settings.follow(self._read_settings)

    def _read_settings(self) -> None:
        self._rate = settings.STEP_SAMPLE_RATE.get()

    def offer(self, step: StepSummary) -> None:
        if self._rate and random.random() < self._rate:
            self._held[step.rank].append(step)

    def take(self, now: int, wall: int, *, everything: bool) -> Iterator[Span]:
        for rank, steps in self._held.items():
            while steps:
                # The newest step's finishes may still be on their way.
                ready = len(steps) - (not everything and now - steps[-1].end < _MAX_AGE // 4)
                due = everything or ready >= self._most or now - steps[0].end > _MAX_AGE
                if not ready or not due:
                    break
                batch = steps[: min(ready, self._most)]
                del steps[: len(batch)]
                times = min(s.start for s in batch) + wall, max(s.end for s in batch) + wall
                events = [
                    Event(names.STEP_EVENT, s.end + wall, to_attributes(step_event(s)))
                    for s in batch
                ]
                yield span_of(SampledSteps(*new_trace(), *times, engine=rank), events=events)


def step_event(step: StepSummary) -> StepEvent:
    plan = step.plan
    return StepEvent(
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
