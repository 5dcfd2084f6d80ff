"""A request's parameters, by the fields of `Request`. Kinds and counts, never its content."""

import hashlib
import re
from collections.abc import Sized
from typing import Any

from vllm_tracing.probe.extractors.fields import Fields, optional, read
from vllm_tracing.schema.records import MAX_ID_LENGTH, MEDIA

_STRUCTURES = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")
_MEDIA = {modality: field for field, modality in MEDIA.items()}
_TOOL_CHOICES = {"auto": "auto", "none": "none", "required": "required", "any": "required"}
# Fields of `SamplingParams` that `Request` has too, and their values when they are not set.
_UNSET = {
    "logprobs": None,
    "prompt_logprobs": None,
    "seed": None,
    "top_k": 0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "repetition_penalty": 1.0,
}
_CHOICE_PREFIX = re.compile(r"^\d+_")
_NONE_SET = (None, None, None, *_UNSET.values())
_read_request = Fields(
    "EngineCoreRequest",
    {"priority": int, "session_id": str, "sampling_params": object, "mm_features": list},
    only_some_have=("priority", "session_id", "sampling_params", "mm_features"),
).of
# Their types are checked only if they are set.
_read_sampling = Fields(
    "SamplingParams",
    {
        "structured_outputs": object,
        "guided_decoding": object,
        "extra_args": object,
        **dict.fromkeys(_UNSET, object),
    },
    only_some_have=("structured_outputs", "guided_decoding", "extra_args", *_UNSET),
).of


def of_engine_request(request: Any, request_id: str) -> dict[str, Any] | None:
    """As the engine got them, so they mean the same on every route. Defaults are left out."""
    priority, session, params, media = _read_request(request)
    shape: dict[str, Any] = {}
    if params is not None and (fields := _read_sampling(params)) != _NONE_SET:
        shape = _of_sampling(params, fields, request_id)
    if priority:
        shape["priority"] = priority
    if session:
        shape["conversation_id"] = session[:MAX_ID_LENGTH]
    for item in media or ():
        if counter := _MEDIA.get(optional(item, "MultiModalFeatureSpec", "modality", str)):
            shape[counter] = shape.get(counter, 0) + 1
    return shape or None


def _of_sampling(params: Any, fields: tuple[Any, ...], request_id: str) -> dict[str, Any]:
    shape: dict[str, Any] = {}
    structure, guided, extra, *values = fields
    for (name, unset), value in zip(_UNSET.items(), values, strict=True):
        if value is not None and value != unset:
            shape[name] = optional(
                params, "SamplingParams", name, float if "penalty" in name else int
            )
    if shape.get("top_k") == -1:  # The older way to say 0.
        del shape["top_k"]
    structure = structure or guided
    for kind in _STRUCTURES if structure else ():
        if read(structure, "StructuredOutputsParams", kind) not in (None, False):
            shape["structured_output"] = kind
    if type(extra) is dict and type(transfer := extra.get("kv_transfer_params")) is dict:
        shape |= _split(transfer, request_id)
    return shape


def _split(transfer: dict[Any, Any], request_id: str) -> dict[str, str]:
    """A router names the transfer on both nodes, or the decode node gets the prefill node's id."""
    if transfer.get("do_remote_decode"):
        role, name = "prefill", transfer.get("transfer_id") or request_id
    elif transfer.get("do_remote_prefill"):
        role, name = "decode", transfer.get("transfer_id") or transfer.get("remote_request_id")
    else:
        return {}
    if type(name) is not str:
        return {"split_role": role}
    # The response has the id of whichever choice ended last. A hash can go where no id may.
    text = _CHOICE_PREFIX.sub("", name).encode(errors="replace")
    return {"split_role": role, "split_id": hashlib.blake2b(text, digest_size=8).hexdigest()}


def of_body(body: Any) -> dict[str, Any]:
    """What only the API's own request shows. Their types differ between the APIs."""
    shape: dict[str, Any] = {}
    fields = getattr(body, "__dict__", {})  # Pydantic is slow to say that a field is absent.
    if fields.get("stream") is True:
        shape["stream"] = True
    if isinstance(session := fields.get("session_id"), str) and session:
        shape["conversation_id"] = session[:MAX_ID_LENGTH]  # Also if the request is then refused.
    # A half that is shed must not count for the SLO, as those that are served do not.
    if type(transfer := fields.get("kv_transfer_params")) is dict:
        if role := _split(transfer, "").get("split_role"):
            shape["split_role"] = role
    if (tools := fields.get("tools")) is not None and isinstance(tools, Sized) and tools:
        shape["tools"] = len(tools)
        choice = fields.get("tool_choice") or "auto"
        choice = getattr(choice, "type", choice)
        known = _TOOL_CHOICES.get(choice.lower()) if isinstance(choice, str) else None
        shape["tool_choice"] = known or "named"
    return shape


def user(body: Any) -> str | None:
    """Anthropic's API has it as `metadata.user_id`."""
    fields = getattr(body, "__dict__", {})
    found = fields.get("user")
    if found is None and isinstance(metadata := fields.get("metadata"), dict):
        found = metadata.get("user_id")
    return found if isinstance(found, str) else None


def batch_row(row: Any) -> tuple[str | None, str | None, Any]:
    """The custom id, route and body of a row of `run-batch`."""
    custom_id = read(row, "BatchRequestInput", "custom_id", str)
    url = read(row, "BatchRequestInput", "url", str)
    return custom_id and custom_id[:MAX_ID_LENGTH], url, read(row, "BatchRequestInput", "body")


def batch_result(result: Any) -> tuple[int, Any]:
    """Its status code and error."""
    status = read(result, "BatchRequestOutput", "response.status_code", int)
    error = read(result, "BatchRequestOutput", "error")
    return status or (200 if error is None else 400), error
