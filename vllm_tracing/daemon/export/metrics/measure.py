"""A finished journey's contribution to the metrics."""

from vllm_tracing.daemon.causes.prefixes import NEW
from vllm_tracing.daemon.causes.step_timing import StepTiming
from vllm_tracing.daemon.causes.verdict import Causes
from vllm_tracing.daemon.export.metrics.equal_work import measure_speed
from vllm_tracing.daemon.export.metrics.request_metrics import measure_request
from vllm_tracing.daemon.export.metrics.tenant_labels import TenantLabels
from vllm_tracing.daemon.export.otlp.instruments import Instruments, Labels
from vllm_tracing.daemon.journeys.core_summary import CoreSummary
from vllm_tracing.daemon.journeys.engine import EngineLog
from vllm_tracing.daemon.journeys.summary import Summary
from vllm_tracing.schema import names


def measure(
    metrics: Instruments, tenants: TenantLabels, summary: Summary, wall: int, *, kept: bool
) -> None:
    request, causes = summary.request, summary.causes
    if request is not None:
        tenant = request.tenant and tenants.label(request.tenant, _use(summary), request.end)
        labels = request.model, tenant
        measure_request(metrics, request, tenant, wall, kept)
        if summary.slo_missed is not None:
            metrics.add(names.SLO_REQUESTS, (*labels, ",".join(summary.slo_missed) or None), 1)
        if causes is not None:
            _causes(metrics, labels, causes)
    for core in summary.cores:
        _core(metrics, core, request.model if request else None)


def measure_step(metrics: Instruments, engine: EngineLog, step: StepTiming) -> None:
    if metrics.enabled:
        measure_speed(metrics, engine, step)
    if step.excess is not None:
        model = engine.about.model if engine.about else None
        for cause, seconds in step.excess.by_cause().items():
            metrics.add(names.SLOW_STEP_TIME, (model, cause), seconds)


def _use(summary: Summary) -> float | None:
    request, causes = summary.request, summary.causes
    if request is None or causes is None or not request.children:
        return None
    return (causes.device_time or 0.0) + (causes.delayed_others or 0.0)


def _causes(metrics: Instruments, labels: Labels, causes: Causes) -> None:
    metrics.add_each(names.CAUSE_TIME, labels, causes.times)
    metrics.add(names.CAUSE_REQUESTS, (*labels, causes.name), 1)
    if causes.unusual is not None:
        metrics.add(names.UNUSUAL_REQUESTS, (*labels, causes.unusual), 1)
    metrics.add(names.DELAYED_OTHERS_TIME, labels, causes.delayed_others or 0.0)
    metrics.add(names.DEVICE_TIME, labels, causes.device_time or 0.0)


def _core(metrics: Instruments, core: CoreSummary, name: str | None) -> None:
    ran = core.child.core
    if ran is None:
        return
    name = name or (ran.engine.about.model if ran.engine.about else None)
    model = (name,)
    for phase in core.phases:
        if phase.waits:
            metrics.add_each(names.WAIT_TIME, model, phase.waits, 1e9)
    metrics.add(names.PREEMPTIONS, model, ran.preemptions)
    metrics.add(names.RECOMPUTED_TOKENS, model, ran.recomputed or 0)
    if core.longest_gap is not None:
        metrics.record(names.ENGINE_LONGEST_GAP, model, core.longest_gap / 1e9)
    if ran.first_computed and ran.engine.history.settings.get("enable_prefix_caching"):
        seen_before = ran.miss.tokens if ran.miss else 0
        metrics.add(names.CACHE_MISSED_TOKENS, (name, NEW), ran.first_computed - seen_before)
        if ran.miss and seen_before:
            metrics.add(names.CACHE_MISSED_TOKENS, (name, ran.miss.reason), seen_before)
