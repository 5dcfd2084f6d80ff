"""A journey that has ended: the structs that its spans are written from, and what lies behind them.

The metrics, the request log and sampling read the same structs. Times here are monotonic.
"""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from vllm_tracing.daemon.causes.wording import StreamHold
from vllm_tracing.daemon.journeys.event_loop import Block
from vllm_tracing.daemon.journeys.journey import EngineRequest, Journey
from vllm_tracing.daemon.journeys.outcome import Conclusion
from vllm_tracing.daemon.journeys.progress import TimedPhase, clamp
from vllm_tracing.schema.core import Core, Milestone
from vllm_tracing.schema.records import ApiEnd, Parent, PreprocessPart
from vllm_tracing.schema.request import Request
from vllm_tracing.schema.verdict import Verdict

MAX_CORES, MAX_PHASE_SPANS = 128, 1024


class CoreSummary(Struct, gc=False):
    span: Core
    child: EngineRequest
    result: Conclusion
    start: int = 0
    end: int = 0
    phases: Sequence[TimedPhase] = ()  # They fill start to end exactly, or there are none.
    milestones: Sequence[Milestone] = ()
    longest_gap: int | None = None


class Stage(Struct, gc=False):
    """`name` is `preprocess`, `respond`, or that of a core's phase. Without a core, `idle` too."""

    name: str
    start: int
    end: int
    core: CoreSummary | None = None
    phase: TimedPhase | None = None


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

    hold: StreamHold | None = None  # If it was long enough for a sentence.
    blocks: Sequence[Block] = ()  # When something else blocked the event loop.
    thread_waits: Sequence[PreprocessPart] = ()
    blocked_others: int = 0  # What other calls lost to it outside the engine.

    unusual: str | None = None  # The cause of its unusual loss.
    linked: Mapping[str, str] = {}  # The key of each request that it links to, by the span's id.
    # The verdict and the links for a back end, if its caller may not learn all.
    for_caller: tuple[Verdict, Mapping[str, str]] | None = None
    hides_route: bool = False  # From its caller: the route of another tenant's blocking request.


def seconds(end: int | None, start: int | None = 0) -> float | None:
    if end is None or start is None:
        return None
    return (end - start) / 1e9 if end > start else 0.0


def time_within(intervals: Iterable[Block | Stage | PreprocessPart], start: int, end: int) -> int:
    """How much of `start` to `end` these disjoint intervals cover."""
    return sum([clamp(it.end, start, end) - clamp(it.start, start, end) for it in intervals])
