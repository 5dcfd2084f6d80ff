"""The verdict on `llm_request`: the ledger, the culprit, and the sentence that says it."""

from vllm_tracing.daemon.causes import wording
from vllm_tracing.daemon.causes.advice import advice_for
from vllm_tracing.daemon.causes.verdict import Causes, threshold
from vllm_tracing.daemon.export.otlp.model import Attributes
from vllm_tracing.daemon.export.spans.values import seconds
from vllm_tracing.daemon.journeys.cause_summary import block_behind_hold
from vllm_tracing.daemon.journeys.request_summary import RequestSummary
from vllm_tracing.schema.records import BY_GC, TRACE_ID


def cause_attributes(request: RequestSummary, causes: Causes, *, name_culprits: bool) -> Attributes:
    attributes: Attributes = {f"vllm.cause.time.{c}": time for c, time in causes.times.items()}
    attributes["vllm.cause.name"] = causes.name
    attributes["vllm.cause.unpriced"] = causes.unpriced
    attributes["vllm.device.time"] = causes.device_time
    attributes["vllm.delayed_others.time"] = causes.delayed_others
    hold = _hold(request, causes, name_culprits)
    if causes.culprit is None and causes.unusual is None and hold is None:
        return attributes
    attributes["vllm.cause.unusual"] = causes.is_unusual or None
    attributes["vllm.cause.shared_by"] = causes.shared_by
    if (culprit := causes.culprit) is not None:
        attributes["vllm.culprit.time"] = culprit.seconds
        attributes["vllm.culprit.cause"] = culprit.cause
        if name_culprits:
            name = culprit.account.request_id if culprit.account else None
            attributes["vllm.culprit.request_id"] = name
            attributes["vllm.culprit.tenant"] = culprit.tenant
    details = _details(request, hold, name_culprits)
    attributes["vllm.cause.text"] = wording.describe(causes, details)
    attributes["vllm.cause.advice"] = _advice(request, causes, details)
    return attributes


def _details(
    request: RequestSummary, hold: wording.StreamHold | None, name_culprits: bool
) -> wording.Details:
    core = request.last_core
    ran = core.child.core if core else None
    if core is None or ran is None:
        return wording.Details(name_culprits=name_culprits, hold=hold)
    return wording.Details(
        name_culprits=name_culprits,
        longest_gap=seconds(core.longest_gap),
        preemptions=ran.preemptions,
        recomputed_tokens=ran.recomputed,
        miss=ran.miss,
        room_elsewhere=core.other_engine_had_room,
        slowed_by=ran.engine.books.slowed_by(core.start, core.end),
        hold=hold,
    )


def _hold(
    request: RequestSummary, causes: Causes, name_culprits: bool
) -> wording.StreamHold | None:
    held = request.held
    if held is None or held.time / 1e9 < threshold(causes.seconds):
        return None
    block, blocker = block_behind_hold(request, causes), None
    if block is not None and block.by == BY_GC:
        blocker = "a garbage collection"
    elif block is not None and block.blocker is not None:
        request_key, request_id = block.blocker.request_key, block.blocker.request_id
        name = f"request {request_id}" if request_id else f"trace {request_key[TRACE_ID]}"
        blocker = name if name_culprits else "another request"
    return wording.StreamHold(held.by, held.at == "first_chunk", held.time / 1e9, blocker)


def _advice(request: RequestSummary, causes: Causes, details: wording.Details) -> str | None:
    ran = request.last_core.child.core if request.last_core else None
    if causes.culprit is None and causes.unusual is None:
        subject = "api_blocked" if details.hold and details.hold.by == "api_busy" else ""
    else:
        subject = wording.losses_to_mention(causes)[0]
    waited = causes.times.get(subject, 0.0) if subject.startswith("queue_") else 0.0
    if waited and causes.slow_while_waiting >= waited / 2:
        return None  # No limit would have helped against a step that stood still.
    if subject == "cache_miss" and details.miss is not None:
        subject = details.miss.reason
    elif subject == "queue_kv_cache" and details.preemptions:
        subject = "preempted"
    return advice_for(subject, ran.engine.books.settings if ran else {})
