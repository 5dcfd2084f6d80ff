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
        await send({"type": "http.response.start", "status": 200, "headers": []})
        body = json.dumps({"seconds": time.monotonic() - began}).encode()
        await send({"type": "http.response.body", "body": body})

    async def session(self, engine, receive, send):
        """Stands for vLLM's realtime handler, which needs a speech model."""
        await receive()
        await send({"type": "websocket.accept"})
        while (await receive())["type"] == "websocket.receive":
            await generate(engine, 5)
            await send({"type": "websocket.send", "text": "done"})
