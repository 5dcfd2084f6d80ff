"""Why vLLM refused a request, from an exception or an error body.

Messages can echo the prompt. They are matched here and go no further.
"""

import re
from asyncio import CancelledError
from typing import Any, NamedTuple

from vllm_tracing.schema.endings import Ending

# Those that vLLM answers with a 4xx.
_CLIENT_ERRORS = ("ValueError", "TypeError", "OverflowError", "VLLMClientError", "TemplateError")
LIMITS = {"QueueOverflowError": "queued_requests", "MaxQueuedTokensError": "queued_tokens"}
_MESSAGE_HEAD = 300
# The first that matches wins.
_KINDS = {
    "too_long": r"maximum (context|model) length|max_model_len|is too large|exceeds the maximum",
    "malformed_body": r"json_invalid|JSON decode error|Unsupported Media Type|parsing the body",
    "structured_output": r"[Gg]rammar|JSON schema|json_schema|structured[_ ]output|structural.tag",
    "unknown_model": r"The model `.*` does not exist|No adapter found",
    "chat_template": r"[Cc]hat template",
    "media": r"\b(image|audio|video|media|multimodal)(\b|_url)",
    "unsupported": r"not support",
}
_PARAMETER = re.compile(r"(?:body\.)?([a-z][a-z0-9_]{0,39})(?:[.\[]|$)")


class Refusal(NamedTuple):
    ending: Ending
    error_type: str | None = None
    kind: str | None = None
    parameter: str | None = None


def of_type(error_type: type) -> Refusal:
    name = error_type.__name__
    bases = [base.__name__ for base in error_type.__mro__]
    for base in bases:
        if base in LIMITS:
            return Refusal(Ending.OVERLOADED, name, kind=LIMITS[base])
    by_client = any(base in _CLIENT_ERRORS for base in bases)
    return Refusal(Ending.VALIDATION_ERROR if by_client else Ending.ENGINE_ERROR, name)


def of_exception(error: BaseException) -> Refusal:
    refusal = of_type(type(error))
    if refusal.ending is not Ending.VALIDATION_ERROR:
        return refusal
    # Not str(error), which formats the whole of a refused value.
    message = error.args[0] if error.args else None
    return _explained(refusal, message, getattr(error, "parameter", None))


def of_response(status: int, body: Any) -> Refusal | None:
    """`body` is the error's JSON or model, in the OpenAI, Anthropic or Cohere form, or None."""
    if status < 400:
        return None
    if status in (401, 403):
        return Refusal(Ending.UNAUTHORIZED)
    if status == 429:  # vLLM has no rate limit, but a middleware inside it may.
        return Refusal(Ending.OVERLOADED)
    if status >= 500:
        return Refusal(Ending.ENGINE_ERROR, str(status))
    error = _field(body, "error") or body
    message = (
        error if isinstance(error, str) else _field(error, "message") or _field(body, "detail")
    )
    return _explained(Refusal(Ending.VALIDATION_ERROR), message, _field(error, "param"))


def of_escaped(error_type: type[BaseException]) -> Refusal:
    """For an exception that no handler of the app caught."""
    if issubclass(error_type, CancelledError | SystemExit):
        return Refusal(Ending.SHUTDOWN)  # The server cancels a request's task only when it stops.
    if error_type.__name__ in ("ClientDisconnect", "WebSocketDisconnect"):
        return Refusal(Ending.CLIENT_DISCONNECT)
    return Refusal(Ending.ENGINE_ERROR, error_type.__name__)


def _field(source: Any, name: str) -> Any:
    return source.get(name) if isinstance(source, dict) else getattr(source, name, None)


def _explained(refusal: Refusal, message: object, parameter: object) -> Refusal:
    # Only the body's top-level field: deeper names are the client's own.
    field = _PARAMETER.match(parameter) if isinstance(parameter, str) else None
    name = field[1] if field and field[1] != "body" else None
    # A schema violation goes on to quote the client's input, which must not decide the kind.
    head = message[:_MESSAGE_HEAD].partition("'input':")[0] if isinstance(message, str) else ""
    kind = next((kind for kind, pattern in _KINDS.items() if re.search(pattern, head)), None)
    if kind is None and head and (name or " validation error" in head):
        kind = "invalid_parameter"
    return refusal._replace(kind=kind, parameter=name)
