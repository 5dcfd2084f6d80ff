"""The recorded traffic, as arrivals for a replay or as lines in Mooncake's format."""

import bisect
import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vllm_tracing.analysis.errors import BadSelection
from vllm_tracing.analysis.model import Core, Request, Server, Traces
from vllm_tracing.replay import prompts
from vllm_tracing.replay.jobs import Arrival, Segment
from vllm_tracing.replay.prompts import Recorded
from vllm_tracing.schema.steps import ranks_in_lock_step

Engine = tuple[Server, int]
ROUND_ROBIN, BY_PREFIX = "round-robin", "prefix"
# A router that follows prefixes leaves a replica that is this many requests ahead of another.
_MOST_AHEAD = 8
# Without the API server's side, a stop string leaves the outcome unknown.
SUCCESSES = ("success", "unknown")


class Sent(NamedTuple):
    recorded: Recorded
    arrival: Arrival
    lap: int


def engine_of(core: Core) -> Engine:
    """Ranks in lock step are replayed together, so they count as one."""
    return core.server, 0 if ranks_in_lock_step(core.server.settings) > 1 else core.engine or 0


def cores_of(requests: Sequence[Request]) -> list[Core]:
    return [core for request in requests for core in request.cores if core.prompt_tokens]


def traffic_in(everything: Traces, chosen: Traces, period: tuple[int, int] | None) -> "Traffic":
    """Raises BadSelection if none of the chosen requests of that period reached an engine."""
    since, until = period or (0, math.inf)
    requests = [r for r in chosen.requests if since <= r.start_ns <= until and cores_of([r])]
    if not requests:
        raise BadSelection("None of these requests reached an engine.")
    return Traffic(requests, everything.requests, frozenset(chosen.requests))


class Traffic:
    """The `requests` that count, and the others that they met. Each stands for `weight`."""

    def __init__(
        self,
        requests: Sequence[Request],
        others: Sequence[Request],
        chosen: frozenset[Request],
        weight: int = 1,
    ) -> None:
        self.requests, self.chosen, self.weight = requests, chosen, weight
        self.engines = dict.fromkeys(map(engine_of, cores_of(requests)))
        self.servers = list(dict.fromkeys(server for server, _ in self.engines))
        first_ns, last_ns = requests[0].start_ns, requests[-1].start_ns
        self.start_ns, self.end_ns = first_ns, max(request.end_ns for request in requests)
        # Until one more would have arrived.
        self.seconds = (last_ns - first_ns) / 1e9 * len(requests) / max(len(requests) - 1, 1)
        self.seconds = self.seconds or (self.end_ns - first_ns) / 1e9 or 1.0
        # It begins with the queue that it had: those in flight then, and those that they met.
        others = [r for r in others if any(engine_of(core) in self.engines for core in r.cores)]
        for _ in range(2):
            first_ns = min([first_ns, *(r.start_ns for r in others if r.end_ns > first_ns)])
        # More load puts more of them in flight at once, so it takes a margin too.
        margin_ns = round(self.seconds / 2 * 1e9)
        since = min(first_ns, self.start_ns - margin_ns)
        until = max(self.end_ns, last_ns + margin_ns)
        self.around = [r for r in others if since <= r.start_ns <= until]
        self.left_out = sum(request not in chosen for request in self.around)
        self.neighbours = chosen.intersection(self.around).difference(requests)
        # Between one run of a server and the next, nothing was recorded.
        serving, idle = _server_seconds(requests)
        self.rate = len(requests) / (self.seconds - idle)
        # How many servers ran at a time. One that was restarted is in the files twice.
        at_once = math.ceil(serving / (self.seconds - idle) - 0.2)
        self.replicas = min(max(at_once, 1), len(self.servers))

    @functools.cached_property
    def recorded(self) -> list[Recorded]:
        found = prompts.with_prompts(self.around)
        return [each for each in found if engine_of(each.core) in self.engines]

    def send(
        self, *, load: float, laps: float, only_chosen: bool, copies: int, routing: str
    ) -> dict[tuple[Engine, int], list[Sent]]:
        """For each copy of each engine, in order of arrival.

        More load is the same arrivals in less time. Each further lap has prompts of its own.
        """
        counted, found = set(self.requests), defaultdict(list)
        members = [e for e in self.recorded if not only_chosen or e.request in self.chosen]
        if laps > 1:
            members = [e for e in members if e.request.start_ns <= self.requests[-1].start_ns]
        routes, origin_ns = _route(members, copies, routing), self.around[0].start_ns
        for lap, each in itertools.product(range(math.ceil(laps)), members):
            into_lap = (each.request.start_ns - self.start_ns) / 1e9 / self.seconds
            if lap and not 0 <= into_lap < laps - lap:
                continue
            time = ((each.request.start_ns - origin_ns) / 1e9 + lap * self.seconds) / load
            arrival = self._arrival(each, time, lap * self.recorded[-1].source)
            # Whatever it found in the cache had then gone to each copy in turn.
            is_warm = routing == BY_PREFIX or each.source // copies % copies == 0
            arrival = arrival._replace(
                is_counted=each.request in counted, cached_before=each.cached_before * is_warm
            )
            found[engine_of(each.core), routes[each.request]].append(Sent(each, arrival, lap))
        return {key: sorted(own, key=lambda sent: sent.arrival.time) for key, own in found.items()}

    def _arrival(self, recorded: Recorded, time: float, first_source: int) -> Arrival:
        request, core, length = recorded.request, recorded.core, recorded.prompt[-1].end
        is_cut = _was_cut_short(recorded)
        output = self._likely_length(recorded) if is_cut else core.output_tokens or 1
        loaded = core.external_cached_tokens or 0
        drafted, accepted = self._drafts(core)
        return Arrival(
            time=time + time_before_the_scheduler(recorded),
            prompt=[Segment(first_source + source, end) for source, end in recorded.prompt],
            output_tokens=max(min(output, core.server.settings["max_model_len"] - length), 1),
            answer_source=first_source + recorded.source,
            priority=request.priority or 0,
            hang_up_after=(core.end_ns - core.start_ns) / 1e9 if is_cut else None,
            rank=core.engine or 0,
            adapter=self._adapters[request.lora],
            drafted=drafted,
            accepted=accepted,
            loaded_tokens=loaded and min(loaded + (core.local_cached_tokens or 0), length - 1),
        )

    @functools.cached_property
    def _adapters(self) -> dict[str | None, int]:
        names = dict.fromkeys([None, *(request.lora for request in self.around)])
        return {name: number for number, name in enumerate(names)}

    def _drafts(self, core: Core) -> tuple[float, float]:
        """The tokens drafted and accepted in each decode step: its own, or else the usual."""
        most = core.server.settings.get("num_speculative_tokens", 0)
        steps = (core.output_tokens or 0) - 1 - (core.accepted_tokens or 0)
        if not most or core.accepted_tokens is None or steps < 1:
            return most, most and self._usually_accepted
        drafted = most if core.drafted_tokens is None else core.drafted_tokens / steps
        return drafted, core.accepted_tokens / steps

    @functools.cached_property
    def _usually_accepted(self) -> float:
        known = [core for core in cores_of(self.around) if core.accepted_tokens is not None]
        accepted = sum(core.accepted_tokens or 0 for core in known)
        return accepted / max(sum((core.output_tokens or 1) - 1 for core in known) - accepted, 1)

    @functools.cached_property
    def _lengths(self) -> list[int]:
        return sorted(e.core.output_tokens or 1 for e in self.recorded if not _was_cut_short(e))

    def _likely_length(self, cut: Recorded) -> int:
        """How long its answer would have been: the median of those that were longer than it got."""
        got = cut.core.output_tokens or 0
        longer = bisect.bisect_right(self._lengths, got)
        middle = (longer + len(self._lengths)) // 2
        likely = self._lengths[middle] if longer < len(self._lengths) else 2 * got + 1
        return min(likely, cut.request.max_tokens or likely)

    def mooncake_lines(self, block_tokens: int) -> Iterator[dict[str, Any]]:
        """Two blocks have the same id if the prompts are equal up to the blocks' ends."""
        wanted, ids = set(self.requests), dict[Segment, int]()
        rows = [each for each in self.recorded if each.request in wanted]
        for each in rows:
            length = each.prompt[-1].end
            ends = [*range(block_tokens, length, block_tokens), length]
            yield {
                "timestamp": round((each.core.start_ns - rows[0].core.start_ns) / 1e6),
                "input_length": length,
                "output_length": each.core.output_tokens or 1,
                "hash_ids": [ids.setdefault(each.head(end)[-1], len(ids)) for end in ends],
            }


