"""Says in plain words what happened to one request, and what to change."""

from typing import NamedTuple

from vllm_tracing.analysis.crashes import describe_role
from vllm_tracing.analysis.model import Handover, Request
from vllm_tracing.analysis.wording import count, duration, share_of
from vllm_tracing.schema.advice import flag_of
from vllm_tracing.schema.causes import NO_LOSS, ROUTINE, advice_for, clause, threshold


class AdviceLine(NamedTuple):
    setting: str | None  # As a flag.
    effect: str


_REFUSALS = {
    "too_long": "its prompt and max_tokens were too long together",
    "structured_output": "its structured-output schema or grammar was invalid",
    "unknown_model": "it named a model that is not served",
    "malformed_body": "its body was malformed",
    "media": "its media could not be used",
    "chat_template": "the chat template rejected its messages",
    "unsupported": "it asked for something that this model or server does not support",
    "invalid_parameter": "a parameter was invalid",
    "queued_requests": "too many requests were queued",
    "queued_tokens": "too many prompt tokens were queued",
}
_REFUSAL_ADVICE = {
    "too_long": AdviceLine("--max-model-len", "It limits the prompt and max_tokens together."),
    "queued_tokens": AdviceLine("--max-num-queued-tokens", "A higher value sheds fewer requests."),
    "queued_requests": AdviceLine(
        "--max-num-queued-reqs", "A higher value queues instead of shedding."
    ),
}
_UNPRICED = {
    "too_few_steps": "the engine had run too few steps to know their usual time",
    "poor_fit": "their times do not follow from their work",
    "encoder": "they ran a multimodal encoder",
    "lock_step": "the engines step in lock-step",
    "untraced": "they held requests that were not traced",
}
_HELD_BY = {
    "buffering": "a parser or other buffering held the tokens",
    "api_busy": "the API server was busy",
    "client": "the client was not reading",
}
_BLOCKED_BY = {
    "request": ", mostly by another request",
    "gc": ", mostly by garbage collection",
    "load": ", by many small pieces of work",
}


class Diagnosis(NamedTuple):
    sentence: str  # It can hold client text, which the caller escapes.
    advice: list[AdviceLine]


def diagnose(request: Request) -> Diagnosis:
    if request.handover:
        prefill, decode = map(diagnose, request.handover)
        said = f"On the prefill node: {prefill.sentence} On the decode node: {decode.sentence}"
        advice = [
            AdviceLine(setting, f"On the {role} node: {effect}")
            for role, half in (("prefill", prefill), ("decode", decode))
            for setting, effect in half.advice
        ]
        return Diagnosis(f"{describe_handover(request.handover)} {said}", advice)
    sentences, advice = [_ending(request), describe_role(request)], []
    if (
        request.cores
        or request.verdict.text
        or (not request.span_id and not request.was_turned_away)  # Only its row is here.
        or (request.is_derived and not request.was_turned_away)
    ):
        sentences += _verdict(request)
    if text := request.verdict.advice:
        advice.append(AdviceLine(_flag_advised(request, text), text))
    sentences += _api_side(request)
    if request.refusal_kind in _REFUSAL_ADVICE and not advice:
        advice = [_REFUSAL_ADVICE[request.refusal_kind]]
    if request.core_only:
        sentences.append("Only the engine core's side of it is known.")
    if request.partial:
        sentences.append("Some of its records were missing, so this is only what is known.")
    sentence = " ".join(filter(None, sentences)) or "The trace does not say where its time went."
    return Diagnosis(sentence, advice)


def describe_handover(halves: Handover) -> str:
    prefill, decode = halves
    text = f"Prefill took {duration(prefill.seconds)} on {prefill.server.name}. "
    if halves.between >= 0:
        text += f"It reached {decode.server.name} {duration(halves.between)} later"
    else:
        text += f"It had reached {decode.server.name} {duration(-halves.between)} before that ended"
    if decode.transferred_tokens:
        text += f", which loaded the KV cache of {count(decode.transferred_tokens, 'token')}"
        text += f" in {duration(halves.kv_load)}." if halves.kv_load else "."
    else:
        text += ", which loaded no KV cache from a connector." if decode.cores else "."
    if not halves.same_clock:
        text += " Times across the two hosts are only as good as their clocks agree."
    return text


def _flag_advised(request: Request, text: str) -> str | None:
    """None if the advice is about another one, as it can be when the files lack the settings."""
    verdict = request.verdict
    advice = advice_for(verdict.advice_for or verdict.cause, request.server.settings)
    flag = flag_of(advice.setting) if advice and advice.setting else None
    return flag if flag and flag in text else None


def _matters(seconds: float, request: Request) -> bool:
    return seconds > 0 and seconds >= threshold(request.seconds)


def _work(request: Request, cause: str, seconds: float) -> str:
    """With the sizes that explain it."""
    text = f"It {clause(cause, seconds, request.seconds)}"
    if cause == "own_prefill" and request.input_tokens:
        text += f" of {count(request.input_tokens, 'token')}"
        text += f", {request.cached_tokens:,} of them cached" if request.cached_tokens else ""
    elif cause == "own_decode" and request.output_tokens:
        spent = share_of(seconds, request.seconds)
        text = f"It spent {spent} generating {count(request.output_tokens, 'token')}"
        if len(request.cores) > 1:
            text += f" in {len(request.cores) + request.cores_omitted:,} sequences"
    return text + "."


