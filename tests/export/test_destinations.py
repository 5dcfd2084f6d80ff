"""Reading the settings. Nothing here connects to the addresses that it resolves."""

import json
import os
import subprocess
import sys

import pytest

from vllm_tracing.daemon.export.otlp import resource
from vllm_tracing.daemon.export.otlp.destinations import resolve
from vllm_tracing.daemon.export.otlp.diagnosis import describe
from vllm_tracing.daemon.export.otlp.limits import SpanLimits
from vllm_tracing.schema import settings

SECRET = "s3cr3t-t0ken"


def otlp(**variables):
    os.environ.update({f"OTEL_EXPORTER_OTLP_{name}": value for name, value in variables.items()})


def test_with_nothing_set_both_signals_go_to_localhost():
    assert resolve("traces").target == resolve("metrics").target == "http://localhost:4317"
    otlp(PROTOCOL="http/protobuf")
    assert resolve("metrics").target == "http://localhost:4318/v1/metrics"


@pytest.mark.parametrize(
    "variables, target",
    [
        ({"ENDPOINT": " 'HTTP://Collector:4317/' "}, "http://collector:4317"),
        ({"ENDPOINT": "collector"}, "http://collector:4317"),
        ({"ENDPOINT": "dns:///collector:5"}, "http://collector:5"),
        ({"ENDPOINT": "[::1]:4317"}, "http://[::1]:4317"),
        ({"ENDPOINT": "https://collector"}, "https://collector:443"),
        ({"ENDPOINT": "collector:443"}, "https://collector:443"),
        ({"ENDPOINT": "collector:443", "INSECURE": "Yes"}, "http://collector:443"),
        ({"ENDPOINT": "collector:5", "INSECURE": "false"}, "https://collector:5"),
        ({"ENDPOINT": "collector:5", "CERTIFICATE": "ca.pem"}, "https://collector:5"),
        ({"ENDPOINT": "https://collector:5", "INSECURE": "true"}, "https://collector:5"),
        ({"ENDPOINT": "grpc://collector:5", "PROTOCOL": "http"}, "http://collector:5"),
        ({"ENDPOINT": "vendor.example:4317", "HEADERS": "k=v"}, "https://vendor.example:4317"),
        ({"ENDPOINT": "grpc://c:5", "TRACES_HEADERS": "k=v"}, "https://c:5"),
        ({"ENDPOINT": "me:word@c:5"}, "https://***@c:5"),
        ({"ENDPOINT": "c:5?key=1", "PROTOCOL": "http"}, "https://c:5/v1/traces?***"),
        ({"ENDPOINT": "c:5", "HEADERS": "k=v", "INSECURE": "true"}, "http://c:5"),
        ({"ENDPOINT": "http://c:5", "HEADERS": "k=v"}, "http://c:5"),
        ({"ENDPOINT": "localhost:5", "HEADERS": "k=v"}, "http://localhost:5"),
        ({"ENDPOINT": "unix:/run/otel.sock", "HEADERS": "k=v"}, "unix:///run/otel.sock"),
        ({"ENDPOINT": "c:5/", "PROTOCOL": '"HTTP"'}, "http://c:5/v1/traces"),
        ({"ENDPOINT": "https://c/otel/", "PROTOCOL": "http"}, "https://c:443/otel/v1/traces"),
        ({"ENDPOINT": "http://c/v1/traces", "PROTOCOL": "http/json"}, "http://c:80/v1/traces"),
        ({"TRACES_ENDPOINT": "c:5/v1/traces/", "PROTOCOL": "http"}, "http://c:5/v1/traces"),
        ({"TRACES_ENDPOINT": "c:5/in/", "TRACES_PROTOCOL": "http"}, "http://c:5/in/"),
        ({"TRACES_ENDPOINT": "c:5", "ENDPOINT": "other", "PROTOCOL": "http"}, "http://c:5/"),
    ],
)
def test_endpoints_as_people_type_them(variables, target, logged):
    otlp(**variables)
    assert resolve("traces").target == target
    assert logged == []


def test_a_signal_has_its_own_settings():
    otlp(ENDPOINT="c", TIMEOUT="2s", HEADERS="a=1", TRACES_COMPRESSION="GZIP")
    otlp(METRICS_PROTOCOL="http", METRICS_TIMEOUT="500", METRICS_HEADERS="b=2")
    assert [
        (to.protocol, to.timeout, to.headers, to.gzip) for to in map(resolve, ["traces", "metrics"])
    ] == [("grpc", 2, {"a": "1"}, True), ("http/protobuf", 0.5, {"b": "2"}, False)]


def test_the_builtin_endpoint_is_below_any_of_the_users():
    os.environ[settings.BUILTIN_ENDPOINT] = "grpc://builtin:1"
    otlp(TRACES_ENDPOINT="grpc://builtin:1")  # As vLLM does.
    assert resolve("traces").target == "http://builtin:1"
    assert "only traces have an endpoint" in dict(describe())["metrics"]
    otlp(ENDPOINT="generic:2")
    assert resolve("traces").target == "http://generic:2"
    os.environ[settings.USER_TRACES_ENDPOINT] = "own:3"
    assert resolve("traces").target == "http://own:3"


def test_a_file_and_no_endpoint_means_only_the_file(tmp_path):
    os.environ["TRACE_VLLM_FILE"] = str(tmp_path / "t")
    rows = dict(describe())
    assert rows["file"] == str(tmp_path / "t")
    assert rows["traces"].startswith("not sent") and rows["metrics"].startswith("not sent")


