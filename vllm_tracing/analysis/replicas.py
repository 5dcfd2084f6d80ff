"""Sets each replica against its peers, to tell one that is slower from one that gets more load."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from vllm_tracing.analysis import noise
from vllm_tracing.analysis.figures import models_of
from vllm_tracing.analysis.model import Hole, Server, Timeline, Traces
from vllm_tracing.analysis.speed import Factor, WorkSeries, factor_of, pooled, work_of
from vllm_tracing.analysis.table import Column, Table

# Peers agree in these settings.
_ALIKE = "model kv_role tensor_parallel_size pipeline_parallel_size data_parallel_size".split()
_SLOWER, _BUSIER, _TYPICAL = 1.12, 1.25, 1.07
_BLOCKS = 30


@dataclass(slots=True, eq=False)
class Replica:
    """Factors are over the median of its peers, and None where they cannot be told."""

    server: Server
    table: Table
    speed: Factor | None = None  # Its steps' time at equal work.
    engine: int | None = None  # Of several, the slowest, whose speed that is.
    requests: Factor | None = None
    tokens: Factor | None = None

    @property
    def is_slow(self) -> bool:
        return _stands_out(self.speed, _SLOWER)

    @property
    def more_load(self) -> tuple[str, float] | None:
        """What it gets more of, and how many times as much."""
        loads = {"requests": self.requests, "tokens": self.tokens}.items()
        return next(((unit, f.value) for unit, f in loads if f and _stands_out(f, _BUSIER)), None)


def _stands_out(factor: Factor | None, least: float) -> bool:
    return factor is not None and factor.value > max(least, 1.02 * factor.margin)


def finding_of(replica: Replica) -> str:
    """Of one that is slow or gets more load."""
    words = []
    if replica.speed and replica.is_slow:
        whose = "its" if replica.engine is None else f"engine {replica.engine}'s"
        words.append(
            f"is slow: {whose} steps take {replica.speed.value:.2f} times as long at equal work"
        )
    if load := replica.more_load:
        words.append(f"gets more load: {load[1]:.1f} times the {load[0]}")
    return f"{replica.server.name} {'. It '.join(words)}."


def replicas_of(traces: Traces) -> list[Replica]:
    """Those that have a peer. The slow come first, then the busy."""
    groups: defaultdict[object, list[Replica]] = defaultdict(list)
    rows = traces.table.groups("server")
    # A prefill node has a timeline, but its requests count to the decode nodes.
    for server in dict.fromkeys([*rows, *(timeline.server for timeline in traces.timelines)]):
        table = traces.table.rows(rows.get(server, np.arange(0)))
        kind = [server.settings.get(name) for name in _ALIKE] if server.settings else None
        groups[str(kind or models_of(table)), server in rows].append(Replica(server, table))
    replicas = []
    for peers in (group for group in groups.values() if len(group) > 1):
        _compare_speeds(peers, traces.timelines)
        if peers[0].table.size:
            _compare_loads(peers, traces.holes)
        replicas += peers
    replicas.sort(key=lambda each: -(each.speed.value if each.speed else 0))
    return sorted(replicas, key=lambda each: (not each.is_slow, not each.more_load))


def _compare_speeds(peers: list[Replica], timelines: list[Timeline]) -> None:
    by_server = {replica.server: replica for replica in peers}
    works = {each: work_of([each]) for each in timelines if each.server in by_server}

    def against(known: WorkSeries) -> dict[Timeline, Factor]:
        found = {each: f for each, work in works.items() if (f := factor_of(work, known))}
        middle = _middle([factor.value for factor in found.values()] or [1])
        return {each: f._replace(value=f.value / middle) for each, f in found.items()}

    # Any one engine shows which are typical. Those together are then the measure for all.
    rough = against(max(works.values(), key=lambda work: work.time.size)) if works else {}
    if len(rough) < 2:
        return
    typical = [works[each] for each, f in rough.items() if 1 / _TYPICAL < f.value < _TYPICAL]
    for timeline, factor in against(pooled(typical)).items():
        replica = by_server[timeline.server]
        if replica.speed is None or factor.value > replica.speed.value:
            is_one_of_several = sum(each.server is timeline.server for each in works) > 1
            replica.speed, replica.engine = factor, timeline.engine if is_one_of_several else None


def _compare_loads(peers: list[Replica], holes: list[Hole]) -> None:
    tables = [replica.table for replica in peers]
    first, last = np.array([table["start_ns"][[0, -1]] for table in tables]).T
    edges = np.linspace(first.min(), last.max() + 1000, _BLOCKS + 1)
    # Only the blocks in which it was up beside another count, as the fleet's load and size vary.
    middles = (edges[:-1] + edges[1:]) / 2
    slack = 3 * (last - first) / [replica.table.size for replica in peers]  # Arrivals have gaps.
    is_up = ((first - slack)[:, None] < middles) & (middles < (last + slack)[:, None])
    for at, replica in enumerate(peers):
        for hole in (each for each in holes if each.server is replica.server):
            # It lacks the requests that ended then, which had arrived a little earlier.
            since = hole.start_ns - 1e9 * np.median(tables[at]["duration"])
            is_up[at] &= (edges[1:] < since) | (edges[:-1] > hole.end_ns)
    for unit in ("requests", "tokens"):
        loads = is_up * np.array(
            [np.histogram(t["start_ns"], edges, weights=_amounts(t, unit))[0] for t in tables]
        )
        others = (loads.sum(axis=0) - loads) / np.maximum(is_up.sum(axis=0) - 1, 1)
        shares, margins, mean = {}, {}, loads.sum(axis=0) / is_up.sum(axis=0).clip(1)
        for at, blocks in enumerate(is_up & (is_up.sum(axis=0) > 1)):
            own, rest = loads[at, blocks], others[at, blocks]
            if own.size >= noise.FEWEST_BLOCKS and own.any() and rest.any():
                shares[at] = own.sum() / mean[blocks].sum()
                margins[at] = noise.of_a_ratio(own, rest)
        for at, share in shares.items():
            setattr(peers[at], unit, Factor(float(share / _middle(shares.values())), margins[at]))


def _middle(values: Collection[float]) -> float:
    """Of two, the lower."""
    return sorted(values)[(len(values) - 1) // 2]


def _amounts(columns: Table, unit: str) -> Column:
    tokens = np.nan_to_num(columns["input_tokens"]) + np.nan_to_num(columns["output_tokens"])
    weights: Column = np.nan_to_num(columns["weight"], nan=1)
    return weights * tokens if unit == "tokens" else weights
