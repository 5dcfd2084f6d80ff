"""Large offline batches, in their short form for the tests and in full for benchmarks/scale.py."""

import contextlib
import json
import os
import re
import signal
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from tests.support import logs
from tests.support.script import Script
from vllm_tracing import simulator
from vllm_tracing.transport.query import running_servers

SCRIPT = Path(__file__).parent / "scripts" / "batches.py"
# Searching is several times faster than decoding, and a full run's file is over a gigabyte.
_SPAN = re.compile(rb'"spanId":"(\w{16})",(?:"\w+":[^,]+,)*?"name":"([\w.]+)"')
_FACT = re.compile(
    rb'"(gen_ai\.request\.id|gen_ai\.usage\.output_tokens|vllm\.outcome)","value":{"\w+":"(\w+)"'
)


@dataclass
class Watch:
    """What `status` and /proc showed from outside while the script ran."""

    answers: list[float] = field(default_factory=list)  # Seconds that each took.
    peak_mb: float = 0
    peak_spool_mb: float = 0
    most_behind: float = 0
    in_flight_at_ctrl_c: int | None = None
    seconds_after_exit: float = 0
    pids: set[int] = field(default_factory=set)

    def look(self, script):
        asked = time.monotonic()
        with mock.patch.dict(os.environ, TRACE_VLLM_RUNTIME_DIR=str(script.runtime_dir)):
            servers = [server for server in running_servers(60) if "error" not in server]
        for server in servers:
            if server["export_pid"] in self.pids:  # The first answer waits for Python to start.
                self.answers.append(time.monotonic() - asked)
            self.pids.add(server["export_pid"])
            self.peak_spool_mb = max(self.peak_spool_mb, server["spool"]["bytes"] / 2**20)
            self.most_behind = max(self.most_behind, server["behind"])
        for pid in self.pids:
            with contextlib.suppress(OSError, TypeError):
                peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
                self.peak_mb = max(self.peak_mb, int(peak[1]) / 1024)
        return servers


def run_batches(directory, *batches, traced=True, look_every=1.0, env=None):
    """Returns the finished Script and a Watch."""
    env = {
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
        "OTEL_EXPORTER_OTLP_ENDPOINT": None,
        "TRACE_VLLM_FILE": "traces.jsonl",
        "TRACE_VLLM_FILE_MAX_SIZE": "16GB",
        simulator.LOG: "",
        **(env or {}),
    }
    options = {"activation": "toggle" if traced else None, "env": env, "step_ms": 0, "token_us": 0}
    watch = Watch()
    last = f"batch-{len(batches) - 1}" if batches[-1].startswith("ctrl_c") else None
    with Script(SCRIPT, directory, *batches, **options) as script:
        while script.process.poll() is None:
            batch = script.results.get(last) if watch.in_flight_at_ctrl_c is None else None
            time.sleep(0.1 if batch else look_every)
            for server in watch.look(script) if traced else ():
                if batch and (server["in_flight"] or batch["count"]) < 0.9 * batch["count"]:
                    watch.in_flight_at_ctrl_c = server["in_flight"]
                    os.killpg(script.pid, signal.SIGINT)
        assert script.process.returncode == 0, logs.tail(script.log_path, 60)
        exited = time.monotonic()
        while script.family():
            watch.look(script)
            time.sleep(0.5)
        watch.seconds_after_exit = time.monotonic() - exited
    return script, watch


@dataclass
class Tally:
    """The trace file, against what vLLM itself returned."""

    traces: Counter[str] = field(default_factory=Counter)  # By request id.
    outcomes: Counter[str] = field(default_factory=Counter)
    repeated_span_ids: int = 0
    wrong: list[bytes] = field(default_factory=list)  # Finished, and not whole or not right.

    @property
    def traced_once(self):
        return sum(times == 1 for times in self.traces.values())


def tally(script):
    tokens, found, span_ids = {}, Tally(), set()
    for path in script.directory.glob("batch-*.json"):
        tokens |= json.loads(path.read_text())
    with (script.directory / "traces.jsonl").open("rb") as lines:
        for line in lines:
            spans = _SPAN.findall(line)
            before = len(span_ids)
            span_ids.update(int(span_id, 16) for span_id, _ in spans)
            found.repeated_span_ids += before + len(spans) - len(span_ids)
            names = [name.decode() for _, name in spans]
            if "llm_request" not in names:
                found.wrong += [line] * ("llm_core" in names)
                continue
            facts = {key.decode(): value.decode() for key, value in _FACT.findall(line)}
            request = facts["gen_ai.request.id"]
            found.traces[request] += 1
            found.outcomes[facts.get("vllm.outcome")] += 1
            if request in tokens:
                whole = {"llm_core", "vllm.queue", "vllm.prefill"} <= set(names)
                right = facts.get("gen_ai.usage.output_tokens") == str(tokens[request])
                if not (whole and right) or b'"vllm.partial"' in line:
                    found.wrong.append(line)
    return found
