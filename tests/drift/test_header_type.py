"""The core decodes `trace_headers` by its declared type, so ours must fit whatever that becomes."""

from collections.abc import Mapping

import msgspec
import pytest

from vllm_tracing import guard
from vllm_tracing.probe.extractors.frontend import takes_our_header


def request_with(declared):
    return msgspec.defstruct("EngineCoreRequest", [("trace_headers", declared | None, None)])()


@pytest.mark.parametrize("declared", [Mapping[str, str], dict[str, str | int], dict])
def test_a_mapping_of_text_takes_it(declared):
    assert takes_our_header(request_with(declared))


@pytest.mark.guard_fires
@pytest.mark.parametrize("declared", [list[tuple[str, str]], dict[str, list[str]], str])
def test_any_other_type_is_left_alone(declared):
    assert not takes_our_header(request_with(declared))
    assert guard.failures.total() == 1
