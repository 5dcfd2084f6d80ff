"""Our sampler and header parser against OpenTelemetry's own."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry import trace
from opentelemetry.propagators.composite import CompositePropagator
from opentelemetry.sdk.trace import sampling
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tests.support.example_plugins import OtherHeader, install_examples
from vllm_tracing.probe import context
from vllm_tracing.schema import records as r
from vllm_tracing.schema.settings import override

PARENT = "00-" + "ab" * 16 + "-" + "cd" * 8 + "-01"
SAMPLERS = {
    "always_on": sampling.ALWAYS_ON,
    "always_off": sampling.ALWAYS_OFF,
    "traceidratio": sampling.TraceIdRatioBased(0.3),
}
SAMPLERS |= {f"parentbased_{name}": sampling.ParentBased(s) for name, s in SAMPLERS.items()}


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("flags", [None, "00", "01"])
def test_sampling_agrees_with_the_sdk(monkeypatch, name, flags):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", name.upper())
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", " 30% ")
    policy, ids = context.Policy(), random.Random(1)
    for _ in range(200):
        header = f"00-{ids.getrandbits(128):032x}-{'cd' * 8}-{flags}"
        headers = {"traceparent": header} if flags else {}
        join_key = policy.new_join_key(policy.caller_in(headers))
        parent = TraceContextTextMapPropagator().extract(headers)
        result = SAMPLERS[name].should_sample(parent, int(join_key[r.TRACE_ID], 16), "span")
        assert (join_key[r.DECISION] == r.SAMPLED) == result.decision.is_sampled()
        assert len(join_key) == r.JOIN_KEY_LENGTH
        if flags == "00":
            assert join_key[r.DECISION] != r.OUTSIDE_RATIO, "a caller's refusal must be final"


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.integers(0, 55), st.integers(0, 3), st.text("0fF-g ", max_size=3))
def test_a_damaged_traceparent_is_read_as_the_api_reads_it(at, cut, insert):
    headers = {"traceparent": PARENT[:at] + insert + PARENT[at + cut :]}
    theirs = trace.get_current_span(TraceContextTextMapPropagator().extract(headers))
    expected = theirs.get_span_context()
    caller = context.Policy().caller_in(headers)
    assert (caller and int(caller.trace_id, 16)) == (expected.trace_id or None)


def test_tracestate_keeps_whole_members_up_to_the_cap():
    members = ["a=1", "BAD KEY=2", "b=\x1b[31m", *(f"k{n}={'v' * 100}" for n in range(9))]
    caller = context.Policy().caller_in({"TraceParent": PARENT, "tracestate": ",".join(members)})
    assert caller.parent[1].split(",") == ["a=1", *members[3:7]]


def test_propagators_can_be_switched_off_and_an_unknown_one_is_named(monkeypatch, capsys):
    monkeypatch.setenv("OTEL_PROPAGATORS", "tracecontext,none,b4")
    assert context.Policy().caller_in({"traceparent": PARENT}) is None
    assert "OTEL_PROPAGATORS names 'b4'" in capsys.readouterr().err


def test_another_propagator_is_asked_through_its_entry_point(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(install_examples(tmp_path))
    monkeypatch.setenv("OTEL_PROPAGATORS", "example")
    policy = context.Policy()
    assert policy.caller_in({"X-Parent": PARENT}).trace_id == "ab" * 16
    assert policy.caller_in({"traceparent": PARENT}) is None


@pytest.mark.parametrize("names", ["tracecontext,example", "example,tracecontext"])
@pytest.mark.parametrize("sent", [("traceparent", "x-parent"), ("traceparent",), ("x-parent",)])
def test_of_several_propagators_the_same_wins_as_in_the_sdk(monkeypatch, tmp_path, names, sent):
    monkeypatch.syspath_prepend(install_examples(tmp_path))
    monkeypatch.setenv("OTEL_PROPAGATORS", names)
    headers = {name: PARENT.replace("ab", f"{len(name):02x}") for name in sent}
    kinds = {"tracecontext": TraceContextTextMapPropagator, "example": OtherHeader}
    found = CompositePropagator([kinds[name]() for name in names.split(",")]).extract(headers)
    theirs = trace.get_current_span(found).get_span_context()
    assert int(context.Policy().caller_in(headers).trace_id, 16) == theirs.trace_id


@pytest.mark.parametrize("large_members, kept", [(2, 1), (30, 1)])
def test_a_long_tracestate_loses_its_large_members_first(large_members, kept):
    large = [f"large{n}{'k' * 40}={'v' * 250}" for n in range(large_members)]
    headers = {"traceparent": PARENT, "tracestate": ",".join([*large, "a=1", "b=2", "a=3"])}
    state = context.Policy().caller_in(headers).parent[1]
    assert state.split(",") == [*large[:kept], "a=1", "b=2"]


def test_a_live_policy_follows_a_change_of_the_sampler():
    policy = context.Policy()

    def sampled():
        return sum(policy.new_join_key(None)[r.DECISION] == r.SAMPLED for _ in range(2000))

    try:
        override({"OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": "25%"})
        assert 350 < sampled() < 650
        override({"OTEL_TRACES_SAMPLER": "always_off"})
        assert sampled() == 0
    finally:
        override({})
    assert sampled() == 2000


def test_a_plugin_sampler_leaves_the_decision_open_unless_the_caller_declined(monkeypatch, capsys):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "jaeger_remote")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "endpoint=http://127.0.0.1:1")
    policy = context.Policy()
    declined = policy.caller_in({"traceparent": PARENT[:-1] + "0"})
    assert policy.new_join_key(None)[r.DECISION] == r.SAMPLED
    assert policy.new_join_key(declined)[r.DECISION] == r.REFUSED_BY_CALLER
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "flags, answered", [("01", "01"), ("02", "02"), ("03", "03"), ("ff", "03")]
)
def test_the_response_headers_keep_the_sampled_and_random_flags(flags, answered):
    policy = context.Policy()
    caller = policy.caller_in({"traceparent": PARENT[:-2] + flags})
    key = policy.new_join_key(caller)
    value = f"00-{'ab' * 16}-{key[r.REQUEST_SPAN_ID]}-{answered}".encode()
    assert dict(context.response_headers(key, caller.parent)) == {
        b"traceresponse": value,
        b"server-timing": b"trace;desc=" + value,
    }


def test_ids_neither_follow_nor_disturb_the_global_generator():
    policy, tokens = context.Policy(), set()
    for _ in range(2):
        random.seed(0)
        before = random.getstate()
        tokens.add(policy.new_join_key(None))
        assert random.getstate() == before
    assert len(tokens) == 2
