"""One freeze: where its processes stood, the sentences for the log, and its two spans."""

from collections.abc import Mapping
from typing import NamedTuple

from vllm_tracing.daemon.engine_traces import wall_offset
from vllm_tracing.daemon.export.otlp.model import Span
from vllm_tracing.daemon.export.spans.values import new_id, new_trace, span_of
from vllm_tracing.daemon.incidents import kernel, unfinished
from vllm_tracing.daemon.journeys.engine import EngineLog
from vllm_tracing.schema.engine import Freeze
from vllm_tracing.schema.formatting import duration
from vllm_tracing.schema.records import Pulse

STEP, EVENT_LOOP = "step", "event_loop"
ONGOING, RECOVERED, DIED, UNKNOWN = "ongoing", "recovered", "died", "unknown"
_STATES = {
    ONGOING: "is frozen: it has stood still for",
    RECOVERED: "runs again, after a freeze of",
    DIED: "has ended, after a freeze of",
    UNKNOWN: "is no longer watched, after a freeze of at least",
}
# A thread in one of these waits for other processes.
_COLLECTIVES = ("torch/distributed/", "vllm/distributed/device_communicators/")


class FrozenProcess(NamedTuple):
    stage: int  # Of the pipeline.
    pulse: Pulse | None  # None if it did not answer.
    state: str | None  # Of its main thread, by the kernel.

    @property
    def stack(self) -> str:
        """Of its main thread, which runs the steps."""
        return self.pulse.stacks[0] if self.pulse and self.pulse.stacks else ""

    def where(self, whose: str, verb: str) -> str:
        if not self.stack:
            silent = f" {whose} process gave no stacks; its main thread {verb} {self.state}."
            return silent if self.state else ""
        frames = self.stack.split("\n")[1:]
        if not frames:
            return ""
        # The innermost frame is often a lock or a socket of the standard library.
        in_vllm = next((frame for frame in reversed(frames) if frame.startswith("vllm/")), None)
        under = f", under {in_vllm}" if in_vllm and in_vllm != frames[-1] else ""
        return f" {whose} main thread {verb} at {frames[-1]}{under}."


class FreezeReport:
    """Of an engine's step, or with no engine, of the process's event loop. Workers are by rank."""

    def __init__(
        self,
        since: int,
        pid: int,
        engine: EngineLog | None,
        process: FrozenProcess,
        workers: Mapping[int, FrozenProcess],
    ) -> None:
        workers = dict(sorted(workers.items()))
        self._since, self._process, self._workers = since, process, workers
        stacks = list(process.pulse.stacks if process.pulse else ())
        stacks += [f"rank {rank}: {each.stack}" for rank, each in workers.items() if each.stack]
        self._freeze = freeze = Freeze(*new_trace(), 0, 0, pid=pid, id=new_id(), of=EVENT_LOOP)
        freeze.stacks, freeze.threads = stacks or None, kernel.thread_states(pid) or None
        self._subject, self._links = f"The event loop of API server {pid}", []
        if engine is not None:
            steps = unfinished.Unfinished(engine, unfinished.plans_of(engine))
            self._subject, self._links = f"Engine {engine.rank or 0}", steps.links
            freeze.of, freeze.engine, freeze.batch = STEP, engine.rank, steps.batch
            freeze.ranks = awaited_ranks(workers) or None
            if engine.history.model.problem is None:
                freeze.expected = unfinished.expected_seconds(engine)

    def text(self, state: str, now: int) -> str:
        freeze, length = self._freeze, duration((now - self._since) / 1e9)
        batch = f" {unfinished.batch_words(freeze.batch)}" if freeze.batch else ""
        text = f"{self._subject} {_STATES[state]} {length}{batch}."
        if freeze.expected is not None:
            text += f" That should take {duration(freeze.expected)}."
        return text + self._place(is_ongoing=state == ONGOING)

    def span(self, state: str, now: int) -> Span:
        freeze, wall = self._freeze, wall_offset()
        freeze.trace_id, freeze.span_id, _ = new_trace()
        freeze.start_ns, freeze.end_ns = self._since + wall, max(now, self._since) + wall
        freeze.state, freeze.text = state, self.text(state, now)
        return span_of(freeze, links=self._links, failed=True)

    def _place(self, *, is_ongoing: bool) -> str:
        verb = "is" if is_ongoing else "was"
        if awaited := self._freeze.ranks:
            ranks = f"rank{'s' * (len(awaited) > 1)} {', '.join(map(str, awaited))}"
            waiting = f" The other workers {'are waiting' if is_ongoing else 'waited'} for {ranks}."
            return waiting + self._workers[awaited[0]].where(f"Rank {awaited[0]}'s", verb)
        place = self._process.where("Its", verb)
        # A core only waits while its workers are in a step, so their place says more.
        for rank, worker in self._workers.items():
            if worker.pulse and worker.pulse.marks % 2:
                return place + worker.where(f"Rank {rank}'s", verb)
        return place


def awaited_ranks(workers: Mapping[int, FrozenProcess]) -> list[int]:
    """Those that never came, by the surest sign that sets some apart. Empty if none does."""
    marks = {rank: worker.pulse.marks for rank, worker in workers.items() if worker.pulse}
    silent = [rank for rank in workers if rank not in marks]
    waiting = [rank for rank in marks if any(c in workers[rank].stack for c in _COLLECTIVES)]
    stopped = [rank for rank in silent if (workers[rank].state or "").startswith("stopped")]
    # A rank may be silent because it waits with the GIL held.
    if len(waiting) < len(marks) <= len(silent):
        silent = []
    # The stages of a pipeline are always in different steps.
    behind = [
        rank
        for rank in marks
        if any(marks[r] > marks[rank] and workers[r].stage == workers[rank].stage for r in marks)
    ]
    # Outside a step, a rank may only be waiting for the device or for the core.
    elsewhere = [rank for rank in marks if marks[rank] % 2 and rank not in waiting]
    signs = [stopped, silent, behind, elsewhere if waiting else []]
    return next((sorted(ranks) for ranks in signs if 0 < len(ranks) < len(workers)), [])
