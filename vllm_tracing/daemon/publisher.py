"""Decides which finished journeys become traces, and sheds them when they come too fast."""

import time
from collections import deque
from typing import NamedTuple

from vllm_tracing import guard, settings
from vllm_tracing.journeys.journey import SHORT_GRACE, Journey
from vllm_tracing.journeys.summary import Summary, summarize
from vllm_tracing.otlp.exporter import Exporter
from vllm_tracing.records import DECISION, OUTSIDE_RATIO, SAMPLED
from vllm_tracing.telemetry.measure import measure
from vllm_tracing.telemetry.spans import SpanBuilder
from vllm_tracing.telemetry.values import MAX_CORES

MAX_WAITING = 4096


def wall_offset() -> int:
    """What turns a monotonic time into Unix time right now. One trace uses one reading."""
    return time.time_ns() - time.monotonic_ns()


class _Waiting(NamedTuple):
    summary: Summary
    kept_for: str | None
    since: int


class Publisher:
    """Metrics count every journey at once; spans are built as time allows, failed ones first."""

    def __init__(self, exporter: Exporter) -> None:
        self.shed = 0
        self._exporter = exporter
        self._builder = SpanBuilder()
        self._slow = settings.KEEP_SLOWER_THAN.get()
        self._failed: deque[_Waiting] = deque()
        self._ordinary: deque[_Waiting] = deque()

    def __len__(self) -> int:
        return len(self._failed) + len(self._ordinary)

    def accept(self, journey: Journey) -> None:
        with guard.guarded("the analysis of a request"):
            summary = summarize(journey)
            request = summary.request
            decision = (request.request_key if request else next(iter(journey.children)))[DECISION]
            kept_for = self._reason_to_keep(summary) if decision == OUTSIDE_RATIO else None
            kept = decision == SAMPLED or kept_for is not None
            if kept:
                failed = any(
                    part.verdict.outcome == "engine_error"
                    for part in ([request] if request else summary.cores)
                )
                waiting = _Waiting(summary, kept_for, time.monotonic_ns())
                (self._failed if failed else self._ordinary).append(waiting)
                if len(self) > MAX_WAITING:
                    kept = self._shed_one() is not summary
            if self._exporter.metrics.enabled:
                measure(self._exporter.metrics, summary, wall_offset(), kept=kept)

    def _reason_to_keep(self, summary: Summary) -> str | None:
        request = summary.request
        # A core that reports elsewhere follows head sampling, so the trace would not be whole.
        if request is None or (
            summary.journey.remote_cores and request.children and not summary.cores
        ):
            return None
        if request.verdict.outcome in ("engine_error", "validation_error"):
            return "error"
        if request.verdict.outcome not in ("success", None):
            return "aborted"
        if any(core.child.core and core.child.core.preemptions for core in summary.cores):
            return "preempted"
        if self._slow is not None and request.end - request.start > self._slow * 1e9:
            return "slow"
        return None

    def _shed_one(self) -> Summary:
        summary = (self._ordinary or self._failed).pop().summary
        spans = sum(1 + len(core.phases) for core in summary.cores[:MAX_CORES])
        self._exporter.shed(spans + (summary.request is not None))
        self.shed += 1
        return summary

    def publish(self, seconds: float) -> None:
        deadline, wall = time.monotonic() + seconds, wall_offset()
        while self and time.monotonic() < deadline:
            failed = bool(self._failed)
            summary, kept_for, _ = (self._failed or self._ordinary).popleft()
            with guard.guarded("the export of a trace"):
                spans = self._builder.build(summary, wall, kept_for)
                self._exporter.export(spans, important=failed)

    def is_past(self, moment: int) -> bool:
        """Whether all that had ended by `moment`, and has waited out its grace, is published."""
        heads = (queue[0] for queue in (self._failed, self._ordinary) if queue)
        return all(head.since > moment + 2 * SHORT_GRACE for head in heads)

    def shed_the_rest(self) -> None:
        while self:
            self._shed_one()
