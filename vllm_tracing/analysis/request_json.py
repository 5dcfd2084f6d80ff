"""One request as `explain --request --json` prints it. Lengths are seconds; null is unknown.

`main_cause`, `culprit` and `victims` are about phases and decode stalls, as they were in 0.1.0.
`verdict` has the ledger, and the culprit of any kind.
"""

from vllm_tracing.analysis.causes import ledger_of, main_cause, time_by_phase
from vllm_tracing.analysis.diagnosis import diagnose
from vllm_tracing.analysis.handover import Handover
from vllm_tracing.analysis.model import Core, Request, Traces
from vllm_tracing.analysis.scanner import Json

_REQUEST_FIELDS = (
    "model tenant operation route http_status error_type kept_for partial core_only input_tokens "
    "output_tokens cached_tokens first_token first_chunk per_token longest_gap stream_gap "
    "client_finish stall_time preemptions times bottleneck cores_omitted"
).split()
_CORE_FIELDS = (
    "id engine finish_status abort_reason prompt_tokens output_tokens local_cached_tokens "
    "external_cached_tokens miss_reason missed_tokens miss_age drafted_tokens accepted_tokens "
    "preemptions recomputed_tokens longest_gap stall_time culprit_id culprit_tokens"
).split()


def ids_json(key: str | None) -> Json:
    return {"trace_id": key[:32] if key else None, "span_id": key[32:] if key else None}


def brief_json(request: Request) -> Json:
    parts = time_by_phase(request)
    largest = max(parts, key=parts.__getitem__, default=None)
    return {
        "id": request.id,
        **ids_json(request.key),
        "start_unix_nano": request.start_ns,
        "duration": request.seconds,
        "outcome": request.outcome,
        "main_cause": {"phase": largest[0], "wait_reason": largest[1]} if largest else None,
        "cause": main_cause(request),
    }


def _core_json(core: Core, request: Request) -> Json:
    phases = [
        {
            "name": phase.name,
            "offset": (phase.start_ns - request.start_ns) / 1e9,
            "duration": phase.seconds,
            "wait_reason": phase.wait_reason,
        }
        for phase in core.phases
    ]
    fields = {name: getattr(core, name) for name in _CORE_FIELDS}
    return fields | {"followed": core in request.followed_cores, "phases": phases}


def _stall_culprit_json(request: Request) -> Json | None:
    core = request.stalled_core
    if core is None or core.culprit_id is None:
        return None
    return {
        "id": core.culprit_id,
        **ids_json(core.culprit.key if core.culprit else core.culprit_key),
        "prefill_tokens": core.culprit_tokens,
        "in_file": core.culprit is not None,
    }


def _stall_victims(request: Request, traces: Traces) -> list[Request]:
    victims = [r for r in traces.requests if (core := r.stalled_core) and core.culprit is request]
    return sorted(victims, key=lambda victim: -victim.stall_time)


def _verdict_json(request: Request) -> Json:
    verdict, culprit = request.verdict, None
    if blame := request.blame:
        culprit = {
            "id": blame.request_id,
            "tenant": blame.tenant,
            **ids_json(blame.request.key if blame.request else blame.key),
            "seconds": blame.seconds,
            "cause": blame.cause,
            "in_file": blame.request is not None,
        }
    recorded = ("unusual", "shared_by", "unpriced", "delayed_others", "device_time")
    return {
        "recorded": verdict is not None,
        "ledger": ledger_of(request),
        **{name: getattr(verdict, name, None) for name in recorded},
        "culprit": culprit,
        "victims": [
            brief_json(victim) | {"seconds": victim.blame and victim.blame.seconds}
            for victim in request.victims
        ],
    }


def request_json(request: Request, traces: Traces) -> Json:
    diagnosis, api, parts = diagnose(request), request.api, request.preprocess_parts
    return {
        **brief_json(request),
        **{name: getattr(request, name) for name in _REQUEST_FIELDS},
        "server": request.server.name,
        "shape": dict(request.shape),
        "preprocess": parts.unpack() if parts else None,
        "api": api._asdict() | {"held": api.held._asdict() if api.held else None},
        "crash": request.crash._asdict() if request.crash else None,
        "explanation": diagnosis.sentence,
        "settings": [advice._asdict() for advice in diagnosis.advice],
        "verdict": _verdict_json(request),
        "culprit": _stall_culprit_json(request),
        "victims": [brief_json(victim) for victim in _stall_victims(request, traces)],
        "cores": [_core_json(core, request) for core in request.cores],
        "simulated": traces.simulated,
        "warnings": traces.warnings,
    }


def handover_json(handover: Handover, traces: Traces) -> Json:
    fields = ("between", "same_clock", "kv_load", "transferred_tokens", "first_token")
    return {
        "explanation": handover.describe(),
        "duration": (handover.end_ns - handover.start_ns) / 1e9,
        **{name: getattr(handover, name) for name in fields},
        "prefill": request_json(handover.prefill, traces),
        "decode": request_json(handover.decode, traces),
    }
