"""A finished journey's contribution to the metrics."""

from vllm_tracing.daemon.causes.prefixes import NEW
from vllm_tracing.daemon.causes.step_timing import StepTiming
from vllm_tracing.daemon.export.metrics.equal_work import measure_speed
from vllm_tracing.daemon.export.metrics.request_metrics import measure_request
from vllm_tracing.daemon.export.metrics.tenant_labels import TenantLabels
from vllm_tracing.daemon.export.otlp.instruments import Instruments, Labels
from vllm_tracing.daemon.journeys.engine import EngineLog
from vllm_tracing.daemon.journeys.summary import CoreSummary, Summary
from vllm_tracing.schema import names
from vllm_tracing.schema.verdict import Verdict


def measure(metrics: Instruments, tenants: TenantLabels, summary: Summary, *, kept: bool) -> None:
    if (request := summary.request) is not None:
        verdict, use = request.verdict, None
        if verdict is not None and summary.answers:
            use = (verdict.device_time or 0.0) + (verdict.delayed_others or 0.0)
        tenant = request.tenant and tenants.label(request.tenant, use, summary.end)
        labels = summary.model, tenant
        measure_request(metrics, request, summary, tenant, kept)
        if summary.counts_for_slo:
            metrics.add(
                names.SLO_REQUESTS, (*labels, ",".join(request.slo_missed or ()) or None), 1
            )
        if verdict is not None:
            _causes(metrics, labels, verdict, summary.unusual)
    for core in summary.cores:
        _core(metrics, core, summary.model)


def measure_step(metrics: Instruments, engine: EngineLog, step: StepTiming) -> None:
    if metrics.enabled:
        measure_speed(metrics, engine, step)
    if step.excess is not None:
        model = engine.about.model if engine.about else None
        for cause, seconds in step.excess.by_cause().items():
            metrics.add(names.SLOW_STEP_TIME, (model, cause), seconds)


def _causes(metrics: Instruments, labels: Labels, verdict: Verdict, unusual: str | None) -> None:
    metrics.add_each(names.CAUSE_TIME, labels, verdict.ledger)
    metrics.add(names.CAUSE_REQUESTS, (*labels, verdict.cause), 1)
    if unusual is not None:
        metrics.add(names.UNUSUAL_REQUESTS, (*labels, unusual), 1)
    metrics.add(names.DELAYED_OTHERS_TIME, labels, verdict.delayed_others or 0.0)
    metrics.add(names.DEVICE_TIME, labels, verdict.device_time or 0.0)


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
