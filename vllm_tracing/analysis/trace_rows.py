"""The rows of ordinary traces, a column at a time, in a third of the time of decoding each.

They are what `row_of` gives for a request that has a verdict and one core.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import FieldInfo, asdict, fields

from vllm_tracing.analysis.model import Server
from vllm_tracing.analysis.otlp import Span, decode_pairs
from vllm_tracing.schema import names
from vllm_tracing.schema.attributes import Seconds, name_of
from vllm_tracing.schema.core import Core, Milestone
from vllm_tracing.schema.records import MEDIA
from vllm_tracing.schema.request import Hold, Request
from vllm_tracing.schema.request_log import COPIED_FROM_REQUEST
from vllm_tracing.schema.verdict import Culprit, Verdict

Columns = dict[str, list[Any]]


def _fields(kind: type[msgspec.Struct], *same: str, **renamed: str) -> dict[str, FieldInfo]:
    by_name = {field.name: field for field in fields(kind)}
    return {name: by_name[renamed.get(name, name)] for name in (*same, *renamed)}


# The field that each column is read from.
_OF_THE_REQUEST = {
    **_fields(Request, *COPIED_FROM_REQUEST, "id", "kept_for", "partial", "core_only"),
    **_fields(Request, per_token="tpot"),
    **_fields(Verdict, "cause", "ttft_cause", "unusual", "device_time", "delayed_others"),
    **_fields(Culprit, culprit_id="request_id", culprit_span_id="span_id"),
    **_fields(Culprit, culprit_tenant="tenant", culprit_cause="cause"),
}
_OF_THE_CORE = _fields(
    Core,
    *("engine", "longest_gap", "preemptions", "drafted_tokens", "accepted_tokens"),
    *("miss_reason", "missed_tokens"),
    transferred_tokens="external_cached_tokens",
)
_TIMES = {part: name_of(Request, "times").replace("<part>", part) for part in ("queue", "idle")}
_TIMES["culprit_time"] = name_of(Culprit, "seconds")
_LEDGERS = {name_of(Verdict, n).partition(".<")[0]: n for n in ("ledger", "ttft_ledger")}
# Converting to this checks the type of every value.
_Checked = msgspec.defstruct(
    "_Checked",
    [
        *((n, list[f.type]) for n, f in (_OF_THE_REQUEST | _OF_THE_CORE).items()),  # type: ignore[name-defined]
        ("times", dict[str, list[Seconds | None]]),
    ],
)
# A trace that has one of these is left to `row_of`.
_RARE = [name_of(Hold, "by"), *(name_of(Request, name) for name in MEDIA)]


class RawTrace(NamedTuple):
    spans: Sequence[Span]  # A request, and each of its cores before that core's phases.
    server: Server


def _attributes(spans: Sequence[Span], wanted: Mapping[str, FieldInfo]) -> Columns:
    """A column for each, by the attribute's name. An array counts as unknown."""
    columns = {field.encode_name: [field.default] * len(spans) for field in wanted.values()}
    found = defaultdict(lambda: [None] * len(spans), columns)
    for row, span in enumerate(spans):
        for pair in decode_pairs(span.attributes) or ():
            if (own := pair.value) is not None:
                value = own.double_value or own.string_value or own.bool_value or own.int_value
                found[pair.key][row] = own.double_value if value is None else value
    return found


def rows_of(traces: Sequence[RawTrace]) -> Columns:
    """Of those that are ordinary. Raises one of `MALFORMED` if a value is not as it should be."""
    requests = _attributes([trace.spans[0] for trace in traces], _OF_THE_REQUEST)
    cores = _attributes([trace.spans[1] for trace in traces], _OF_THE_CORE)
    given: dict[str, Any] = {n: requests[f.encode_name] for n, f in _OF_THE_REQUEST.items()}
    given |= {name: cores[field.encode_name] for name, field in _OF_THE_CORE.items()}
    given["times"] = {name: requests[key] for name, key in _TIMES.items()}
    for key, values in requests.items():
        family, _, cause = key.rpartition(".")
        if family in _LEDGERS:
            given["times"][f"{_LEDGERS[family]}.{cause}"] = [value or 0.0 for value in values]
    columns = asdict(msgspec.convert(given, _Checked, strict=False))
    columns |= columns.pop("times")

    trace_ids, span_ids, _, starts, ends = zip(*[t.spans[0].identity() for t in traces])  # noqa: B905
    columns |= {"trace_id": trace_ids, "span_id": span_ids, "start_ns": starts}
    columns["duration"] = [(end - start) / 1e9 for start, end in zip(starts, ends, strict=True)]
    columns["server"] = columns["engine_server"] = [trace.server for trace in traces]
    misses = list(zip(columns.pop("miss_reason"), columns.pop("missed_tokens"), strict=True))
    for reason in {reason for reason, _ in misses if reason}:
        columns[f"missed_tokens.{reason}"] = [n or 0 if r == reason else None for r, n in misses]
    columns["per_token"] = list(map(_per_token, traces, columns["per_token"], columns.pop("idle")))
    culprits = columns["culprit_span_id"], columns["culprit_id"]
    columns["culprit_span_id"] = list(map(_culprit_span_id, traces, *culprits))

    rare = map(any, zip(*(requests[key] for key in _RARE), strict=True))
    facts = (columns[name] for name in ("outcome", "split_role", "id", "cause", "preemptions"))
    if all(is_ordinary := list(map(_is_ordinary, traces, rare, *facts))):
        return columns
    return {name: list(compress(values, is_ordinary)) for name, values in columns.items()}


def needs_its_trace(outcome: str | None, split_role: str | None) -> bool:
    """A summary needs more than the row of a crash's suspect, or of half of a request."""
    return outcome == "engine_error" or split_role is not None


def _is_ordinary(trace: RawTrace, is_rare: bool, outcome: str, role: str, *needed: Any) -> bool:
    cores = [span.name for span in trace.spans].count(names.CORE_SPAN)
    is_lacking = not outcome or None in needed
    return cores == 1 and not (is_rare or is_lacking or needs_its_trace(outcome, role))


def _per_token(trace: RawTrace, tpot: float | None, idle: float | None) -> float | None:
    """As `Request.per_token`."""
    if tpot is not None or idle:
        return tpot
    _, core, *phases = trace.spans
    starts = [span.start_time_unix_nano for span in phases if span.name == "vllm.decode"]
    tokens = int(core.last_event().get(name_of(Milestone, "decode_done")) or 0) if starts else 0
    return (core.end_time_unix_nano - min(starts)) / 1e9 / (tokens - 1) if tokens > 1 else None


def _culprit_span_id(trace: RawTrace, span_id: str | None, request_id: str | None) -> str | None:
    link = trace.spans[0].first_link() if request_id and not span_id else None
    return link.span_id if link else span_id or request_id
