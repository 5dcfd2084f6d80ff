"""The request log: one compact row for every request, whether or not its trace is exported."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import msgspec
from msgspec.structs import astuple

from vllm_tracing.schema import names
from vllm_tracing.schema.attributes import (
    Attributed,
    Count,
    Seconds,
    Spanned,
    Tokens,
    attribute,
    family,
)
from vllm_tracing.schema.core import Core
from vllm_tracing.schema.records import MEDIA
from vllm_tracing.schema.request import Request
from vllm_tracing.schema.verdict import Verdict

PREFIX = "vllm.log."
_NO_VERDICT = Verdict()


class LogNote(Spanned):
    """It reaches from the first arrival to the last end among its rows."""

    span_name = names.REQUEST_LOG_SPAN

    rows: Count = attribute("vllm.log.rows", 0)
    """How many requests it holds."""
    rows_before: Count | None = attribute("vllm.log.rows_before")
    """How many the server had logged until then, so that a hole shows. Absent in a dump, whose log
    holds only the requests that the recorder has no trace of."""


class CoreRow(msgspec.Struct, array_like=True, gc=False):
    """What a replay needs of an `llm_core`. Times are seconds after the request's arrival."""

    start: Seconds
    scheduled: Seconds | None
    first_token: Seconds | None
    end: Seconds
    prompt_tokens: Tokens | None
    output_tokens: Tokens | None
    finish_status: str | None
    # From here on, as in `Core`.
    engine: Count | None
    followed: bool
    preemptions: Count | None
    local_cached_tokens: Tokens | None
    external_cached_tokens: Tokens | None
    drafted_tokens: Tokens | None
    accepted_tokens: Tokens | None
    prefix_parts: str | None
    prefix_stride: Tokens | None


COPIED_FROM_CORE = CoreRow.__struct_fields__[CoreRow.__struct_fields__.index("engine") :]


class Row(Attributed, gc=False):
    """What has no meaning here is as on `llm_request`."""

    start_ns: int
    duration: Seconds = attribute("vllm.log.duration", 0.0)
    """From its arrival to its end."""
    span_id: str | None = attribute("vllm.log.span_id")
    """That of its `llm_request`, if that was exported when it ended."""
    tenant: str | None = attribute("vllm.log.tenant")
    model: str | None = attribute("vllm.log.model")
    operation: str | None = attribute("vllm.log.operation")
    route: str | None = attribute("vllm.log.route")
    lora: str | None = attribute("vllm.log.lora")
    outcome: str | None = attribute("vllm.log.outcome")
    split_role: str | None = attribute("vllm.log.split_role")
    split_id: str | None = attribute("vllm.log.split_id")
    priority: int | None = attribute("vllm.log.priority")
    cores_omitted: Count | None = attribute("vllm.log.cores_omitted")
    max_tokens: Tokens | None = attribute("vllm.log.max_tokens")
    input_tokens: Tokens | None = attribute("vllm.log.input_tokens")
    output_tokens: Tokens | None = attribute("vllm.log.output_tokens")
    cached_tokens: Tokens | None = attribute("vllm.log.cached_tokens")
    first_token: Seconds | None = attribute("vllm.log.first_token")
    first_chunk: Seconds | None = attribute("vllm.log.first_chunk")
    stream_gap: Seconds | None = attribute("vllm.log.stream_gap")
    per_token: Seconds | None = attribute("vllm.log.per_token")
    """TPOT: the mean time for each token after the first."""
    queue: Seconds | None = attribute("vllm.log.queue")
    """Its wait until it was first scheduled."""
    held_by_api: Seconds | None = attribute("vllm.log.held_by_api")
    """The gap in its stream that a busy API server made, which is in no ledger."""
    media: Count | None = attribute("vllm.log.media")
    """Its images, audio clips and videos."""
    engine: Count | None = attribute("vllm.log.engine")
    """That of the core that its phases follow."""
    longest_gap: Seconds | None = attribute("vllm.log.longest_gap")
    preemptions: Count | None = attribute("vllm.log.preemptions")
    drafted_tokens: Tokens | None = attribute("vllm.log.drafted_tokens")
    accepted_tokens: Tokens | None = attribute("vllm.log.accepted_tokens")
    cause: str | None = attribute("vllm.log.cause")
    ttft_cause: str | None = attribute("vllm.log.ttft_cause")
    unusual: bool = attribute("vllm.log.unusual", False)
    derived: bool = attribute("vllm.log.derived", False)
    """`true` if it has no verdict, so that its ledger is at best its phases."""
    partial: bool = attribute("vllm.log.partial", False)
    core_only: bool = attribute("vllm.log.core_only", False)
    device_time: Seconds | None = attribute("vllm.log.device_time")
    delayed_others: Seconds | None = attribute("vllm.log.delayed_others")
    culprit_span_id: str | None = attribute("vllm.log.culprit_span_id")
    culprit_tenant: str | None = attribute("vllm.log.culprit_tenant")
    culprit_cause: str | None = attribute("vllm.log.culprit_cause")
    culprit_time: Seconds | None = attribute("vllm.log.culprit_time")
    ledger: dict[str, Seconds] = family("vllm.log.ledger.<cause>")
    ttft_ledger: dict[str, Seconds] = family("vllm.log.ttft_ledger.<cause>")
    missed_tokens: dict[str, Tokens] = family("vllm.log.missed_tokens.<reason>")
    """The tokens that it computed again, by the reason for its cache miss."""
    cores: list[CoreRow] | None = attribute("vllm.log.cores")
    """For a replay: each engine request's times, lengths and prefix serials."""


