"""Chooses the stretches that stand for a long file: its busiest, and typical ones of the rest."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from vllm_tracing.analysis.model import Core, Request, Server
from vllm_tracing.daemon.causes.step_curve import StepCurve, Work
from vllm_tracing.replay.jobs import can_coast
from vllm_tracing.replay.recording import RecordedEngine
from vllm_tracing.replay.traffic import Engine, Traffic, cores_of, engine_of

# The CPU seconds that one replay of all stretches should take, and what a request costs of them.
_BUDGET, _PER_REQUEST, _PER_PROMPT_TOKEN = 12.0, 3e-4, 6e-7
_PER_COASTED_TOKEN, _PER_SCHEDULED_TOKEN = 4e-6, 2e-5
# The busiest stretches decide whether an SLO is met, so their strata are the narrowest.
_STRATA = (0.05, 0.15, 0.4, 1.0)
_WITH_MARGINS = 1.7  # The requests that are replayed, for each one that counts.
_FEWEST_REQUESTS, _GENERATIONS, _MOST_IN_FLIGHT = 200, 3, 400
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


def choose(traffic: Traffic, engines: Mapping[Engine, RecordedEngine]) -> list[Traffic]:
    """The busiest comes first. A short file is its own only stretch."""
    replayed = _WITH_MARGINS * len(_STRATA)
    size = round(affordable_requests(traffic) / replayed)
    size = max(size, _FEWEST_REQUESTS, _GENERATIONS * _most_in_flight(traffic, engines))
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


def _most_in_flight(traffic: Traffic, engines: Mapping[Engine, RecordedEngine]) -> int:
    """On one server. A stretch must outlast several such generations of requests."""
    cores, settings = cores_of(traffic.requests), next(iter(engines.values())).settings
    length = sum((core.prompt_tokens or 0) + (core.output_tokens or 0) for core in cores) / len(
        cores
    )
    room = settings["num_gpu_blocks_override"] * settings["block_size"] / length
    ranks = len({core.engine for core in cores})
    return round(min(settings["max_num_seqs"], room, _MOST_IN_FLIGHT) * ranks)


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
