"""A request from its row, where the files have no trace of it or that was only skimmed."""

import dataclasses
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from vllm_tracing.analysis.model import Core, Request, Traces, stretch
from vllm_tracing.analysis.table import Table
from vllm_tracing.schema.request_log import COPIED_FROM_CORE, COPIED_FROM_REQUEST, CoreRow
from vllm_tracing.schema.verdict import Culprit, Verdict

NOT_SAMPLED = "(not sampled)"
_OF_THE_VERDICT = ("cause", "ttft_cause", "unusual", "device_time", "delayed_others")


def requests_of(table: Table) -> list[Request]:
    """One for each row: its trace, or else what the row tells."""
    rebuilt = requests_from(table.rows(~table.has("trace")))
    return [trace or next(rebuilt) for trace in table["trace"].tolist()]


def requests_from(table: Table) -> Iterator[Request]:
    """They have cores only if the log was read for a replay."""
    for row, ledger, early in zip(*map(_rows, (table, table.ledger, table.ttft_ledger))):  # noqa: B905
        request = Request(
            row.get("trace_id", ""), row.get("span_id", ""), "", row["start_ns"], row["end_ns"]
        )
        for name in filter(row.__contains__, COPIED_FROM_REQUEST):
            is_whole = name.endswith(("tokens", "priority", "omitted"))
            setattr(request, name, int(row[name]) if is_whole else row[name])
        request.server, request.id = row["server"], row.get("id", NOT_SAMPLED)
        request.is_derived, request.tpot = row["derived"], row.get("per_token")
        request.images = int(row.get("media", 0)) or None
        verdict = request.verdict = Verdict(**{name: row.get(name) for name in _OF_THE_VERDICT})
        verdict.ledger = {cause: seconds for cause, seconds in ledger.items() if seconds}
        verdict.ttft_ledger = {cause: seconds for cause, seconds in early.items() if seconds}
        if row["has_culprit"]:
            names = (row.get(f"culprit_{name}") for name in ("cause", "span_id", "id", "tenant"))
            verdict.culprit = Culprit(row.get("culprit_time", 0.0), *names)
        request.times = _times(request, row.get("queue"))
        if cores := [_core(each, request) for each in row.get("cores", ())]:
            request.cores = cores
            request.main_core = (request.followed_cores or cores)[-1]
            request.main_core.longest_gap = row.get("longest_gap")
        yield request


def _rows(table: Table) -> Iterator[dict[str, Any]]:
    """Each with the values that it knows."""
    columns = {name: column.tolist() for name, column in table.items()}
    for at in range(table.size):
        yield {n: v for n, each in columns.items() if (v := each[at]) is not None and v == v}


def _times(request: Request, queue: float | None) -> dict[str, float]:
    """A row has no phases, but its ledger and its first token tell where they ended."""
    ledger = request.verdict.ledger
    times = {part: ledger.get(part, 0.0) for part in ("preprocess", "respond")}
    times |= {p: s for p, s in (("queue", queue), ("idle", ledger.get("idle"))) if s is not None}
    in_engine = request.seconds - times["respond"]
    prefilled = min(request.first_token or in_engine, in_engine)
    times["prefill"] = max(prefilled - times["preprocess"] - (queue or 0.0), 0.0)
    return times | {"decode": (in_engine - prefilled) * (request.output_tokens != 1)}


def _core(row: CoreRow, request: Request) -> Core:
    marks = {"queue": row.start, "prefill": row.scheduled, "decode": row.first_token, "": row.end}
    times = [
        (name, request.start_ns + round(s * 1e9)) for name, s in marks.items() if s is not None
    ]
    core = Core("", "", request.span_id, times[0][1], times[-1][1])
    for name in (*COPIED_FROM_CORE, "prompt_tokens", "output_tokens", "finish_status"):
        setattr(core, name, getattr(row, name))
    core.server = request.server
    core.phases = [stretch(start, end, name) for (name, start), (_, end) in pairwise(times)]
    return core


def with_every_request(traces: Traces) -> Traces:
    """For a replay, which needs a request for each row."""
    rows = traces.rows.rows(~traces.rows["uncounted"] | traces.is_beyond_the_ratio)
    requests = requests_of(rows)
    for request, cores in zip(requests, rows["cores"].tolist(), strict=True):
        # A trace that went to a back end lacks its prefixes, which its row has.
        logged = {(each.prompt_tokens, each.engine): each for each in cores or ()}
        for core in request.cores:
            if same := not core.prefix_parts and logged.get((core.prompt_tokens, core.engine)):
                core.prefix_parts, core.prefix_stride = same.prefix_parts, same.prefix_stride
    return dataclasses.replace(traces, rows=rows.with_columns(trace=requests))
