"""The recorded traffic, as arrivals for a replay or as lines in Mooncake's format."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from vllm_tracing.analysis.model import Request, Server, Traces
from vllm_tracing.analysis.selection import BadSelection
from vllm_tracing.replay import prompts
from vllm_tracing.replay.jobs import Arrival, Segment
from vllm_tracing.replay.prompts import Recorded

Engine = tuple[Server, int]


class Traffic:
    """The chosen requests that arrived in a period, and the others that they met."""

    def __init__(self, everything: Traces, chosen: Traces, period: tuple[int, int] | None) -> None:
        """Raises BadSelection if no such request reached an engine."""
        self.period, self._chosen = period, set(chosen.requests)
        since, until = period or (0, math.inf)
        arrived = [r for r in chosen.requests if since <= r.start_ns <= until]
        self.requests = [r for r in arrived if any((c.prompt_tokens or 0) > 0 for c in r.cores)]
        if not self.requests:
            raise BadSelection("None of these requests reached an engine.")
        self.start_ns = self.requests[0].start_ns
        self.end_ns = max(request.end_ns for request in self.requests)
        # A period begins with the queue that it had: those in flight then, and those that they met.
        for _ in range(2):
            in_flight = (r.start_ns for r in everything.requests if r.end_ns > self.start_ns)
            self.start_ns = min(self.start_ns, min(in_flight, default=self.start_ns))
        last_ns = self.end_ns if period else math.inf
        used = {(core.server, core.engine or 0) for r in self.requests for core in r.cores}
        self.by_engine: dict[Engine, list[Recorded]] = defaultdict(list)
        nearby = (r for r in everything.requests if self.start_ns <= r.start_ns <= last_ns)
        for recorded in prompts.with_prompts(nearby):
            if recorded.engine in used:
                self.by_engine[recorded.engine].append(recorded)
        self.recorded = [each for own in self.by_engine.values() for each in own]
        self.servers = list(dict.fromkeys(server for server, _ in self.by_engine))
        self.left_out = len({each.request for each in self.recorded} - self._chosen)
        self._lengths = sorted(
            each.core.output_tokens or 1 for each in self.recorded if not _was_cut_short(each)
        )

    def time_of(self, time_ns: int, load: float) -> float:
        """On the replay's clock. More load is the same arrivals in less time."""
        return (time_ns - self.start_ns) / 1e9 / load

    def arrivals(
        self, engine: Engine, *, load: float, only_chosen: bool, max_model_len: int
    ) -> list[tuple[Recorded, Arrival]]:
        found = []
        for each in self.by_engine[engine]:
            request, core = each.request, each.core
            if only_chosen and request not in self._chosen:
                continue
            preprocess = (core.start_ns - request.start_ns) / 1e9
            is_cut = _was_cut_short(each)
            output = self._likely_length(each) if is_cut else core.output_tokens or 1
            arrival = Arrival(
                time=self.time_of(request.start_ns, load) + preprocess,
                prompt=each.prompt,
                output_tokens=max(min(output, max_model_len - each.prompt[-1].end), 1),
                answer_source=each.source,
                priority=request.priority or 0,
                hang_up_after=(core.end_ns - core.start_ns) / 1e9 if is_cut else None,
                is_chosen=request in self._chosen,
            )
            found.append((each, arrival))
        return sorted(found, key=lambda pair: pair[1].time)

    def _likely_length(self, cut: Recorded) -> int:
        """How long its answer would have been: the median of those that were longer than it got."""
        got = cut.core.output_tokens or 0
        longer = bisect.bisect_right(self._lengths, got)
        middle = (longer + len(self._lengths)) // 2
        likely = self._lengths[middle] if longer < len(self._lengths) else 2 * got + 1
        return min(likely, cut.request.max_tokens or likely)

    def cached_prompts(self, engine: Engine) -> list[tuple[Segment, ...]]:
        own = self.by_engine[engine]
        return [each.head(each.cached_before) for each in own if each.cached_before]

    def mooncake_lines(self, block_tokens: int) -> Iterator[dict[str, Any]]:
        """Two blocks have the same id if the prompts are equal up to the blocks' ends."""
        wanted, ids = set(self.requests), dict[Segment, int]()
        rows = sorted((r for r in self.recorded if r.request in wanted), key=lambda r: r.source)
        for each in rows:
            length = each.prompt[-1].end
            ends = [*range(block_tokens, length, block_tokens), length]
            yield {
                "timestamp": round((each.core.start_ns - rows[0].core.start_ns) / 1e6),
                "input_length": length,
                "output_length": each.core.output_tokens or 1,
                "hash_ids": [ids.setdefault(each.head(end)[-1], len(ids)) for end in ends],
            }


def _was_cut_short(recorded: Recorded) -> bool:
    is_natural = recorded.core.finish_status in ("stopped", "length")
    return not is_natural and recorded.request.outcome != "success"


def seems_closed_loop(requests: Sequence[Request]) -> bool:
    """Whether most requests were sent as another ended, as by a client with fixed concurrency."""
    ends = sorted(request.end_ns for request in requests)
    later = [request.start_ns for request in requests if request.start_ns > ends[0]]

    def share_after_an_end(shift_ns: int) -> float:
        times = [start + shift_ns for start in later]
        near = [time - ends[bisect.bisect(ends, time) - 1] < 20_000_000 for time in times]
        return sum(near) / len(near)

    # On a busy server some request has always just ended, so compare with other moments.
    return len(later) >= 20 and share_after_an_end(0) > share_after_an_end(137_000_000) + 0.4
