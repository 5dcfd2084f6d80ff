"""Two engines serve the suite. Their steps are long, so that a busy machine's jitter is small."""

import pytest

from tests.causes.stage import has_option, open_stage
from tests.support.traces import check_spans

SPEED = {"step_ms": 15, "token_us": 400}
KEEP_SLOWER_THAN = 3.0


def _serve(directory, *args, env):
    with open_stage(directory, *args, env=env, **SPEED) as stage:
        yield stage
        stage.server.stop()
        stage.server.wait_until_gone()
    check_spans(stage.server.receiver.spans)
    assert stage.server.warnings() == []


@pytest.fixture(scope="package")
def _overlapped(tmp_path_factory):
    by_first_chunk = has_option("--scheduler-reserve-full-isl")
    yield from _serve(
        tmp_path_factory.mktemp("overlapped"),
        "--async-scheduling",
        *(["--no-scheduler-reserve-full-isl"] if by_first_chunk else []),
        env={"TRACE_VLLM_STEP_SAMPLE_RATE": "1", "TRACE_VLLM_TENANT": "header:x-tenant"},
    )


@pytest.fixture(scope="package")
def _discreet(tmp_path_factory):
    yield from _serve(
        tmp_path_factory.mktemp("discreet"),
        "--no-async-scheduling",
        "--no-enable-prefix-caching",
        env={
            "TRACE_VLLM_NAME_CULPRITS": "false",
            "TRACE_VLLM_KEEP_SLOWER_THAN": KEEP_SLOWER_THAN,
            "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
            "OTEL_TRACES_SAMPLER_ARG": "0",
        },
    )


@pytest.fixture
def overlapped(_overlapped):
    """Async scheduling, prefix caching, step tracing, and prompts admitted by their first chunk."""
    yield _overlapped
    _overlapped.clear()


@pytest.fixture
def discreet(_discreet):
    """No async scheduling or prefix caching. Names no culprit; samples only for a caller."""
    yield _discreet
    _discreet.clear()


@pytest.fixture(params=["overlapped", "discreet"])
def either(request):
    return request.getfixturevalue(request.param)
