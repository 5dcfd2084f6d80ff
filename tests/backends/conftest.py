"""Live vLLM > the Collector > Phoenix and VictoriaMetrics, with the shipped configuration."""

import sys
import tempfile
import time

import pytest

from tests.backends import programs
from tests.backends.network import eventually, private_network
from tests.backends.stores import (
    COLLECTOR_GRPC,
    COLLECTOR_HTTP,
    PHOENIX,
    VICTORIA,
    Demo,
    Phoenix,
    Victoria,
)
from tests.dashboards.shipped import DIRECTORY, TABLES
from vllm_tracing import guard


@pytest.fixture(scope="session")
def network(tmp_path_factory):
    with private_network(tmp_path_factory.mktemp("logs")) as network:
        yield network


@pytest.fixture(scope="session")
def phoenix(network, tmp_path_factory):
    environment = {
        "PHOENIX_WORKING_DIR": str(tmp_path_factory.mktemp("phoenix")),
        "PHOENIX_HOST": "127.0.0.1",
        "PHOENIX_GRPC_PORT": "14317",  # 4317 is the Collector's
        "PHOENIX_TELEMETRY_ENABLED": "false",
        "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
        "PYTHONDONTWRITEBYTECODE": "",
    }
    command = [programs.phoenix(), "serve"]
    with network.serve("phoenix", *command, ready=f"{PHOENIX}/healthz", environment=environment):
        yield Phoenix(network)


@pytest.fixture(scope="session")
def victoria(network, tmp_path_factory):
    command = [
        programs.victoria_metrics(),
        f"-storageDataPath={tmp_path_factory.mktemp('victoria')}",
        "-httpListenAddr=127.0.0.1:8428",
        "-opentelemetry.usePrometheusNaming",
        "-search.latencyOffset=1ms",
    ]
    with network.serve("victoria-metrics", *command, ready=f"{VICTORIA}/health"):
        yield Victoria(network, VICTORIA)


@pytest.fixture(scope="session")
def collector_log(network, phoenix, victoria):
    command = [programs.collector(), f"--config={DIRECTORY / 'collector.yaml'}"]
    environment = {"TRACES_URL": PHOENIX, "METRICS_URL": f"{VICTORIA}/opentelemetry"}
    environment["TRACES_DIR"] = str(network.directory)
    with network.serve("collector", *command, ready=COLLECTOR_HTTP, environment=environment) as log:
        yield log


@pytest.fixture(scope="session")
def run_demo(network, phoenix, victoria, tmp_path_factory):
    programs.fetch_tokenizer()

    def run(service, **settings):
        directory = tmp_path_factory.mktemp(service)
        started = time.time()
        with tempfile.TemporaryDirectory() as runtime:  # Short, for the socket's path.
            environment = {
                "OTEL_SERVICE_NAME": service,
                "OTEL_RESOURCE_ATTRIBUTES": f"openinference.project.name={service}",
                "TRACE_VLLM_RUNTIME_DIR": runtime,
                "TRACE_VLLM_SLO": "ttft=1s",
                "HF_HUB_OFFLINE": "1",
                **settings,
            }
            command = [sys.executable, "-m", "vllm_tracing", "demo", "-o", directory]
            network.run(*command, environment=environment, timeout=1200)
        demo = Demo(service, directory, started, time.time())
        assert guard.FAILURE_MARK not in demo.log

        # The trace file says only when the last span has landed; it is no test's truth.
        written = (directory / "traces.jsonl").read_text()
        sent = written.count('"kind"') - sum(written.count(f'"{name}"') for name in TABLES)
        eventually(lambda: len(phoenix.spans(service)) >= sent, f"{sent} spans in Phoenix")
        victoria.flush()
        return demo

    return run


@pytest.fixture(scope="session")
def through_collector(run_demo, collector_log):
    return run_demo("collected", OTEL_EXPORTER_OTLP_ENDPOINT=COLLECTOR_GRPC)


@pytest.fixture(scope="session")
def direct_with_content(run_demo):
    return run_demo(
        "direct",
        OTEL_EXPORTER_OTLP_PROTOCOL="http/protobuf",
        OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=f"{PHOENIX}/v1/traces",
        OTEL_EXPORTER_OTLP_METRICS_ENDPOINT=f"{VICTORIA}/opentelemetry/v1/metrics",
        OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT="SPAN_ONLY",
    )


@pytest.fixture(scope="session")
def demos(through_collector, direct_with_content):
    return {demo.service: demo for demo in (through_collector, direct_with_content)}


@pytest.fixture(params=["collected", "direct"])
def demo(request, demos):
    """Both have run by now, so each is the other's decoy for the service filter."""
    return demos[request.param]
