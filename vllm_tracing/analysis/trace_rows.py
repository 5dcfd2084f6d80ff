"""The rows of ordinary traces, a column at a time, in a third of the time of decoding each.

They are what `row_of` gives for a request that has a verdict and one core.
"""

from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import FieldInfo

from vllm_tracing.analysis.model import Server
from vllm_tracing.analysis.otlp import Json, Span
from vllm_tracing.schema.attributes import Seconds, name_of, names_in
from vllm_tracing.schema.core import Core, Milestone
from vllm_tracing.schema.engine import CrashMark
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
_TIMES = {part: name_of(Request, "times").replace("<part>", part) for part in ("queue", "idle")}
_TIMES["culprit_time"] = name_of(Culprit, "seconds")
_LEDGERS = {f"{n}.": name_of(Verdict, n).partition("<")[0] for n in ("ledger", "ttft_ledger")}
# Converting to this checks the type of every value.
_Checked = msgspec.defstruct(
    "_Checked",
    [
        *((n, list[f.type]) for n, f in (_OF_THE_REQUEST | _OF_THE_CORE).items()),  # type: ignore[name-defined]
        ("times", dict[str, list[Seconds | None]]),
    ],
)
_CAUSE, _DECODE_DONE = name_of(Verdict, "cause"), name_of(Milestone, "decode_done")
# A summary needs more than the row of a trace that has one of these.
NOT_ORDINARY = frozenset(
    [*names_in(CrashMark), *(name_of(Request, n) for n in ("split_role", "partial", "core_only"))]
)

Columns = dict[str, list[Any]]


class RawTrace(NamedTuple):
    server: Server
    request: Span
    cores: list[Span]
    phases: list[Span]


def attributes_if_ordinary(trace: RawTrace) -> Json | None:
    """If it has a verdict and one core, of which no phase is missing or repeated."""
    core, *others = trace.cores
    filled = sum([span.end_time_unix_nano - span.start_time_unix_nano for span in trace.phases])
    if others or filled != core.end_time_unix_nano - core.start_time_unix_nano:
        return None
    found = trace.request.bare_attributes()
    return found if _CAUSE in found and found.keys().isdisjoint(NOT_ORDINARY) else None


def _column(spans: Sequence[Json], name: str, default: Any = None) -> list[Any]:
    return list(map(dict.get, spans, repeat(name), repeat(default)))


def _checked_columns(requests: Sequence[Json], cores: Sequence[Json]) -> Columns:
    columns: dict[str, Any] = {
        name: _column(spans, field.encode_name, field.default)
        for spans, fields in ((requests, _OF_THE_REQUEST), (cores, _OF_THE_CORE))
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


def rows_of(traces: Sequence[RawTrace], attributes: Sequence[Json]) -> Columns:
    """Raises one of `otlp.MALFORMED` if a value of one of them is not as it should be."""
    columns = _checked_columns(attributes, [trace.cores[0].bare_attributes() for trace in traces])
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
    columns["per_token"] = list(map(_per_token, traces, columns["per_token"], columns.pop("idle")))
    culprits = columns["culprit_span_id"], columns["culprit_id"]
    columns["culprit_span_id"] = list(map(_culprit_span_id, traces, *culprits))
    return columns


def _per_token(trace: RawTrace, tpot: float | None, idle: float | None) -> float | None:
    """As `Request.per_token`."""
    if tpot is not None or idle:
        return tpot
    starts = [span.start_time_unix_nano for span in trace.phases if span.name == "vllm.decode"]
    if not starts or (tokens := int(trace.cores[0].last_event().get(_DECODE_DONE) or 0)) < 2:
        return None
    return (trace.cores[0].end_time_unix_nano - min(starts)) / 1e9 / (tokens - 1)


def _culprit_span_id(trace: RawTrace, span_id: str | None, request_id: str | None) -> str | None:
    link = trace.request.first_link() if request_id and not span_id else None
    return link.span_id if link else span_id or request_id
