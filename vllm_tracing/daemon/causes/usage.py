"""What a request takes of one engine: the prefills that it runs, and the room that it holds."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from msgspec import Struct

from vllm_tracing.schema.records import NO_SPAN, REQUEST_SPAN_ID

RUNNING, WAITING = "running", "waiting"
# Why a request that does not run holds KV blocks. An idle session holds its slot too.
LOADING, KEPT, IDLE = "loading", "kept", "idle"
# How many past prefills and allocations are remembered, and so can be named as a culprit.
REMEMBERED = 8192

START, END = attrgetter("start"), attrgetter("end")


@dataclass(slots=True, eq=False)
class RequestUsage:
    """One request on one engine. Its choices and prompts share it, so none blames another."""

    key: str  # A join key or a request key.
    request_id: str | None = None
    tenant: str | None = None
    priority: int = 0
    arrival: int = 0
    members: int = 0  # All of its engine requests so far, and those in each state.
    running: int = 0
    waiting: int = 0
    state: str | None = None  # It ends with the last of them, so it waits while any of them does.
    prefill: float = 0.0  # The most that its prefills can have cost any one other request.
    delayed_others: float = 0.0  # Seconds that its prefills cost all others.
    device: float = 0.0  # Device time of its prefills, and of allocations dropped from the list.
    is_closed: bool = False
    identity: str = ""  # The same on every engine: the id of its `llm_request`, if it has one.
    prefill_costs: list["PrefillCost"] = field(default_factory=list)
    allocations: list["Allocation"] = field(default_factory=list)

    def __post_init__(self) -> None:
        span_id = self.key[REQUEST_SPAN_ID]
        self.identity = self.key if span_id == NO_SPAN else span_id

    def close(self) -> None:
        """Leaves only its name. Its entries refer back to it, and cycles are slow to be freed."""
        self.prefill_costs.clear()
        self.allocations.clear()
        self.is_closed = True

    def allocations_within(self, start: int, end: int) -> Sequence["Allocation"]:
        """At least those that overlap the window. A session's are many, and follow each other."""
        if len(self.allocations) == 1:
            return self.allocations
        first = bisect_right(self.allocations, start, key=START)
        last = bisect_right(self.allocations, end, key=START)
        return self.allocations[max(first - 1, 0) if self.members == 1 else 0 : last]


class PrefillCost(Struct, gc=False):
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
        if start <= self.start < self.end <= end:
            return 1.0
        overlap = min(end, self.end) - max(start, self.start)
        return overlap / (self.end - self.start) if overlap > 0 else 0.0


def prefills_within(costs: list[PrefillCost], start: int, end: int) -> list[PrefillCost]:
    """Those whose step overlaps the window, of `costs` in the order of their steps."""
    if not costs or costs[-1].end <= start or costs[0].start >= end:
        return []
    return costs[bisect_right(costs, start, key=END) : bisect_right(costs, end - 1, key=START)]


class Allocation(Struct, eq=False, gc=False):
    """A time in which an engine request holds KV blocks: among the running, or `parked`."""

    usage: RequestUsage
    start: int
    offset: float  # With `slope` it gives the request's length: see `holders`.
    has_lora: bool = False
    slope: float = 1.0
    parked: str | None = None
    has_slot: bool = True
    # If it outgrew a sliding window while it ran: when, and its offset until then.
    within_window: tuple[int, float] | None = None
    decodes_from: int | None = None
    end: int | None = None
