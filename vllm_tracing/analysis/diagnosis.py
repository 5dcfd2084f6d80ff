"""Says in plain words what happened to one request, and what to change."""

import re
from typing import NamedTuple

from vllm_tracing.analysis.causes import NO_LOSS, main_cause, matters
from vllm_tracing.analysis.crashes import describe_role
from vllm_tracing.analysis.model import Request, Verdict
from vllm_tracing.analysis.undecided import Advice, derive, describe_work
from vllm_tracing.analysis.wording import count, duration
from vllm_tracing.schema.causes import clause

_FLAG = re.compile(r"--[a-z][a-z0-9-]+")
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
    "too_long": Advice("--max-model-len", "It limits the prompt and max_tokens together."),
    "queued_tokens": Advice("--max-num-queued-tokens", "A higher value sheds fewer requests."),
    "queued_requests": Advice(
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
    advice: list[Advice]


def diagnose(request: Request) -> Diagnosis:
    sentences, advice = [_ending(request), describe_role(request)], []
    if request.verdict and (request.cores or request.verdict.text):
        sentences += _recorded(request, request.verdict)
        if text := request.verdict.advice:
            advice.append(Advice(flag[0] if (flag := _FLAG.search(text)) else None, text))
    elif request.cores or not request.was_turned_away:
        derived, advice = derive(request)
        sentences += derived
    sentences += _api_side(request)
    if request.api.refusal_kind in _REFUSAL_ADVICE and not advice:
        advice = [_REFUSAL_ADVICE[request.api.refusal_kind]]
    if request.core_only:
        sentences.append("Only the engine core's side of it is in the file.")
    elif request.partial:
        sentences.append("Some of its records were missing, so this is only what is known.")
    sentence = " ".join(filter(None, sentences)) or "The trace does not say where its time went."
    return Diagnosis(sentence, advice)


def _recorded(request: Request, verdict: Verdict) -> list[str]:
    """The span has a sentence only if something stood out. Otherwise say that nothing did."""
    ledger = verdict.ledger.unpack()
    cause = main_cause(request, ledger)
    if verdict.text or cause is None or request.crash:
        sentences = [verdict.text or ""]
    else:
        work = max(NO_LOSS.intersection(ledger), key=ledger.__getitem__, default=None)
        is_plain = work in ("own_prefill", "own_decode", "idle") and not _api_side(request)
        is_plain = is_plain and request.outcome != "engine_error"
        sentences = ["Nothing unusual held it up."] if is_plain else []
        if work and (cause in NO_LOSS or ledger[work] >= ledger.get(cause, 0.0)):
            sentences.append(f"It {describe_work(request, work, ledger[work])}")
        if cause not in NO_LOSS:
            sentences.append(f"It {clause(cause, ledger.get(cause, 0.0), request.seconds)}.")
    if verdict.unpriced and matters(unknown := ledger.get("unknown", 0.0), request):
        why = _UNPRICED.get(verdict.unpriced, verdict.unpriced)
        sentences.append(f"{duration(unknown)} of its steps cannot be split by cause: {why}.")
    if request.victims:
        cost = verdict.delayed_others
        total = f", and it cost all others {duration(cost)}" if cost else ""
        sentences.append(f"It is the culprit for {count(len(request.victims), 'request')}{total}.")
    return sentences


def _api_side(request: Request) -> list[str]:
    """What the engine's times do not show, unless the span's own sentence says it."""
    api, sentences = request.api, []
    text = request.verdict and request.verdict.text or ""
    if api.held and not text:
        what = "Its first chunk" if api.held.at == "first_chunk" else "A chunk"
        why = f": {_HELD_BY[api.held.by]}" if api.held.by in _HELD_BY else ""
        sentences.append(f"{what} was sent {duration(api.held.seconds)} after it was ready{why}.")
    if api.blocked_time and matters(api.blocked_time, request) and "API server" not in text:
        by = _BLOCKED_BY.get(api.blocked_by or "", "")
        sentences.append(f"The API server was blocked for {duration(api.blocked_time)}{by}.")
    if api.blocking_time and api.blocking_time >= 0.1:
        sentences.append(f"It blocked the API server for {duration(api.blocking_time)} itself.")
    return sentences


def _ending(request: Request) -> str:
    if request.outcome in ("success", "unknown"):
        return ""
    core = request.main_core
    when = f"after {duration(request.seconds)}"
    if request.output_tokens:
        when += f" and {count(request.output_tokens, 'token')}"
    elif core and core.last_phase:
        when += ", still in the queue" if core.last_phase == "queue" else f", in {core.last_phase}"
    status = f" with HTTP {request.http_status}" if request.http_status else ""
    error = f" ({request.error_type})" if request.error_type else ""
    kind, parameter = request.api.refusal_kind, request.api.refusal_parameter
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
    if request.outcome == "abort" and core and core.abort_unconfirmed:
        return f"It was aborted or met a stop string {when}: the core cannot tell which."
    return endings.get(request.outcome, f"It ended as {request.outcome} {when}.")
