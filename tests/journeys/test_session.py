"""A live conversation, as `explain --session` tells it, against the client's clock and usage."""

import json
import time

from pytest import approx

from tests.journeys.test_shape import HAS_SESSIONS
from tests.support.traces import Caller
from tests.support.waiting import eventually
from vllm_tracing.cli.main import main

TURNS, EVICTED_BEFORE, THINKING_SECONDS = 6, 4, 0.3


def test_a_conversation_has_the_clients_times_and_the_responses_cached_tokens(opted_in, capsys):
    messages = [{"role": "system", "content": "You plan a journey by rail. " * 30}]
    headers, caller = {"baggage": "session.id=trip", "x-session-id": "vllm-trip"}, Caller()
    usages, times = [], []
    for number in range(TURNS):
        if number == EVICTED_BEFORE:  # Strangers' prompts fill the whole cache.
            for stranger in range(3):
                opted_in.complete([500 + stranger] * 900, max_tokens=1)
        time.sleep(THINKING_SECONDS)
        messages.append({"role": "user", "content": f"And what comes after stop {number}? " * 4})
        sent = time.monotonic()
        answer = opted_in.chat(
            messages, max_tokens=8, user="traveller", headers=headers, caller=caller
        ).json
        times.append((sent, time.monotonic()))
        messages.append(
            {"role": "assistant", "content": answer["choices"][0]["message"]["content"]}
        )
        usages.append(answer["usage"])
    path = opted_in.directory / "traces.jsonl"
    eventually(lambda: path.exists() and answer["id"] in path.read_text(), "the last turn")

    def explain(*words):
        assert main(["explain", str(path), *words]) == 0
        return capsys.readouterr().out

    found = json.loads(explain("--session", "trip", "--json"))
    turns = found["turns"]
    assert [(turn["input_tokens"], turn["cached_tokens"]) for turn in turns] == [
        (each["prompt_tokens"], (each["prompt_tokens_details"] or {}).get("cached_tokens", 0))
        for each in usages
    ]
    assert [n for n, turn in enumerate(turns) if turn["miss_reason"] == "evicted"] == [
        EVICTED_BEFORE
    ]
    assert 0.6 < found["cache_reuse"] < 0.85
    whole, in_calls = times[-1][1] - times[0][0], sum(end - start for start, end in times)
    # A call takes the client longer than the server, and on a crowded host by a lot.
    assert found["duration"] == approx(whole, abs=0.5)
    assert whole - in_calls - 0.2 < found["between_turns"] < whole - 0.2 * in_calls
    assert "cache: evicted" in explain("--session", "trip")
    others = [("--request", caller.trace_id)] + [("--session", "vllm-trip")] * HAS_SESSIONS
    for words in others:
        assert json.loads(explain(*words, "--json"))["turns"] == turns
    live = opted_in.tool("explain", "--live", "--session", "trip", "--json")
    assert [turn["id"] for turn in json.loads(live)["turns"]] == [t["id"] for t in turns]
    words = "--where=session.id=trip", "--slo=duration=1ms", "--price=2", "--json"
    summary = json.loads(opted_in.tool("explain", "--live", *words))
    assert (summary["slo"]["requests"], summary["slo"]["attainment"]) == (TURNS, 0)
    assert 0 < summary["cost"]["requests"]["gpu_hours"] * 3600 < in_calls
