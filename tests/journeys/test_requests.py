"""Requests that run to their end."""

import time

import pytest

from tests.journeys.traffic import new_id, new_tokens, reasons
from tests.support.traces import PROGRESS, event_names, events, finish, seconds
from tests.support.waiting import eventually
from vllm_tracing.daemon.export.otlp.model import KIND_INTERNAL, KIND_SERVER
from vllm_tracing.schema.attributes import names_in
from vllm_tracing.schema.request import Request

BUILTIN_LATENCIES = [name for name in names_in(Request) if name.startswith("gen_ai.latency")]


def test_the_whole_journey_of_a_completion(either):
    sent = time.time_ns()
    reply = either.complete(new_tokens(40), max_tokens=12, temperature=0.5, top_p=0.75)
    trace = either.trace(reply)

    assert reply.usage == (40, 12)
    expected = {
        "gen_ai.operation.name": "text_completion",
        "gen_ai.provider.name": "vllm",
        "gen_ai.request.model": either.model,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.request.top_p": 0.75,
        "gen_ai.request.max_tokens": 12,
        "gen_ai.request.n": 1,
        "gen_ai.response.id": reply.json["id"],
        "gen_ai.response.finish_reasons": ["length"],
        "gen_ai.usage.input_tokens": 40,
        "gen_ai.usage.prompt_tokens": 40,
        "gen_ai.usage.output_tokens": 12,
        "gen_ai.usage.completion_tokens": 12,
        "gen_ai.usage.cache_read.input_tokens": 0,
        "http.route": "/v1/completions",
        "http.request.method": "POST",
        "http.response.status_code": 200,
        "vllm.outcome": "success",
        "vllm.partial": None,
    }
    assert {name: trace.attributes.get(name) for name in expected} == expected
    assert trace.attributes["gen_ai.request.id"].startswith(reply.json["id"])
    for name in BUILTIN_LATENCIES:
        assert 0 <= trace.attributes[name] <= seconds(trace.request), name
    assert (trace.request.kind, trace.core.kind) == (KIND_SERVER, KIND_INTERNAL)
    assert not any(span.failed for span in trace.spans)
    assert sent <= trace.request.start_ns and trace.request.end_ns <= time.time_ns()

    assert event_names(trace.request) == [
        "api.ARRIVED",
        "api.HANDOFF_TO_CORE",
        "api.FIRST_RESPONSE_FROM_CORE",
        "api.DEPARTED",
    ]
    assert trace.phase_names() == ["queue", "prefill", "decode"]
    progress = [
        (event.name, *map(event.attributes.get, ("prefill.done_tokens", "decode.done_tokens")))
        for event in trace.core.events
    ]
    assert progress == [
        ("journey.QUEUED", 0, 0),
        ("journey.SCHEDULED", 0, 0),
        ("journey.FIRST_TOKEN", 40, 1),
        ("journey.FINISHED", 40, 12),
    ]
    for event in trace.core.events:
        assert PROGRESS <= set(event.attributes)
        assert event.attributes["prefill.total_tokens"] == 40
        assert event.attributes["decode.max_tokens"] == 12
    _, scheduled, first_token, finished = (event.attributes for event in trace.core.events)
    assert scheduled["schedule.kind"] == "FIRST"
    assert finished["finish.status"] == "length"
    assert first_token["scheduler.step"] == scheduled["scheduler.step"]
    assert finished["scheduler.step"] >= scheduled["scheduler.step"] + 11


def test_the_phases_enclose_the_steps_that_the_device_ran(either):
    reply = either.complete(new_tokens(200), max_tokens=10)
    _, prefill, decode = either.trace(reply).phases()
    steps = [s for s in either.device_steps() if any(reply.json["id"] in r for r in s["requests"])]
    slack = 0.002  # Two clocks are compared.
    assert prefill.start_ns / 1e9 - slack <= steps[0]["start"]
    assert steps[0]["end"] <= prefill.end_ns / 1e9 + slack
    assert steps[9]["end"] <= decode.end_ns / 1e9 + slack


