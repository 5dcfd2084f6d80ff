"""What happens around the export process: upgrades, cleaners, stuck logs and odd clients."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import vllm_tracing
from tests.faults.rig import is_running, names_in, request_lines, running_rig
from tests.support.process import ROOT
from tests.support.waiting import eventually
from tests.tools import processes
from vllm_tracing.schema import records as r
from vllm_tracing.transport import address, frames, protocol
from vllm_tracing.transport.query import running_servers

# One request through this process's own sender, as an engine's hooks would send it.
PRELUDE = """
import os, sys, time
import vllm_tracing
from tests.faults.rig import Rig
from vllm_tracing import guard
from vllm_tracing.transport.sender import sender

def serve(count=1, script=None, **options):
    sender.start()
    rig = Rig("")
    rig.sender, rig.script = sender, script or rig.script
    return rig.serve(count, **options)
"""


def python(code, *words, directory=ROOT, prefix=(), **options):
    command = [*prefix, sys.executable, "-c", PRELUDE + textwrap.dedent(code), *words]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (directory, ROOT)))}
    return subprocess.Popen(command, cwd=directory, env=env, text=True, **options)


@pytest.fixture
def runtime_dir(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("r") / "run"
    monkeypatch.setenv("TRACE_VLLM_RUNTIME_DIR", str(directory))
    return directory


def test_children_with_their_own_settings_each_get_their_own_export_process(tmp_path, runtime_dir):
    code = """
        import multiprocessing
        def child(name, both_are_up):
            os.environ.update(OTEL_SERVICE_NAME=name, TRACE_VLLM_FILE=name + ".jsonl")
            serve()
            assert vllm_tracing.flush(60)
            both_are_up.wait(60)
        vllm_tracing.patch()
        fork = multiprocessing.get_context("fork")
        barrier = fork.Barrier(2)
        children = [fork.Process(target=child, args=(name, barrier)) for name in ("one", "two")]
        [each.start() for each in children]
        [each.join() for each in children]
        sys.exit(any(each.exitcode for each in children))
    """
    assert python(code, directory=tmp_path).wait(120) == 0
    for name in ("one", "two"):
        (line,) = request_lines(tmp_path / f"{name}.jsonl")
        assert b'"service.name","value":{"stringValue":"%b"}' % name.encode() in line


def test_a_later_engine_with_other_settings_follows_them(tmp_path, runtime_dir):
    code = """
        for name in ("one", "two"):
            os.environ["TRACE_VLLM_FILE"] = name
            serve()
    """
    assert python(code, directory=tmp_path).wait(120) == 0
    eventually(lambda: not running_servers(), "the export processes to exit")
    assert [len(request_lines(tmp_path / name)) for name in ("one", "two")] == [1, 1]


def test_a_deleted_runtime_directory_heals_and_a_new_core_joins_the_same_process(tmp_path):
    path = tmp_path / "traces.jsonl"
    with running_rig(TRACE_VLLM_FILE=path) as rig:
        pid = rig.status()["export_pid"]
        code = """
            import shutil
            class Core:
                introduction, open = None, ()
                entries, rows = (lambda self: 0), (lambda self: ())
            shutil.rmtree(os.environ["TRACE_VLLM_RUNTIME_DIR"])
            sender.start(core := Core())
            assert sender.wait_for_delivery(60)
            print(flush=True)
            sys.stdin.read()
        """
        with python(code, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as core:
            assert core.stdout.readline()
            status = rig.status()
        assert status["export_pid"] == pid
        assert {process["pid"] for process in status["processes"]} == {os.getpid(), core.pid}
        assert rig.runtime_dir.stat().st_mode & 0o777 == 0o700


def test_a_full_stderr_pipe_blocks_no_process_and_the_lines_come_later(tmp_path, runtime_dir):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{unused.getsockname()[1]}"
        os.environ["TRACE_VLLM_FILE"] = str(path := tmp_path / "traces.jsonl")
        log, full = os.pipe()
        os.set_blocking(full, False)
        with contextlib.suppress(BlockingIOError):
            while True:
                os.write(full, b"x" * 4096)
        os.set_blocking(full, True)
        code = """
            for line in sys.stdin:
                guard.log.warning("From the engine's thread.")
                serve()
                sender.wait_for_delivery(0.2)
        """
        with python(code, stdin=subprocess.PIPE, stderr=full) as server:
            os.close(full)

            def failed_attempt():
                servers = running_servers(20)
                return servers and servers[0]["export"]["sinks"][0]["last_error"]

            print(file=server.stdin, flush=True)
            eventually(failed_attempt, "the collector to be missed")
            eventually(lambda: len(request_lines(path)) == 1, "the trace file")
            assert running_servers(20)[0]["processes"][0]["responsive"]
            text = b""
            while b"Cannot send traces" not in text or b"From the engine's" not in text:
                text += os.read(log, 1 << 20)
        with open(log, "rb") as rest:
            rest.read()


@pytest.mark.parametrize("question", ["status", "dump", "identify"])
def test_a_client_that_leaves_early_is_no_fault(tmp_path, question, capfd):
    with running_rig(TRACE_VLLM_FILE=tmp_path / "traces.jsonl") as rig:
        rig.serve(300)
        rig.flush()
        (path,) = rig.runtime_dir.iterdir()
        whole = protocol.greeting() + frames.encode([r.Query(question)])[0]
        for sent in (whole, whole, whole[:-3], whole[:5], b""):
            with address.connect(str(path)) as client:
                client.sendall(sent)
        with address.connect(str(path)) as stuck:  # This one never reads.
            stuck.sendall(whole)
            rig.serve()
            assert rig.flush()
            status = rig.status()
    assert (status["guard_failures"], status["records_dropped"]) == (0, 0)
    assert capfd.readouterr().err == ""


@pytest.fixture
def upgraded(tmp_path):
    """A copy of the package, and a function that adds a field to one of its records."""
    package = tmp_path / "site" / "vllm_tracing"
    source = Path(vllm_tracing.__file__).parent
    shutil.copytree(source, package, ignore=shutil.ignore_patterns("__pycache__"))

    def upgrade():
        records = package / "schema" / "records" / "api.py"
        last = "    reasoning: int | None = None\n"
        assert last in records.read_text()
        records.write_text(records.read_text().replace(last, f"{last}    new: int = 0\n"))

    return package.parent, upgrade


def test_after_an_upgrade_each_side_says_so_and_misreads_nothing(tmp_path, runtime_dir, upgraded):
    site, upgrade = upgraded
    os.environ["TRACE_VLLM_FILE"] = str(path := tmp_path / "traces.jsonl")
    code = """
        for line in sys.stdin:
            serve()
            print(sender.wait_for_delivery(float(line)), flush=True)
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    log = tmp_path / "log"
    with log.open("w") as file, python(code, directory=site, stderr=file, **pipes) as server:
        print(60, file=server.stdin, flush=True)
        assert server.stdout.readline() == "True\n"
        upgrade()
        newer_status = processes.run("status", cwd=site, text=True)
        assert newer_status.returncode == 1 and "this command is" in newer_status.stdout

        os.kill(running_servers(20)[0]["export_pid"], 9)
        eventually(lambda: "cannot read the records" in log.read_text(), "the export process")
        eventually(lambda: "untraced until the server is" in log.read_text(), "the sender")
        print(60, file=server.stdin, flush=True)
        assert server.stdout.readline() == "False\n"
        assert "protocol" in running_servers(20)[0]["error"]
        (status,) = json.loads(processes.run("status", "--json", cwd=site).stdout)
        assert [process["pid"] for process in status["incompatible_processes"]] == [server.pid]
        assert status["records_dropped"] == 0
    eventually(lambda: not is_running(status["export_pid"]), "the export process to exit")
    assert len(request_lines(path)) == 1 and "tracing fault" not in log.read_text()


def test_a_snapshot_server_holds_no_socket_until_it_is_restored(tmp_path, runtime_dir):
    """Only vLLM's command line and release file are staged. CRIU itself needs a GPU here."""
    os.environ["TRACE_VLLM_FILE"] = str(path := tmp_path / "traces.jsonl")
    release = tmp_path / "release.json"
    code = """
        print(*serve(), vllm_tracing.flush(1), flush=True)
        sys.stdin.readline()
        assert vllm_tracing.flush(60)
    """
    words = "vllm.snapshot.server", "--release-file", release
    with python(code, *words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        name, delivered = server.stdout.readline().split()
        held = [os.readlink(entry) for entry in Path(f"/proc/{server.pid}/fd").iterdir()]
        assert delivered == "False" and not [each for each in held[3:] if "socket" in each]
        assert running_servers() == []
        release.write_text("{}")
    assert server.returncode == 0 and names_in(request_lines(path)) == {name: 1}
