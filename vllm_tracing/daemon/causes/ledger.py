"""Cuts a request's time by cause, so that every second belongs to exactly one."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat

from msgspec.structs import replace

from vllm_tracing.daemon.causes.blame import (
    QUEUE_FOR_ROOM,
    QUEUE_FOR_STEPS,
    Share,
    Window,
    queue_cause,
    shares_of_prefills,
    shares_of_room,
)
from vllm_tracing.daemon.causes.slow_steps import by_cause
from vllm_tracing.daemon.causes.step_totals import DECODE, FOREVER
from vllm_tracing.daemon.causes.usage import prefills_within
from vllm_tracing.schema.causes import WAIT_REASONS

WAITS = frozenset(map(queue_cause, WAIT_REASONS))
_OWN_WORK_IN = {"prefill": "own_prefill", "decode": "own_decode", "recompute": "preempted"}
_LONG_HANDOVER = 30_000_000  # Nanoseconds.
_ROUNDING = 1e-6  # Seconds, in the running totals.


class Ledger:
    """Give it the request's time from `start` to `end` in order, by `spent` and `cut`."""

    def __init__(self, start: int, end: int, first_token: int | None) -> None:
        self.start, self.end, self.seconds = start, end, (end - start) / 1e9
        self.times: dict[str, float] = {}  # Seconds by cause.
        self.until_first_token: dict[str, float] = {}  # A part of `times`.
        # For finding out who caused them: in the engines, and outside by cause.
        self.windows: list[Window] = []
        self.shares: dict[str, list[Share]] = {}
        self.slow_while_waiting = self.unpriced = self.unsplit = 0.0  # For those two, see `Totals`.
        self.held_by_itself = 0.0  # What its own engine requests held while it waited.
        self._first_token_at = first_token or FOREVER
        self._first_token = self._first_token_at  # While it is still to come.

    def spent(self, cause: str, start: int, end: int) -> None:
        """Time in which no steps need to be looked up."""
        if end >= self._first_token:
            self._add(cause, (self._first_token - start) / 1e9)
            start = self._reach_first_token()
        self._add(cause, (end - start) / 1e9)

    def cut(self, phase: str, window: Window, redone: Mapping[str, float] | None = None) -> None:
        """Time in an engine. `redone` is the share of its own work that is a loss, by cause."""
        if window.end > (first_token := self._first_token):
            self.cut(phase, replace(window, end=first_token), redone)
            window.start = first_token
        if window.waits and window.end > window.start:
            self._cut_wait(window)
        elif window.end > window.start:
            self._cut_run(phase, window, redone)
        if window.end == self._first_token:
            self._reach_first_token()

    def total(self, causes: Iterable[str]) -> float:
        return total_of(self.times, causes)

    def caused_by_others(self, causes: Sequence[str]) -> float:
        """Their total, less the part of these waits that slow steps took: that is no one's."""
        if not self.slow_while_waiting:
            return total_of(self.times, causes)
        slow = min(self.slow_while_waiting / (self.total(WAITS) or 1.0), 1.0)
        return self.total(causes) - slow * self.total(WAITS.intersection(causes))

    def move(
        self, seconds: float, sources: Sequence[str], target: str, when: int | None = None
    ) -> float:
        """Takes from each source in proportion, as far as they have it. Returns what moved.

        With `when`, only from the time on that side of the first token.
        """
        if seconds <= _ROUNDING:
            return 0.0
        early = {cause: self.until_first_token.get(cause, 0.0) for cause in sources}
        late = {cause: self.times.get(cause, 0.0) - early[cause] for cause in sources}
        if when is not None and self.until_first_token:
            early, late = (early, {}) if when < self._first_token_at else ({}, late)
        if not (available := sum(early.values()) + sum(late.values())):
            return 0.0
        part = min(seconds / available, 1.0)
        _shift(self.until_first_token, early, part, target)
        _shift(self.times, early, part, target)
        _shift(self.times, late, part, target)
        return available * part

    def _add(self, cause: str, seconds: float) -> None:
        if seconds > 0:
            self.times[cause] = self.times.get(cause, 0.0) + seconds

    def _reach_first_token(self) -> int:
        time, self._first_token, self.until_first_token = self._first_token, FOREVER, {**self.times}
        return time

    def _cut_run(self, phase: str, window: Window, redone: Mapping[str, float] | None) -> None:
        history, usage, start, end = window.history, window.usage, window.start, window.end
        # It lost what all prefills and all decoders added to these steps, less its own decoding.
        totals = history.totals.between(start, end)
        prefill, decode = totals.prefill, totals.decode
        for allocation in usage.allocations_within(start, end) if decode else ():
            decode -= history.totals.accrued(DECODE, allocation, start, end)
        # For a step with its own prefill, that prefill's losses take the place of the totals.
        for cost in prefills_within(usage.prefill_costs, start, end):
            part = cost.part_within(start, end)
            prefill += (cost.prefill_loss - cost.prefills_added) * part
            decode += (cost.decode_loss - cost.decoders_added) * part
        losses = history.excess_between(start, end)
        if start < history.pauses.end:
            [losses["queue_paused"]] = history.pauses.between(start, end)
        if totals.deferred and phase != "decode":
            losses[queue_cause(history.deferral)] = totals.deferred
            decode -= totals.deferred_decode
        if totals.unpriced or totals.unsplit:
            losses["unknown"] = totals.unpriced
            self.unpriced += totals.unpriced
            self.unsplit += totals.unsplit
        if prefill > _ROUNDING or decode > _ROUNDING:
            losses["others_prefill"], losses["others_decode"] = prefill, decode
            self.windows.append(window)
        left = (end - start) / 1e9
        for cause, seconds in losses.items():
            if seconds > _ROUNDING:
                self._add(cause, seconds := seconds if seconds < left else left)
                left -= seconds
        for cause, share in redone.items() if redone else ():
            self._add(cause, left * share)
            left -= left * share
        self._add(_OWN_WORK_IN.get(phase, phase), left)

    def _cut_wait(self, wait: Window) -> None:
        usage, seconds, whole = wait.usage, (wait.end - wait.start) / 1e9, sum(wait.waits.values())
        # The core's wait can outlast the request, whose window is then shorter.
        for reason, waited in wait.waits.items():
            self._add(queue_cause(reason), seconds * waited / whole)
        self.windows.append(wait)
        if seconds >= 0.01 or usage.members > 1:
            self._take_out_slow_steps(wait)
        if usage.members > 1:
            # Waiting behind its own other prompts and choices is its own work.
            prefills = prefills_within(usage.prefill_costs, wait.start, wait.end)
            filled = sum([share.seconds for share in shares_of_prefills(prefills, wait)])
            self.move(filled, QUEUE_FOR_STEPS, "own_prefill", wait.start)
            held = sum([share.seconds for share in shares_of_room(usage.allocations, wait)])
            decodes = any(own.decodes_from is not None for own in usage.allocations)
            own_work = "own_decode" if decodes else "own_prefill"
            self.held_by_itself += self.move(held, QUEUE_FOR_ROOM, own_work, wait.start)

    def _take_out_slow_steps(self, wait: Window) -> None:
        """A wait for a limit keeps its reason. One for the running step is that step's doing."""
        history, start, seen = wait.history, wait.start, min(wait.unseen_until, wait.end)
        slow = sum(history.excess_between(start, wait.end).values())
        if slow and seen > start:
            for cause, seconds in history.excess_between(start, seen).items():
                slow -= self.move(seconds, ["queue_running_step", "queue_unknown"], cause, start)
        elif wait.unseen_until - start > _LONG_HANDOVER:
            # An idle core takes in no request while it serves a call, such as an adapter's load.
            stalls = history.timer.evidence.within(start, seen)
            for cause, seconds in by_cause(stalls, (wait.end - start) / 1e9).items():
                self.move(seconds, ["queue_unknown"], cause, start)
        self.slow_while_waiting += max(slow, 0.0)


def total_of(times: Mapping[str, float], causes: Iterable[str]) -> float:
    return sum(map(times.get, causes, repeat(0.0)))


def _shift(times: dict[str, float], amounts: Mapping[str, float], part: float, target: str) -> None:
    for cause, seconds in amounts.items():
        if seconds > 0:
            times[target] = times.get(target, 0.0) + seconds * part
            if (left := times.pop(cause, 0.0) - seconds * part) > _ROUNDING / 1000:
                times[cause] = left
