"""Whisper's retries: vLLM transcribes a piece of audio at rising temperatures, and keeps one."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from vllm_tracing import guard
from vllm_tracing.probe.extractors import request_ids
from vllm_tracing.probe.extractors.fields import read
from vllm_tracing.probe.hooks.calls import current_call


def choose(_: Any, piece: Any) -> Any:
    """Only the outputs tell which is kept: the last, or the first if long audio fails in all."""
    call = current_call()
    if call is None:
        return None
    attempts = call.attempts = {} if call.attempts is None else call.attempts

    async def watch(wrapped: Any, args: Any, kwargs: Any) -> AsyncIterator[Any]:
        output = None
        try:
            async with aclosing(wrapped(*args, **kwargs)) as outputs:
                async for output in outputs:
                    yield output
        finally:
            with guard.guarded("the attempts at a transcription"):
                made = {name: attempts.pop(name) for name in request_ids.attempts(piece, attempts)}
                # If it was cut short, the attempt that was under way stands for it.
                kept = read(output, "RequestOutput", "request_id", str) or [None, *made][-1]
                call.discarded = (*call.discarded, *(made[name] for name in made if name != kept))

    return watch
