"""Corrects the step model to the pace that the engine really kept.

The model says what a step should take, so it leaves out the steps that something delayed. A replay
needs the mean of them all. The timeline has that, so the cost of decoding is fitted to it again.
What a prefill adds stays as it is, since a delay is small beside it.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence

from vllm_tracing.analysis.model import Core, Second
from vllm_tracing.daemon.causes.least_squares import fit_non_negative
from vllm_tracing.daemon.causes.step_curve import StepCurve, Work

_ENOUGH_SECONDS = 20
# A second that took this many times the usual share of the model's time holds a freeze.
_FROZEN = 2.0


def at_recorded_pace(
    curve: StepCurve, seconds: Iterable[Second], cores: Sequence[Core]
) -> StepCurve:
    contexts, rows = _mean_contexts(cores), []
    for second in seconds:
        if second.steps and (context := contexts.get(second.start_ns // 10**9)):
            # With speculation a decoder has several tokens in a step, and one gap.
            decoders = min(sum(second.gaps.values()) or second.decode_tokens, second.decode_tokens)
            batch = round(decoders / second.steps), round(second.decode_tokens / second.steps)
            by_size = curve.seconds(Work(*batch, 0, 0, False)) - curve.constant
            spent = second.busy - second.prefill - second.steps * by_size
            rows.append((second.steps, decoders * context, spent))
    ratios = [spent / (curve.constant * n + curve.per_context * k or 1) for n, k, spent in rows]
    usual = sorted(ratios)[len(ratios) // 2] if ratios else 0
    rows = [row for row, ratio in zip(rows, ratios, strict=True) if ratio < _FROZEN * usual]
    if len(rows) < _ENOUGH_SECONDS:
        return curve
    steps, context_sums, spent_sums = zip(*rows, strict=True)
    # Under an even load the two terms cannot be told apart. This keeps the model's proportion then.
    weight = 0.1 * len(rows) ** 0.5
    mean_steps = sum(steps) / len(rows)
    constant, per_context = fit_non_negative(
        [*zip(steps, context_sums, strict=True), (weight * mean_steps, 0)],
        (*spent_sums, weight * mean_steps * curve.constant * usual),
    ).tolist()
    return dataclasses.replace(curve, constant=constant, per_context=per_context)


def _mean_contexts(cores: Sequence[Core]) -> dict[int, float]:
    """For each Unix second, the mean length of the requests that were decoding in its middle."""
    lengths = defaultdict(list)
    for core in cores:
        get = core.server.settings.get
        for phase in core.phases:
            start, end, name = phase.start_ns, phase.end_ns, phase.name
            for at in range(round(start / 1e9), round(end / 1e9)) if name == "decode" else ():
                done = ((at + 0.5) * 1e9 - core.start_ns) / (core.end_ns - core.start_ns or 1)
                length = (core.prompt_tokens or 0) + done * (core.output_tokens or 0)
                unseen = get("windowed_share", 0) * max(length - get("sliding_window", 0), 0)
                lengths[at].append(length - unseen)
    return {at: sum(own) / len(own) for at, own in lengths.items()}
