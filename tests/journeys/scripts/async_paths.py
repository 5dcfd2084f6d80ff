"""pytest-asyncio tests that share one event loop with a live API server and its `AsyncLLM`.

`test_plugins.py` runs them in a process of their own, as they import and patch vLLM.
"""

import asyncio
import contextlib
import gc
import os
import signal

import httpx
import pytest
import pytest_asyncio

import vllm_tracing
from tests.support.receiver import spans_in_file
from tests.support.report import report
from tests.support.server import free_port
from tests.support.traces import Caller, traces_in
from vllm_tracing import simulator

pytestmark = pytest.mark.asyncio(loop_scope="module")


def server_module_and_arguments(port):
    try:
        from vllm.utils.argparse_utils import FlexibleArgumentParser
    except ImportError:
        from vllm.utils import FlexibleArgumentParser
    from vllm.entrypoints.cli import serve

    parser = serve.make_arg_parser(FlexibleArgumentParser())
    words = ["--model", simulator.MODEL, *simulator.SERVE_ARGS, "--max-model-len", "1024"]
    return serve, parser.parse_args([*words, "--host", "127.0.0.1", "--port", str(port)])


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def client():
    port = free_port()
    serve, arguments = server_module_and_arguments(port)
    server = asyncio.create_task(serve.run_server(arguments))
    url = f"http://127.0.0.1:{port}"
    async with httpx.AsyncClient(base_url=url, timeout=300, trust_env=False) as client:
        while True:
            await asyncio.wait([server], timeout=0.25)
            assert not server.done(), server.result()
            with contextlib.suppress(httpx.TransportError):
                if (await client.get("/health")).status_code == 200:
                    break
        yield client
    signal.raise_signal(signal.SIGTERM)
    await asyncio.wait([server], timeout=60)


@pytest.fixture(scope="module")
def engine(client):
    from vllm.v1.engine.async_llm import AsyncLLM

    gc.unfreeze()  # vLLM has hidden what existed at start-up from the collector.
    [engine] = [found for found in gc.get_objects() if type(found) is AsyncLLM]
    return engine


def generate(engine, request_id, max_tokens, caller):
    from vllm import SamplingParams

    parameters = SamplingParams(max_tokens=max_tokens)
    headers = {"traceparent": caller.traceparent}
    return engine.generate("Hello", parameters, request_id, trace_headers=headers)


def completion(request_id, max_tokens, traceparent, **fields):
    body = {"model": simulator.MODEL, "prompt": "Hello", "max_tokens": max_tokens, **fields}
    return {"json": body, "headers": {"x-request-id": request_id, "traceparent": traceparent}}


async def trace_of(caller):
    for _ in range(120):
        await asyncio.to_thread(vllm_tracing.flush, 30)
        path = os.environ["TRACE_VLLM_FILE"]
        spans = spans_in_file(path) if os.path.exists(path) else []
        if found := traces_in([span for span in spans if span.trace_id == caller.trace_id]):
            [trace] = found
            return trace
        await asyncio.sleep(0.25)
    raise AssertionError("no trace arrived")


async def test_concurrent_calls_of_both_kinds_keep_their_own_parents(client, engine):
    async def over_http(tokens, caller):
        options = completion(f"http-{tokens}", tokens, caller.traceparent)
        reply = await client.post("/v1/completions", **options)
        return reply.json()["usage"]["completion_tokens"]

    async def directly(tokens, caller):
        outputs = [output async for output in generate(engine, f"direct-{tokens}", tokens, caller)]
        return len(outputs[-1].outputs[0].token_ids)

    callers = [Caller() for _ in range(12)]
    calls = [(over_http, directly)[n % 2](n + 2, caller) for n, caller in enumerate(callers)]
    for caller, tokens in zip(callers, await asyncio.gather(*calls), strict=True):
        trace = await trace_of(caller)
        assert (trace.request.parent_id, trace.usage[1]) == (caller.span_id, tokens)
        assert trace.phase_names() == ["queue", "prefill", "decode"]


@pytest.mark.parametrize("path", ["direct", "http"])
async def test_a_cancelled_task_ends_as_a_disconnect(client, engine, path):
    caller, started = Caller(), asyncio.Event()

    async def read():
        if path == "direct":
            async for _ in generate(engine, "cancelled", 1000, caller):
                started.set()
        else:
            options = completion("cancelled-stream", 1000, caller.traceparent, stream=True)
            async with client.stream("POST", "/v1/completions", **options) as reply:
                async for _ in reply.aiter_lines():
                    started.set()

    reader = asyncio.create_task(read())
    await started.wait()
    reader.cancel()
    with pytest.raises(asyncio.CancelledError):
        await reader
    trace = await trace_of(caller)
    assert trace.attributes["vllm.outcome"] == "client_disconnect"
    assert 1 <= trace.usage[1] < 1000


async def test_the_random_flag_reaches_the_response_headers_and_every_span(client):
    caller = Caller()
    options = completion("random", 3, caller.traceparent[:-2] + "03")
    headers = (await client.post("/v1/completions", **options)).headers
    trace = await trace_of(caller)
    expected = f"00-{caller.trace_id}-{trace.request.span_id}-03"
    assert headers["traceresponse"] == expected
    assert f"trace;desc={expected}" in headers["server-timing"]
    assert {span.proto.flags & 0xFF for span in trace.spans} == {3}


@pytest.mark.parametrize("request_id", ["declined", "raise"])
async def test_serving_does_not_depend_on_a_plugins_verdict(client, request_id):
    caller = Caller()
    reply = await client.post("/v1/completions", **completion(request_id, 3, caller.traceparent))
    assert reply.json()["usage"]["completion_tokens"] == 3
    report(**{request_id: caller.trace_id})
