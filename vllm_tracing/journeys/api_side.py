"""Where a call's time went outside the engine: before it, and between it and the wire."""

from collections.abc import Sequence
from typing import NamedTuple

from vllm_tracing.journeys.event_loop import Block, time_within
from vllm_tracing.journeys.stages import Stage
from vllm_tracing.records import PreprocessPart, Stream

# A smaller difference between the engine and the wire is ordinary, and gets no explanation.
SHORTEST_HOLD = 100_000_000


class Hold(NamedTuple):
    """Tokens that the engine had made were not sent for `time`, between `start` and `end`."""

    by: str  # `buffering`, `api_busy` or `client`
    at: str  # `first_chunk` or `gap`
    time: int
    start: int
    end: int


def longest_hold(
    stream: Stream, stages: list[Stage], blocks: list[Block], first_output: int | None
) -> Hold | None:
    """`blocks` include its own. `first_output` is when the API process got its first token."""
    holds = [
        *_before_content(stream, stages, blocks, first_output),
        *_in_gap(stream, stages, blocks),
    ]
    if stream.client_wait:
        # A slow reader causes many short gaps, and each of them alone looks harmless.
        time = stream.client_wait - stream.client_wait_before_content
        holds.append(Hold("client", "gap", time, stream.gap_start, stream.gap_end))
    longest = max(holds, key=lambda hold: hold.time, default=None)
    return longest if longest and longest.time >= SHORTEST_HOLD else None


def _before_content(
    stream: Stream, stages: list[Stage], blocks: list[Block], first_output: int | None
) -> list[Hold]:
    if first_output is None:
        return []
    end = stream.first_content
    prefills = [s.end for s in stages if s.name == "prefill" and s.end <= first_output]
    decodes = any(s.name in ("decode", "respond") and s.start in prefills[-1:] for s in stages)
    start = prefills[-1] if decodes else first_output  # When the core had the first token.
    blocked = time_within(blocks, first_output, end)
    times = {
        "client": stream.client_wait_before_content,
        "api_busy": time_within(blocks, start, end),
    }
    if stream.client_wait is not None:
        waiting = time_within(_outside_decode(stages), first_output, end)
        times["buffering"] = end - first_output - times["client"] - blocked - waiting
    return [Hold(by, "first_chunk", time, start, end) for by, time in times.items()]


def _in_gap(stream: Stream, stages: list[Stage], blocks: list[Block]) -> list[Hold]:
    """Only what the engine's own gaps and the client cannot explain is blamed on anything else."""
    start, end = stream.gap_start, stream.gap_end
    cores = [s.core for s in stages if s.core and s.start < end and s.end > start]
    engine_gaps = [core.longest_gap for core in cores]
    engine = max(
        time_within(_outside_decode(stages), start, end), *(gap or 0 for gap in engine_gaps), 0
    )
    unexplained = end - start - stream.client_wait_in_gap - engine
    blocked = time_within(blocks, start, end)
    holds = [Hold("api_busy", "gap", min(blocked, unexplained), start, end)]
    if engine_gaps and None not in engine_gaps and stream.client_wait is not None:
        holds.append(Hold("buffering", "gap", unexplained - blocked, start, end))
    return holds


def _outside_decode(stages: list[Stage]) -> list[Stage]:
    """The stages in which it had no tokens coming."""
    return [stage for stage in stages if stage.name not in ("decode", "respond")]


def preprocess_parts(
    recorded: Sequence[PreprocessPart], stages: list[Stage], blocks: list[Block]
) -> dict[str, int]:
    """The time of each part, less what others' blocks took. `fetch` is a part of `render`."""
    parts: dict[str, int] = {}
    preprocessing = [stage for stage in stages if stage.name == "preprocess"]
    for name, began, ended, wait in recorded:
        spans = [(max(began, stage.start), min(ended, stage.end)) for stage in preprocessing]
        spans = [(start, end) for start, end in spans if end >= start]
        if not spans:
            continue
        time = sum(end - start - time_within(blocks, start, end) for start, end in spans)
        if wait := min(wait, time):
            parts["wait"] = parts.get("wait", 0) + wait
        if name:
            parts[name] = parts.get(name, 0) + time - wait
    return parts
