"""The figures of one row of the table, from the file or from a replay, by the same definitions."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from vllm_tracing.analysis.figures import (
    Percentiles,
    figures_of,
    percentiles,
    percentiles_of_counts,
)
from vllm_tracing.analysis.model import Core, Request, Timeline
from vllm_tracing.analysis.table import table_of
from vllm_tracing.replay.jobs import Arrival, Served
from vllm_tracing.replay.prompts import Recorded

_MEASURES = ("duration", "first_token", "per_token", "token_gap", "longest_gap", "queue")


class Outcome(NamedTuple):
    latency: dict[str, Percentiles]  # Of the requests that succeeded in the file.
    tokens_a_second: float  # Output tokens, from the first arrival to the last end.
    preemptions: int


class Replayed(NamedTuple):
    recorded: Recorded
    arrival: Arrival
    served: Served


def measured(requests: Sequence[Request], timelines: Sequence[Timeline]) -> Outcome:
    latency = figures_of(
        table_of([r for r in requests if r.outcome == "success"]), timelines
    ).latency
    cores = [core for request in requests for core in request.cores]
    seconds = (max(core.end_ns for core in cores) - min(core.start_ns for core in cores)) / 1e9
    return Outcome(
        latency={name: latency[name] for name in _MEASURES if name in latency},
        tokens_a_second=sum(core.output_tokens or 0 for core in cores) / (seconds or 1),
        preemptions=sum(core.preemptions or 0 for core in cores),
    )


def predicted(replayed: Sequence[Replayed], token_gaps: Counter[float]) -> Outcome:
    families: defaultdict[Request, list[Replayed]] = defaultdict(list)
    for each in replayed:
        if each.recorded.request.outcome == "success":
            families[each.recorded.request].append(each)
    rows = [_latency_of(request, members) for request, members in families.items()]
    latency = {name: percentiles([row.get(name) for row in rows]) for name in _MEASURES}
    latency["token_gap"] = percentiles_of_counts(token_gaps)
    start = min(each.arrival.time for each in replayed)
    end = max(s.end or a.time + (a.hang_up_after or 0) for _, a, s in replayed)
    return Outcome(
        latency={name: figures for name, figures in latency.items() if figures},
        tokens_a_second=sum(each.served.output_tokens for each in replayed) / (end - start or 1),
        preemptions=sum(each.served.preemptions for each in replayed),
    )


def _latency_of(request: Request, members: list[Replayed]) -> dict[str, float | None]:
    """The API server is not replayed, so each request keeps the time that it spent there."""
    cores = [each.recorded.core for each in members]
    _, arrival, slowest = max(members, key=lambda each: each.served.end or 0)
    start = members[0].arrival.time - (cores[0].start_ns - request.start_ns) / 1e9
    end, first = slowest.end or 0, min(each.served.first_token or 0 for each in members)
    respond = (request.end_ns - max(core.end_ns for core in cores)) / 1e9
    in_the_core = (min(map(_first_token_ns, cores)) - request.start_ns) / 1e9
    delivery = max(request.first_token - in_the_core, 0) if request.first_token else 0
    later_tokens = slowest.output_tokens - 1
    return {
        "duration": end - start + max(respond, 0),
        "first_token": first - start + delivery,
        "per_token": (end - (slowest.first_token or 0)) / later_tokens if later_tokens else None,
        "longest_gap": max(each.served.longest_gap for each in members) or None,
        "queue": (slowest.scheduled or 0) - arrival.time,
    }


def _first_token_ns(core: Core) -> int:
    return next((phase.start_ns for phase in core.phases if phase.name == "decode"), core.end_ns)
