"""Replicas and releases, each made from a stretch of a live server's calm traffic.

A fleet's stretches were recorded one after another, each with arrivals of its own. Here they are
moved to the same time.
"""

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from benchmarks.blame.recording import Recording
from benchmarks.investigation.scenes import STRETCH_SECONDS, played_in
from vllm_tracing.analysis.comparison import compare
from vllm_tracing.analysis.model import Timeline, Traces
from vllm_tracing.analysis.reader import read_traces
from vllm_tracing.analysis.replicas import replicas_of
from vllm_tracing.analysis.table import table_of

_PAIRS, _REPLICAS = 10, 40


def _stretch(traces: Traces, name: str, start: float) -> Traces:
    """As a server of its own, whose time begins at 0."""
    [real], [timeline] = traces.servers, traces.timelines
    server, first = copy.copy(real), int(start) * 10**9
    server.name = name
    inside = range(first, first + STRETCH_SECONDS * 10**9)
    requests = [
        replace(r, server=server, start_ns=r.start_ns - first, end_ns=r.end_ns - first)
        for r in traces.requests
        if r.start_ns in inside
    ]
    seconds = [
        replace(s, start_ns=s.start_ns - first) for s in timeline.seconds if s.start_ns in inside
    ]
    return _together([Traces([], table_of(requests), timelines=[Timeline(server, 0, seconds)])])


def _together(parts: Sequence[Traces]) -> Traces:
    requests = sorted((r for part in parts for r in part.requests), key=lambda r: r.start_ns)
    timelines = [timeline for part in parts for timeline in part.timelines]
    servers = [timeline.server for timeline in timelines]
    return Traces([], table_of(requests), timelines=timelines, servers=servers)


def stretches_in(runs: Iterable[tuple[Recording, Path]]) -> dict[str, list[Traces]]:
    """By kind. A scene with incidents is calm at first."""
    found = defaultdict(list)
    for run, spans in runs:
        traces = read_traces([str(spans)])
        for scene in played_in(run):
            name = f"{run.directory.name} {scene.name}"
            found[scene.name.split()[0]].append(_stretch(traces, name, scene.start))
    return found


def score_fleets(stretches: dict[str, list[Traces]]) -> list[str]:
    equal, missed = [*stretches["equal"], *stretches["incidents"]][: _REPLICAS - 2], []
    print("| Replicas | Named slow | Named busy | The others' step time |\n|--:|---|---|---|")
    for odd in [(), *itertools.product(stretches["slow"], stretches["loaded"])]:
        replicas = replicas_of(_together([*equal, *odd]))
        slow = {r.server.name: f"{r.speed.value:.2f}" for r in replicas if r.is_slow}
        busy = {r.server.name: f"{r.more_load[1]:.2f}" for r in replicas if r.more_load}
        others = [r.speed.value for r in replicas if not r.is_slow]
        print(f"| {len(replicas)} | {slow} | {busy} | {min(others):.2f} to {max(others):.2f} |")
        if [*slow, *busy] != [each.servers[0].name for each in odd] or len(slow) != len(busy):
            missed.append(f"a fleet with {[each.servers[0].name for each in odd]}")
    return missed


def score_pairs(stretches: dict[str, list[Traces]]) -> list[str]:
    """The two sides of a pair are from different servers."""
    equal, missed = stretches["equal"], []
    print("\n| Pairs | Alarms | Step time at equal work |\n|---|--:|---|")
    for kind, afters in (("equal", equal[-_PAIRS:]), ("15% slower", stretches["slower"])):
        pairs = zip(equal[:_PAIRS], afters, strict=True)
        found = [compare([("before", old), ("after", new)]) for old, new in pairs]
        alarms = sum(bool(each.regressions) for each in found)
        ratios = np.array([r.ratio for each in found for r in each.rows if r.key == "step_time"])
        print(f"| {kind} | {alarms} of {_PAIRS} | {ratios.min():.3f} to {ratios.max():.3f} |")
        if alarms != (0 if kind == "equal" else _PAIRS):
            missed.append(f"the {kind} pairs")
    return missed
