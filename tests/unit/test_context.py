"""Our sampler and header parser against OpenTelemetry's own."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry import trace
from opentelemetry.sdk.trace import sampling
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from vllm_tracing import context
from vllm_tracing import records as r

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
    monkeypatch.setenv("OTEL_PROPAGATORS", "none,b4")
    assert context.Policy().caller_in({"traceparent": PARENT}) is None
    assert "OTEL_PROPAGATORS names 'b4'" in capsys.readouterr().err


def test_another_propagator_is_asked_through_its_entry_point(monkeypatch):
    monkeypatch.setenv("OTEL_PROPAGATORS", "other")
    monkeypatch.setattr(context, "_load_propagator", lambda _: TraceContextTextMapPropagator())
    assert context.Policy().caller_in({"traceparent": PARENT}).trace_id == "ab" * 16


def test_ids_neither_follow_nor_disturb_the_global_generator():
    policy, tokens = context.Policy(), set()
    for _ in range(2):
        random.seed(0)
        before = random.getstate()
        tokens.add(policy.new_join_key(None))
        assert random.getstate() == before
    assert len(tokens) == 2
