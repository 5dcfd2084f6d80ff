"""TLS with a private CA. Whatever is wrong, nothing goes out in plain text or unverified."""

import os
import shutil
from pathlib import Path

import pytest

from tests.export.samples import error_of_the_test_span as error
from tests.export.samples import sink, trace
from tests.support.receiver import Receiver


@pytest.fixture
def secure(pki):
    with Receiver(certificate=pki.server[0], key=pki.server[1]) as receiver:
        yield receiver


def aim(receiver, protocol, host="127.0.0.1", **variables):
    port = receiver.grpc_port if protocol == "grpc" else receiver.http_port
    variables = {"PROTOCOL": protocol, "ENDPOINT": f"{host}:{port}", **variables}
    os.environ.update({f"OTEL_EXPORTER_OTLP_{name}": str(v) for name, v in variables.items()})


def test_a_private_ca(secure, protocol, pki):
    aim(secure, protocol, CERTIFICATE=pki.ca)
    assert error() is None
    assert len(secure.spans) == 1


def test_an_untrusted_server_gets_nothing(secure, protocol, pki):
    aim(secure, protocol, INSECURE="false")
    assert "not trusted" in error()
    os.environ["SSL_CERT_FILE"] = os.environ["REQUESTS_CA_BUNDLE"] = pki.ca
    aim(secure, protocol, CERTIFICATE=pki.other_ca)
    assert "not trusted" in error()
    assert secure.calls == []


def test_a_certificate_for_another_name_is_refused(secure, protocol, pki):
    aim(secure, protocol, host="localhost", CERTIFICATE=pki.ca)
    assert error()
    assert secure.calls == []


def test_no_fallback_to_plain_text(receiver, protocol, pki):
    aim(receiver, protocol, CERTIFICATE=pki.ca)
    assert error()
    assert receiver.calls == []


def test_plain_text_to_a_tls_port_is_named(secure, protocol):
    aim(secure, protocol)
    assert "https://" in error()


@pytest.mark.parametrize("content", [None, "", "not a certificate"])
def test_an_unusable_ca_file_is_an_error(receiver, protocol, tmp_path, content):
    if content is not None:
        (tmp_path / "ca.pem").write_text(content)
    aim(receiver, protocol, TRACES_CERTIFICATE=tmp_path / "ca.pem")
    assert "cannot load the file in OTEL_EXPORTER_OTLP_TRACES_CERTIFICATE" in error()
    assert receiver.calls == []


def test_a_ca_file_that_appears_later_loses_nothing(start, secure, protocol, pki, tmp_path):
    exporter = start(
        protocol,
        OTEL_EXPORTER_OTLP_ENDPOINT=getattr(secure, f"{protocol[:4]}_endpoint"),
        OTEL_EXPORTER_OTLP_CERTIFICATE=tmp_path / "ca.pem",
    )
    exporter.export(trace(0), important=False)
    assert not exporter.flush(10) and "No such file" in sink(exporter)["last_error"]
    shutil.copy(pki.ca, tmp_path / "ca.pem")
    secure.wait_for(lambda spans: len(spans) == 5)


def test_mutual_tls(protocol, pki):
    with Receiver(certificate=pki.server[0], key=pki.server[1], client_ca=pki.ca) as receiver:
        aim(receiver, protocol, CERTIFICATE=pki.ca)
        assert error()
        aim(receiver, protocol, CLIENT_CERTIFICATE=pki.client[0], CLIENT_KEY=pki.server[1])
        assert "CLIENT_KEY" in error()
        key_text = Path(pki.client[1]).read_text()
        aim(receiver, protocol, CLIENT_KEY=key_text)
        assert key_text.splitlines()[1] not in error()
        assert receiver.calls == []
        aim(receiver, protocol, CLIENT_KEY=pki.client[1])
        assert error() is None
        assert len(receiver.spans) == 1