def time_before_the_scheduler(recorded: Recorded) -> float:
    """In the API server, or while a KV connector loaded its cache. Neither is replayed."""
    request = recorded.request
    loading = request.verdict.ledger.get("queue_remote_kv", 0.0)
    return (recorded.core.start_ns - request.start_ns) / 1e9 + loading


def _server_seconds(requests: Sequence[Request]) -> tuple[float, float]:
    """The servers' runs in all, each from its first arrival to its last, and the gaps between."""
    times: dict[Server, tuple[int, int]] = {}
    for core in cores_of(requests):
        times[core.server] = times.get(core.server, (core.start_ns,))[0], core.start_ns
    starts, ends = zip(*sorted(times.values()), strict=True)
    gaps = map(operator.sub, starts[1:], itertools.accumulate(ends, max))
    return (sum(ends) - sum(starts)) / 1e9, sum(gap for gap in gaps if gap > 0) / 1e9


def _route(members: Sequence[Recorded], copies: int, routing: str) -> dict[Request, int]:
    """To which copy of its server each request goes."""
    routes: dict[Request, int] = {}
    by_source: dict[int, int] = {}
    counts: dict[Server, list[int]] = defaultdict(lambda: [0] * copies)
    for each in members:
        if each.request not in routes:
            sent = counts[each.core.server]
            copy = sent.index(min(sent))
            if routing == BY_PREFIX and len(each.prompt) > 1:
                holder = by_source.get(each.prompt[-2].source, copy)
                copy = holder if sent[holder] < sent[copy] + _MOST_AHEAD else copy
            routes[each.request] = copy
            sent[copy] += 1
        by_source[each.source] = routes[each.request]
    return routes


def _was_cut_short(recorded: Recorded) -> bool:
    is_natural = recorded.core.finish_status in ("stopped", "length")
    return not is_natural and recorded.request.outcome not in SUCCESSES
