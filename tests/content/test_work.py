"""The work of a capture is bounded by its limit, whatever the size of the body."""

import json
import sys

import pytest

from tests.content.support import LIMIT
from vllm_tracing.probe.content.capture import HttpCapture

USER = {"role": "user", "content": "Hi"}
BLOCK = {"type": "text", "text": "Hi"}
CALL = {"function": {"name": "f", "arguments": "{}"}}
BODIES = {
    "prompts": lambda n: {"prompt": ["Hi"] * n},
    "token lists": lambda n: {"prompt": [[1]] * n},
    "documents": lambda n: {"query": "Hi", "documents": ["Hi"] * n},
    "messages": lambda n: {"messages": [USER] * n},
    "conversations": lambda n: {"messages": [[USER]] * n},
    "one long conversation": lambda n: {"messages": [[USER] * n]},
    "parts": lambda n: {"messages": [{"role": "user", "content": [BLOCK] * n}] * 100},
    "tool calls": lambda n: {"messages": [{"role": "assistant", "tool_calls": [CALL] * n}]},
    "a tool's result": lambda n: {"messages": [{"role": "tool", "content": {"rows": [1] * n}}]},
}


def calls_made(function, *arguments):
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_a_hundred_times_the_request_is_no_more_work(body):
    small, large = (
        calls_made(HttpCapture(LIMIT).request_document, body(n)) for n in (10**4, 10**6)
    )
    assert large <= small * 1.1


def test_a_million_prompts_keep_the_latest_and_count_the_rest():
    capture = HttpCapture(LIMIT)
    capture.request_document({"prompt": [str(number) for number in range(10**6)]})
    choices = [{"text": "Hi", "finish_reason": "stop"}] * 10**6
    assert calls_made(capture.response_document, {"choices": choices}) < 10**6
    asked, answered = map(json.loads, capture.result())
    assert asked[-1]["parts"][0]["content"] == "999999"
    for kept in (asked, answered):
        assert kept[0]["omitted_messages"] + len(kept) == 10**6
