"""What kept a stream's tokens from the wire after the engine had made them."""

from collections.abc import Sequence

from msgspec import Struct

from vllm_tracing.daemon.causes.verdict import CULPRIT_SHARE
from vllm_tracing.daemon.journeys.event_loop import Block
from vllm_tracing.daemon.journeys.summary import Stage, time_within
from vllm_tracing.schema.causes import threshold
from vllm_tracing.schema.records import Stream

# A smaller difference between the engine and the wire is ordinary, and gets no explanation.
SHORTEST_HOLD = 100_000_000
# The turns of the event loop from the core's socket to the client's, and what they can take in all
# while none is slow enough to count as a block.
_TURNS, _MOST_FROM_LAG = 4, 280_000_000


class HeldStream(Struct, gc=False):
    """Tokens that the engine had made were not sent for `time`, between `start` and `end`."""

    by: str  # `buffering`, `api_busy` or `client`
    time: int
    at: str  # `first_chunk` or `gap`
    start: int
    end: int


def longest_hold(
    stream: Stream, stages: Sequence[Stage], blocks: list[Block], first_output: int | None
) -> HeldStream | None:
    """`blocks` include its own. `first_output` is when the API process got its first token."""
    holds, gap = [], ("gap", stream.gap_start, stream.gap_end)
    if first_output is not None:
        start, end = _first_token_in_core(stages, first_output), stream.first_content
        if end - start >= SHORTEST_HOLD or stream.client_wait_before_content >= SHORTEST_HOLD:
            times = _before_content(stream, stages, blocks, start, first_output)
            holds += [HeldStream(by, t, "first_chunk", start, end) for by, t in times.items()]
    if stream.gap_end - stream.gap_start >= SHORTEST_HOLD:
        holds += [HeldStream(by, t, *gap) for by, t in _in_gap(stream, stages, blocks).items()]
    if stream.client_wait:
        # A slow reader causes many short gaps, and each of them alone looks harmless.
        time = stream.client_wait - stream.client_wait_before_content
        holds.append(HeldStream("client", time, *gap))
    longest = max(holds, key=lambda hold: hold.time) if holds else None
    return longest if longest and longest.time >= SHORTEST_HOLD else None


def block_behind(held: HeldStream, blocks: Sequence[Block], duration: float) -> Block | None:
    """The block of the event loop that held up a stream, by the rule for any culprit."""
    if held.by != "api_busy" or not blocks:
        return None
    # One request often blocks in pieces, as when a collection interrupts the parsing of its body.
    pieces: dict[object, list[Block]] = {}
    for block in blocks:
        pieces.setdefault((block.by, block.blocker), []).append(block)
    own = max(pieces.values(), key=lambda blocks: time_within(blocks, held.start, held.end))
    enough = max(threshold(duration) * 1e9, held.time * CULPRIT_SHARE)
    return own[0] if time_within(own, held.start, held.end) >= enough else None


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
) -> dict[str, int]:
    end, client = stream.first_content, stream.client_wait_before_content
    engine = _without_tokens(stages, first_output, end)
    longest = max(filter(None, _engine_gaps(stages, start, end)), default=0)
    # The engine's longest gap was here if it fits, and the rest of the stream does not show it.
    if longest <= end - start and stream.gap_end - stream.gap_start < 0.8 * longest:
        engine = max(engine, longest)
    delay = end - start - client - engine
    busy = min(_most_from_the_loop(blocks, start, end, lagged=stream.lagged_before_content), delay)
    # It cannot have been buffered before the API process had it.
    buffered = 0 if stream.client_wait is None else min(delay - busy, end - first_output)
    return {"api_busy": busy, "buffering": buffered, "client": client}


def _in_gap(stream: Stream, stages: Sequence[Stage], blocks: list[Block]) -> dict[str, int]:
    start, end = stream.gap_start, stream.gap_end
    engine_gaps = _engine_gaps(stages, start, end)
    engine = max([_without_tokens(stages, start, end), *filter(None, engine_gaps)])
    knows_the_rest = bool(engine_gaps) and None not in (*engine_gaps, stream.client_wait)
    delay = end - start - stream.client_wait_in_gap - engine
    lagged = stream.lagged_in_gap and knows_the_rest
    busy = min(_most_from_the_loop(blocks, start, end, lagged=lagged), delay)
    return {"api_busy": busy, "buffering": delay - busy if knows_the_rest else 0}


def _most_from_the_loop(blocks: list[Block], start: int, end: int, *, lagged: bool) -> int:
    """A token passes the loop in a few turns, so only that many blocks can have kept it back."""
    turns: list[int] = []
    reached = None
    for block in blocks:
        if (time := min(block.end, end) - max(block.start, start)) > 0:
            turns.append(time + (turns.pop() if block.start == reached else 0))
            reached = block.end
    return sum(sorted(turns)[-_TURNS:]) + (_MOST_FROM_LAG if lagged else 0)


def _engine_gaps(stages: Sequence[Stage], start: int, end: int) -> list[int | None]:
    return [s.core.longest_gap for s in stages if s.core and s.start < end and s.end > start]


def _without_tokens(stages: Sequence[Stage], start: int, end: int) -> int:
    """For how much of this time it had no tokens coming."""
    return time_within([s for s in stages if s.name not in ("decode", "respond")], start, end)
