"""Stages inside a real API server what a client cannot cause at will. For `--middleware`."""

import asyncio
import gc
import json
import time
import uuid

PAUSE = 0.6


def collect_garbage():
    """Real collections, for about PAUSE."""
    gc.unfreeze()  # vLLM froze its heap, which is what makes a full collection slow.
    deadline = time.monotonic() + PAUSE
    while time.monotonic() < deadline:
        gc.collect()
    gc.freeze()


async def generate(engine, max_tokens):
    from vllm import SamplingParams

    params = SamplingParams(max_tokens=max_tokens)
    async for _ in engine.generate("Hello", params, f"turn-{uuid.uuid4().hex}"):
        pass


async def transcribe(engine, texts):
    """vLLM's own retries, as its handler runs them for the pieces of audio, on a text model."""
    from vllm import SamplingParams
    from vllm.entrypoints.speech_to_text.base import temperature_fallback
    from vllm.utils.async_utils import merge_async_iterators

    name = f"transcribe-{uuid.uuid4().hex}"
    pieces = [
        temperature_fallback.generate_with_temperature_fallback(
            engine.generate,
            "Hello",
            SamplingParams(temperature=0, max_tokens=200, extra_args={"sim_text": text}),
            f"{name}-{number}",
            vocab_size=engine.model_config.get_vocab_size(),
            long_form=len(texts) > 1,
        )
        for number, text in enumerate(texts)
    ]
    kept = {number: output async for number, output in merge_async_iterators(*pieces)}.values()
    prompt = sum(len(output.prompt_token_ids) for output in kept)
    return {"usage": [prompt, sum(len(output.outputs[0].token_ids) for output in kept)]}


class Staged:
    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        path = scope.get("path", "")
        if scope["type"] == "websocket" and scope["query_string"] == b"staged":
            return await self.session(scope["app"].state.engine_client, receive, send)
        if not path.startswith("/staged/"):
            return await self.app(scope, receive, send)
        engine, began = scope["app"].state.engine_client, time.monotonic()
        answer = {}
        if path == "/staged/gc":
            collect_garbage()
        elif path == "/staged/sleep":
            time.sleep(PAUSE)
        elif path == "/staged/threads":
            for _ in range(engine.model_config.renderer_num_workers):
                engine.renderer._executor.submit(time.sleep, 3 * PAUSE)
        elif path == "/staged/turns":  # As a tool loop does.
            await generate(engine, 40)
            await asyncio.sleep(PAUSE)
            await generate(engine, 5)
        elif path == "/staged/transcribe":
            answer = await transcribe(engine, **json.loads((await receive())["body"]))
        await send({"type": "http.response.start", "status": 200, "headers": []})
        body = json.dumps({"seconds": time.monotonic() - began, **answer}).encode()
        await send({"type": "http.response.body", "body": body})

    async def session(self, engine, receive, send):
        """Stands for vLLM's realtime handler, which needs a speech model."""
        await receive()
        await send({"type": "websocket.accept"})
        while (await receive())["type"] == "websocket.receive":
            await generate(engine, 5)
            await send({"type": "websocket.send", "text": "done"})
