import logging
import os
import subprocess
from types import SimpleNamespace

import pytest

from tests.support.receiver import Receiver
from vllm_tracing import guard
from vllm_tracing.otlp.exporter import Exporter
from vllm_tracing.plugins import Plugins


@pytest.fixture(autouse=True)
def clean_environment():
    saved = dict(os.environ)
    for name in saved:
        if name.startswith(("OTEL_", "TRACE_VLLM_")) or name.lower().endswith("_proxy"):
            del os.environ[name]
    yield
    os.environ.clear()
    os.environ.update(saved)


@pytest.fixture(autouse=True)
def logged(monkeypatch):
    """Our log lines, each as "LEVEL message", with the rate limits reset."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(f"{record.levelname} {record.getMessage()}")
    monkeypatch.setattr(guard, "_last_logged", {})
    guard.log.addHandler(handler)
    yield lines
    guard.log.removeHandler(handler)


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(params=["grpc", "http/protobuf"])
def protocol(request):
    return request.param


@pytest.fixture
def start(receiver):
    """Starts exporters that send to `receiver`, with no metrics unless asked for."""
    exporters = []

    def start(protocol="grpc", **variables):
        endpoint = receiver.grpc_endpoint if protocol == "grpc" else receiver.http_endpoint
        os.environ.update(
            {
                "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
                "OTEL_EXPORTER_OTLP_ENDPOINT": endpoint,
                "OTEL_METRICS_EXPORTER": "none",
                **{name: str(value) for name, value in variables.items()},
            }
        )
        exporters.append(Exporter(Plugins()))
        return exporters[-1]

    yield start
    for exporter in exporters:
        exporter.shutdown(0.5)


@pytest.fixture(scope="session")
def pki(tmp_path_factory):
    """A private CA with a server and a client certificate, and a CA that signed neither."""
    folder = tmp_path_factory.mktemp("pki")

    def issue(name, *options):
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
        files = ["-keyout", f"{name}.key", "-out", f"{name}.pem", "-subj", f"/CN={name}"]
        command = ["openssl", "req", "-x509", "-days", "2", *key, *files, *options]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return str(folder / f"{name}.pem"), str(folder / f"{name}.key")

    authority = ["-addext", "keyUsage=critical,keyCertSign"]
    leaf = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    return SimpleNamespace(
        ca=issue("ca", *authority)[0],
        other_ca=issue("other", *authority)[0],
        server=issue("server", *leaf, "-addext", "subjectAltName=IP:127.0.0.1"),
        client=issue("client", *leaf),
    )
