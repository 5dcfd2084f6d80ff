"""Step times that can be compared between replicas, whatever their load.

A busier replica has larger batches, so its mean step is longer on the same hardware. Each step is
therefore counted under the nearest of a grid of standard batches, with the time that this batch
would have taken. The step model bridges only the short way to it, so its errors matter little.
"""

import functools
from math import log2
from typing import NamedTuple

from vllm_tracing.daemon.causes.step_curve import Work, attention_of
from vllm_tracing.daemon.causes.step_timing import StepTiming
from vllm_tracing.daemon.export.otlp.instruments import Instruments
from vllm_tracing.daemon.journeys.engine import EngineLog
from vllm_tracing.schema import names

# Less context than this costs next to nothing, so it makes no series of its own.
_LEAST_CONTEXT = 1024


class StandardBatch(NamedTuple):
    label: str
    work: Work


def measure_speed(metrics: Instruments, engine: EngineLog, step: StepTiming) -> None:
    if not (step.curve and step.expected and step.on_device and engine.about):
        return
    if not engine.history.model.is_settled:
        return
    label, work = nearest_standard(step.on_device.work)
    labels = engine.about.model, str(engine.rank or 0), label
    seconds = step.curve.seconds(work) * step.seconds / step.expected
    metrics.add(names.EQUAL_WORK_TIME, labels, seconds)
    metrics.add(names.EQUAL_WORK_STEPS, labels, 1)


def nearest_standard(work: Work) -> StandardBatch:
    """Powers of two. Beside a prefill the context matters less, and has powers of four."""
    stride = 2 if work.has_prefill else 1
    context = stride * round(log2(max(work.context, _LEAST_CONTEXT)) / stride)
    tokens = round(log2(max(work.tokens, 1)))
    # With drafts, a decoding request has several tokens in a step.
    each = 0 if work.has_prefill else max(round(work.tokens / max(work.sequences, 1)), 1)
    return _standard(2**tokens, 2**context, each)


@functools.lru_cache(maxsize=1024)
def _standard(tokens: int, context: int, tokens_a_decoder: int) -> StandardBatch:
    if tokens_a_decoder:
        work = Work(max(tokens // tokens_a_decoder, 1), tokens, 0.0, context, False)
    else:
        work = Work(1, tokens, attention_of(0, tokens), context, True)
    return StandardBatch(f"{'prefill' if work.has_prefill else 'decode'}/{tokens}/{context}", work)
