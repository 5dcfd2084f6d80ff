"""Scenarios for `AsyncLLM` and for vLLM's own HTTP app, which is called as uvicorn would."""

import asyncio
import contextlib
import functools
import importlib
import json
import multiprocessing
import re
import threading

from tests.drift.stage import build, no_tokenizer, on_disk, prompt

loop = asyncio.new_event_loop()
closing = contextlib.ExitStack()


def _find(name, *modules):
    for module in modules:
        with contextlib.suppress(ImportError):
            return getattr(importlib.import_module(f"vllm.entrypoints.{module}"), name)


def _new_engine(options):
    from vllm.v1.engine.async_llm import AsyncLLM

    return build(AsyncLLM, options)


async def _new_app():
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = _find("make_arg_parser", "common.cli_args", "openai.cli_args")(
        FlexibleArgumentParser()
    )
    args = parser.parse_args(["--model", on_disk(), "--served-model-name", "small"])
    args.enable_prompt_tokens_details = True
    engine = _new_engine(dict)
    closing.callback(engine.shutdown)
    tasks = await engine.get_supported_tasks()
    app = _find("build_app", "launchers.app", "openai.api_server")(args, tasks, engine.model_config)
    initialize = _find("init_app_state", "launchers.api_server.app_state", "openai.api_server")
    await initialize(engine, app.state, args, tasks)
    return app, engine


@functools.cache
def _app():
    return loop.run_until_complete(_new_app())


async def _post(run, name, path, **body):
    headers = {
        "content-type": "application/json",
        "x-request-id": name,
        "traceparent": run.traceparent(name),
    }
    scope = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "method": "POST",
        "path": path,
        "query_string": b"",
        "headers": [(key.encode(), value.encode()) for key, value in headers.items()],
        "state": {},
    }
    incoming = [{"type": "http.request", "body": json.dumps(body).encode()}]
    sent = run.responses[name] = []

    async def receive():
        return incoming.pop() if incoming else await asyncio.Future()

    async def send(message):
        sent.append(re.sub(r'"created":\d+', '"created":0', repr(message)))

    await _app()[0](scope, receive, send)


async def _generate(run, engine, name, length, **sampling):
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    params = SamplingParams(output_kind=RequestOutputKind.FINAL_ONLY, **sampling)
    headers = {"traceparent": run.traceparent(name)}
    try:
        with run.in_span(name):
            async for output in engine.generate(
                prompt(0, length), params, name, trace_headers=headers
            ):
                run.keep(name, output)
    except Exception as error:
        run.responses[name] = repr(error)


async def _session(run, engine):
    from vllm import SamplingParams
    from vllm.engine.protocol import StreamingInput
    from vllm.sampling_params import RequestOutputKind

    answered = asyncio.Queue()
    params = SamplingParams(max_tokens=1, output_kind=RequestOutputKind.DELTA)

    async def chunks():
        for seed in (5, 6):
            yield StreamingInput(prompt(seed, 6))
            await answered.get()

    with run.in_span("session"):
        async for output in engine.generate(chunks(), params, "session"):
            run.keep("session", output)
            answered.put_nowait(None)


def http(run):
    _, engine = _app()
    messages = [{"role": "user", "content": "Hello"}]

    async def calls():
        await engine.reset_prefix_cache()
        await _post(run, "chat", "/v1/chat/completions", messages=messages, max_tokens=3)
        await _post(run, "again", "/v1/chat/completions", messages=messages, max_tokens=3)
        await _post(run, "choices", "/v1/completions", prompt="Hi there", max_tokens=2, n=2)
        await _post(run, "stream", "/v1/completions", prompt="Hi", max_tokens=1, stream=True)
        await _post(run, "refused", "/v1/completions", prompt="Hi", max_tokens=1000)
        await _post(run, "no-model", "/tokenize", prompt="Hi")

    loop.run_until_complete(calls())


def batch(run):
    """Rows of `run-batch`, given to the function that runs each."""
    app, engine = _app()
    run_request, row_class = (
        _find(name, "launchers.run_batch", "openai.run_batch")
        for name in ("run_request", "BatchRequestInput")
    )

    async def calls():
        await engine.reset_prefix_cache()
        await _generate(run, engine, "before", 10, max_tokens=1)
        for name, max_tokens in (("row", 2), ("refused-row", 1000)):
            messages = [{"role": "user", "content": "Hello"}]
            body = {"messages": messages, "max_tokens": max_tokens, "request_id": name}
            row = {"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body}
            with run.in_span(name):
                result = await run_request(
                    app.state.openai_serving_chat.create_chat_completion,
                    row_class.model_validate(row),
                )
            run.responses[name] = result.response.status_code

    loop.run_until_complete(calls())


def direct(run):
    _, engine = _app()

    async def calls():
        await _generate(run, engine, "direct", 10, max_tokens=3)
        await _generate(run, engine, "too-long", 500, max_tokens=3)
        await _session(run, engine)

    loop.run_until_complete(calls())


def _ending(run, finish, **orders):
    """A core of its own, which fails or is stopped with a request in flight."""

    async def calls():
        engine = _new_engine(no_tokenizer)
        call = _generate(run, engine, "in-flight", 10, max_tokens=9, extra_args=orders)
        task = asyncio.create_task(call)
        await finish(engine, task)
        engine.shutdown()
        task.cancel()
        await asyncio.wait([task])

    loop.run_until_complete(calls())


def _monitors():
    return {thread for thread in threading.enumerate() if thread.name == "MPClientEngineMonitor"}


def engine_death(run):
    before, earlier_monitors = len(multiprocessing.active_children()), _monitors()

    async def wait(engine, task):
        await task
        # Left alone, the core says why it failed before it exits. vLLM's monitor then calls
        # hooks from its own thread, whose warnings belong to this run.
        while len(multiprocessing.active_children()) > before or _monitors() - earlier_monitors:
            await asyncio.sleep(0.005)

    _ending(run, wait, sim_crash_after=2)


def shutdown(run):
    async def let_it_start(engine, task):
        states = engine.output_processor.request_states
        while not any(s.detokenizer.output_token_ids for s in states.values()):
            await asyncio.sleep(0.002)

    _ending(run, let_it_start, sim_freeze_after=1, sim_freeze_seconds=0.2)