def test_none_turns_one_signal_off():
    os.environ["OTEL_TRACES_EXPORTER"] = "None"
    assert resolve("traces") == "OTEL_TRACES_EXPORTER is none"
    assert resolve("metrics").authority == "localhost:4317"


@pytest.mark.parametrize(
    "variable, value",
    [
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "carrier pigeon"),
        ("OTEL_EXPORTER_OTLP_TRACES_TIMEOUT", "10"),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "-5"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "zip"),
        ("OTEL_EXPORTER_OTLP_INSECURE", "maybe"),
        ("OTEL_TRACES_EXPORTER", "the usual one"),
        ("OTEL_ATTRIBUTE_COUNT_LIMIT", "²"),
        ("OTEL_RESOURCE_ATTRIBUTES", "just words"),
    ],
)
def test_nonsense_gets_one_warning_and_the_default(variable, value, logged):
    def effective():
        found = resolve("traces"), resolve("metrics"), SpanLimits()
        return repr([*map(vars, found), describe()])

    before = effective()
    os.environ[variable] = value
    assert effective() == effective() == before
    [warning] = logged
    assert variable in warning


@pytest.mark.parametrize(
    "value",
    [
        f"ftp://user:{SECRET}@host",
        f"http://user:12/{SECRET}@host",
        f"http://user:12#{SECRET}@host",
        f"http://user:12?{SECRET}@host",
        f"host:{SECRET}",
        f"http://[{SECRET}",
        f"two words {SECRET}",
        "http:/host",
        "http://",
    ],
)
def test_a_malformed_endpoint_is_not_shown_and_not_replaced(value, logged):
    otlp(ENDPOINT=value)
    assert resolve("traces").problem and resolve("metrics").problem
    [warning] = logged
    assert "OTEL_EXPORTER_OTLP_ENDPOINT" in warning
    assert SECRET not in warning + repr(describe())


def test_headers_are_decoded_and_a_malformed_one_is_not_shown(logged):
    otlp(HEADERS=f'Authorization="Basic%20YQ==" , Bearer {SECRET},x=a%0Ab,{SECRET}==, y = 2,')
    assert resolve("traces").headers == {"authorization": "Basic YQ==", "y": "2"}
    [warning] = logged
    assert "OTEL_EXPORTER_OTLP_HEADERS: entry 2, 3, 4" in warning
    assert SECRET not in warning + repr(describe())


def test_nothing_printable_holds_a_secret():
    otlp(ENDPOINT=f"https://u:{SECRET}@c/?key={SECRET}", HEADERS=f"key={SECRET}", PROTOCOL="http")
    assert resolve("traces").target == "https://***@c:443/v1/traces?***"
    assert SECRET not in repr([describe(), resolve("traces"), [s.get() for s in settings.ALL]])


def test_a_certificate_beside_plain_http_is_pointed_out(logged):
    otlp(ENDPOINT="http://c:5", CERTIFICATE="ca.pem")
    assert not resolve("traces").tls
    [warning] = logged
    assert "OTEL_EXPORTER_OTLP_CERTIFICATE is not used" in warning


def test_the_resource():
    found = resource.detect()
    assert (found["service.name"], found["host.name"]) == ("vllm", os.uname().nodename)
    assert found["telemetry.sdk.language"] == "python"
    given = '"service.name=chat, team=a%20b,host.name=h,service.instance.id=pod"'
    os.environ["OTEL_RESOURCE_ATTRIBUTES"] = given
    first, second = resource.detect(), resource.detect()
    assert (first["service.name"], first["team"], first["host.name"]) == ("chat", "a b", "h")
    assert first.keys() == found.keys() | {"team"}
    assert first["service.instance.id"].startswith("pod-")
    assert first["service.instance.id"] != second["service.instance.id"]
    os.environ["OTEL_SERVICE_NAME"] = " 'named' "
    assert resource.detect()["service.name"] == "named"
    assert os.environ["OTEL_RESOURCE_ATTRIBUTES"] == given


def test_the_process_detector_describes_the_server():
    script = """
import json, os, subprocess, sys, vllm_tracing
vllm_tracing.patch()
child = "from vllm_tracing.daemon.export.otlp import resource; import json"
child += "; print(json.dumps(resource.detect()))"
print(os.getpid(), flush=True)
subprocess.run([sys.executable, "-c", child, "--api-key", sys.argv[1]])
"""
    os.environ["OTEL_EXPERIMENTAL_RESOURCE_DETECTORS"] = "process"
    output = subprocess.check_output([sys.executable, "-c", script, SECRET], text=True)
    pid, found = map(json.loads, output.splitlines())
    assert (found["process.pid"], found["process.parent_pid"]) == (pid, os.getpid())
    assert SECRET not in output


def test_nothing_heavy_is_imported_before_it_is_used(tmp_path):
    script = """
import sys
import vllm_tracing.daemon.export.otlp.otel_settings
assert not [name for name in sys.modules if name.startswith("opentelemetry")]
from vllm_tracing.daemon.export.otlp.diagnosis import send_test_span
from vllm_tracing.daemon.export.otlp.exporter import Exporter
Exporter().shutdown(5)
assert [sink["sent"] for sink in send_test_span(20)["sinks"]] == [1]
assert not {"grpc", "urllib3", "google.protobuf", "opentelemetry.sdk.trace"} & sys.modules.keys()
"""
    os.environ["TRACE_VLLM_FILE"] = str(tmp_path / "t")
    subprocess.run([sys.executable, "-c", script], check=True)
