"""The official protobuf classes must read from our bytes what the span held."""

import enum
import json
import math
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support.receiver import REQUESTS, parse_json, spans_of
from vllm_tracing.daemon.export.otlp.encode_json import JsonEncoder
from vllm_tracing.daemon.export.otlp.encode_protobuf import ProtobufEncoder
from vllm_tracing.daemon.export.otlp.encoding import CACHE_ENTRIES, Cache
from vllm_tracing.daemon.export.otlp.limits import SpanLimits
from vllm_tracing.daemon.export.otlp.model import Event, Link, Span

RESOURCE = {"service.name": "vllm", "process.pid": 7}
SPAN = Span("ab" * 16, "cd" * 8, "", "span", 1, 2, {})


def round_trip(encoder, spans):
    payload = encoder.batch([encoder.trace(SpanLimits().apply([span])) for span in spans])
    if isinstance(encoder, JsonEncoder):
        assert payload.isascii() and b"\n" not in payload
        return spans_of(parse_json(payload))
    return spans_of(REQUESTS["traces"].FromString(payload))


@pytest.fixture(params=[ProtobufEncoder, JsonEncoder])
def decoded(request):
    def decoded(*spans, **variables):
        os.environ.update(variables)
        return round_trip(request.param(RESOURCE), spans)

    return decoded


def hex_ids(size):
    return st.binary(min_size=size, max_size=size).map(bytes.hex)


texts = st.text(max_size=12) | st.text("aé😀\n", min_size=100, max_size=300)
times = st.integers(0, 2**64 - 1)
values = st.one_of(
    st.sampled_from([None, 0, 1, True, False, 0.0, -0.0, 1.0, "1", ""]),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(),
    texts,
    st.lists(texts, max_size=3),
)
attributes = st.dictionaries(st.sampled_from("abc") | texts, values, max_size=5)
spans = st.builds(
    Span,
    hex_ids(16),
    hex_ids(8),
    st.just("") | hex_ids(8),
    texts,
    times,
    times,
    attributes,
    st.lists(st.builds(Event, texts, times, attributes), max_size=3),
    st.lists(st.builds(Link, hex_ids(16), hex_ids(8)), max_size=2),
    st.sampled_from([1, 2]),
    st.booleans(),
    texts,
    st.booleans(),
    st.booleans(),
    st.none(),
)


def meaning(span):
    """As text, which tells 1 from 1.0 and True, and -0.0 from 0.0, and in which NaN equals NaN."""

    def known(attributes):
        return {key: value for key, value in attributes.items() if value is not None}

    return repr(
        [
            (span.trace_id, span.span_id, span.parent_id, span.name, span.kind, span.failed),
            (span.start_ns, span.end_ns, span.trace_state, known(span.attributes)),
            [(event.name, event.time_ns, known(event.attributes)) for event in span.events],
            [(link.trace_id, link.span_id) for link in span.links],
        ]
    )


def test_any_spans_decode_to_themselves_in_both_formats():
    # The encoders outlive the examples, so that their caches are under test too.
    encoders = [kind(RESOURCE) for kind in (ProtobufEncoder, JsonEncoder)]

    @settings(max_examples=150, deadline=None, derandomize=True, database=None)
    @given(st.lists(spans, min_size=1, max_size=3))
    def check(batch):
        for encoder in encoders:
            for sent, read in zip(batch, round_trip(encoder, batch), strict=True):
                assert meaning(read) == meaning(sent)
                flags = (0x301 if sent.parent_is_remote else 0x101) | (
                    2 if sent.random_trace_id else 0
                )
                assert read.proto.flags == flags
                assert read.proto.status.code == (2 if sent.failed else 0)
                assert read.resource == RESOURCE

    check()


def test_equal_values_of_different_types_stay_apart(decoded):
    sent = [1, True, 1.0, 0, False, 0.0, -0.0] * 2
    read = decoded(*(replace(SPAN, attributes={"key": value}) for value in sent))
    assert repr([span.attributes["key"] for span in read]) == repr(sent)


class Level(enum.IntEnum):
    HIGH = 3


class Ratio(float):
    def __repr__(self):
        return "Ratio(...)"


