"""Whom a set of requests names as its culprits."""

from itertools import chain

import numpy as np
from msgspec import Struct

from vllm_tracing.analysis.figures import total
from vllm_tracing.analysis.model import Traces
from vllm_tracing.analysis.table import Column, Groups, Table, among
from vllm_tracing.schema.causes import ROUTINE

NOTABLE_SECONDS = 1.0
LEAST_OWED = 0.05  # Of the time lost in a period. Culprits who owe less did not cause it.


class Offender(Struct):
    """A request that others name, or a tenant (with no `id`) whose requests did so together."""

    id: str | None
    tenant: str | None
    cause: str | None  # The one under which it cost them most.
    victims: int
    seconds: float  # Its own share of what those victims lost.
    beyond_routine: float
    # These are known if its own trace is in the files.
    trace_id: str | None = None
    span_id: str | None = None
    delayed_others: float | None = None  # Also those that it cost too little to be named.

    @property
    def is_notable(self) -> bool:
        return self.cause not in ROUTINE or self.beyond_routine >= NOTABLE_SECONDS


def name_culprits(table: Table) -> Table:
    """A victim's row may have only the span id. The culprit's, or another victim's, has more."""
    is_victim = table.has("culprit_span_id")
    victims = table.rows(is_victim)
    span_ids = victims["culprit_span_id"].tolist()
    culprits, columns = table.rows(among(table["span_id"], span_ids)), {}
    for name in ("id", "tenant"):
        told = victims[f"culprit_{name}"].tolist()
        pairs = chain(zip(span_ids, told), zip(culprits["span_id"], culprits[name]))  # noqa: B905
        known = {span_id: value for span_id, value in pairs if value}
        column = columns[f"culprit_{name}"] = table[f"culprit_{name}"].copy()
        column[is_victim] = [own or known.get(key) for own, key in zip(told, span_ids, strict=True)]
    return table.with_columns(**columns)


def culprit_ids(victims: Table) -> dict[str, str]:
    """By their span ids, which stand in where the files tell no id."""
    pairs = zip(victims["culprit_span_id"], victims["culprit_id"], strict=True)
    return {span_id: name or f"span {span_id}" for span_id, name in pairs if span_id}


def beyond_routine(victims: Table) -> Column:
    """What its culprit cost each, if that was unusual or much of its time."""
    owed = np.nan_to_num(victims["culprit_time"])
    return np.where(victims["unusual"] | (owed >= victims["duration"] / 3), owed, 0.0)


def culprits_of(traces: Traces, top: int) -> list[Offender]:
    """By each one's own share of what these requests lost."""
    rows = traces.rows
    victims = rows.rows(rows["has_culprit"] & (~rows["uncounted"] | traces.is_beyond_the_ratio))
    span_ids, owed = victims["culprit_span_id"], np.nan_to_num(victims["culprit_time"])
    keys = np.where(span_ids.astype(bool), span_ids, victims["culprit_tenant"])
    worst = Groups(keys, top, lambda own: owed[own].sum(), victims.rows).first
    traced = rows.whole.rows(among(rows.whole["span_id"], worst) & rows.whole.has("id"))
    return [_offender(own, traced.rows(traced["span_id"] == key)) for key, own in worst.items()]


def _offender(victims: Table, own: Table) -> Offender:
    span_id, tenant = victims["culprit_span_id"][0], victims["culprit_tenant"][0]
    seconds, causes = np.nan_to_num(victims["culprit_time"]), victims["culprit_cause"]
    cause = max(dict.fromkeys(causes), key=lambda each: seconds[causes == each].sum())
    owed = float(seconds.sum()), float(beyond_routine(victims).sum())
    found = Offender(culprit_ids(victims).get(span_id), tenant, cause, victims.size, *owed)
    if own.size:
        found.trace_id, found.span_id = own["trace_id"][0], span_id
        found.delayed_others = total(own["delayed_others"][:1])
    return found
