import logging
import os
from types import SimpleNamespace

import pytest
import trustme

from tests.support.receiver import Receiver
from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp.exporter import Exporter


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
        exporters.append(Exporter())
        return exporters[-1]

    yield start
    for exporter in exporters:
        exporter.shutdown(0.5)


@pytest.fixture(scope="session")
def pki(tmp_path_factory):
    """A private CA with a server and a client certificate, and a CA that signed neither."""
    folder = tmp_path_factory.mktemp("pki")

    authority = trustme.CA()

    def write(name, pem):
        pem.write_to_path(folder / name)
        return str(folder / name)

    def issue(name, identity):
        leaf = authority.issue_cert(identity)
        certificate = write(f"{name}.pem", leaf.cert_chain_pems[0])
        return certificate, write(f"{name}.key", leaf.private_key_pem)

    return SimpleNamespace(
        ca=write("ca.pem", authority.cert_pem),
        other_ca=write("other.pem", trustme.CA().cert_pem),
        server=issue("server", "127.0.0.1"),
        client=issue("client", "client.example"),
    )
