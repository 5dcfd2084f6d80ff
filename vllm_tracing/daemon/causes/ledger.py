"""Cuts a request's time by cause, so that every second belongs to exactly one."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat

from msgspec import Struct
from msgspec.structs import replace

from vllm_tracing.daemon.causes import blame
from vllm_tracing.daemon.causes.attribution import (
    FOR_A_STEP,
    FOR_BLOCKS,
    FOR_LORA_SLOTS,
    FOR_SLOTS,
    FOR_TOKENS,
)
from vllm_tracing.daemon.causes.blame import Window
from vllm_tracing.daemon.causes.slow_steps import Excess, by_cause
from vllm_tracing.daemon.causes.step_history import StepHistory
from vllm_tracing.daemon.causes.usage import RequestUsage
from vllm_tracing.schema.causes import WAIT_REASONS
from vllm_tracing.schema.records import LOAD_FAILED

FOR_STEPS = (*FOR_TOKENS, *FOR_A_STEP)
FOR_ROOM = (*FOR_SLOTS, *FOR_BLOCKS, FOR_LORA_SLOTS)
_OWN_OBSTACLES = ("grammar", "remote_kv", FOR_LORA_SLOTS)
_OWN_WORK_IN = {"prefill": "own_prefill", "decode": "own_decode", "recompute": "preempted"}
_LONG_HANDOVER = 30_000_000  # Nanoseconds.
_ROUNDING = 1e-6  # Seconds, in the running totals.


class LedgerSegment(Struct, frozen=True):
    """A part of a request's time. Outside an engine, its `name` is its cause."""

    name: str
    start: int
    end: int
    history: StepHistory | None = None
    usage: RequestUsage | None = None
    waits: Mapping[str, int] | None = None  # Nanoseconds by reason, if it was waiting.
    unseen_until: int = 0  # Before this, the scheduler had not taken it in.
    missed: float = 0.0  # The share of its prefill that the cache had held before.
    failed_to_load: float = 0.0  # And the share that a KV connector was to load.


