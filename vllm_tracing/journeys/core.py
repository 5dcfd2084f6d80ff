"""One engine request's life in the scheduler: its phases, its events and its progress."""

from dataclasses import dataclass
from typing import NamedTuple

from vllm_tracing.journeys.engine import EngineLog
from vllm_tracing.journeys.stalls import RequestRef, Stall
from vllm_tracing.records import (
    REQUEST_SPAN_ID,
    TRACE_ID,
    Chunk,
    CoreEnd,
    Moment,
    Preempted,
    Queued,
    Turn,
)

WAITING = ("queue", "preempted")
# A session or a thrashing request could otherwise grow without end.
MAX_PHASES = 2048


@dataclass(slots=True)
class Phase:
    """It lasts until the next begins. `waits` is nanoseconds by reason."""

    name: str
    start: int
    waits: dict[str, int] | None = None


class Milestone(NamedTuple):
    name: str
    time: int
    step: int | None
    phase: str | None
    prefill_done: int | None
    prefill_total: int | None
    decode_done: int | None
    preemptions: int | None
    detail: str | None = None  # schedule.kind or finish.status


class CoreRequest:
    # Defaults live here, so that a request that only waits stays small.
    end: CoreEnd | None = None
    scheduled: Moment | None = None
    first_token: Moment | None = None
    stall: Stall | None = None
    recomputed: int | None = 0
    decode_done: int | None = 0
    own_reason: str | None = None
    partial = False
    had_turns = False  # Its time between tokens includes a client's next chunk of input.
    followed = True  # False if the core could not follow its steps.
    prefill_done = preemptions = _high_water = 0
    _run_start: int | None = None
    _run_continues = False
    _left_out: set[int] | None = None

    def __init__(self, queued: Queued, engine: EngineLog) -> None:
        self.queued, self.engine = queued, engine
        engine.core_requests[queued.serial] = self
        join_key = queued.join_key
        self.ref = RequestRef(
            join_key[TRACE_ID], join_key[REQUEST_SPAN_ID], queued.engine_request_id
        )
        self.prefill_total = queued.prompt_tokens
        self.busy_on_arrival = engine.busy_stretch(queued.time)
        self.phases = [Phase("queue", queued.time, {})]
        self.milestones: list[Milestone] = []
        self._runs: list[tuple[int, int, bool]] = []
        self._wait_since, self._wait_clock = queued.time, engine.wait_clock(queued.time)
        self._mark("QUEUED", (queued.step, queued.time))

    @property
    def phase(self) -> str:
        return self.phases[-1].name

    @property
    def oldest_step(self) -> int | None:
        """The first step of the engine's history that it still needs."""
        return self._runs[0][0] if self._runs else self._run_start

    def _mark(self, name: str, at: Moment, detail: str | None = None) -> None:
        if len(self.milestones) < MAX_PHASES:
            time = max(at[1], self.milestones[-1].time) if self.milestones else at[1]
            progress = self.prefill_done, self.prefill_total, self.decode_done, self.preemptions
            self.milestones.append(Milestone(name, time, at[0], self.phase, *progress, detail))

    def _enter(self, name: str, time: int) -> None:
        time = max(time, self.phases[-1].start)
        self._book_wait(time)
        if len(self.phases) >= MAX_PHASES:
            self.partial = True
            self.phases.pop()
        self.phases.append(Phase(name, time, {} if name in WAITING else None))
        if name in WAITING:
            self._wait_since, self._wait_clock = time, self.engine.wait_clock(time)

    def _book_wait(self, now: int) -> None:
        waits = self.phases[-1].waits
        if waits is None or now <= self._wait_since:
            return
        clock = self.engine.wait_clock(now)
        if self.own_reason:
            waits[self.own_reason] = waits.get(self.own_reason, 0) + now - self._wait_since
        else:
            for reason, total in clock.items():
                if waited := total - self._wait_clock.get(reason, 0):
                    waits[reason] = waits.get(reason, 0) + waited
        self._wait_since, self._wait_clock = now, clock

    def block(self, reason: str | None, now: int) -> None:
        self._book_wait(now)
        self.own_reason = reason

    def _prefilled(self, tokens: int) -> None:
        limit = tokens if self.prefill_total is None else self.prefill_total
        self.prefill_done = max(self.prefill_done, min(tokens, limit))

    def chunk_planned(self, chunk: Chunk, at: Moment, index: int) -> None:
        _, first, count, known = chunk
        if self.phase in WAITING:
            self._admit(first, known, at)
        if self.recomputed is not None:
            self.recomputed += max(min(first + count, self._high_water) - first, 0)
        if first + count >= known:
            self._run_start = index

    def _admit(self, first: int, known: int, at: Moment) -> None:
        phase = "prefill"
        if self.prefill_total is None and not self.scheduled:
            self.prefill_total = known
        if self.phase == "preempted":
            if self.decode_done is not None and self.prefill_total is not None:
                self.decode_done = max(known - self.prefill_total, self.decode_done)
            if first < self._high_water or self.recomputed is None:
                phase = "recompute"
            elif self.first_token:
                phase = "decode"  # The prefix cache still held it all.
        self._prefilled(first)
        self._enter(phase, at[1])
        self._mark("SCHEDULED", at, "RESUME" if self.scheduled else "FIRST")
        self.scheduled = self.scheduled or at

    def chunk_done(self, chunk: Chunk, now: int, preemptions_then: int) -> None:
        _, first, count, known = chunk
        self._prefilled(first + count)
        if preemptions_then != self.preemptions or self.phase not in ("prefill", "recompute"):
            return
        if first + count >= known:
            if self.first_token:
                self._enter("decode", now)
        elif self.phase == "recompute" and first + count >= self._high_water:
            if not self.first_token:
                self._enter("prefill", now)

    def left_out(self, index: int) -> None:
        if self._left_out is None:
            self._left_out = set()
        self._left_out.add(index)

    def got_first_token(self, at: Moment, count: int | None, *, goes_on: bool = True) -> None:
        if self.first_token is not None:
            return
        self.first_token, self.decode_done = at, count
        self._prefilled(self.prefill_total or 0)
        # With async scheduling it can come after a preemption, which then goes on.
        if goes_on and self.phase in ("prefill", "recompute") and self._run_start is not None:
            self._enter("decode", at[1])
        self._mark("FIRST_TOKEN", at)

    def _end_run(self, stop: int, *, continues: bool) -> None:
        if self._run_start is not None and len(self._runs) < MAX_PHASES:
            self._runs.append((self._run_start, stop, self._run_continues))
        self._run_start, self._run_continues = None, continues

    def preempted(self, record: Preempted) -> None:
        if self.phase == "preempted":
            return
        self._end_run(self.engine.planned, continues=True)
        self.preemptions += 1
        self.decode_done = record.output_tokens
        if record.computed_tokens is None:
            self.recomputed = None
        else:
            self._high_water = max(self._high_water, record.computed_tokens)
        self._enter("preempted", record.at[1])
        self._mark("PREEMPTED", record.at)

    def turned(self, record: Turn) -> None:
        self.had_turns = True
        self._end_run(self.engine.history.done, continues=False)
        self.prefill_total, self.decode_done = record.prompt_tokens, None
        self._enter("idle" if record.idle else "queue", record.time)

    def ended(self, end: CoreEnd) -> None:
        self.end = end
        del self.engine.core_requests[self.queued.serial]
        if end.first_token and end.first_token[0] >= end.at[0]:
            self.got_first_token(end.first_token, end.output_tokens, goes_on=False)
        heard = self.scheduled is not None, self.first_token is not None, self.preemptions
        if heard != (end.scheduled is not None, end.first_token is not None, end.preemptions):
            self.partial = True
        if self.partial:
            self._rebuild_from_end(end)
        else:
            self._book_wait(end.at[1])
            self._end_run(self.engine.history.done, continues=False)
            own_span = self.ref.span_id
            self.stall = self.engine.history.stall(self._runs, self._left_out or (), own_span)
        if end.output_tokens is not None or self.first_token or not self.followed:
            self.decode_done = end.output_tokens

    def _rebuild_from_end(self, end: CoreEnd) -> None:
        """Records are missing, so keep only what the end record vouches for."""
        self.phases = [Phase("queue", self.queued.time)]
        del self.milestones[1:]
        self.scheduled, self.first_token = end.scheduled, end.first_token
        self.preemptions, self.followed = end.preemptions or 0, end.preemptions is not None
        self.recomputed = 0 if end.preemptions == 0 else None
        self.prefill_done = (self.prefill_total or 0) if end.first_token else self.prefill_done
        for name, phase, at, detail in (
            ("SCHEDULED", "prefill", end.scheduled, "FIRST"),
            ("FIRST_TOKEN", "decode", end.first_token, None),
        ):
            if at is not None:
                time = max(at[1], self.phases[-1].start)
                # A one-token request never decodes. Step numbers alone may be too coarse to tell.
                if detail or at[0] < end.at[0] or (end.output_tokens or 0) > 1:
                    self.phases.append(Phase(phase, time))
                total = self.prefill_total
                done = None if detail else total
                self.milestones.append(
                    Milestone(name, time, at[0], self.phase, done, total, None, None, detail)
                )

    def cut_off(self, now: int, status: str | None, error_type: str | None) -> None:
        """No end record will come, or none in time."""
        step = self.engine.last_plan.step if self.engine.last_plan else self.queued.step
        known = self.scheduled, self.first_token, None, self.preemptions
        self.ended(CoreEnd(self.queued, (step, now), status, *known, None, None, error_type))
