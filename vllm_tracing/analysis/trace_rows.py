"""The rows of ordinary traces, a column at a time, in a third of the time of decoding each.

They are what `row_of` gives for a request that has a verdict and one core.
"""

import re
from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import FieldInfo

from vllm_tracing.analysis.model import Server
from vllm_tracing.analysis.otlp import Span, Value
from vllm_tracing.schema.attributes import Seconds, name_of
from vllm_tracing.schema.core import Core, Milestone
from vllm_tracing.schema.request import MEDIA, Hold, Request
from vllm_tracing.schema.request_log import COPIED_FROM_REQUEST
from vllm_tracing.schema.verdict import Culprit, Verdict


def _fields(kind: type[msgspec.Struct], *same: str, **renamed: str) -> dict[str, FieldInfo]:
    fields = {field.name: field for field in msgspec.structs.fields(kind)}
    return {name: fields[renamed.get(name, name)] for name in (*same, *renamed)}


# The field that each column is read from.
_OF_THE_REQUEST = {
    **_fields(Request, *COPIED_FROM_REQUEST, *MEDIA, "id", "kept_for", per_token="tpot"),
    **_fields(Verdict, "cause", "ttft_cause", "unusual", "device_time", "delayed_others"),
    **_fields(Culprit, culprit_id="request_id", culprit_span_id="span_id"),
    **_fields(Culprit, culprit_tenant="tenant", culprit_cause="cause"),
    **_fields(Hold, held_by="by", held_at="at", held_by_api="seconds"),
}
_OF_THE_CORE = _fields(
    Core,
    *("engine", "longest_gap", "preemptions", "drafted_tokens", "accepted_tokens"),
    *("miss_reason", "missed_tokens", "external_cached_tokens"),
)
_OF_THE_END = _fields(Milestone, "decode_done")
_TIMES = {part: name_of(Request, "times").replace("<part>", part) for part in ("queue", "idle")}
_TIMES["culprit_time"] = name_of(Culprit, "seconds")
_LEDGERS = {f"{n}.": name_of(Verdict, n).partition("<")[0] for n in ("ledger", "ttft_ledger")}
# Converting to this checks the type of every value.
_Checked = msgspec.defstruct(
    "_Checked",
    [
        *((n, list[f.type]) for n, f in (_OF_THE_REQUEST | _OF_THE_CORE | _OF_THE_END).items()),  # type: ignore[name-defined]
        ("times", dict[str, list[Seconds | None]]),
    ],
)
_HAS_LEDGER = re.compile(re.escape(_LEDGERS["ledger."]).encode()).search

Columns = dict[str, list[Any]]


class RawTrace(NamedTuple):
    server: Server
    request: Span
    cores: list[Span]
    phases: list[Span]


def is_ordinary(trace: RawTrace) -> bool:
    """It has a verdict and one core, of which no phase is missing or repeated."""
    core, *others = trace.cores
    filled = sum([span.end_time_unix_nano - span.start_time_unix_nano for span in trace.phases])
    is_filled = filled == core.end_time_unix_nano - core.start_time_unix_nano
    return is_filled and not others and bool(_HAS_LEDGER(memoryview(trace.request.attributes)))


def _column(spans: list[dict[str, Value | None]], name: str, default: Any = None) -> list[Any]:
    return [
        default if v is None else v.double_value or v.int_value or v.string_value or v.bare()
        for v in map(dict.get, spans, repeat(name))
    ]


def _attributes(traces: Sequence[RawTrace]) -> Columns:
    requests = [{p.key: p.value for p in trace.request.pairs()} for trace in traces]
    cores = [{p.key: p.value for p in trace.cores[0].pairs()} for trace in traces]
    ends = [{p.key: p.value for p in trace.cores[0].last_event()} for trace in traces]
    sources = (requests, _OF_THE_REQUEST), (cores, _OF_THE_CORE), (ends, _OF_THE_END)
    columns: dict[str, Any] = {
        name: _column(spans, field.encode_name, field.default)
        for spans, fields in sources
        for name, field in fields.items()
    }
    times = columns["times"] = {name: _column(requests, key) for name, key in _TIMES.items()}
    for key in set().union(*requests):
        for family, prefix in _LEDGERS.items():
            if key.startswith(prefix):
                times[family + key.removeprefix(prefix)] = _column(requests, key, 0.0)
    checked: dict[str, Any] = msgspec.structs.asdict(
        msgspec.convert(columns, _Checked, strict=False)
    )
    return {**checked.pop("times"), **checked}


def rows_of(traces: Sequence[RawTrace]) -> Columns:
    """Raises one of `otlp.MALFORMED` if a value of one of them is not as it should be."""
    columns = _attributes(traces)
    if not all(columns["id"]) or not all(columns["outcome"]) or None in columns["preemptions"]:
        raise ValueError("an attribute is missing")
    trace_ids, span_ids, _, starts, ends = zip(*[t.request.identity() for t in traces], strict=True)
    columns |= {"trace_id": [*trace_ids], "span_id": [*span_ids], "start_ns": [*starts]}
    columns["duration"] = [(end - start) / 1e9 for start, end in zip(starts, ends, strict=True)]
    columns["server"] = columns["engine_server"] = [trace.server for trace in traces]
    columns["transferred_tokens"] = columns.pop("external_cached_tokens")
    media = zip(*map(columns.pop, MEDIA), strict=True)
    columns["media"] = [sum(filter(None, counts)) or None for counts in media]
    holds = zip(*map(columns.pop, ("held_by", "held_at", "held_by_api")), strict=True)
    columns["held_by_api"] = [s if (by, at) == ("api_busy", "gap") else None for by, at, s in holds]
    misses = list(zip(columns.pop("miss_reason"), columns.pop("missed_tokens"), strict=True))
    for reason in {reason for reason, _ in misses if reason}:
        columns[f"missed_tokens.{reason}"] = [n or 0 if r == reason else None for r, n in misses]
    paces = columns["per_token"], columns.pop("decode_done"), columns.pop("idle")
    columns["per_token"] = list(map(_per_token, traces, *paces))
    culprits = columns["culprit_span_id"], columns["culprit_id"]
    columns["culprit_span_id"] = list(map(_culprit_span_id, traces, *culprits))
    return columns


def _per_token(
    trace: RawTrace, tpot: float | None, tokens: int | None, idle: float | None
) -> float | None:
    starts = [span.start_time_unix_nano for span in trace.phases if span.name == "vllm.decode"]
    if tpot is not None or idle or not starts or not tokens or tokens < 2:
        return tpot
    return (trace.cores[0].end_time_unix_nano - min(starts)) / 1e9 / (tokens - 1)


def _culprit_span_id(trace: RawTrace, span_id: str | None, request_id: str | None) -> str | None:
    link = trace.request.first_link() if request_id and not span_id else None
    return link.span_id if link else span_id or request_id
