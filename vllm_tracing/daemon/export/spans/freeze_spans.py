"""One freeze: the sentences for the log, and its two spans."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from vllm_tracing.daemon.export.otlp.model import Span
from vllm_tracing.daemon.export.spans.batch_attributes import (
    batch_links,
    batch_of,
    batch_words,
)
from vllm_tracing.daemon.export.spans.frozen_workers import FrozenWorker
from vllm_tracing.daemon.export.spans.values import new_id, new_trace, span_of
from vllm_tracing.daemon.journeys.batches import Batches
from vllm_tracing.schema.engine import Freeze
from vllm_tracing.schema.formatting import count, duration

STEP, EVENT_LOOP = "step", "event_loop"
ONGOING, RECOVERED, DIED, UNKNOWN = "ongoing", "recovered", "died", "unknown"
_ENDINGS = {
    RECOVERED: "runs again, after a freeze of",
    DIED: "has ended, after a freeze of",
    UNKNOWN: "is no longer watched, after a freeze of at least",
}


@dataclass(slots=True)
class ObservedFreeze:
    of: str
    since: int
    pid: int
    model: str | None
    rank: int | None = None
    batches: Batches | None = None
    expected: float | None = None
    stacks: Sequence[str] = ()
    threads: Sequence[str] = ()
    main_thread_state: str | None = None
    workers: dict[int, FrozenWorker] = field(default_factory=dict)  # By rank.
    awaited: Sequence[int] = ()
    id: str = field(default_factory=new_id)

    def text(self, state: str, now: int) -> str:
        subject = f"Engine {self.rank or 0}"
        if self.of == EVENT_LOOP:
            subject = f"The event loop of API server {self.pid}"
        length = duration((now - self.since) / 1e9)
        if state == ONGOING:
            text = f"{subject} is frozen: it has stood still for {length}{self._batch()}."
        else:
            text = f"{subject} {_ENDINGS[state]} {length}{self._batch()}."
        if self.expected is not None:
            text += f" That should take {duration(self.expected)}."
        return text + self._place(is_ongoing=state == ONGOING)

    def span(self, state: str, now: int, wall: int) -> Span:
        of_workers = [f"rank {rank}: {w.stack}" for rank, w in self.workers.items() if w.stack]
        freeze = Freeze(
            *new_trace(),
            start_ns=self.since + wall,
            end_ns=max(now, self.since) + wall,
            engine=self.rank,
            pid=self.pid,
            batch=batch_of(self.batches) if self.batches else None,
            id=self.id,
            of=self.of,
            state=state,
            text=self.text(state, now),
            expected=self.expected,
            stacks=[*self.stacks, *of_workers] or None,
            ranks=list(self.awaited) or None,
            threads=list(self.threads) or None,
        )
        return span_of(freeze, links=batch_links(self.batches) if self.batches else [], failed=True)

    def _batch(self) -> str:
        if self.batches is None:
            return ""
        if self.batches.plans:
            return f" in {batch_words(self.batches)}"
        return f" with {count(self.batches.running, 'request')} running"

    def _place(self, *, is_ongoing: bool) -> str:
        verb, stack = "is" if is_ongoing else "was", self.stacks[0] if self.stacks else ""
        if self.awaited:
            first, *others = self.awaited
            ranks = f"ranks {', '.join(map(str, self.awaited))}" if others else f"rank {first}"
            waiting = f" The other workers {'are waiting' if is_ongoing else 'waited'} for {ranks}."
            worker = self.workers[first]
            return waiting + _where(f"Rank {first}'s", verb, worker.stack, worker.state)
        place = _where("Its", verb, stack, self.main_thread_state)
        # A core only waits while its workers are in a step, so their place says more.
        for rank, worker in self.workers.items():
            if worker.pulse and worker.pulse.marks % 2:
                return place + _where(f"Rank {rank}'s", verb, worker.stack, worker.state)
        return place


def _where(whose: str, verb: str, stack: str, state: str | None) -> str:
    if not stack:
        return f" {whose} process gave no stacks; its main thread {verb} {state}." if state else ""
    frames = stack.split("\n")[1:]
    if not frames:
        return ""
    # The innermost frame is often a lock or a socket of the standard library.
    in_vllm = next((frame for frame in reversed(frames) if frame.startswith("vllm/")), None)
    under = f", under {in_vllm}" if in_vllm and in_vllm != frames[-1] else ""
    return f" {whose} main thread {verb} at {frames[-1]}{under}."