# The fields that a row and a request have under the same name.
_FIELDS = Row.__struct_fields__
COPIED_FROM_REQUEST = _FIELDS[_FIELDS.index("tenant") : _FIELDS.index("per_token")]
FAMILIES = ("ledger", "ttft_ledger", "missed_tokens")
ARRIVAL = "arrival"  # Takes the place of `start_ns`: microseconds after the span's start.
_copied, _media = attrgetter(*COPIED_FROM_REQUEST), attrgetter(*MEDIA)


def row_of(request: Request, cores: Sequence[Core], main: Core | None) -> Row:
    """All but what the phases tell. `main` is the core that the request's own times follow."""
    row = Row(request.start_ns, request.seconds, request.span_id, *_copied(request))
    verdict, held = request.verdict or _NO_VERDICT, request.held
    row.queue, row.engine = request.times.get("queue"), main.engine if main else None
    row.held_by_api = held.seconds if held and (held.by, held.at) == ("api_busy", "gap") else None
    row.media = sum(filter(None, _media(request))) or None
    row.cause, row.ttft_cause, row.unusual = verdict.cause, verdict.ttft_cause, verdict.unusual
    row.ledger, row.ttft_ledger = verdict.ledger, verdict.ttft_ledger
    row.device_time, row.delayed_others = verdict.device_time, verdict.delayed_others
    row.derived, row.preemptions = not verdict.ledger, 0
    row.partial, row.core_only = request.partial, request.core_only
    if culprit := verdict.culprit:
        row.culprit_span_id, row.culprit_tenant = culprit.span_id, culprit.tenant
        row.culprit_cause, row.culprit_time = culprit.cause, culprit.seconds
    for core in cores:
        row.preemptions += core.preemptions or 0
        if core.longest_gap and core.longest_gap > (row.longest_gap or 0.0):
            row.longest_gap = core.longest_gap
        if core.drafted_tokens is not None:
            row.drafted_tokens = (row.drafted_tokens or 0) + core.drafted_tokens
        if core.accepted_tokens is not None:
            row.accepted_tokens = (row.accepted_tokens or 0) + core.accepted_tokens
        if reason := core.miss_reason:
            row.missed_tokens[reason] = row.missed_tokens.get(reason, 0) + (core.missed_tokens or 0)
    return row


def columns_of(rows: Sequence[Row]) -> dict[str, Sequence[Any]]:
    """By the fields' names, with one for each member of a family, such as `ledger.own_decode`."""
    by_field = zip(Row.__struct_fields__, zip(*map(astuple, rows), strict=True), strict=False)
    columns: dict[str, Sequence[Any]] = dict(by_field)
    for name in FAMILIES:
        members = columns.pop(name, ())
        absent = None if name == "missed_tokens" else 0
        for key in sorted(set().union(*members)):
            columns[f"{name}.{key}"] = [each.get(key, absent) for each in members]
    return columns
