"""The export process alone, on one core, fed records of the shape that an engine sends.

No simulated engine makes 1,000 requests a second on what is left of two cores.
"""

import os
import time
from collections import deque
from pathlib import Path

import vllm_tracing
from benchmarks.cost import common
from benchmarks.cost.sink import Sink
from vllm_tracing.probe import context
from vllm_tracing.schema import records as r
from vllm_tracing.schema import settings
from vllm_tracing.transport import address
from vllm_tracing.transport.query import running_servers
from vllm_tracing.transport.sender import sender

STEP, TOKENS, PROMPT, FAIL_EVERY = 0.01, 32, 128, 100
MODEL = "benchmark/model"


class Traffic:
    def __init__(self) -> None:
        self.made = self.failed = self._step = 0
        self._running: deque[list[tuple[r.CallStart, r.Handoff, r.Queued]]] = deque()
        self._policy = context.Policy(sender.origin)
        sender.note(r.EngineInfo(1, 0, MODEL))

    def _arrive(self, now: int) -> tuple[r.CallStart, r.Handoff, r.Queued]:
        self.made += 1
        join_key, name = self._policy.new_join_key(None), f"chatcmpl-{self.made:016x}"
        route = "/v1/chat/completions", "chat", MODEL, name, {"method": "POST"}
        call = r.CallStart(join_key[: r.CORE_SPAN_ID.start], None, now - 900_000, *route)
        sampling = 0, 1, PROMPT, TOKENS, 0.7, 0.9, None, "text_completion"
        handoff = r.Handoff(join_key, None, None, now - 300_000, MODEL, name, name, *sampling)
        queued = r.Queued(1, self.made, join_key, self._step, now, PROMPT, TOKENS, None)
        for record in (call, handoff, queued):
            sender.note(record)
        return call, handoff, queued

    def step(self, arrivals: int) -> None:
        now = time.monotonic_ns()
        new = [self._arrive(now) for _ in range(arrivals)]
        self._step += 1
        self._running.append(new)
        batch, at = sum(map(len, self._running)), (self._step, now)
        chunks = [r.Chunk(queued.serial, 0, PROMPT, PROMPT) for _, _, queued in new]
        tokens = batch + arrivals * (PROMPT - 1)
        sender.note(r.Plan(1, *at, tokens, batch, batch, 0, 0.5, None, chunks, ()))
        sender.note(r.StepDone(1, *at))
        sender.note(r.FirstTokens(at, [(queued.serial, 1) for _, _, queued in new]))
        if len(self._running) == TOKENS:
            for request in self._running.popleft():
                self._finish(*request, at)
        sender.send()

    def _finish(
        self, call: r.CallStart, handoff: r.Handoff, queued: r.Queued, at: r.Moment
    ) -> None:
        fails = queued.serial % FAIL_EVERY == 0
        self.failed += fails
        first, now = (queued.step + 1, queued.time), at[1]
        status = "error" if fails else "length"
        error = "EngineDeadError" if fails else None
        sender.note(r.CoreEnd(queued, at, status, first, first, TOKENS, 0, (0, 0), None, None))
        sender.note(r.ApiEnd(handoff, now, status, first[1], PROMPT, TOKENS, 0, None, error, None))
        began = call.time
        parts = [
            r.PreprocessPart(name, began + n * 200_000, began + (n + 1) * 200_000)
            for n, name in enumerate(("read", "render", "tokenize"))
        ]
        sender.note(
            r.CallEnd(
                *(call, now, 200, None, None, call.request_id, r.Usage(PROMPT, TOKENS)),
                attributes={
                    "stream": True,
                    "client_finish_reasons": [status],
                },
                stream=r.Stream(first[1] + 300_000, now - int(STEP * 1e9), now, 0),
                preprocess=parts,
            )
        )


def own_status() -> dict:
    return next(s for s in running_servers(10) if s["server"] == address.server_name())


def _run(rate: int, seconds: int) -> None:
    with Sink() as sink:
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = sink.otlp
        os.environ[settings.SERVER_ID] = os.urandom(6).hex()
        # Small, so that a few seconds of overload reach the point at which traces are shed.
        os.environ[settings.SPOOL_SIZE.variable] = "32MB" if rate > 1000 else ""
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[-1:])  # The export process and its threads inherit it.
        sender.start()
        vllm_tracing.flush(20)
        os.sched_setaffinity(0, cores[:-1] or cores)
        pid, traffic = own_status()["export_pid"], Traffic()
        cpu, began = common.cpu_seconds(pid), time.monotonic()
        steps = int(seconds / STEP)
        for number in range(steps + TOKENS):
            time.sleep(max(began + number * STEP - time.monotonic(), 0))
            traffic.step(int(rate * STEP) if number < steps else 0)
        offered = traffic.made / (time.monotonic() - began - TOKENS * STEP)
        # The first flush after a loss reports it.
        caught_up = vllm_tracing.flush(120) or vllm_tracing.flush(1)
        common.require(caught_up, "the export process did not catch up")
        cpu = (common.cpu_seconds(pid) - cpu) / traffic.made * 1e6
        peak = int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
        status, counts = own_status(), sink.counts()
        sender.stop()
        os.sched_setaffinity(0, cores)
    shed, dropped = status["traces_shed"], status["records_dropped"]
    facts = (
        f"{offered:.0f} requests/s, {cpu:.0f} us each, peak {peak:.0f} MB; of {traffic.made}, "
        f"{counts['ours']} arrived and {shed} were shed; {dropped} records dropped; "
        f"{counts['our failures']} of {traffic.failed} failed ones arrived"
    )
    whole = counts["ours"] == counts["our cores"] and counts["ours"] + shed == traffic.made
    if rate <= 1000:
        common.require(counts["ours"] == traffic.made, f"spans are missing: {facts}")
        recorder = status["recorder"]
        facts += f"; the recorder holds {recorder['traces']} in {recorder['bytes'] >> 20} MB"
        # It has let go of traces, so it is full. A spool would hide that the process is too slow.
        met = peak < 200 and recorder["traces"] < traffic.made and cpu < 1e6 / rate
        common.target("1,000 requests/s, no drop, under 200 MB with a full recorder", facts, met)
        share = cpu * rate / 1e6
        common.target("at most 35% of a core", f"{share:.0%}", share <= 0.35)
    else:
        kept = shed > 0 and counts["our failures"] == traffic.failed
        common.target("overload sheds whole traces, failed ones last", facts, whole and kept)


def main() -> None:
    common.heading("The export process on one core")
    _run(1000, common.rounds(140))
    _run(6000, common.rounds(10))


if __name__ == "__main__":
    main()
