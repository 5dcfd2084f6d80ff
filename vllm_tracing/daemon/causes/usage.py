"""What a request takes of one engine: the prefills that it runs, and the room that it holds."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from vllm_tracing.schema.records import NO_SPAN, REQUEST_SPAN_ID

RUNNING, WAITING = "running", "waiting"
# Why a request that does not run holds KV blocks. An idle session holds its slot too.
LOADING, KEPT, IDLE = "loading", "kept", "idle"


_START, _END = attrgetter("start"), attrgetter("end")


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
    device = 0.0  # Device time of its prefills, and of allocations dropped from the list.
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
        first = bisect_right(self.prefill_costs, start, key=_END)
        for index in range(first, len(self.prefill_costs)):
            cost = self.prefill_costs[index]
            if cost.start >= end:
                return
            yield cost, cost.part_within(start, end)

    def allocations_within(self, start: int, end: int) -> Sequence["Allocation"]:
        """At least those that overlap the window. A session's are many, and follow each other."""
        first = bisect_right(self.allocations, start, key=_START)
        last = bisect_right(self.allocations, end, key=_START)
        return self.allocations[max(first - 1, 0) if self.members == 1 else 0 : last]

    @property
    def state(self) -> str | None:
        """A request ends with its last engine request, so it waits while any of them does."""
        return WAITING if self.waiting else RUNNING if self.running else None


@dataclass(slots=True)
class PrefillCost:
    """One request's prefill in one step. Amounts are seconds."""

    start: int
    end: int
    usage: RequestUsage
    tokens: int
    share: float  # What it cost each request that was decoding.
    wait_share: float  # What it cost each request that waited for room in a step.
    # The rest is known only on its own rank.
    prefill_loss: float = 0.0  # What the other prefills added to its own time in the step,
    decode_loss: float = 0.0  # and what the decoders added.
    prefills_added: float = 0.0  # The step's `Totals`, which these two take the place of.
    decoders_added: float = 0.0

    def part_within(self, start: int, end: int) -> float:
        overlap = min(end, self.end) - max(start, self.start)
        return overlap / (self.end - self.start) if overlap > 0 else 0.0


@dataclass(slots=True, eq=False)
class Allocation:
    """A time in which an engine request holds KV blocks: among the running, or `parked`."""

    usage: RequestUsage
    start: int
    offset: float  # With `slope` it gives the request's length: see `holders`.
    has_lora: bool
    slope: float = 1.0
    # If it outgrew a sliding window while it ran: when, and its offset until then.
    within_window: tuple[int, float] | None = None
    decodes_from: int | None = None
    end: int | None = None
    parked: str | None = None

    @property
    def has_slot(self) -> bool:
        return self.parked is None or self.parked == IDLE

    def decoding_since(self, time: int) -> int | None:
        return None if self.decodes_from is None else max(self.decodes_from, time)
