"""What vLLM's handlers encode in the ids of the engine requests that they make."""

import re
from collections.abc import Container
from itertools import chain, count, takewhile

from vllm_tracing.schema.records import BEAM, MAX_ID_LENGTH, PROBE

_PROMPT_NUMBER = re.compile(r"-\d+$")
_BEAM = re.compile(r"-beam-\d+$")
_PROBE = "-lang_detect"
_TAIL = 32


def call_id(external_id: str) -> str:
    """Pooling handlers do not publish their id, but add a number to it for each prompt."""
    return _PROMPT_NUMBER.sub("", external_id)


def role(external_id: str) -> str | None:
    """Only for a request with a limit of one token, as a client can choose an id like these."""
    if external_id.endswith(_PROBE) and external_id.startswith(("transcribe-", "translate-")):
        return PROBE
    return BEAM if _BEAM.search(external_id[-_TAIL:]) else None


def attempts(first: str, known: Container[str]) -> list[str]:
    """The ids of the attempts at one piece of audio, in order."""
    later = (f"{first}-fallback-{number}" for number in count(1))
    return list(takewhile(known.__contains__, chain([first], later)))


def shortened(request_id: str) -> str:
    """Keeps the end, which is where the engine requests of one call differ."""
    return request_id[: MAX_ID_LENGTH - _TAIL] + request_id[-_TAIL:]
