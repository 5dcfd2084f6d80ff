"""How a panel is declared, and the kinds that recur."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from dashboards.generator.promql import WHOLE_RANGE, quantile, ratio, total
from vllm_tracing.schema import names


class Panel(NamedTuple):
    title: str
    help: str
    # A "number" and "bars" cover the whole time range; the others are drawn over time.
    look: Literal["number", "bars", "lines", "stack", "latency"]
    unit: str
    width: int  # of 24
    queries: dict[str, str]  # legend -> PromQL
    red_from: float | None = None


def glossary(meanings: Mapping[str, str]) -> str:
    return "\n".join(f"- `{name}`: {text}" for name, text in meanings.items())


def number(
    title: str, meaning: str, query: str, *, unit: str, width: int, red_from: float | None = None
) -> Panel:
    return Panel(title, meaning, "number", unit, width, {title: query}, red_from)


def p95(title: str, metric: names.Metric, *, red_from: float) -> Panel:
    query = quantile(0.95, metric, window=WHOLE_RANGE)
    return number(title, metric.meaning, query, unit="s", width=3, red_from=red_from)


def outcome_share(title: str, *outcomes: str, red_from: float) -> Panel:
    meaning = glossary({outcome: names.OUTCOMES[outcome] for outcome in outcomes})
    part = total(names.REQUESTS, f'vllm_outcome=~"{"|".join(outcomes)}"')
    query = ratio(part, total(names.REQUESTS))
    return number(title, meaning, query, unit="percentunit", width=3, red_from=red_from)


def latency(title: str, meaning: str, metric: names.Metric, *matchers: str) -> Panel:
    queries = {f"p{rank}": quantile(rank / 100, metric, *matchers) for rank in (50, 95, 99)}
    return Panel(title, f"{meaning} Each dot leads to a trace.", "latency", "s", 8, queries)


def wire_and_engine(title: str, *, wire: names.Metric, engine: names.Metric) -> Panel:
    queries = {
        f"{side} p{rank}": quantile(rank / 100, metric)
        for side, metric in (("wire", wire), ("engine", engine))
        for rank in (50, 95, 99)
    }
    meaning = (
        f"{glossary({'wire': wire.meaning, 'engine': engine.meaning})}\n\nOnly streams are on the "
        'wire. If it is the slower, see "Streams held". Each dot leads to a trace.'
    )
    return Panel(title, meaning, "latency", "s", 8, queries)
