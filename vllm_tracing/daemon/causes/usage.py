"""What a request takes of one engine: the prefills that it runs, and the room that it holds."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from vllm_tracing.schema.records import NO_SPAN, REQUEST_SPAN_ID

RUNNING, WAITING = "running", "waiting"


class RequestUsage:
    """One request on one engine. Its choices and prompts share it, so none blames another.

    Defaults live on the class, so that a request that only waits stays small.
    """

    request_id: str | None = None
    tenant: str | None = None
    priority = arrival = 0
    running = waiting = 0  # Its engine requests in each state.
    members = 0  # All of its engine requests so far.
    prefill = 0.0  # The most that its prefills can have cost any one other request.
    delayed_others = 0.0  # Seconds that its prefills cost all others.
    device = 0.0  # Device time of the entries that have been dropped from the lists.
    prefill_costs: "list[PrefillCost] | tuple[()]" = ()
    allocations: "list[Allocation] | tuple[()]" = ()
    is_closed = False

    def __init__(self, key: str) -> None:
        self.key = key  # A join key or a request key.
        # The same on every engine: the id of its `llm_request`, if it has one.
        self.identity = key if key[REQUEST_SPAN_ID] == NO_SPAN else key[REQUEST_SPAN_ID]

    def close(self) -> None:
        """Leaves only its name. Its entries refer back to it, and cycles are slow to be freed."""
        self.prefill_costs = self.allocations = ()
        self.is_closed = True

    def prefills_within(self, start: int, end: int) -> Iterator[tuple["PrefillCost", float]]:
        """Each with the part of its step that falls in the window."""
        first = bisect_right(self.prefill_costs, start, key=lambda cost: cost.end)
        for index in range(first, len(self.prefill_costs)):
            cost = self.prefill_costs[index]
            if cost.start >= end:
                return
            yield cost, cost.part_within(start, end)

    @property
    def state(self) -> str | None:
        """A request ends with its last engine request, so it waits while any of them does."""
        return WAITING if self.waiting else RUNNING if self.running else None


class PrefillCost(NamedTuple):
    """One request's prefill in one step. Amounts are seconds."""

    start: int
    end: int
    usage: RequestUsage
    tokens: int
    share: float  # What it cost each request that was running.
    wait_share: float  # What it cost each request that waited for room in a step.
    alone: float  # What it would have added to the step if no one else had been in prefill.
    others: float  # What the other prefills in the step cost those that were decoding.
    loss: float  # What they cost this one.
    device: float

    def part_within(self, start: int, end: int) -> float:
        overlap = min(end, self.end) - max(start, self.start)
        return overlap / (self.end - self.start) if overlap > 0 else 0.0


class RoomTotals(NamedTuple):
    """What one holder has cost one waiting request so far. See `attribution.Totals`."""

    slot: float
    block_token: float
    block_progress: float
    lora_slot: float


@dataclass(slots=True, eq=False)
class Allocation:
    """An engine request's stay among the running, in which it holds a slot and KV blocks."""

    usage: RequestUsage
    start: int
    # Its length in tokens less the engine's `progress`, which grows as all decoders do.
    offset: float
    has_lora: bool
    decodes_from: int | None = None
    end: int | None = None
    # The engine's totals at its start and its end, kept since each victim asks for them again.
    at_start: RoomTotals | None = None
    at_end: RoomTotals | None = None
