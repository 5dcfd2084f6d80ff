"""A child process that runs real vLLM on the simulated device: the base of Server and Script."""

import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from tests.support import logs
from tests.support.receiver import Receiver
from tests.support.traces import traces_in
from tests.support.waiting import eventually
from vllm_tracing import simulator

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent
# Far above a normal start, for a first one that downloads and compiles on a busy machine.
START_TIMEOUT = 600
# The simulator adds its own entry to a test's value of these.
EXTENDED = ("PYTHONPATH", "OTEL_RESOURCE_ATTRIBUTES", "VLLM_PLUGINS")


def require_vllm():
    assert importlib.util.find_spec("vllm"), (
        f"vLLM is not installed for {sys.executable}, and a live suite cannot pass without it. "
        "Run the suite with `python3 scripts/test.py SUITE`."
    )


class LiveProcess:
    """Use as a context manager, which starts it and leaves nothing running.

    directory   holds the log and the device log; made if missing
    activation  "launcher", "toggle" (TRACE_VLLM_ENABLED=true) or None (nothing set)
    env         more variables; None as a value removes one
    receiver    a running Receiver to share; by default it has its own
    protocol    "grpc" or "http/protobuf"
    prefix      a command to run it under, such as ["unshare", "--pid", "--fork"]
    step_ms, token_us   the simulated cost of a step, and of each token in it
    """

    def __init__(
        self,
        command,
        directory,
        *,
        activation="launcher",
        env=None,
        receiver=None,
        protocol="grpc",
        prefix=(),
        step_ms=5.0,
        token_us=50.0,
    ):
        assert activation in ("launcher", "toggle", None)
        launcher = [BIN / "vllm-tracing-run"] if activation == "launcher" else []
        self.command = [str(part) for part in (*prefix, *launcher, *command)]
        self.directory = Path(directory)
        self.log_path = self.directory / "output.log"
        self.device_log_path = self.directory / "device.jsonl"
        self.receiver, self.process = receiver, None
        self._protocol, self._speed = protocol, {"step_ms": step_ms, "token_us": token_us}
        self._env = {"TRACE_VLLM_ENABLED": "true"} if activation == "toggle" else {}
        self._env.update(env or {})
        self._cleanup = contextlib.ExitStack()

    def __enter__(self):
        require_vllm()
        try:
            self._start()
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def _start(self):
        self.directory.mkdir(parents=True, exist_ok=True)
        # Not under `directory`: a socket's path has room for about 100 bytes.
        self._scratch = tempfile.mkdtemp(prefix="vt-", dir="/tmp")
        self._cleanup.callback(shutil.rmtree, self._scratch, ignore_errors=True)
        self.runtime_dir = Path(self._env.get("TRACE_VLLM_RUNTIME_DIR") or f"{self._scratch}/run")
        self.receiver = self.receiver or self._cleanup.enter_context(Receiver())
        logs.watch(self.log_path)
        self._cleanup.callback(logs.finish, self.log_path)
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                self.command,
                env=self.environment(),
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.pid = self.process.pid
        self._cleanup.callback(self._end_everything)

    def environment(self):
        over_grpc = self._protocol == "grpc"
        endpoint = self.receiver.grpc_endpoint if over_grpc else self.receiver.http_endpoint
        lists = {name: self._env[name] for name in EXTENDED if self._env.get(name) is not None}
        base = {**os.environ, **lists}
        base["PYTHONPATH"] = os.pathsep.join(filter(None, [base.get("PYTHONPATH"), str(ROOT)]))
        env = {
            **base,
            **simulator.environment(log=str(self.device_log_path), base=base, **self._speed),
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "PYTHONUNBUFFERED": "1",
            "TEST_PROCESS_FAMILY": self._scratch,
            "TRACE_VLLM_RUNTIME_DIR": self.runtime_dir,
            "OTEL_EXPORTER_OTLP_ENDPOINT": endpoint,
            "OTEL_EXPORTER_OTLP_PROTOCOL": None if over_grpc else self._protocol,
            **{name: value for name, value in self._env.items() if name not in lists},
        }
        return {name: str(value) for name, value in env.items() if value is not None}

    @property
    def log(self):
        """Everything that it printed so far."""
        return self.log_path.read_text(errors="replace")

    def warnings(self):
        """Our own warnings and errors in the log, but for the simulator's notice."""
        lines = [line for line in self.log.splitlines() if simulator.NOTICE not in line]
        marks = ("WARNING [vllm-tracing]", "ERROR [vllm-tracing]")
        return [line for line in lines if any(mark in line for mark in marks)]

    def device_steps(self):
        """The simulated device's own record of each batch so far."""
        *whole_lines, _ = self.device_log_path.read_text().split("\n")
        return [json.loads(line) for line in whole_lines]

    def device_tokens(self, request_id):
        """How many tokens the device has sampled for the requests with this in their id."""
        return sum(request_id in name for step in self.device_steps() for name in step["answered"])

    def traces(self, key=None):
        """The traces received so far, unchecked. `key` is a Caller, a Reply or a request id."""
        traces = traces_in(list(self.receiver.spans))
        if isinstance(key, str):
            return [t for t in traces if key in t.attributes.get("gen_ai.request.id", "")]
        return [t for t in traces if key is None or t.request.trace_id == key.trace_id]

    def trace(self, key, *, check=True, timeout=30):
        """Wait for the one trace of `key`, and assert the invariants on it."""
        found = eventually(lambda: self.traces(key), f"the trace of {key}", timeout)
        assert len(found) == 1
        baggage_keys = (self._env.get("TRACE_VLLM_BAGGAGE_KEYS") or "").split(",")
        return found[0].check(baggage_keys) if check else found[0]

    def status(self):
        """What `vllm-tracing status` knows of it."""
        from vllm_tracing.transport.query import running_servers

        with mock.patch.dict(os.environ, TRACE_VLLM_RUNTIME_DIR=str(self.runtime_dir)):
            servers = running_servers(timeout=10)
        assert len(servers) == 1 and "error" not in servers[0], servers
        return servers[0]

    def tool(self, *words):
        """What `vllm-tracing WORDS` prints for it, such as `set` or `dump`. It must succeed."""
        env = {**os.environ, "TRACE_VLLM_RUNTIME_DIR": str(self.runtime_dir), "COLUMNS": "160"}
        command = [sys.executable, "-m", "vllm_tracing", *map(str, words)]
        done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def assert_no_state_left(self, timeout=30):
        """No open journey in the export process, and no per-request entry in any of vLLM's."""

        def empty():
            status = self.status()
            held = [process["open"] for process in status["processes"]]
            return status["open_journeys"] == 0 and set(held) == {0}

        eventually(empty, lambda: f"per-request state to go: {self.status()}", timeout, 0.1)

    def family(self):
        """The ids of the live processes that it started, itself and detached ones included."""
        mark, found = f"TEST_PROCESS_FAMILY={self._scratch}\0".encode(), []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                state, _, _, session = (entry / "stat").read_text().rpartition(")")[2].split()[:4]
                # vLLM overwrites its processes' environ with a title; those share the session.
                ours = int(session) == self.pid or mark in (entry / "environ").read_bytes()
                if ours and state != "Z":
                    found.append(int(entry.name))
        return found

    def wait_until_gone(self, timeout=30):
        """Until the export process has exited too, after which no more spans can come."""
        eventually(lambda: not self.family(), lambda: f"{self.family()} to exit", timeout, 0.1)

    def stop(self, signal_number=signal.SIGTERM, timeout=60):
        """Signal the main process alone, as an operator would; returns its exit code."""
        self.process.send_signal(signal_number)
        return self.process.wait(timeout)

    def stop_before_the_core_can_say_so(self):
        """vLLM kills a core right after it asks it to stop. This core never gets a turn between."""
        for child in {process["pid"] for process in self.status()["processes"]} - {self.pid}:
            os.kill(child, signal.SIGSTOP)
        self.stop()

    def _end_everything(self):
        try:
            with contextlib.suppress(subprocess.TimeoutExpired, AssertionError):
                self.stop(timeout=30)
                self.wait_until_gone(timeout=10)
        finally:
            for pid in self.family():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self.process.wait()
