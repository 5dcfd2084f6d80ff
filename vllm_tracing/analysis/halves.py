"""Splits one set of files into before and after, by time or by an attribute."""

import dataclasses
import re

from vllm_tracing.analysis.errors import BadSelection
from vllm_tracing.analysis.model import ALWAYS, Traces
from vllm_tracing.analysis.selection import Condition, able_to_label, in_period, labels_of, where
from vllm_tracing.analysis.table import groups_in
from vllm_tracing.analysis.wording import clock, listed, moment

_VERSION = re.compile(r"v?\d+(\.\d+)*")
Half = tuple[str, Traces]  # With its name.


def halves_at(traces: Traces, time_ns: int) -> list[Half]:
    """By arrival: those in flight at that time are mostly long, and would weigh on one side."""
    is_early = traces.table["start_ns"] < time_ns
    if is_early.all() or not is_early.any():
        side = "after" if is_early.any() else "before"
        raise BadSelection(f"No request arrived {side} {moment(time_ns)}.")
    halves = []
    for word, is_after in (("until", False), ("from", True)):
        part = in_period(traces, (time_ns, ALWAYS[1]), inside=is_after)
        rows = traces.rows.rows((traces.rows["start_ns"] >= time_ns) == is_after)
        halves.append((f"{word} {clock(time_ns)}", dataclasses.replace(part, rows=rows)))
    return halves


def halves_by(traces: Traces, key: str, old: str | None) -> list[Half]:
    traces = able_to_label(traces, key)
    condition = Condition(key, _older_value(traces, key) if old is None else old)
    halves = []
    for each in (condition, condition._replace(negated=True)):
        if not (part := where(traces, [each])).table.size:
            raise BadSelection(f"No request that counts in the figures has {each}.")
        values = groups_in(labels_of(part, part.table, key))
        halves.append((f"{key}={','.join(value or '' for value in values)}", part))
    return halves


def _older_value(traces: Traces, key: str) -> str:
    """That which came first; of two that ran side by side, the lower version."""
    groups = groups_in(labels_of(traces, traces.table, key))
    values, starts = [value or "" for value in groups], traces.table["start_ns"]
    shown = listed([value or "none" for value in values], 8)
    if len(values) < 2:
        raise BadSelection(f"There is nothing to compare: {key} is {shown or 'none'} throughout.")
    if len(values) == 2:
        first, second = groups.values()
        if (starts[first] < starts[second[0]]).mean() > 0.2 and len(first) > 5:
            return values[0]
        if all(map(_VERSION.fullmatch, values)):
            return min(values, key=lambda value: list(map(int, re.findall(r"\d+", value))))
    raise BadSelection(f"{key} has the values {shown}. Say which is before: --by {key}=VALUE.")
