"""One row for each request, in columns. Every figure about requests is computed from these."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from math import nan
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from vllm_tracing.schema.request_log import FAMILIES, Row, columns_of, row_of

if TYPE_CHECKING:
    from vllm_tracing.analysis.model import Request, Server

Column = NDArray[Any]
TURNED_AWAY = ("validation_error", "unauthorized", "overloaded")
# Each column's type: the row's own fields, and what only a reader knows.
_KINDS: dict[str, type] = {
    field.name: bool if field.type is bool else object if str in get_args(field.type) else float
    for field in msgspec.structs.fields(Row)
    if field.name not in (*FAMILIES, "cores")
} | {"start_ns": np.int64, "weight": float, "prefill_time": float}
_KINDS["prefill_device_time"] = float
_KINDS |= dict.fromkeys(("server", "engine_server", "prefill_server", "trace"), object)
_TYPE_CODES: dict[type, str] = {float: "d", bool: "B", np.int64: "q"}
_TRACES_AT_ONCE = 1000


class _Chosen(Mapping[str, Column]):
    """Some rows of each column. None is copied until it is asked for."""

    def __init__(self, whole: Mapping[str, Column], rows: Column) -> None:
        self._whole: Mapping[str, Column] = whole._whole if isinstance(whole, _Chosen) else whole
        self._rows: Column = whole._rows[rows] if isinstance(whole, _Chosen) else rows

    def __getitem__(self, name: str) -> Column:
        column: Column = self._whole[name][self._rows]
        return column

    def __contains__(self, name: object) -> bool:
        return name in self._whole

    def __iter__(self) -> Iterator[str]:
        return iter(self._whole)

    def __len__(self) -> int:
        return len(self._whole)


class Table(NamedTuple):
    """NaN or None is unknown. The columns are read-only.

    They are the fields of the log's `Row`, and: `end_ns`, `turned_away`, `has_culprit`, `server`,
    `engine_server` (another, if its core ran on another host), `prefill_server`, `prefill_time` and
    `prefill_device_time` (if it was split; `server` is then its decode node), `trace` (its
    `Request`, if the files hold that) and `weight` (the requests that it stands for: 1, unless a
    sampled file lacks the log).
    """

    columns: Mapping[str, Column]
    ledger: Mapping[str, Column]  # Seconds, by cause.
    ttft_ledger: Mapping[str, Column]  # The part of those before the first token.
    missed_tokens: Mapping[str, Column]  # By the reason for a cache miss; NaN without such a miss.

    @property
    def size(self) -> int:
        return len(self.columns["derived"])

    def rows(self, chosen: Column | Sequence[int]) -> "Table":
        """By their numbers, or by a mask. Fetch a column of the result once, not in a loop."""
        given = np.asarray(chosen)
        numbers = np.flatnonzero(given) if given.dtype == bool else given.astype(int, copy=False)
        return Table(*(_Chosen(part, numbers) for part in self))

    def groups(self, name: str) -> dict[Any, Column]:
        """The numbers of the rows that have each value of a column of objects."""
        return groups_in(self.columns[name])


def groups_in(column: Column) -> dict[Any, Column]:
    """In the order in which the values first come."""
    values = column.tolist()
    numbers = {value: number for number, value in enumerate(dict.fromkeys(values))}
    codes = np.fromiter(map(numbers.__getitem__, values), np.int32, len(values))
    members = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
    return dict(zip(numbers, members, strict=False))


def among(column: Column, values: Any) -> Column:
    """Which objects of a column are among these. `np.isin` would have to sort them."""
    return np.fromiter(map(set(values).__contains__, column.tolist()), bool, len(column))


class TableBuilder:
    """Numbers are packed at once, as Python's own values take four times the room."""

    def __init__(self) -> None:
        self.size = 0
        # Each column in one piece, so that its room can be used again when it is sorted.
        self._columns: dict[str, Any] = {}
        self._shared: dict[str | None, str | None] = {}  # Rows share most of their texts.

    def add(self, size: int, columns: Mapping[str, Sequence[Any]]) -> None:
        """Columns may be missing. One with a single value has that in every row."""
        # All are packed first, so that a value that does not fit leaves no half of a row.
        parts = {name: self._packed(name, values) for name, values in columns.items()}
        for name, part in parts.items():
            self._filled(name).extend(part if len(part) == size else part * size)
        self.size += size

    def _packed(self, name: str, values: Sequence[Any]) -> Any:
        if (code := _TYPE_CODES.get(_KINDS.get(name, float))) is None:
            is_text = name != "trace" and not name.endswith("_id")
            return list(map(self._shared.setdefault, values, values) if is_text else values)
        try:
            return array(code, values)
        except TypeError:
            return array(code, [nan if value is None else value for value in values])

    def add_traces(self, requests: Sequence["Request"], weights: Mapping["Server", float]) -> None:
        for first in range(0, len(requests), _TRACES_AT_ONCE):
            some = requests[first : first + _TRACES_AT_ONCE]
            columns = columns_of(list(map(_row_of, some)))
            del columns["cores"]
            columns["trace"], columns["server"] = some, [each.server for each in some]
            columns["weight"] = [weights.get(each.server, 1) for each in some]
            columns["engine_server"] = [(each.main_core or each).server for each in some]
            self.add(len(some), columns)

    def column(self, name: str) -> Column:
        """The rows so far, in the order in which they were added."""
        kind = _KINDS.get(name, float)
        if name not in self._columns:
            return np.broadcast_to(np.array(_absent(name), kind), self.size)  # It takes no room.
        if kind is object:
            return np.fromiter(self._filled(name), object, self.size)
        return np.frombuffer(self._filled(name), kind).copy()

    def replace(self, name: str, objects: list[Any]) -> None:
        self._columns[name] = objects

    def finish(self, order: Column) -> Table:
        """With these of its rows."""
        parts: dict[str, dict[str, Column]] = {name: {} for name in ("", *FAMILIES)}
        for name in sorted(_KINDS.keys() | self._columns.keys()):
            family, _, key = name.partition(".") if "." in name else ("", "", name)
            column = self.column(name)
            parts[family][key] = (
                column[order] if self._columns.pop(name, 0) else column[: len(order)]
            )
        own = parts[""]
        own["end_ns"] = own["start_ns"] + (own["duration"] * 1e9).round().astype(np.int64)
        own["turned_away"] = among(own["outcome"], TURNED_AWAY)
        is_nameless = among(own["culprit_span_id"], [None]) & among(own["culprit_tenant"], [None])
        own["has_culprit"] = ~is_nameless
        return Table(*parts.values())

    def _filled(self, name: str) -> Any:
        """The column, with the rows that came without it."""
        code = _TYPE_CODES.get(_KINDS.get(name, float))
        if name not in self._columns:
            self._columns[name] = array(code) if code else []
        column = self._columns[name]
        if lacking := self.size - len(column):
            column += (array(code, [_absent(name)]) if code else [None]) * lacking
        return column


def _absent(name: str) -> Any:
    if name == "weight":
        return 1
    if name in ("start_ns", "duration") or "ledger." in name:
        return 0
    kind = _KINDS.get(name, float)
    return nan if kind is float else False if kind is bool else None


def _row_of(request: "Request") -> Row:
    row = row_of(request, request.cores, request.main_core)
    row.per_token, row.derived = request.per_token, request.is_derived
    if blame := request.blame:  # Any name will do where a file has no span id.
        known = request.culprit.span_id if request.culprit else blame.span_id
        row.culprit_span_id = known or blame.request_id
    return row


def table_of(requests: Sequence["Request"]) -> Table:
    builder = TableBuilder()
    builder.add_traces(requests, weights={})
    return builder.finish(np.arange(len(requests)))
