"""The row that compares replicas. It shows them all, whichever one the filter has chosen."""

from dashboards.generator.panel import Panel
from dashboards.generator.promql import (
    MODEL,
    REPLICA,
    SERVICE,
    WHOLE_RANGE,
    name_the_replica,
    select,
)
from vllm_tracing.schema import names


def _increase(metric: names.Metric, *matchers: str) -> str:
    return f"increase({select(metric, *matchers, peers=True)}[{WHOLE_RANGE}])"


def _each(metric: names.Metric, *matchers: str, by: str = REPLICA) -> str:
    return f"sum by ({by}) ({_increase(metric, *matchers)})"


def _slowness() -> str:
    """An engine's time for its steps, over what the median engine takes for the same batches."""
    batch, engine = f"{SERVICE}, {MODEL}, vllm_equal_work_batch", f"{REPLICA}, vllm_engine_index"
    steps, time = f"({_increase(names.EQUAL_WORK_STEPS)} >= 20)", _increase(names.EQUAL_WORK_TIME)
    median = f"quantile by ({batch}) (0.5, {time} / {steps}) and count by ({batch}) {steps} >= 3"
    peers = f"({steps} * on ({batch}) group_left () ({median}))"
    return f"sum by ({engine}) ({time} and {peers}) / sum by ({engine}) {peers}"


def _load() -> str:
    tokens = f"({_each(names.INPUT_TOKENS)} + {_each(names.OUTPUT_TOKENS)} > 0)"
    return f"{tokens} / on ({SERVICE}) group_left () quantile by ({SERVICE}) (0.5, {tokens})"


def _worst(title: str, meaning: str, unit: str, each: str) -> Panel:
    query = f"topk(5, max by (replica) ({name_the_replica(each)}))"
    return Panel(title, f"{meaning} The five highest.", "bars", unit, 6, {"{{replica}}": query})


_MISSED = _each(names.SLO_REQUESTS, 'vllm_slo_missed!=""')
_FIRST_TOKENS = _each(names.TIME_TO_FIRST_TOKEN, by=f"{REPLICA}, le")

REPLICAS = [
    _worst(
        "Slowest at equal work",
        "Step time against the median replica's for the same batches, so load does not move it. "
        "Over 1.15 points to the card or its host. It takes three replicas.",
        "none",
        _slowness(),
    ),
    _worst("Most load", "Tokens served, against the median replica's.", "none", _load()),
    _worst(
        "Latest first token",
        "Each replica's p95.",
        "s",
        f"histogram_quantile(0.95, {_FIRST_TOKENS}) > 0",
    ),
    _worst(
        "Most misses",
        "The share of a replica's requests that missed `TRACE_VLLM_SLO`.",
        "percentunit",
        f"{_MISSED} / ({_each(names.SLO_REQUESTS)} > 0)",
    ),
]