def _shared(request: Request) -> float:
    return sum([request.verdict.ledger.get(each, 0.0) for each in ROUTINE])


def is_mostly_shared(request: Request) -> bool:
    """Its verdict names no loss, since sharing steps cost it no more than is usual."""
    return request.verdict.cause in NO_LOSS and _shared(request) > request.seconds / 2


def _verdict(request: Request) -> list[str]:
    """The span has a sentence only if something stood out. Otherwise say that nothing did."""
    verdict = request.verdict
    ledger, cause = verdict.ledger, verdict.cause
    if verdict.text or cause is None or request.crash:
        sentences = [verdict.text or ""]
    else:
        work = max(NO_LOSS.intersection(ledger), key=ledger.__getitem__, default=None)
        is_plain = work in ("own_prefill", "own_decode", "idle") and not _api_side(request)
        is_plain = is_plain and request.outcome != "engine_error" and not request.is_derived
        is_plain = is_plain and cause in NO_LOSS and not is_mostly_shared(request)
        sentences = ["Nothing unusual held it up."] if is_plain else []
        if work and (cause in NO_LOSS or ledger[work] >= ledger.get(cause, 0.0)):
            sentences.append(_work(request, work, ledger[work]))
        if is_mostly_shared(request):
            shared = share_of(_shared(request), request.seconds)
            sentences.append(f"Routine sharing of steps took {shared}.")
        if cause not in NO_LOSS:
            sentences.append(f"It {clause(cause, ledger.get(cause, 0.0), request.seconds)}.")
        if request.blame and request.culprit_id:
            tokens = request.blame.prefill_tokens
            size = f" with {count(tokens, 'prompt token')}" if tokens else ""
            sentences.append(
                f"Request {request.culprit_id} cost it {duration(request.blame.seconds)}{size}."
            )
        if request.is_derived and request.preemptions:
            sentences.append(f"It was preempted {count(request.preemptions, 'time')}.")
    if verdict.unpriced and _matters(unknown := ledger.get("unknown", 0.0), request):
        why = _UNPRICED.get(verdict.unpriced, verdict.unpriced)
        sentences.append(f"{duration(unknown)} of its steps cannot be split by cause: {why}.")
    if request.victims:
        cost = verdict.delayed_others
        total = f", and it cost all others {duration(cost)}" if cost else ""
        sentences.append(f"It is the culprit for {count(len(request.victims), 'request')}{total}.")
    return sentences


def _api_side(request: Request) -> list[str]:
    """What the engine's times do not show, unless the span's own sentence says it."""
    held, verdict, sentences = request.held, request.verdict, []
    if held and held.seconds and not verdict.text:
        what = "Its first chunk" if held.at == "first_chunk" else "A chunk"
        why = f": {_HELD_BY[held.by]}" if held.by in _HELD_BY else ""
        sentences.append(f"{what} was sent {duration(held.seconds)} after it was ready{why}.")
    is_said = verdict.text and (
        _matters(verdict.ledger.get("api_blocked", 0.0), request)
        or (held and held.by == "api_busy")
    )
    if _matters(request.blocked_time or 0.0, request) and not is_said:
        by = _BLOCKED_BY.get(request.blocked_by or "", "")
        sentences.append(f"The API server was blocked for {duration(request.blocked_time)}{by}.")
    if (request.blocking_time or 0.0) >= 0.1:
        sentences.append(f"It blocked the API server for {duration(request.blocking_time)} itself.")
    return sentences


def _ending(request: Request) -> str:
    core = request.main_core
    is_unconfirmed = request.core_only and core is not None and core.abort_unconfirmed
    if request.outcome in ("success", "unknown") and not is_unconfirmed:
        return ""
    when = f"after {duration(request.seconds)}"
    if request.output_tokens:
        when += f" and {count(request.output_tokens, 'token')}"
    elif core and core.last_phase:
        when += ", still in the queue" if core.last_phase == "queue" else f", in {core.last_phase}"
    status = f" with HTTP {request.http_status}" if request.http_status else ""
    error = f" ({request.error_type})" if request.error_type else ""
    kind, parameter = request.refusal_kind, request.refusal_parameter
    why = f": {_REFUSALS.get(kind, kind)}" if kind else ""
    why += f" ({parameter})" if parameter else ""
    endings = {
        "validation_error": f"vLLM refused it{status} {when}{why}.",
        "unauthorized": f"vLLM refused it{status} {when}: it had no valid API key.",
        "overloaded": f"vLLM shed it{status} {when}{why}.",
        "engine_error": f"The server failed it{error} {when}.",
        "client_disconnect": f"The client hung up {when}.",
        "shutdown": f"The server was stopped {when}.",
        "abort": f"It was aborted {when}.",
    }
    if is_unconfirmed and request.output_tokens:
        return f"It was aborted or met a stop string {when}: the core cannot tell which."
    return endings.get(request.outcome, f"It ended as {request.outcome} {when}.")
