"""`--info` with no vLLM. Every test names a destination of its own for the test span."""

import socket
import sys
import tempfile
from pathlib import Path

import msgspec
import pytest

import vllm_tracing
from tests.cli.support import LAUNCHER, bare_python, run, script
from tests.support.example_plugins import REDACTOR, install_examples
from tests.support.receiver import Receiver, spans_in_file


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def info(receiver):
    def info(*command, **env):
        env.setdefault("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.grpc_endpoint)
        return run(LAUNCHER, "--info", *command, **{"PATH": "", **env})

    return info


def line_with(label, done):
    (line,) = [line for line in done.stdout.splitlines() if line.strip().startswith(label)]
    return line


def test_a_test_span_reaches_each_destination(info, receiver, tmp_path):
    done = info(TRACE_VLLM_FILE=tmp_path / "t.jsonl", TRACE_VLLM_KEEP_SLOWER_THAN=" 800ms ")
    assert (done.returncode, done.stderr) == (0, "")
    assert len(receiver.spans) == len(spans_in_file(tmp_path / "t.jsonl")) == 1
    assert done.stdout.count("delivered to") == 2 and "\x1b" not in done.stdout
    assert line_with("TRACE_VLLM_KEEP_SLOWER_THAN", done).endswith(" 0.8")
    assert line_with("plugin entry point", done).endswith("  visible")
    assert "vLLM is not installed" in done.stdout


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_collector_that_is_down_is_the_cause(info, protocol):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        done = info(
            OTEL_EXPORTER_OTLP_ENDPOINT=f"http://{address}", OTEL_EXPORTER_OTLP_PROTOCOL=protocol
        )
    assert done.returncode == 1 and address in done.stderr and "refused" in done.stderr.lower()


@pytest.mark.parametrize("status", [200, 401])
def test_secrets_are_sent_but_never_printed(info, receiver, status):
    receiver.fail(status)
    endpoint = receiver.http_endpoint.replace("//", "//me:SECRET1@") + "/v1/traces?key=SECRET2"
    done = info(
        OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=endpoint,
        OTEL_EXPORTER_OTLP_PROTOCOL="http/protobuf",
        OTEL_EXPORTER_OTLP_HEADERS="x-api-key=SECRET3,SECRET4",
        OTEL_EXPORTER_OTLP_LOGS_HEADERS="x-api-key=SECRET5",
        OTEL_VENDOR_TOKEN="SECRET6",
        TRACE_VLLM_TOKEN="SECRET7",
        OTEL_EXPORTER_OTLP_METRICS_CLIENT_KEY="-----BEGIN PRIVATE KEY-----\nSECRET9",
        OTEL_RESOURCE_ATTRIBUTES="team=a,vendor.api_key=SECRET8",
    )
    assert receiver.calls[0].headers["x-api-key"] == "SECRET3"
    assert "secret" not in (done.stdout + done.stderr).lower()
    assert done.returncode == (status != 200) and ("401" in done.stderr) == (status == 401)


@pytest.mark.parametrize(
    "variable, value",
    [
        ("TRACE_VLLM_ENABLED", "off"),
        ("DD_TRACE_VLLM_ENABLED", "false"),
        ("OTEL_SDK_DISABLED", "true"),
        ("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "redis,vllm"),
    ],
)
def test_a_kill_switch_is_named_and_obeyed(info, receiver, variable, value):
    done = info(**{variable: value})
    assert done.returncode == 1 and f"switched off by {variable}={value}" in done.stderr
    assert not receiver.calls


def test_it_says_whether_a_server_is_traced_without_the_launcher(info):
    assert "off: TRACE_VLLM_ENABLED" in line_with("without it", info())
    assert line_with("without it", info(TRACE_VLLM_ENABLED="yes")).endswith(" on")
    done = info(TRACE_VLLM_ENABLED="yes", VLLM_PLUGINS="other", VLLM_USE_RUST_FRONTEND="1")
    assert "off: VLLM_PLUGINS" in line_with("without it", done)
    assert "without their HTTP side" in line_with("Rust frontend", done)
    assert "Python frontend" in line_with("Rust frontend", info(VLLM_USE_RUST_FRONTEND="auto"))


def test_mistyped_settings_are_pointed_out(info):
    done = info(TRACE_VLLM_ENABLE="1", VLLM_TRACING_FILE="t", TRACE_VLLM_STEP_SAMPLE_RATE="often")
    assert "did you mean TRACE_VLLM_ENABLED?" in line_with("TRACE_VLLM_ENABLE ", done)
    assert "did you mean TRACE_VLLM_FILE?" in line_with("VLLM_TRACING_FILE", done)
    assert done.stderr.count("TRACE_VLLM_STEP_SAMPLE_RATE='often' is ignored") == 1


def test_no_destination_is_a_problem(info):
    done = info(OTEL_TRACES_EXPORTER="none")
    assert done.returncode == 1 and "nowhere to go" in done.stderr


def test_the_command_is_checked_and_not_run(info, tmp_path):
    done = info(bare_python(tmp_path), "-c", f"open('{tmp_path}/ran', 'w')")
    assert done.returncode == 1 and "lacks vllm-tracing" in done.stderr
    assert not (tmp_path / "ran").exists()


def test_a_missing_command_is_a_problem(info):
    done = info("vlm", "serve", "model")
    assert done.returncode == 1 and "'vlm' was not found" in done.stderr


@pytest.mark.parametrize("name, cause", [("file/run", "Not a directory"), ("x" * 120, "too long")])
def test_no_place_for_the_socket_is_a_problem(info, name, cause):
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        Path(short, "file").touch()
        done = info(TRACE_VLLM_RUNTIME_DIR=f"{short}/{name}")
    assert done.returncode == 1 and "No export process" in done.stderr and cause in done.stderr


def test_a_shared_directory_gets_a_private_one_inside(info):
    with tempfile.TemporaryDirectory(dir="/tmp") as shared:
        Path(shared).chmod(0o777)
        done = info(TRACE_VLLM_RUNTIME_DIR=shared)
        (inside,) = Path(shared).rglob("*")
        assert inside.stat().st_mode & 0o777 == 0o700
    assert done.returncode == 0 and line_with("local socket", done).endswith(str(inside))


@pytest.mark.parametrize("typo", [{"TRACE_VLLM_ENABLED": "flase"}, {"TRACE_VLLM_ENABLE": "1"}])
def test_a_warning_changes_the_verdict(info, typo):
    assert "see the warnings" in info(**typo).stdout.splitlines()[-1]
    assert info().stdout.splitlines()[-1] == "No problem found."


def test_the_commands_own_endpoint_is_the_default(info, receiver, tmp_path):
    command = [
        script(tmp_path / "vllm", "#!/bin/sh\n"),
        "serve",
        "model",
        "--otlp-traces-endpoint",
        receiver.grpc_endpoint,
    ]
    assert info(*command, OTEL_EXPORTER_OTLP_ENDPOINT="").returncode == 0
    assert len(receiver.spans) == 1


def test_a_checkout_that_is_not_installed_has_no_entry_point(receiver, tmp_path):
    (tmp_path / "msgspec").symlink_to(Path(msgspec.__file__).parent)
    done = run(
        *(sys.executable, "-S", "-m", "vllm_tracing.cli.launcher", "--info"),
        PYTHONPATH=f"{Path(vllm_tracing.__file__).parents[1]}:{tmp_path}",
        OTEL_EXPORTER_OTLP_ENDPOINT=receiver.grpc_endpoint,
    )
    assert done.returncode == 1 and "vLLM cannot find the plugin" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_vllm_that_fails_to_import_is_the_cause(info, tmp_path):
    (tmp_path / "vllm.py").write_text("raise OSError('libcuda.so.1 is missing')")
    done = info(PYTHONPATH=tmp_path)
    assert done.returncode == 1 and "libcuda.so.1 is missing" in done.stderr


def test_the_plugins_in_force_are_shown_and_tried(info, receiver, tmp_path):
    done = info(
        PYTHONPATH=f"{install_examples(tmp_path)}:{Path(__file__).parents[2]}",
        OTEL_TRACES_EXPORTER="otlp_proto_grpc,absent",
        OTEL_TRACES_SAMPLER="raising",
        OTEL_TRACES_SAMPLER_ARG="endpoint=anything",
        TRACE_VLLM_SPAN_PROCESSOR=REDACTOR,
    )
    assert done.returncode == 1 and "is ignored" not in done.stderr
    assert [span.attributes for span in receiver.spans] == [{"team": "search"}]
    assert "otlp_proto_grpc: loaded" in done.stdout and "absent: FAILED" in done.stdout
    assert line_with("span processor plug-in", done).endswith(f"{REDACTOR}: loaded")
    assert line_with("sampler plug-in", done).endswith("raising: FAILED")
    assert "1% of requests" in done.stderr
