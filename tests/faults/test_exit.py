"""A container ends with its first process, and the export process is killed with it."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.faults.rig import SlowReader, names_in
from tests.faults.staging import NEW_PID_NAMESPACE
from tests.faults.test_edges import python, runtime_dir  # noqa: F401
from tests.support.process import START_TIMEOUT
from tests.support.receiver import Receiver
from tests.support.script import Script
from tests.support.waiting import eventually
from vllm_tracing import simulator
from vllm_tracing.transport.query import running_servers

pytestmark = pytest.mark.usefixtures("runtime_dir")

UNDER_A_SHELL = [*NEW_PID_NAMESPACE, "sh", "-c", '"$@"; exit $?', "sh"]
# At a pipeful each tenth of a second, this many take about twice as long as an exit's first wait.
REQUESTS = 600
SMALL_BATCHES = {"OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "40"}


def read_slowly_until_it_exits(reader, process):
    reader.read_until(
        lambda: process.poll() is not None, "the exit", 0.1, most=1, timeout=START_TIMEOUT
    )
    assert process.returncode == 0
    return names_in(reader.close())


def test_an_unchanged_script_as_the_first_process_loses_nothing(tmp_path):
    reader = SlowReader(tmp_path / "pipe")
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": None,
        "TRACE_VLLM_FILE": reader.path,
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
        simulator.LOG: "",
        **SMALL_BATCHES,
    }
    path, prompts = Path(__file__).parent / "scripts" / "unchanged.py", 2 * REQUESTS
    options = {"env": env, "prefix": NEW_PID_NAMESPACE, "step_ms": 0, "token_us": 0}
    with Script(path, tmp_path, prompts, **options) as script:
        traced = read_slowly_until_it_exits(reader, script.process)
    assert traced == {str(number): 1 for number in range(prompts)}
    assert script.warnings() == []


def test_nor_does_one_with_a_forked_worker_under_a_shell_that_ends_with_it(tmp_path):
    reader = SlowReader(tmp_path / "pipe")
    os.environ.update(SMALL_BATCHES, TRACE_VLLM_FILE=str(reader.path))
    code = f"""
        import multiprocessing
        multiprocessing.get_context("fork").Process(target=serve, args=[{REQUESTS}]).start()
    """
    with python(code, prefix=UNDER_A_SHELL) as script:
        assert len(read_slowly_until_it_exits(reader, script)) == REQUESTS


@pytest.mark.parametrize("killed", ["script", "export process"])
def test_ctrl_c_ends_the_wait_and_so_does_the_death_of_the_export_process(tmp_path, killed):
    reader = SlowReader(tmp_path / "pipe")
    os.environ.update(SMALL_BATCHES, TRACE_VLLM_FILE=str(reader.path))
    code = f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        serve({REQUESTS})
    """
    with (log := tmp_path / "log").open("w") as file, python(code, stderr=file) as script:
        reader.read_until(lambda: "Ctrl-C ends" in log.read_text(), "the notice", 0.5, most=1)
        if killed == "script":
            script.send_signal(signal.SIGINT)
        else:
            os.kill(int(log.read_text().partition("Process ")[2].split()[0]), signal.SIGKILL)
        assert script.wait(60) == 0
    reader.read_until(lambda: not running_servers(), "the export process", 0.1)
    reader.close()


def test_failures_outlast_an_outage_at_the_exit():
    code = """
        script = Rig("").script
        serve(1, script)
        print(vllm_tracing.flush(60), flush=True)
        sys.stdin.read()
        serve(7, script, ending="error")
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with Receiver() as receiver:
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = receiver.grpc_endpoint
        with python(code, prefix=NEW_PID_NAMESPACE, **pipes) as server:
            assert server.stdout.readline() == "True\n"
            receiver.fail(503)
            calls = len(receiver.calls)
            server.stdin.close()
            eventually(lambda: len(receiver.calls) > calls, "the first attempt")
            time.sleep(6)
            receiver.heal()
        assert sum(span.failed for span in receiver.spans if span.name == "llm_request") == 7