@pytest.mark.parametrize(
    "value, expected",
    [
        pytest.param("a\ud800b", "a?b", id="surrogate"),
        pytest.param(["\udfff", None], ["?"], id="surrogate in a list"),
        (math.nan, math.nan),
        (-math.inf, -math.inf),
        (-(2**63), -(2**63)),
        (2**63, "9223372036854775808"),
        pytest.param(-(10**5000), hex(-(10**5000)), id="5000 digits"),
        (Level.HIGH, 3),
        (Ratio(0.5), 0.5),
        ((), []),
        ({"a": 1}, "{'a': 1}"),
    ],
)
def test_odd_values_become_the_nearest_that_otlp_holds(decoded, value, expected):
    [read] = decoded(replace(SPAN, attributes={"key": value}))
    assert repr(read.attributes["key"]) == repr(expected)


def test_surrogates_in_names_and_keys(decoded):
    odd = "\ud800"
    [read] = decoded(replace(SPAN, name=odd, trace_state=odd, attributes={odd: 1.5}))
    assert (read.name, read.trace_state, read.attributes) == ("?", "?", {"?": 1.5})


def test_json_has_hex_ids_numeric_enums_and_integers_as_strings():
    encoder = JsonEncoder({})
    span = replace(SPAN, attributes={"n": 2**62}, parent_id="ef" * 8, failed=True, kind=2)
    request = json.loads(encoder.batch([encoder.trace([span])]))
    assert request["resourceSpans"][0]["scopeSpans"][0]["spans"] == [
        {
            "traceId": "ab" * 16,
            "spanId": "cd" * 8,
            "parentSpanId": "ef" * 8,
            "flags": 257,
            "name": "span",
            "kind": 2,
            "startTimeUnixNano": "1",
            "endTimeUnixNano": "2",
            "attributes": [{"key": "n", "value": {"intValue": "4611686018427387904"}}],
            "status": {"code": 2},
        }
    ]


def test_count_limits_report_what_they_dropped(decoded):
    four = {"none": None, "a": 1, "b": 2, "c": 3, "d": 4}
    events = [Event(str(index), index, four) for index in range(7)]
    [read] = decoded(
        replace(SPAN, attributes=four, events=events, links=[Link("12" * 16, "34" * 8)] * 3),
        OTEL_ATTRIBUTE_COUNT_LIMIT="1",
        OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT="3",
        OTEL_SPAN_EVENT_COUNT_LIMIT="3",
        OTEL_SPAN_LINK_COUNT_LIMIT="1",
    )
    assert (list(read.attributes), read.proto.dropped_attributes_count) == (["a", "b", "c"], 1)
    assert [event.name for event in read.events] == ["0", "5", "6"]
    assert read.proto.dropped_events_count == 4
    assert read.events[0].attributes == {"a": 1}
    assert read.proto.events[0].dropped_attributes_count == 3
    assert (len(read.links), read.proto.dropped_links_count) == (1, 2)


def test_limits_of_zero(decoded):
    [read] = decoded(
        replace(SPAN, attributes={"a": 1}, events=[Event("e", 1, {})]),
        OTEL_ATTRIBUTE_COUNT_LIMIT="0",
        OTEL_SPAN_EVENT_COUNT_LIMIT="0",
    )
    assert (read.attributes, read.events) == ({}, [])
    assert (read.proto.dropped_attributes_count, read.proto.dropped_events_count) == (1, 1)


def test_the_length_limit_cuts_strings_but_never_json(decoded):
    sent = {
        "text": "é" * 9,
        "list": ["abcdef"],
        "number": 123456789,
        "gen_ai.input.messages": '[{"role": "user"}]',
        "gen_ai.output.messages": "[]",
    }
    [read] = decoded(replace(SPAN, attributes=sent), OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT="4")
    assert read.attributes == {
        "text": "éééé",
        "list": ["abcd"],
        "number": 123456789,
        "gen_ai.output.messages": "[]",
    }
    assert read.proto.dropped_attributes_count == 1


def test_the_cache_is_bounded_and_keeps_nothing_long():
    cache = Cache(str.encode)
    for number in range(3 * CACHE_ENTRIES):
        assert cache[str(number)] == b"%d" % number
        assert len(cache) <= CACHE_ENTRIES
    assert cache["x" * 1000] and "x" * 1000 not in cache