@pytest.mark.parametrize("stream", [False, True])
def test_a_prefix_cache_hit_with_twenty_tokens_out(server, stream):
    prompt = new_tokens(100)
    server.complete(prompt)
    reply = server.complete(prompt, max_tokens=20, stream=stream)
    usage = (reply.events[-1] if stream else reply.json)["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    trace = server.trace(reply)
    assert cached == 96
    assert trace.attributes["gen_ai.usage.cache_read.input_tokens"] == cached
    assert trace.usage == reply.usage == (100, 20)


def test_one_token_has_its_first_token_before_it_finishes(either):
    reply = either.complete("Hello", max_tokens=1)
    trace = either.trace(reply)
    assert event_names(trace.core)[-2:] == ["journey.FIRST_TOKEN", "journey.FINISHED"]
    assert finish(trace.core)["decode.done_tokens"] == 1
    assert trace.usage == reply.usage


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_is_not_an_abort(either, stream):
    reply = either.complete("Count:", max_tokens=500, stop=["five"], stream=stream)
    trace = either.trace(reply)
    assert trace.usage == reply.usage
    assert reply.usage[1] < 10
    assert trace.attributes["gen_ai.response.finish_reasons"] == ["stop"]
    assert trace.attributes["vllm.outcome"] == "success"
    assert finish(trace.core)["finish.status"] == "stopped"
    assert not [name for name in trace.core.attributes if name.startswith("vllm.abort")]


def test_a_stop_token_is_stopped(server):
    tokenized = server.post("/tokenize", {"model": server.model, "prompt": " three"})
    reply = server.complete("Count:", max_tokens=50, stop_token_ids=tokenized.json["tokens"])
    trace = server.trace(reply)
    assert trace.attributes["gen_ai.response.finish_reasons"] == reasons(reply) == ["stop"]
    assert finish(trace.core)["finish.status"] == "stopped"
    assert trace.usage == reply.usage


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("prompts", "n"), [(1, 4), (3, 1), (2, 2)])
def test_each_prompt_and_choice_has_a_core_under_one_request(server, prompts, n, stream):
    reply = server.complete([new_tokens(10 + i) for i in range(prompts)], n=n, stream=stream)
    trace = server.trace(reply)
    assert len({core.attributes["vllm.request.id"] for core in trace.cores}) == prompts * n
    assert len(trace.cores) == prompts * n
    assert trace.usage == reply.usage
    assert trace.attributes["gen_ai.request.n"] == n
    assert trace.attributes.get("gen_ai.request.choice.count", 1) == n
    assert trace.attributes["gen_ai.response.finish_reasons"] == ["length"] * prompts * n


def test_cached_tokens_are_counted_once_for_four_choices(server):
    text = " ".join(new_id() for _ in range(5))
    server.chat(text)
    reply = server.chat(text, n=4)
    cached = reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]
    trace = server.trace(reply)
    assert trace.attributes["gen_ai.usage.cache_read.input_tokens"] == cached > 0
    assert trace.usage == reply.usage


def test_temperature_zero_is_kept(server):
    trace = server.trace(server.complete("Hello", temperature=0))
    assert trace.attributes["gen_ai.request.temperature"] == 0


def test_preemptions_equal_the_engines_own_count(either):
    counter = "vllm:num_preemptions_total"
    before = either.counter(counter)
    replies = [either.complete(new_tokens(100), max_tokens=500, wait=False) for _ in range(4)]
    assert [reply.usage for reply in replies] == [(100, 500)] * 4
    traces = [either.trace(reply) for reply in replies]

    told = sum(len(events(trace.core, "journey.PREEMPTED")) for trace in traces)
    assert eventually(lambda: either.counter(counter) - before, "a preemption") == told
    for trace in traces:
        preempted = events(trace.core, "journey.PREEMPTED")
        kinds = [e.attributes["schedule.kind"] for e in events(trace.core, "journey.SCHEDULED")]
        assert kinds == ["FIRST"] + ["RESUME"] * len(preempted)
        assert trace.phase_names().count("preempted") == len(preempted)
        assert finish(trace.core)["num_preemptions"] == len(preempted)
        assert all(event.attributes["prefill.done_tokens"] == 100 for event in preempted)
        assert len(events(trace.core, "journey.FIRST_TOKEN")) == 1
        assert trace.usage == (100, 500)
