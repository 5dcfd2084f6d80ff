"""A server and clients for incidents on the API side. The client's own clock is the truth."""

import contextlib
import importlib.util
import json
import threading
import time
from itertools import pairwise
from pathlib import Path

from tests.support.server import Server
from tests.support.traces import Caller
from tests.support.waiting import eventually

KEYS = ("first-secret-key", "second-secret-key")
MAX_QUEUED = 48
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
        },
    }
    for name in ("get_weather", "get_time")
]


def vllm_mentions(text, module):
    """Whether the installed release has a feature, without the cost of importing it."""
    spec = importlib.util.find_spec("vllm")
    path = spec and Path(spec.submodule_search_locations[0], module)
    return bool(path and path.exists() and text in path.read_text())


LIMITS_ITS_QUEUE = vllm_mentions("max_num_queued_reqs", "config/scheduler.py")
# A priority queue that breaks no ties crashes on choices, which arrive at the same time.
POLICY = "priority" if vllm_mentions("__lt__", "v1/request.py") else "fcfs"
HAS_RENDERER = vllm_mentions("renderer_num_workers", "renderers/base.py")


class GatewayServer(Server):
    def __init__(self, directory, env=None, **options):
        args = [
            *("--api-key", *KEYS, "--scheduling-policy", POLICY, "--max-model-len", "4096"),
            *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
            *("--middleware", "tests.journeys.scripts.middleware.Staged"),
            *(("--max-num-queued-reqs", str(MAX_QUEUED)) if LIMITS_ITS_QUEUE else ()),
            *(
                ("--trust-request-chat-template", "--renderer-num-workers=1")
                if HAS_RENDERER
                else ()
            ),
        ]
        env = {"TRACE_VLLM_TENANT": "api_key", **(env or {})}
        super().__init__(directory, *args, env=env, **options)

    def post(self, path, body, *, headers=None, **options):
        headers = {"authorization": f"Bearer {KEYS[0]}", **(headers or {})}
        return super().post(path, body, headers=headers, **options)


class TimedStream:
    """Reads a chat stream on a thread of its own, and notes when each chunk came."""

    def __init__(self, server, *, reading=True, max_tokens=2000, **fields):
        self.times, self.reading = [], threading.Event()
        self._leaving = threading.Event()
        self.sent = time.monotonic()
        self.reply = server.chat("Hello", max_tokens=max_tokens, stream=True, wait=False, **fields)
        self._thread = threading.Thread(target=self._read, daemon=True)
        self._thread.start()
        if reading:
            self.reading.set()

    def _read(self):
        self.reading.wait()
        while not self._leaving.is_set() and (line := self.reply.response.readline()):
            if line.startswith(b"data: ") and (self.times or _has_content(line)):
                self.times.append(time.monotonic())
        with contextlib.suppress(OSError):
            self.reply.hang_up()

    def wait_for_chunks(self, count=5):
        target = len(self.times) + count
        eventually(lambda: len(self.times) >= target or not self._thread.is_alive(), "chunks")
        return self

    def finish(self, *, hang_up=True):
        if hang_up:
            self.wait_for_chunks()
            self._leaving.set()
        self._thread.join(120)
        return self

    @property
    def first_chunk(self):
        return self.times[0] - self.sent

    @property
    def longest_gap(self):
        return max(later - earlier for earlier, later in pairwise(self.times))


def _has_content(line):
    choices = json.loads(line[6:]).get("choices") if line.startswith(b"data: {") else None
    return bool(choices and choices[0]["delta"].get("content"))


@contextlib.contextmanager
def other_traffic(server, streams=3):
    running = [TimedStream(server, max_tokens=4000).wait_for_chunks() for _ in range(streams)]
    try:
        yield running
    finally:
        for stream in running:
            stream.finish()


def huge_chat(server, count):
    """The body of a chat of many short messages, which vLLM parses on its event loop."""
    messages = [{"role": ("user", "assistant")[n % 2], "content": "Hi"} for n in range(count)]
    return json.dumps({"model": server.model, "messages": messages, "max_tokens": 1}).encode()


def stream_tool_call(server, *, padding):
    """With the `openai` client. The parser holds everything back until the tool's name comes."""
    import openai

    call = json.dumps({"note": " one" * padding, "name": "get_weather", "arguments": {"city": "A"}})
    caller, first, reasons = Caller(), None, []
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEYS[1], max_retries=0) as client:
        create, sent = client.chat.completions.create, []
        client._client.event_hooks["request"].append(lambda _: sent.append(time.monotonic()))
        for chunk in create(
            model=server.model,
            messages=[{"role": "user", "content": "What is the weather?"}],
            tools=TOOLS,
            stream=True,
            max_tokens=padding + 100,
            extra_headers={"traceparent": caller.traceparent},
            extra_body={"vllm_xargs": {"sim_text": f"<tool_call>{call}</tool_call>"}},
        ):
            (choice,) = chunk.choices
            if first is None and (choice.delta.content or choice.delta.tool_calls):
                first = time.monotonic() - sent[0]
            reasons += [choice.finish_reason] if choice.finish_reason else []
    return caller, first, reasons
