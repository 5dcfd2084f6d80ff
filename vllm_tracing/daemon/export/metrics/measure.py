"""A finished journey's contribution to the metrics."""

from vllm_tracing.daemon.causes.prefixes import NEW
from vllm_tracing.daemon.causes.step_timing import StepTiming
from vllm_tracing.daemon.export.metrics.equal_work import measure_speed
from vllm_tracing.daemon.export.metrics.tenant_labels import TenantLabels
from vllm_tracing.daemon.export.otlp.instruments import Instruments, Measurements
from vllm_tracing.daemon.journeys.engine import EngineLog
from vllm_tracing.daemon.journeys.summary import CoreSummary, Summary
from vllm_tracing.schema import names
from vllm_tracing.schema.request import Request


def measure(metrics: Instruments, tenants: TenantLabels, summary: Summary, *, kept: bool) -> None:
    if (request := summary.request) is not None:
        verdict, use = request.verdict, None
        if verdict is not None and summary.answers:
            use = (verdict.device_time or 0.0) + (verdict.delayed_others or 0.0)
        tenant = request.tenant and tenants.label(request.tenant, use, summary.end)
        exemplar = (request.trace_id, request.span_id, request.end_ns) if kept else None
        metrics.add_all(_of_request(request, summary, tenant), exemplar)
    for core in summary.cores:
        metrics.add_all(_of_core(core, summary.model))


def measure_step(metrics: Instruments, engine: EngineLog, step: StepTiming) -> None:
    if metrics.enabled:
        measure_speed(metrics, engine, step)
    if step.excess is not None:
        model = engine.about.model if engine.about else None
        for cause, seconds in step.excess.by_cause().items():
            metrics.add(names.SLOW_STEP_TIME, (model, cause), seconds)


def _of_request(request: Request, summary: Summary, tenant: str | None) -> Measurements:
    model, operation, outcome = summary.model, request.operation, request.outcome
    by_tenant, gen_ai = (model, tenant), (operation, "vllm", model, tenant)
    error = None if outcome == "success" else outcome
    yield names.REQUEST_DURATION, (*gen_ai, error), request.seconds
    yield names.REQUESTS, (operation, model, outcome), 1
    for phase, seconds in request.times.items():
        yield names.PHASE_TIME, (model, phase), seconds
    yield names.INPUT_TOKENS, by_tenant, request.input_tokens
    yield names.OUTPUT_TOKENS, by_tenant, request.output_tokens
    yield names.CACHED_TOKENS, by_tenant, request.cached_tokens
    if (call := summary.journey.call_end) and (stream := call.stream):
        gap = stream.gap_end - stream.gap_start - stream.client_wait_in_gap
        yield names.LONGEST_GAP, (model,), max(gap, 0) / 1e9
    if outcome == "success":
        yield names.TIME_TO_FIRST_CHUNK, (model,), request.first_chunk
    if request.held is not None:
        yield names.HELD_STREAMS, (model, request.held.by), 1
    if error is None and request.output_tokens:
        yield names.TIME_TO_FIRST_TOKEN, gen_ai, request.first_token
        yield names.TIME_PER_OUTPUT_TOKEN, gen_ai, request.tpot
    if summary.counts_for_slo:
        yield names.SLO_REQUESTS, (model, tenant, ",".join(request.slo_missed or ()) or None), 1
    if (verdict := request.verdict) is not None:
        for cause, seconds in verdict.ledger.items():
            yield names.CAUSE_TIME, (model, tenant, cause), seconds
        yield names.CAUSE_REQUESTS, (model, tenant, verdict.cause), 1
        if summary.unusual is not None:
            yield names.UNUSUAL_REQUESTS, (model, tenant, summary.unusual), 1
        yield names.DELAYED_OTHERS_TIME, by_tenant, verdict.delayed_others or 0.0
        yield names.DEVICE_TIME, by_tenant, verdict.device_time or 0.0


def _of_core(core: CoreSummary, model: str | None) -> Measurements:
    if (ran := core.child.core) is None:
        return
    model = model or (ran.engine.about.model if ran.engine.about else None)
    for phase in core.phases:
        for reason, nanoseconds in phase.waits.items() if phase.waits else ():
            yield names.WAIT_TIME, (model, reason), nanoseconds / 1e9
    yield names.PREEMPTIONS, (model,), ran.preemptions
    yield names.RECOMPUTED_TOKENS, (model,), ran.recomputed or 0
    if core.longest_gap is not None:
        yield names.ENGINE_LONGEST_GAP, (model,), core.longest_gap / 1e9
    if ran.first_computed and ran.engine.history.settings.get("enable_prefix_caching"):
        seen_before = ran.miss.tokens if ran.miss else 0
        yield names.CACHE_MISSED_TOKENS, (model, NEW), ran.first_computed - seen_before
        if ran.miss and seen_before:
            yield names.CACHE_MISSED_TOKENS, (model, ran.miss.reason), seen_before
