"""One engine request's life in the scheduler: its phases, its events and its progress."""

from collections.abc import Sequence

from msgspec import Struct, field

from vllm_tracing.daemon.causes.attribution import FOR_LORA_SLOTS
from vllm_tracing.daemon.causes.prefixes import CacheMiss, Prefixes, Use, explain_miss
from vllm_tracing.daemon.causes.usage import IDLE, KEPT, LOADING, Allocation, RequestUsage
from vllm_tracing.daemon.journeys.engine import EngineLog, Lane
from vllm_tracing.daemon.journeys.progress import Phases, TimedPhase, TokenTimes
from vllm_tracing.schema import records as r
from vllm_tracing.schema.core import Milestone
from vllm_tracing.schema.endings import Ending

MAX_MILESTONES = 2048


class CoreRequest(Struct, eq=False):
    queued: r.Queued
    engine: EngineLog
    usage: RequestUsage
    journey_key: str
    phases: Phases
    busy_on_arrival: tuple[int, int]
    prefill_total: int | None
    _losses_before: int

    milestones: list[Milestone] = []
    milestones_omitted: int = 0
    scheduled: r.Moment | None = None
    first_token: r.Moment | None = None
    end: r.CoreEnd | None = None
    tokens: TokenTimes = field(default_factory=TokenTimes)
    prefill_done: int = 0
    decode_done: int | None = 0
    partial: bool = False
    followed: bool = True  # False if the core could not follow its steps.
    had_turns: bool = False  # Its time between tokens includes a client's next chunk of input.
    allocation: Allocation | None = None  # While it runs.
    parked: Allocation | None = None  # While it holds blocks and does not run.
    kept_tokens: int = 0  # Those whose blocks a connector keeps after its end.
    _waits: bool = False
    _prefill_is_planned: bool = False

    preemptions: int = 0
    preempted_for: frozenset[str] = frozenset()  # The reasons of its preemptions.
    recomputed: int | None = 0
    _last_preempted_for: str = r.NO_ROOM
    _high_water: int = 0

    first_computed: int = 0  # The tokens that were not cached at its admission.
    failed_to_load: int = 0  # Those of them that an asynchronous load was to bring.
    _loading_tokens: int = 0
    _load_has_failed: bool = False
    miss: CacheMiss | None = None
    miss_for_caller: CacheMiss | None = None  # It tells nothing of other tenants' prompts.
    prefix_serials: Sequence[int] = ()  # Opaque numbers for its prompt's parts.
    prefix_stride: int = 0
    _use: Use | None = None
    # Until its admission: its prefix, and the earlier uses of it that each reader may know of.
    _prefix: r.Prefix | None = None
    _earlier_uses: Sequence[Sequence[tuple[Use, ...]] | None] = ()

    @classmethod
    def enqueue(
        cls, queued: r.Queued, engine: EngineLog, usage: RequestUsage, journey_key: str
    ) -> "CoreRequest":
        now, total = queued.time, queued.prompt_tokens
        busy = engine.busy_period(now)
        phases = Phases([TimedPhase("queue", now, {})], engine, now, engine.wait_clock(now))
        request = cls(queued, engine, usage, journey_key, phases, busy, total, engine.losses)
        request.milestones.append(Milestone("QUEUED", now, queued.step, "queue", 0, total, 0, 0))
        engine.core_requests[queued.serial] = request
        usage.members += 1
        request._start_waiting(now)
        return request

    @property
    def phase(self) -> str:
        return self.phases.all[-1].name

    def _mark(self, name: str, at: r.Moment, schedule_kind: str | None = None) -> None:
        (step, time), milestones = at, self.milestones
        if len(milestones) >= MAX_MILESTONES:
            self.milestones_omitted += 1
            return
        if time < milestones[-1].time:
            time = milestones[-1].time
        progress = self.prefill_done, self.prefill_total, self.decode_done, self.preemptions
        milestones.append(Milestone(name, time, step, self.phase, *progress, schedule_kind))

    def _start_waiting(self, now: int) -> None:
        self._waits = True
        self.engine.waiting += 1
        self.engine.history.count(self.usage, now, waiting=1)

    def _leave_the_engine(self, now: int) -> None:
        """It stops counting as running or as waiting."""
        self._prefill_is_planned = False
        if self.allocation is not None:
            self.engine.history.release(self.allocation, now)
            self.engine.running -= 1
            self.allocation = None
        elif self._waits:
            if self.phases.own_reason is not None:
                self._block(None, now)
            self.engine.history.count(self.usage, now, waiting=-1)
            self.engine.waiting -= 1
            self._waits = False

    def began_to_load(self, record: r.Loading) -> None:
        self.unpark(record.time)
        self._loading_tokens = record.tokens
        self.parked = self.engine.park(self.usage, record.time, record.tokens, LOADING)

    def load_failed(self, record: r.LoadFailed) -> None:
        self._load_has_failed = True

    def unpark(self, now: int) -> None:
        if self.parked is not None:
            self.engine.unpark(self.parked, now)
            self.parked = None

    def blocked(self, record: r.Blocked) -> None:
        self._block(record.reason, record.time)

    def _block(self, reason: str | None, now: int) -> None:
        """An obstacle of its own came, or went."""
        before, history = self.phases.own_reason, self.engine.history
        if self._waits and reason != before:
            self.phases.record_wait(now)
            self.phases.own_reason = reason
            history.occupancy(now)
            history.waiting_for_own_reason += (reason is not None) - (before is not None)
            history.waiting_for_lora += (reason == FOR_LORA_SLOTS) - (before == FOR_LORA_SLOTS)

    def _prefilled(self, tokens: int) -> None:
        if self.prefill_total is not None and tokens > self.prefill_total:
            tokens = self.prefill_total
        if tokens > self.prefill_done:
            self.prefill_done = tokens

    def prefix_known(self, prefix: r.Prefix, views: Sequence[Prefixes]) -> None:
        """The first view is the operator's, and the last a caller's."""
        use = self._use = self._use or Use(self.engine.identity, self.engine.cache_resets)
        found = [view.admit(use, prefix.fingerprints, self.queued.tenant) for view in views]
        if self.scheduled:  # It ends, and these cover its answer too.
            use.is_computed, use.length = True, self.prefill_total or 0
            use.resets = self.engine.cache_resets
            return
        self._prefix, self.prefix_stride, self.prefix_serials = prefix, prefix.stride, found[0][0]
        self._earlier_uses = [uses for _, uses in found]

    def chunk_planned(self, chunk: r.Chunk, at: r.Moment) -> bool:
        """Tells whether the chunk computes again what was thrown away for lack of room."""
        _, first, count, known = chunk
        if self._waits:
            self._admit(first, known, at)
        again = min(count, self._high_water - first) if self._high_water > first else 0
        if self.recomputed is not None:
            self.recomputed += again
        if first + count >= known:
            self._prefill_is_planned = True
            if self._use is not None:
                self._use.is_computed = True  # vLLM offers blocks to others once they are planned.
        return again > 0 and self._last_preempted_for == r.NO_ROOM

    def _admit(self, first: int, known: int, at: r.Moment) -> None:
        phase, now, history = "prefill", at[1], self.engine.history
        if self.prefill_total is None and not self.scheduled:
            self.prefill_total = known
        if self.phase == "preempted":
            if self.decode_done is not None and self.prefill_total is not None:
                self.decode_done = max(known - self.prefill_total, self.decode_done)
            if first < self._high_water or self.recomputed is None:
                phase = "recompute"
            elif self.first_token:
                phase = "decode"  # The prefix cache still held it all.
        if not self.scheduled:
            self.first_computed = known - first
            if self._use is not None and self._prefix is not None:
                self._explain_miss(self._use, self._prefix, first, now)
            if self._load_has_failed:
                self.failed_to_load = max(self._loading_tokens - first, 0)
        self._prefilled(first)
        after_failed_load = phase == "recompute" and self._last_preempted_for == r.LOAD_FAILED
        self.phases.enter(phase, now).after_failed_load = after_failed_load
        self._leave_the_engine(now)
        self.unpark(now)
        self.allocation = history.admit(self.usage, now, known, has_lora=self.queued.has_lora)
        self.engine.running += 1
        self._mark("SCHEDULED", at, "RESUME" if self.scheduled else "FIRST")
        self.scheduled = self.scheduled or at

    def _explain_miss(self, use: Use, prefix: r.Prefix, hit: int, now: int) -> None:
        use.length, use.junction = hit + self.first_computed, max(hit, prefix.partly_cached)
        settings = self.engine.history.settings
        misses = [
            None if uses is None else explain_miss(use, uses, prefix, settings, hit=hit, now=now)
            for uses in self._earlier_uses
        ]
        self.miss, self.miss_for_caller = misses[0], misses[-1]
        self._prefix, self._earlier_uses = None, ()

    def chunk_done(self, chunk: r.Chunk, lane: Lane, preemptions_then: int) -> None:
        _, first, count, known = chunk
        now = lane.last_end
        self._prefilled(first + count)
        if preemptions_then != self.preemptions or self.allocation is None:
            return
        admitted = self.phases.all[-1]
        if admitted.start == self.allocation.start and admitted.first_step is None:
            admitted.first_step = self.engine.last_step.start if self.engine.last_step else now
            self.engine.history.planned_ahead(admitted.start, admitted.first_step, self.usage)
        if first + count >= known:
            self.tokens.join(lane, decoded=False)
            if self.queued.max_tokens != 1:
                self.engine.history.holders.start_decoding(self.allocation, now)
            if self.first_token and admitted.name != "decode":
                self.phases.enter("decode", now)
        elif admitted.name == "recompute" and first + count >= self._high_water:
            if not self.first_token:
                self.phases.enter("prefill", now)

    def got_first_token(self, at: r.Moment, count: int | None, *, goes_on: bool = True) -> None:
        if self.first_token is not None:
            return
        self.first_token, self.decode_done = at, count
        self._prefilled(self.prefill_total or 0)
        if self.tokens.lane is None:
            self.tokens.last_token = at[1]
        # With async scheduling the token can come after a preemption, and that phase goes on.
        if goes_on and self.phase in ("prefill", "recompute") and self._prefill_is_planned:
            self.phases.enter("decode", at[1])
        self._mark("FIRST_TOKEN", at)

    def preempted(self, record: r.Preempted) -> None:
        if self.phase == "preempted":
            return
        self.preemptions += 1
        self._last_preempted_for = record.reason
        self.preempted_for |= {record.reason}
        self.decode_done = record.output_tokens
        if record.computed_tokens is None:
            self.recomputed = None
        else:
            self._high_water = max(self._high_water, record.computed_tokens)
        self.phases.enter("preempted", record.at[1])
        self._leave_the_engine(record.at[1])
        self._start_waiting(record.at[1])
        # It may still get a token from a step that is under way, so it leaves its lane later.
        self.engine.preempted.append(self)
        self._mark("PREEMPTED", record.at)

    def turned(self, record: r.Turn) -> None:
        self.had_turns = True
        self.tokens.leave()
        self.tokens.last_token = None  # The client's silence is no gap.
        self.prefill_total, self.decode_done = record.prompt_tokens, None
        self.phases.enter("idle" if record.idle else "queue", record.time)
        self.unpark(record.time)
        self._leave_the_engine(record.time)
        if record.idle:
            self.parked = self.engine.park(self.usage, record.time, record.prompt_tokens or 0, IDLE)
        else:
            self._start_waiting(record.time)

    def ended(self, end: r.CoreEnd) -> None:
        self.end, (step, now) = end, end.at
        del self.engine.core_requests[self.queued.serial]
        if end.first_token and end.first_token[0] >= step:
            self.got_first_token(end.first_token, end.output_tokens, goes_on=False)
        self.phases.record_wait(now)
        self.engine.count_pause(now)
        self._leave_the_engine(now)
        self.unpark(now)
        if self.kept_tokens:
            self.parked = self.engine.park(self.usage, now, self.kept_tokens, KEPT)
            self.engine.kept[self.queued.serial] = self
        self.tokens.leave()
        if self.engine.drafts and not self.had_turns:
            if (decoded := (end.output_tokens or 0) - 1) >= self.tokens.decode_steps > 0:
                self.engine.history.holders.decoded(decoded, self.tokens.decode_steps)
        if self._use is not None:
            self._use.released, self._use = now, None
        recorded = self.scheduled is not None, self.first_token is not None, self.preemptions
        stated = end.scheduled is not None, end.first_token is not None, end.preemptions
        if self.partial or recorded != stated or self.engine.losses != self._losses_before:
            self._rebuild_from(end)
        if end.output_tokens is not None or self.first_token or not self.followed:
            self.decode_done = end.output_tokens

    def _rebuild_from(self, end: r.CoreEnd) -> None:
        """Records are missing, so keep only what the end record vouches for."""
        self.partial, self.tokens, total = True, TokenTimes(), self.prefill_total
        phases = self.phases.all = [TimedPhase("queue", self.queued.time)]
        del self.milestones[1:]
        self.scheduled, self.first_token = end.scheduled, end.first_token
        self.preemptions, self.followed = end.preemptions or 0, end.preemptions is not None
        self.recomputed = 0 if end.preemptions == 0 else None
        self.prefill_done = (total or 0) if end.first_token else self.prefill_done
        if end.scheduled:
            step, time = end.scheduled[0], max(end.scheduled[1], self.queued.time)
            phases.append(TimedPhase("prefill", time))
            self.milestones.append(Milestone("SCHEDULED", time, step, "prefill", None, total))
            self.milestones[-1].schedule_kind = "FIRST"
        if end.first_token:
            step, time = end.first_token[0], max(end.first_token[1], phases[-1].start)
            # A one-token request never decodes. Step numbers alone may be too coarse to tell.
            if step < end.at[0] or (end.output_tokens or 0) > 1:
                phases.append(TimedPhase("decode", time))
            self.milestones.append(Milestone("FIRST_TOKEN", time, step, self.phase, total, total))

    def cut_off(self, now: int, ending: Ending | None, error_type: str | None) -> None:
        """No end record will come, or none in time."""
        step = self.engine.last_plan.step if self.engine.last_plan else self.queued.step
        known = self.scheduled, self.first_token, None, self.preemptions
        self.ended(r.CoreEnd(self.queued, (step, now), ending, *known, error_type=error_type))

    def as_api_end(self, handoff: r.Handoff) -> r.ApiEnd:
        """For a request that has ended, and has no API side."""
        end = self.end
        assert end is not None
        local, external = end.cache_hits or (None, None)
        first_output = self.first_token[1] if self.first_token else None
        output = None if handoff.max_tokens is None else self.decode_done
        tokens = self.prefill_total, output, None if local is None else local + (external or 0)
        return r.ApiEnd(handoff, end.at[1], end.ending, first_output, *tokens, None, end.error_type)
