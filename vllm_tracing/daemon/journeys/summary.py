"""A journey that has ended: the structs that its spans are written from, and what lies behind them.

The metrics, the request log and sampling read the same structs. Times here are monotonic.
"""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from vllm_tracing.daemon.journeys.core import CoreRequest
from vllm_tracing.daemon.journeys.event_loop import Block
from vllm_tracing.daemon.journeys.journey import EngineRequest, Journey
from vllm_tracing.daemon.journeys.outcome import Conclusion
from vllm_tracing.daemon.journeys.phases import TimedPhase
from vllm_tracing.schema.core import Core, Milestone
from vllm_tracing.schema.records import ApiEnd, Parent, PreprocessPart
from vllm_tracing.schema.request import Request
from vllm_tracing.schema.verdict import Verdict

MAX_CORES, MAX_PHASE_SPANS = 128, 1024


class CoreSummary(Struct, gc=False):
    span: Core
    child: EngineRequest
    start: int
    end: int
    phases: list[TimedPhase]  # They fill start to end exactly, or there are none.
    milestones: list[Milestone]
    result: Conclusion
    longest_gap: int | None = None


class Stage(Struct, gc=False):
    """`name` is `preprocess`, `respond`, or that of a core's phase. Without a core, `idle` too."""

    name: str
    start: int
    end: int
    core: CoreSummary | None = None
    phase: TimedPhase | None = None


class HeldStream(Struct, gc=False):
    """Tokens that the engine had made were not sent for `time`, between `start` and `end`."""

    by: str  # `buffering`, `api_busy` or `client`
    at: str  # `first_chunk` or `gap`
    time: int
    start: int
    end: int


class Summary(Struct, gc=False):
    journey: Journey
    wall: int  # Added to a monotonic time, it gives Unix time.
    key: str  # A request key or a join key.
    parent: Parent | None
    result: Conclusion
    cores: list[CoreSummary]
    written_cores: list[CoreSummary]  # Those that get a span.
    request: Request | None = None  # Without it the rest is not known.
    start: int = 0
    end: int = 0
    model: str | None = None  # The served one, also with an adapter.
    # Its engine requests in the order of their hand-offs, without probes and discarded attempts.
    answers: Sequence[ApiEnd] = ()
    is_beam_search: bool = False
    first_output: int | None = None
    followed: Sequence[CoreSummary] = ()  # The cores that `stages` follows, in order.
    stages: Sequence[Stage] = ()  # They fill start to end exactly, or there are none.
    counts_for_slo: bool = False

    held: HeldStream | None = None
    blocks: Sequence[Block] = ()  # When something else blocked the event loop.
    thread_waits: Sequence[PreprocessPart] = ()
    blocked_others: int = 0  # What other calls lost to it outside the engine.

    unusual: str | None = None  # The cause of its unusual loss.
    linked: Mapping[str, str] = {}  # The key of each request that it links to, by the span's id.
    # The verdict and the links for a back end, if its caller may not learn all.
    for_caller: tuple[Verdict, Mapping[str, str]] | None = None
    hides_route: bool = False  # From its caller: the route of another tenant's blocking request.

    @property
    def last_run(self) -> CoreRequest | None:
        """The engine request that the API side saw end last."""
        return self.followed[-1].child.core if self.followed else None


def seconds(end: int | None, start: int | None = 0) -> float | None:
    if end is None or start is None:
        return None
    return (end - start) / 1e9 if end > start else 0.0
