"""A struct's attributes: written, read back, and explained."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scripts.reference import meanings_in
from tests.support.examples import STRUCTS, any_of
from vllm_tracing.schema.attributes import from_attributes, layout_of, names_in, to_attributes
from vllm_tracing.schema.request import Request

SPAN = {"trace_id": "a" * 32, "span_id": "b" * 16, "parent_id": "", "start_ns": 1, "end_ns": 2}


@pytest.mark.parametrize("kind", STRUCTS)
@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.data())
def test_what_is_written_is_read_back(kind, data):
    item = data.draw(any_of(kind))
    own = {name: getattr(item, name) for name in layout_of(kind).own}
    assert from_attributes(kind, to_attributes(item), **own) == item


@pytest.mark.parametrize("kind", STRUCTS)
def test_every_attribute_has_a_meaning(kind):
    def explained(kind):
        groups = layout_of(kind).groups.values()
        return {*meanings_in(kind), *(name for group in groups for name in explained(group))}

    assert explained(kind) == set(names_in(kind))


@pytest.mark.parametrize("wrong", [-1, math.nan, math.inf, "soon", [1], {"a": 1}])
def test_a_wrong_value_costs_only_itself(wrong):
    attributes = {"vllm.time.queue": wrong, "vllm.time.decode": "1.5", "vllm.device.time": wrong}
    request = from_attributes(Request, attributes | {"vllm.cause.unusual": "true"}, **SPAN)
    assert request.times == {"decode": 1.5}
    assert request.verdict.unusual and request.verdict.device_time is None


def test_baggage_cannot_take_the_place_of_a_field():
    baggage = {"span_id": "mine", "verdict": "mine", "tenant": "mine"}
    request = Request(**SPAN, tenant="true", others=baggage | {"vllm.tenant": "mine"})
    back = from_attributes(Request, to_attributes(request), **SPAN)
    assert back == Request(**SPAN, tenant="true", others=baggage)
