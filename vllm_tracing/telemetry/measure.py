"""A finished journey's contribution to the metrics."""

from vllm_tracing import names
from vllm_tracing.journeys.core_summary import CoreSummary
from vllm_tracing.journeys.summary import Summary
from vllm_tracing.otlp.instruments import Instruments
from vllm_tracing.telemetry.request_metrics import measure_request


def measure(metrics: Instruments, summary: Summary, wall: int, *, kept: bool) -> None:
    if summary.request is not None:
        measure_request(metrics, summary.request, wall, kept)
    for core in summary.cores:
        _core(metrics, core, summary.request.model if summary.request else None)


def _core(metrics: Instruments, core: CoreSummary, name: str | None) -> None:
    core_request = core.child.core
    if core_request is None:
        return
    name = name or (core_request.engine.about.model if core_request.engine.about else None)
    model = (name,)
    for phase in core.phases:
        if phase.waits:
            for reason, time in phase.waits.items():
                metrics.add(names.WAIT_TIME, (name, reason), time / 1e9)
    stall = core_request.stall
    metrics.add(names.PREEMPTIONS, model, core_request.preemptions)
    metrics.add(names.RECOMPUTED_TOKENS, model, core_request.recomputed or 0)
    metrics.add(names.STALL_TIME, model, (stall and stall.lost or 0) / 1e9)
    metrics.add(names.STALLED_REQUESTS, model, int(bool(stall and stall.culprit)))
