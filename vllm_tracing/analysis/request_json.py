"""One request as `explain --request --json` prints it. Lengths are seconds; null is unknown.

Every field of the schema's `Request`, `Verdict` and `Core` is there under its own name.
"""

from msgspec.structs import asdict

from vllm_tracing.analysis.diagnosis import describe_handover, diagnose
from vllm_tracing.analysis.model import Core, Handover, Request, Traces
from vllm_tracing.analysis.otlp import Json
from vllm_tracing.schema.attributes import Attributed, Spanned, as_written

_LEFT_OUT = {"start_ns", "end_ns", "input_messages", "output_messages"}


def picked(item: object, names: str) -> Json:
    """These of its attributes. One that it lacks is unknown."""
    return {name: getattr(item, name, None) for name in names.split()}


def fields_json(item: Attributed) -> Json:
    return {
        name: fields_json(value) if isinstance(value, Attributed) else value
        for name, value in asdict(as_written(item)).items()
        if name not in _LEFT_OUT
    }


def ids_json(span: Spanned) -> Json:
    return {name: getattr(span, name) or None for name in ("trace_id", "span_id")}


def brief_json(request: Request) -> Json:
    return {
        "id": request.id,
        **ids_json(request),
        "start_unix_nano": request.start_ns,
        "duration": request.seconds,
        "outcome": request.outcome,
        "cause": request.verdict.cause,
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
    more = picked(core, "finish_status prompt_tokens output_tokens")
    return fields_json(core) | more | {"followed": core in request.followed_cores, "phases": phases}


def _verdict_json(request: Request) -> Json:
    culprit = None
    if blame := request.blame:
        culprit = fields_json(blame) | {"id": blame.request_id, "trace_id": request.linked_trace_id}
        culprit |= ids_json(request.culprit) if request.culprit else {}
        culprit["in_file"] = request.culprit is not None
    return fields_json(request.verdict) | {
        "recorded": not request.is_derived,
        "culprit": culprit,
        "victims": [
            brief_json(victim) | {"seconds": victim.blame and victim.blame.seconds}
            for victim in request.victims
        ],
    }


def request_json(request: Request, traces: Traces) -> Json:
    diagnosis = diagnose(request)
    return {
        **brief_json(request),
        **fields_json(request),
        **picked(request, "per_token longest_gap preemptions shape"),
        "server": request.server.name,
        "preprocess": request.preprocess or None,
        "explanation": diagnosis.sentence,
        "settings": [advice._asdict() for advice in diagnosis.advice],
        "verdict": _verdict_json(request),
        "cores": [_core_json(core, request) for core in request.cores],
        "handover": request.handover and _handover_json(request.handover, request, traces),
        **picked(traces, "simulated warnings"),
    }


def _handover_json(handover: Handover, request: Request, traces: Traces) -> Json:
    return {
        "explanation": describe_handover(handover),
        "duration": request.seconds,
        "first_token": request.first_token,
        **picked(handover, "between same_clock kv_load"),
        "transferred_tokens": handover.decode.transferred_tokens,
        "prefill": request_json(handover.prefill, traces),
        "decode": request_json(handover.decode, traces),
    }
