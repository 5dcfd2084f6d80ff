"""Three chat servers serve the whole suite. They differ in every choice that a test can share."""

import pytest

from tests.journeys.staging import GatewayServer
from tests.support.server import Server
from tests.support.traces import check_spans

# Room for 1,600 tokens, so that four long requests preempt each other, and a fifth has to queue.
SMALL_ENGINE = (
    *("--max-model-len", "1024", "--num-gpu-blocks-override", "100", "--max-num-seqs", "4"),
    "--enable-prompt-tokens-details",
)
BAGGAGE_KEYS = ("user.id", "session.id")


def _serve(server, expected=("credential",)):
    with server:
        yield server
        server.stop()
        server.wait_until_gone()
    check_spans(server.receiver.spans, BAGGAGE_KEYS)
    assert [line for line in server.warnings() if not any(map(line.count, expected))] == []


def _leave_no_state(server):
    yield server
    server.assert_no_state_left()


@pytest.fixture(scope="package")
def _default_server(tmp_path_factory):
    env = {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    directory = tmp_path_factory.mktemp("default")
    yield from _serve(Server(directory, *SMALL_ENGINE, "--async-scheduling", env=env))


@pytest.fixture(scope="package")
def _opted_in_server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("opted-in")
    env = {
        "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "SPAN_ONLY",
        "OTEL_SERVICE_NAME": "journeys",
        "TRACE_VLLM_CONTENT_MAX_SIZE": "2KB",
        "TRACE_VLLM_FILE": directory / "traces.jsonl",
        "TRACE_VLLM_TENANT": "user",
        "TRACE_VLLM_TRACERESPONSE": "true",
        "TRACE_VLLM_REQUEST_HEADERS": "X-Tenant, authorization,cookie",
        "TRACE_VLLM_BAGGAGE_KEYS": ",".join(BAGGAGE_KEYS),
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    }
    args = (*SMALL_ENGINE, "--no-async-scheduling")
    yield from _serve(
        Server(directory, *args, activation="toggle", protocol="http/protobuf", env=env)
    )


@pytest.fixture(scope="package")
def _gateway_server(tmp_path_factory):
    # On a crowded host, a block that a test stages can last long enough to be a freeze.
    expected = ("credential", "The event loop of API server")
    yield from _serve(GatewayServer(tmp_path_factory.mktemp("gateway")), expected)


@pytest.fixture
def gateway(_gateway_server):
    """API keys as tenants, a tool parser, priorities, a limit on the queue, and staged faults."""
    yield from _leave_no_state(_gateway_server)


@pytest.fixture
def server(_default_server):
    """The launcher, gRPC, async scheduling, a spawned core, and no setting of ours."""
    yield from _leave_no_state(_default_server)


@pytest.fixture
def opted_in(_opted_in_server):
    """The toggle, HTTP and a file, no async scheduling, a forked core, and every opt-in."""
    yield from _leave_no_state(_opted_in_server)


@pytest.fixture(params=["server", "opted_in"], ids=["async_scheduling", "sync_scheduling"])
def either(request):
    return request.getfixturevalue(request.param)
