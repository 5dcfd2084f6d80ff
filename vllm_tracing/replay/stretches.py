"""Chooses the stretches that stand for a long file: its busiest, and typical ones of the rest."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from vllm_tracing.analysis.model import Core, Request, Server
from vllm_tracing.daemon.causes.step_curve import StepCurve, Work
from vllm_tracing.replay.jobs import can_coast
from vllm_tracing.replay.recording import RecordedEngine
from vllm_tracing.replay.traffic import Engine, Traffic, cores_of, engine_of
from vllm_tracing.schema.slo import Slo

# The CPU seconds that one replay of all stretches should take, and what a request costs of them.
_BUDGET, _PER_REQUEST, _PER_PROMPT_TOKEN = 12.0, 3e-4, 6e-7
_PER_COASTED_TOKEN, _PER_SCHEDULED_TOKEN = 4e-6, 2e-5
# The busiest stretches decide whether an SLO is met, so their strata are the narrowest.
_STRATA = (0.05, 0.15, 0.4, 1.0)
_WITH_MARGINS = 1.7  # The requests that are replayed, for each one that counts.
_FEWEST_REQUESTS, _GENERATIONS, _MOST_IN_FLIGHT, _WAITS = 200, 3, 400, 8
# TPOT alone is met at any load by a server that lets its queue grow, so the wait gets a limit too.
WAIT_WITHOUT_LIMIT = 10.0
_BURST_SECONDS = 20.0


def affordable_requests(traffic: Traffic) -> float:
    cores, coasts = cores_of(traffic.requests), can_coast(traffic.servers[0].settings)
    per_output_token = _PER_COASTED_TOKEN if coasts else _PER_SCHEDULED_TOKEN
    seconds = sum(
        _PER_REQUEST
        + _PER_PROMPT_TOKEN * (core.prompt_tokens or 0)
        + per_output_token * (core.output_tokens or 0)
        for core in cores
    )
    return len(traffic.requests) * _BUDGET / seconds


def choose(
    traffic: Traffic, engines: Mapping[Engine, RecordedEngine], slo: Slo | None
) -> list[Traffic]:
    """The busiest comes first. A short file is its own only stretch."""
    replayed = _WITH_MARGINS * len(_STRATA)
    size = round(
        max(affordable_requests(traffic) / replayed, _fewest_requests(traffic, engines, slo))
    )
    if len(traffic.requests) <= size * replayed:
        return [traffic]
    by_server: dict[Server, list[Request]] = defaultdict(list)
    for request in traffic.requests:
        by_server[request.cores[0].server].append(request)
    rated = []
    for own in by_server.values():
        pressure = _pressure(own, engines)
        for rows in np.array_split(np.arange(len(own)), max(len(own) // size, 1)):
            rated.append((float(pressure[rows].mean()), own[rows[0] : rows[-1] + 1]))
    ranked = [requests for _, requests in sorted(rated, key=lambda pair: -pair[0])]
    edges = sorted({0, 1, *(round(share * len(ranked)) for share in _STRATA)})
    found = []
    for start, stop in itertools.pairwise(edges):
        typical = ranked[(start + stop - 1) // 2]
        weight = round(sum(map(len, ranked[start:stop])) / len(typical))
        found.append(Traffic(typical, traffic.around, traffic.chosen, max(weight, 1)))
    return found


def longest_wait(slo: Slo | None) -> float:
    """For how long a request may queue and still meet it."""
    return min(filter(None, (slo.ttft, slo.duration)), default=WAIT_WITHOUT_LIMIT) if slo else 0.0


def _fewest_requests(
    traffic: Traffic, engines: Mapping[Engine, RecordedEngine], slo: Slo | None
) -> float:
    """At full load, a stretch must outlast several generations of requests, and several waits."""
    cores, engine = cores_of(traffic.requests), next(iter(engines.values()))
    length = fmean((core.prompt_tokens or 0) + (core.output_tokens or 0) for core in cores)
    room = engine.settings["num_gpu_blocks_override"] * engine.settings["block_size"] / length
    in_flight = min(engine.settings["max_num_seqs"], room, _MOST_IN_FLIGHT)
    queued = longest_wait(slo) / (fmean(_work(core, engine.fit.curve) for core in cores) or 1)
    ranks = len({core.engine for core in cores})
    return float(max(_FEWEST_REQUESTS, ranks * _GENERATIONS * in_flight, ranks * _WAITS * queued))


def _pressure(requests: Sequence[Request], engines: Mapping[Engine, RecordedEngine]) -> np.ndarray:
    """For each request, the device's work that arrived in the seconds before it."""
    times = np.array([(request.start_ns - requests[0].start_ns) / 1e9 for request in requests])
    work = [
        sum(_work(core, engines[engine_of(core)].fit.curve) for core in cores_of([request]))
        for request in requests
    ]
    total = np.concatenate([[0.0], np.cumsum(work)])
    pressure: np.ndarray = total[1:] - total[times.searchsorted(times - _BURST_SECONDS)]
    return pressure


def _work(core: Core, curve: StepCurve) -> float:
    """What it would add to steps that are full already."""
    prompt, output = core.prompt_tokens or 0, core.output_tokens or 0
    new = prompt - (core.local_cached_tokens or 0) - (core.external_cached_tokens or 0)
    per_token = curve.seconds(Work(1, 2048, 0, 0, True)) / 2048
    attention, context = new * (prompt - new / 2), output * (prompt + output / 2)
    return (
        per_token * (new + output) + curve.per_attention * attention + curve.per_context * context
    )
