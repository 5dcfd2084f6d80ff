"""A sample of scheduler steps, as events on spans of a bounded size."""

import random
from collections import defaultdict
from collections.abc import Iterator

from vllm_tracing.daemon.export.otlp import otel_settings
from vllm_tracing.daemon.export.otlp.model import Attributes, Event, Span
from vllm_tracing.daemon.export.spans.values import new_id
from vllm_tracing.daemon.journeys.engine import StepSummary
from vllm_tracing.schema import names, settings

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
                events = [Event(names.STEP_EVENT, s.end + wall, step_attributes(s)) for s in batch]
                attributes: Attributes = {"vllm.engine.index": rank}
                yield Span(new_id(16), new_id(), "", names.STEPS_SPAN, *times, attributes, events)


def step_attributes(step: StepSummary) -> Attributes:
    plan = step.plan
    return {
        "step.id": plan.step,
        "step.duration": (step.end - step.start) / 1e9,
        "queue.running": plan.running,
        "queue.waiting": plan.waiting,
        "batch.prefill_tokens": step.prefill_tokens,
        "batch.decode_tokens": None if plan.tokens is None else plan.tokens - step.prefill_tokens,
        "batch.finished": step.finished,
        "batch.preempted": step.preempted,
        "kv.usage": plan.kv_usage,
    }