class Ledger:
    """`times` are seconds by cause. `windows` are for finding out who caused them."""

    def __init__(self, segments: Iterable[LedgerSegment], first_token: int | None = None) -> None:
        self.times: dict[str, float] = {}
        self.until_first_token: dict[str, float] = {}  # A part of `times`.
        self.windows: list[Window] = []
        self.slow_while_waiting = 0.0
        self.held_by_itself = 0.0  # What its own engine requests held while it waited.
        self.unpriced = self.unsplit = 0.0  # See `Totals`.
        is_early = first_token is not None
        for segment in segments:
            if is_early and first_token is not None and segment.end > first_token:
                if segment.start < first_token:
                    self._cut(replace(segment, end=first_token))
                    segment = replace(segment, start=first_token)
                self.until_first_token, is_early = dict(self.times), False
            self._cut(segment)
        if is_early:
            self.until_first_token = dict(self.times)

    def _cut(self, segment: LedgerSegment) -> None:
        seconds = (segment.end - segment.start) / 1e9
        if segment.history is None or segment.usage is None:
            self.add(segment.name, seconds)
        elif segment.waits is not None:
            self._cut_wait(segment, segment.history, segment.usage, segment.waits, seconds)
        else:
            self._cut_run(segment, segment.history, segment.usage, seconds)

    def add(self, cause: str, seconds: float) -> None:
        if seconds > 0:
            self.times[cause] = self.times.get(cause, 0.0) + seconds

    def total(self, causes: Iterable[str]) -> float:
        return total_of(self.times, causes)

    def caused_by_others(self, causes: Sequence[str]) -> float:
        """Their total, less the part of these waits that slow steps took: that is no one's."""
        if not self.slow_while_waiting:
            return self.total(causes)
        waits = set(queue_causes(WAIT_REASONS)).intersection(self.times)
        slow = min(self.slow_while_waiting / (self.total(waits) or 1.0), 1.0)
        return self.total(causes) - slow * self.total(waits.intersection(causes))

    def move(self, seconds: float, sources: Sequence[str], target: str) -> float:
        """Takes from each source in proportion, as far as they have it. Returns what moved."""
        available = self.total(sources)
        if seconds <= _ROUNDING or not available:
            return 0.0
        part = min(seconds / available, 1.0)
        for times in (self.times, self.until_first_token):
            moved = 0.0
            for cause in sources:
                if cause in times:
                    moved += times[cause] * part
                    times[cause] *= 1 - part
                    if part == 1:
                        del times[cause]
            if moved:
                times[target] = times.get(target, 0.0) + moved
        return available * part

    def _cut_run(
        self, segment: LedgerSegment, history: StepHistory, usage: RequestUsage, left: float
    ) -> None:
        start, end = segment.start, segment.end
        # It lost what all prefills and all decoders added to these steps, less its own decoding.
        prefill, decode, unpriced, unsplit = history.between(start, end)
        for allocation in usage.allocations_within(start, end):
            decode -= history.decode.of(allocation, allocation.decoding_since(start), end)
        # For a step with its own prefill, that prefill's losses take the place of the totals.
        for cost, part in usage.prefills_within(start, end):
            prefill += (cost.prefill_loss - cost.prefills_added) * part
            decode += (cost.decode_loss - cost.decoders_added) * part
        deferral, deferred = "", 0.0
        if segment.name != "decode":
            deferral, deferred, decoded_without_it = history.deferred_between(start, end)
            decode -= decoded_without_it
        for cause, seconds in (
            *_slow_steps(history.excess_between(start, end)),
            ("queue_paused", history.paused_between(start, end)),
            (f"queue_{deferral}", deferred),
            ("unknown", unpriced),
            ("others_prefill", prefill),
            ("others_decode", decode),
        ):
            if seconds > _ROUNDING:
                self.add(cause, seconds := min(seconds, left))
                left -= seconds
        for cause, share in (LOAD_FAILED, segment.failed_to_load), ("cache_miss", segment.missed):
            if share:
                self.add(cause, left * share)
                left -= left * share
        self.add(_OWN_WORK_IN.get(segment.name, segment.name), left)
        self.unpriced, self.unsplit = self.unpriced + unpriced, self.unsplit + unsplit
        if max(prefill, decode) > _ROUNDING:
            self.windows.append(Window(history, usage, start, end))

    def _cut_wait(
        self,
        segment: LedgerSegment,
        history: StepHistory,
        usage: RequestUsage,
        waits: Mapping[str, int],
        seconds: float,
    ) -> None:
        if not (whole := sum(waits.values())):
            self.add("queue_unknown", seconds)
            return
        # The core's wait can outlast the request, whose segment is then shorter.
        for reason, waited in waits.items():
            self.add(f"queue_{reason}", seconds * waited / whole)
        window = Window(
            history,
            usage,
            segment.start,
            segment.end,
            waits=True,
            in_queue=1 - sum([waits.get(reason, 0) for reason in _OWN_OBSTACLES]) / whole,
            for_lora=waits.get(FOR_LORA_SLOTS, 0) / whole,
            unseen_until=segment.unseen_until,
        )
        self.windows.append(window)
        if seconds < 0.01 and usage.members == 1:
            return
        self._take_out_slow_steps(segment, history)
        if usage.members > 1:
            # Waiting behind its own other prompts and choices is its own work.
            prefill_costs = usage.prefills_within(segment.start, segment.end)
            filled = sum([blame.waited_for(cost, window) for cost, _ in prefill_costs])
            self.move(filled, queue_causes(FOR_STEPS), "own_prefill")
            held = sum([seconds for _, seconds in blame.held_up(usage.allocations, window)])
            decodes = any(own.decodes_from is not None for own in usage.allocations)
            own_work = "own_decode" if decodes else "own_prefill"
            self.held_by_itself += self.move(held, queue_causes(FOR_ROOM), own_work)

    def _take_out_slow_steps(self, wait: LedgerSegment, history: StepHistory) -> None:
        """A wait for a limit keeps its reason. One for the running step is that step's doing."""
        slow, moved = sum(history.excess_between(wait.start, wait.end)), 0.0
        if slow and wait.unseen_until > wait.start:
            unseen = history.excess_between(wait.start, min(wait.unseen_until, wait.end))
            for cause, seconds in _slow_steps(unseen):
                moved += self.move(seconds, queue_causes((*FOR_A_STEP, "unknown")), cause)
        elif wait.unseen_until - wait.start > _LONG_HANDOVER:
            # An idle core takes in no request while it serves a call, such as an adapter's load.
            stalls = history.timer.evidence.within(wait.start, min(wait.unseen_until, wait.end))
            for cause, seconds in by_cause(stalls, (wait.end - wait.start) / 1e9).items():
                self.move(seconds, ["queue_unknown"], cause)
        self.slow_while_waiting += max(slow - moved, 0.0)


def total_of(times: Mapping[str, float], causes: Iterable[str]) -> float:
    return sum(map(times.get, causes, repeat(0.0)))


def _slow_steps(excess: Excess) -> Iterable[tuple[str, float]]:
    return excess.by_cause().items() if any(excess) else ()


def queue_causes(reasons: Iterable[str]) -> list[str]:
    return [f"queue_{reason}" for reason in reasons]
