"""Writes the request log, from which the tools take their figures at any sampling ratio."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import msgspec

from vllm_tracing.daemon.export.otlp.encoding import exportable
from vllm_tracing.daemon.export.otlp.model import Span
from vllm_tracing.daemon.export.spans.values import new_trace, span_of
from vllm_tracing.daemon.journeys.journey import SECOND
from vllm_tracing.daemon.journeys.summary import CoreSummary, Summary
from vllm_tracing.daemon.part import Hub, Part
from vllm_tracing.schema import settings
from vllm_tracing.schema.attributes import name_of
from vllm_tracing.schema.request import Request
from vllm_tracing.schema.request_log import (
    ARRIVAL,
    COPIED_FROM_CORE,
    PREFIX,
    CoreRow,
    LogNote,
    Row,
    columns_of,
    row_of,
)
from vllm_tracing.schema.verdict import Culprit

# Of rows and their cores. This keeps a span far below the size of a batch.
_MOST_ENTRIES = 1000
_TEXTS = {field: name_of(Request, field) for field in ("tenant", "model", "lora", "route")}
_TEXTS["culprit_tenant"] = name_of(Culprit, "tenant")
_copied = attrgetter(*COPIED_FROM_CORE)


class RequestLog(Part):
    """It goes where the timeline goes. The recorder gets the rows that it has no trace of."""

    period = 10 * SECOND

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._file_only = not settings.EXPORT_TIMELINE.get()
        self._has_processor = bool(settings.SPAN_PROCESSOR.get())
        self._rows: list[Row] = []
        self._unrecorded: list[Row] = []
        self._count = self._entries = 0
        self.exporter.before_new_file = self.write_now

    def add(self, summary: Summary, *, exported: bool, recorded: bool) -> None:
        if summary.request is None:
            return  # The host that has its API side logs it.
        is_wanted = not self._file_only or self.exporter.file is not None
        for_recorder = self.recorder.enabled and not recorded
        if is_wanted or for_recorder:
            row = _row(summary.request, summary)
            row.span_id = row.span_id if exported else None
            if self._has_processor:
                self._redact(row)
            self._rows += [row] * is_wanted
            self._unrecorded += [row] * for_recorder
            self._entries += 1 + len(summary.written_cores)
        self._count += 1
        if summary.request.error_type:
            self.due = 0  # The server may not live for long.
        if self._entries >= _MOST_ENTRIES:
            self.write_now()

    def tick(self, now: int) -> None:
        self.write_now()

    def write_now(self) -> None:
        rows, unrecorded = self._rows, self._unrecorded
        self._rows, self._unrecorded, self._entries = [], [], 0
        if rows:
            span = log_span(rows, self._count - len(rows))
            self.exporter.export([span], important=True, file_only=self._file_only)
        if unrecorded:
            self.recorder.add([log_span(unrecorded, None)])

    def _redact(self, row: Row) -> None:
        """A span processor knows these texts by their usual attributes, and may hide them."""
        shown = self.exporter.redact({name: getattr(row, field) for field, name in _TEXTS.items()})
        for field, name in _TEXTS.items():
            setattr(row, field, str(shown.get(name) or "") or None)


def _row(request: Request, summary: Summary) -> Row:
    spans, cores, main = [], [], None
    for core in summary.written_cores:
        spans.append(core.span)
        cores.append(_core_row(core, summary.start))
        if core.span.followed or len(summary.cores) == 1:
            main = core.span
    row = row_of(request, spans, main)
    row.cores, row.per_token = cores, request.tpot
    return row


def _core_row(summary: CoreSummary, origin: int) -> CoreRow:
    def at(time: int) -> float:
        return (time - origin) // 1000 / 1e6 if time > origin else 0.0

    scheduled = first_token = None
    for phase in reversed(summary.phases):
        if phase.name == "prefill":
            scheduled = at(phase.start)
        elif phase.name == "decode":
            first_token = at(phase.start)
    last = summary.milestones[-1]
    return CoreRow(
        at(summary.start),
        scheduled,
        first_token,
        at(summary.end),
        last.prefill_total,
        last.decode_done,
        last.finish_status,
        *_copied(summary.span),
    )


def log_span(rows: Sequence[Row], rows_before: int | None) -> Span:
    """A column is one text, as OTLP's JSON spends 20 bytes on each value in an array."""
    columns = columns_of(rows)
    starts = columns.pop("start_ns")
    start_ns = min(starts)
    end_ns = max([row.start_ns + round(row.duration * 1e9) for row in rows])
    columns[ARRIVAL] = [(start - start_ns) // 1000 for start in starts]
    span = span_of(LogNote(*new_trace(), start_ns, end_ns, len(rows), rows_before))
    for name, column in columns.items():
        is_constant = column.count(column[0]) == len(column)
        if not is_constant or (column[0] is not None and column[0] is not False):
            span.attributes[PREFIX + name] = _text(column[:1] if is_constant else column)
    return span


def _text(column: Sequence[Any]) -> str:
    """To the microsecond."""
    if float in set(map(type, column)):
        column = [value and round(value * 1e6) / 1e6 for value in column]
    try:
        return msgspec.json.encode(column).decode()
    except UnicodeError:  # A client's text can hold half of a surrogate pair.
        return msgspec.json.encode(exportable(msgspec.to_builtins(column))).decode()
