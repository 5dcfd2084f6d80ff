"""What the steps so far have added up to: for every running request alike, and for each holder.

A step adds one row, whatever the size of its batch. It puts `each + per_token * length` seconds on
a holder, whose length is `offset + slope * progress` (see `holders`). So over any interval

    seconds = sum(each) + offset * sum(per_token) + slope * sum(per_token * progress)
"""

from operator import sub

from msgspec import Struct
from msgspec.structs import astuple

from vllm_tracing.daemon.causes.series import RunningTotals
from vllm_tracing.daemon.causes.usage import Allocation

FOREVER = 1 << 62
_STEPS_IN_DETAIL = 16384


class Totals(Struct, gc=False):
    """The seconds that a step adds for every running request alike."""

    prefill: float = 0.0  # What all prefills added.
    decode: float = 0.0  # What all decoders added.
    unpriced: float = 0.0  # Time in which others' prefill may hide.
    unsplit: float = 0.0  # Shared steps in which others' decoding cannot be told from its own.
    deferred: float = 0.0  # The time of steps that left out the prefills under way,
    deferred_decode: float = 0.0  # and their part of `decode`.


Rate = tuple[float, float]  # Seconds for each holder, and for each token of its length.
NOTHING = 0.0, 0.0


class Rates(Struct, gc=False):
    """What a step puts on each holder. A delay is what that holder cost all others together."""

    # While it decodes: its device time, and what it cost one running request.
    device: Rate = NOTHING
    decode: Rate = NOTHING
    decode_delay: Rate = NOTHING
    # While it holds room or a LoRA slot: what it cost one request that waited for that.
    room: Rate = NOTHING
    room_delay: Rate = NOTHING
    lora_slot: Rate = NOTHING
    lora_slot_delay: Rate = NOTHING


_TOTALS = len(Totals.__struct_fields__)
_WIDTH = _TOTALS + 3 * len(Rates.__struct_fields__)
# The first of each rate's three columns.
DEVICE, DECODE, DECODE_DELAY, ROOM, ROOM_DELAY, LORA, LORA_DELAY = range(_TOTALS, _WIDTH, 3)


class StepTotals:
    def __init__(self) -> None:
        self._sums = RunningTotals(_WIDTH, _STEPS_IN_DETAIL)

    def add(self, start: int, end: int, totals: Totals, rates: Rates, progress: float) -> None:
        row = [*astuple(totals)]
        for each, per_token in astuple(rates):
            row += each, per_token, per_token * progress
        self._sums.add(start, end, row)

    def between(self, start: int, end: int) -> Totals:
        return Totals(*map(sub, self._sums.at(end)[:_TOTALS], self._sums.at(start)))

    def rate(self, column: int, start: int, end: int) -> Rate:
        before, after = self._sums.at(start), self._sums.at(end)
        return after[column] - before[column], after[column + 1] - before[column + 1]

    def accrued(self, column: int, holder: Allocation, start: int = 0, end: int = FOREVER) -> float:
        """What a rate put on it, in as much of this interval as the rate applied to it."""
        since = holder.decodes_from if column < ROOM else holder.start
        if since is None:
            return 0.0
        if since > start:
            start = since
        if holder.end is not None and holder.end < end:
            end = holder.end
        if end <= start:
            return 0.0
        if holder.within_window is not None and start < (outgrown := holder.within_window[0]):
            # Until then it grew as any request does.
            young = Allocation(holder.usage, start, holder.within_window[1], decodes_from=start)
            early = self.accrued(column, young, start, min(outgrown, end))
            return early + self.accrued(column, holder, outgrown, end)
        before, after = self._sums.at(start), self._sums.at(end)
        return (
            holder.has_slot * (after[column] - before[column])
            + holder.offset * (after[column + 1] - before[column + 1])
            + holder.slope * (after[column + 2] - before[column + 2])
        )
