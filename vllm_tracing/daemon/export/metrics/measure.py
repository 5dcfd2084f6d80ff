"""A finished journey's contribution to the metrics."""

from vllm_tracing.daemon.causes.prefixes import NEW
from vllm_tracing.daemon.causes.step_timing import StepTiming
from vllm_tracing.daemon.export.metrics.equal_work import measure_speed
from vllm_tracing.daemon.export.metrics.tenant_labels import TenantLabels
from vllm_tracing.daemon.export.otlp.instruments import Instruments, Labels
from vllm_tracing.daemon.journeys.engine import EngineLog
from vllm_tracing.daemon.journeys.summary import CoreSummary, Summary
from vllm_tracing.schema import names
from vllm_tracing.schema.request import Request
from vllm_tracing.schema.verdict import Verdict


def measure(metrics: Instruments, tenants: TenantLabels, summary: Summary, *, kept: bool) -> None:
    if (request := summary.request) is not None:
        verdict, use = request.verdict, None
        if verdict is not None and summary.answers:
            use = (verdict.device_time or 0.0) + (verdict.delayed_others or 0.0)
        tenant = request.tenant and tenants.label(request.tenant, use, summary.end)
        labels = summary.model, tenant
        _request(metrics, request, summary, tenant, kept)
        if summary.counts_for_slo:
            missed = ",".join(request.slo_missed or ()) or None
            metrics.add(names.SLO_REQUESTS, (*labels, missed), 1)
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


def _request(
    metrics: Instruments, request: Request, summary: Summary, tenant: str | None, kept: bool
) -> None:
    model, outcome = summary.model, request.outcome
    labels = (request.operation, "vllm", model, tenant)
    exemplar = (request.trace_id, request.span_id, request.end_ns) if kept else None
    succeeded = outcome == "success"
    error = None if succeeded else outcome
    metrics.record(names.REQUEST_DURATION, (*labels, error), request.seconds, exemplar)
    metrics.add(names.REQUESTS, (request.operation, model, outcome), 1)
    metrics.add_each(names.PHASE_TIME, (model,), request.times)
    metrics.add(names.INPUT_TOKENS, (model, tenant), request.input_tokens)
    metrics.add(names.OUTPUT_TOKENS, (model, tenant), request.output_tokens)
    metrics.add(names.CACHED_TOKENS, (model, tenant), request.cached_tokens)
    if (call := summary.journey.call_end) and (stream := call.stream):
        gap = stream.gap_end - stream.gap_start - stream.client_wait_in_gap
        metrics.record(names.LONGEST_GAP, (model,), max(gap, 0) / 1e9, exemplar)
    if succeeded:
        metrics.record(names.TIME_TO_FIRST_CHUNK, (model,), request.first_chunk, exemplar)
    if request.held is not None:
        metrics.add(names.HELD_STREAMS, (model, request.held.by), 1)
    if error is None and request.output_tokens:
        metrics.record(names.TIME_TO_FIRST_TOKEN, labels, request.first_token, exemplar)
        metrics.record(names.TIME_PER_OUTPUT_TOKEN, labels, request.tpot, exemplar)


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
