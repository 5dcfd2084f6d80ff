"""What kept a stream's tokens from the wire after the engine had made them."""

from collections.abc import Sequence

from vllm_tracing.daemon.journeys.event_loop import Block
from vllm_tracing.daemon.journeys.stages import time_within
from vllm_tracing.daemon.journeys.summary import HeldStream, Stage
from vllm_tracing.schema.records import Stream

# A smaller difference between the engine and the wire is ordinary, and gets no explanation.
SHORTEST_HOLD = 100_000_000
# The turns of the event loop from the core's socket to the client's, and what they can take in all
# while none is slow enough to count as a block.
_TURNS, _MOST_FROM_LAG = 4, 280_000_000


def longest_hold(
    stream: Stream, stages: Sequence[Stage], blocks: list[Block], first_output: int | None
) -> HeldStream | None:
    """`blocks` include its own. `first_output` is when the API process got its first token."""
    holds = []
    if first_output is not None:
        start = _first_token_in_core(stages, first_output)
        if max(stream.first_content - start, stream.client_wait_before_content) >= SHORTEST_HOLD:
            holds += _before_content(stream, stages, blocks, start, first_output)
    if stream.gap_end - stream.gap_start >= SHORTEST_HOLD:
        holds += _in_gap(stream, stages, blocks)
    if stream.client_wait:
        # A slow reader causes many short gaps, and each of them alone looks harmless.
        time = stream.client_wait - stream.client_wait_before_content
        holds.append(HeldStream("client", "gap", time, stream.gap_start, stream.gap_end))
    longest = max(holds, key=lambda hold: hold.time) if holds else None
    return longest if longest and longest.time >= SHORTEST_HOLD else None


def _first_token_in_core(stages: Sequence[Stage], first_output: int) -> int:
    """The end of its last prefill until then, if that gave a token."""
    following = None
    for stage in reversed(stages):
        if stage.name == "prefill" and stage.end <= first_output:
            return stage.end if following in ("decode", "respond") else first_output
        following = stage.name
    return first_output


def _before_content(
    stream: Stream, stages: Sequence[Stage], blocks: list[Block], start: int, first_output: int
) -> list[HeldStream]:
    end = stream.first_content
    engine = time_within(_outside_decode(stages), first_output, end)
    longest = max(filter(None, _engine_gaps(stages, start, end)), default=0)
    # The engine's longest gap was here if it fits, and the rest of the stream does not show it.
    if longest <= end - start and stream.gap_end - stream.gap_start < 0.8 * longest:
        engine = max(engine, longest)
    client = stream.client_wait_before_content
    times = _split(
        end - start - client - engine,
        blocked=_blocked(blocks, start, end),
        lagged=stream.lagged_before_content,
    )
    if stream.client_wait is None:
        del times["buffering"]
    else:  # It cannot have been buffered before the API process had it.
        times["buffering"] = min(times["buffering"], end - first_output)
    times["client"] = client
    return [HeldStream(by, "first_chunk", time, start, end) for by, time in times.items()]


def _in_gap(stream: Stream, stages: Sequence[Stage], blocks: list[Block]) -> list[HeldStream]:
    start, end = stream.gap_start, stream.gap_end
    engine_gaps = _engine_gaps(stages, start, end)
    engine = max([time_within(_outside_decode(stages), start, end), *filter(None, engine_gaps)])
    knows_the_rest = bool(engine_gaps) and None not in engine_gaps
    knows_the_rest = knows_the_rest and stream.client_wait is not None
    times = _split(
        end - start - stream.client_wait_in_gap - engine,
        blocked=_blocked(blocks, start, end),
        lagged=stream.lagged_in_gap and knows_the_rest,
    )
    if not knows_the_rest:
        del times["buffering"]
    return [HeldStream(by, "gap", time, start, end) for by, time in times.items()]


def _split(delay: int, *, blocked: int, lagged: bool) -> dict[str, int]:
    """`delay` is what neither the engine nor the client explains."""
    busy = min(blocked + (_MOST_FROM_LAG if lagged else 0), delay)
    return {"api_busy": busy, "buffering": delay - busy}


def _blocked(blocks: list[Block], start: int, end: int) -> int:
    """A token passes the loop in a few turns, so only that many blocks can have kept it back."""
    turns: list[int] = []
    reached = None
    for block in blocks:
        if (time := min(block.end, end) - max(block.start, start)) > 0:
            turns.append(time + (turns.pop() if block.start == reached else 0))
            reached = block.end
    return sum(sorted(turns)[-_TURNS:])


def _engine_gaps(stages: Sequence[Stage], start: int, end: int) -> list[int | None]:
    return [s.core.longest_gap for s in stages if s.core and s.start < end and s.end > start]


def _outside_decode(stages: Sequence[Stage]) -> list[Stage]:
    """The stages in which it had no tokens coming."""
    return [stage for stage in stages if stage.name not in ("decode", "respond")]
