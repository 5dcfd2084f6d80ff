"""A real sender and a real export process, fed made-up records. No engine runs."""

import contextlib
import json
import math
import os
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.support.waiting import eventually
from tests.unit.scenario import Script
from vllm_tracing.schema import records as r
from vllm_tracing.schema import settings
from vllm_tracing.transport import frames
from vllm_tracing.transport.query import choose_server, running_servers
from vllm_tracing.transport.sender import RecordSender


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def spans_in(lines):
    for line in lines:
        for resource in json.loads(line)["resourceSpans"]:
            for scope in resource["scopeSpans"]:
                yield from scope["spans"]


def request_lines(path):
    """The whole lines of a trace file that hold a request."""
    *lines, _ = path.read_bytes().split(b"\n") if path.exists() else [b""]
    return [line for line in lines if b'"name":"llm_request"' in line]


def requests_in(lines, name="llm_request"):
    """The attributes of each `llm_request`, or of each span with another name."""
    return [
        {pair["key"]: next(iter(pair["value"].values())) for pair in span["attributes"]}
        for span in spans_in(lines)
        if span["name"] == name
    ]


def names_in(lines):
    return Counter(request["gen_ai.request.id"] for request in requests_in(lines))


class SlowReader:
    """A trace file that is a pipe, and takes traces only when the test reads them."""

    def __init__(self, path):
        os.mkfifo(path)
        self.path, self.data = path, bytearray()
        self._pipe = os.open(path, os.O_RDWR | os.O_NONBLOCK)

    def read(self, most=math.inf):
        until = len(self.data) + most
        with contextlib.suppress(BlockingIOError):
            while len(self.data) < until:
                self.data += os.read(self._pipe, 1 << 20)

    def read_until(self, done, what, interval=0.002, most=math.inf, timeout=120):
        eventually(lambda: self.read(most) or done(), what, timeout, interval)
        self.read()

    def close(self):
        os.close(self._pipe)
        return bytes(self.data).splitlines()


class Rig:
    def __init__(self, runtime_dir):
        self.runtime_dir, self.sender, self.script = Path(runtime_dir), RecordSender(), Script()
        self.script.now = time.monotonic_ns()
        self.bytes_sent = 0

    def arrive(self, **options):
        return self.script.arrive(origin=self.sender.origin, **options)

    def serve(self, count=1, *, decision=r.SAMPLED, ending="length"):
        """Returns the ids of `count` requests that share one step."""
        requests = [self.arrive(decision=decision) for _ in range(count)]
        self.script.step(prefill={request: request.prompt for request in requests}, ms=1)
        for request in requests:
            self.script.core_ends(request, ending if ending in ("length", "error") else "aborted")
            self.script.api_ends(request, ending)
        self.send()
        return [request.name for request in requests]

    def send(self):
        for _, record in self.script.notes:
            self.sender.note(record)
            self.bytes_sent += len(frames.encode([record])[0])
        self.script.notes.clear()
        self.sender.send()

    def flush(self, timeout=60):
        return self.sender.wait_for_delivery(timeout)

    def status(self):
        (status,) = running_servers(20)
        return status

    def set(self, seconds=None, reset=False, **values):
        return choose_server().ask("set", {"values": values, "seconds": seconds, "reset": reset})

    def recorded(self):
        return list(choose_server().recorded_lines())


@contextlib.contextmanager
def running_rig(**variables):
    """The variables stay set; conftest.py undoes that after the test."""
    # Not tmp_path: a socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="vt-", dir="/tmp") as scratch:
        variables = {"TRACE_VLLM_RUNTIME_DIR": f"{scratch}/run", **variables}
        os.environ.update({name: str(value) for name, value in variables.items()})
        rig = Rig(variables["TRACE_VLLM_RUNTIME_DIR"])
        rig.sender.start()
        try:
            assert rig.flush()
            yield rig
        finally:
            pids = [status.get("export_pid") for status in running_servers(20)]
            rig.sender.stop()
            settings.override({})
            eventually(lambda: not any(map(is_running, pids)), "the export process to exit", 60)
