"""One row for each request, in columns. Every figure about requests is computed from these."""

import heapq
import struct
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import nan
from typing import TYPE_CHECKING, Any, Generic, TypeVar, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from vllm_tracing.schema.request_log import FAMILIES, Row, columns_of, row_of

if TYPE_CHECKING:
    from vllm_tracing.analysis.model import Request

Column = NDArray[Any]
T = TypeVar("T")
TURNED_AWAY = ("validation_error", "unauthorized", "overloaded")
# Each column's type: the fields of the log's rows, and what only a reader knows.
_KINDS: dict[str, type] = {
    field.name: bool if field.type is bool else object if str in get_args(field.type) else float
    for field in msgspec.structs.fields(Row)
    if field.name not in FAMILIES
} | {
    "start_ns": np.int64,
    "cores": object,  # Read only for a replay.
    "server": object,
    "engine_server": object,  # Another, if its core ran on another host.
    "weight": float,  # The requests that it stands for: 1, unless a sampled file lacks the log.
    "in_log": bool,
    "in_dump": bool,  # In the log of a dump, which has only the requests without a trace.
    "uncounted": bool,  # A trace that would skew the figures.
    # If the files have its trace. `trace` is its `Request`, unless that was only skimmed.
    "trace": object,
    "id": object,
    "trace_id": object,
    "kept_for": object,
    "culprit_id": object,
    "transferred_tokens": float,
    # If it was split. `server` is then its decode node.
    "prefill_server": object,
    "prefill_time": float,
    "prefill_device_time": float,
}
_TYPE_CODES: dict[type, str] = {float: "d", bool: "B", np.int64: "q"}
_TRACES_AT_ONCE = 1000


class Table(Mapping[str, Column]):
    """Some rows of read-only columns. NaN or None is unknown.

    A column is copied each time that it is asked for, so fetch it once and not in a loop.
    """

    def __init__(self, columns: Mapping[str, Column], rows: Column | None = None) -> None:
        self._columns, self._rows = columns, rows
        self.size = len(next(iter(columns.values()), ()) if rows is None else rows)

    def __getitem__(self, name: str) -> Column:
        column = self._columns[name]
        return column if self._rows is None else column[self._rows]

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def rows(self, chosen: Column | Sequence[int]) -> "Table":
        """By their numbers, or by a mask."""
        given = np.asarray(chosen)
        if given.dtype == bool and given.all():
            return self
        numbers = np.flatnonzero(given) if given.dtype == bool else given.astype(int, copy=False)
        return Table(self._columns, numbers if self._rows is None else self._rows[numbers])

    def with_columns(self, **changed: Any) -> "Table":
        columns = {name: self._columns[name].copy() for name in changed}
        for name, values in changed.items():
            columns[name][slice(None) if self._rows is None else self._rows] = values
        return Table({**self._columns, **columns}, self._rows)

    @property
    def whole(self) -> "Table":
        """With the rows that were not chosen."""
        return Table(self._columns)

    @property
    def served(self) -> "Table":
        """A refusal takes a millisecond, and would flatter the latency."""
        return self.rows(~self["turned_away"])

    def family(self, name: str) -> "Table":
        members = ((key.partition("."), column) for key, column in self._columns.items())
        return Table({key: own for (kind, _, key), own in members if kind == name}, self._rows)

    @property
    def ledger(self) -> "Table":
        """Seconds, by cause."""
        return self.family("ledger")

    @property
    def ttft_ledger(self) -> "Table":
        """The part of those before the first token."""
        return self.family("ttft_ledger")

    def has(self, name: str) -> Column:
        """Which rows have a value in a column of objects."""
        return self[name].astype(bool)

    def in_flight(self, since_ns: int, until_ns: int) -> Column:
        """Which rows were at some moment of that time."""
        return (self["start_ns"] <= until_ns) & (self["end_ns"] >= since_ns)

    def groups(self, name: str) -> dict[Any, Column]:
        """The numbers of the rows that have each value of a column of objects."""
        return groups_in(self[name])


def groups_in(column: Column) -> dict[Any, Column]:
    """In the order in which the values first come."""
    values = column.tolist()
    numbers = {value: number for number, value in enumerate(dict.fromkeys(values))}
    codes = np.fromiter(map(numbers.__getitem__, values), np.int32, len(values))
    members = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
    return dict(zip(numbers, members, strict=False))


class Groups(Generic[T]):
    """What `summarize` makes of the rows with each label, for the `top` labels by `rank`."""

    def __init__(
        self,
        labels: Column,
        top: int,
        rank: Callable[[Column], Any],
        summarize: Callable[[Column], T],
    ) -> None:
        members = groups_in(labels)
        first = heapq.nlargest(top, members, key=lambda label: rank(members[label]))
        self.first: dict[str | None, T] = {label: summarize(members[label]) for label in first}
        self.omitted, self.size = len(members) - len(first), len(members)


def among(column: Column, values: Any) -> Column:
    """Which objects of a column are among these. `np.isin` would have to sort them."""
    return np.fromiter(map(set(values).__contains__, column.tolist()), bool, len(column))


def stacked(*tables: Table) -> dict[str, Column]:
    return {
        name: np.concatenate([t[name] if name in t else _absent(name, t.size) for t in tables])
        for name in sorted(set().union(*tables))
    }


def in_order(columns: dict[str, Column], rows: Column) -> Table:
    """These rows, by their arrival. It empties `columns`, so that their room is used again."""
    order, chosen = rows[np.argsort(columns["start_ns"][rows], kind="stable")], {}
    for name in list(columns):
        column = columns.pop(name)
        chosen[name] = column[order] if column.strides[0] else column[: len(order)]
    return Table(chosen)


def _lacking(name: str) -> Any:
    """The value of a row that came without it."""
    if name in ("start_ns", "duration") or "ledger." in name:
        return 0
    kind = _KINDS.get(name, float)
    return 1 if name == "weight" else nan if kind is float else False if kind is bool else None


def _absent(name: str, size: int) -> Column:
    """A column that no row has. It takes no room."""
    return np.broadcast_to(np.array(_lacking(name), _KINDS.get(name, float)), size)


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

    def amend(self, name: str, objects: list[Any]) -> None:
        """Gives the latest rows these values."""
        self._filled(name)[self.size - len(objects) :] = objects

    def add_traces(self, requests: Sequence["Request"]) -> None:
        for first in range(0, len(requests), _TRACES_AT_ONCE):
            some = requests[first : first + _TRACES_AT_ONCE]
            columns = columns_of(list(map(_row_of, some)))
            for name in ("server", "id", "trace_id", "kept_for", "transferred_tokens"):
                columns[name] = [getattr(each, name) for each in some]
            columns["engine_server"] = [(each.main_core or each).server for each in some]
            columns["culprit_id"] = [each.blame and each.blame.request_id for each in some]
            self.add(len(some), columns | {"trace": some})

    def finish(self) -> dict[str, Column]:
        """In the order in which the rows were added, with the columns that follow from others."""
        columns = {name: self._column(name) for name in sorted({*_KINDS, *self._columns})}
        table, lengths_ns = Table(columns), (columns["duration"] * 1e9).round().astype(np.int64)
        return columns | {
            "end_ns": table["start_ns"] + lengths_ns,
            "turned_away": among(table["outcome"], TURNED_AWAY),
            "has_culprit": table.has("culprit_span_id") | table.has("culprit_tenant"),
        }

    def _packed(self, name: str, values: Sequence[Any]) -> Any:
        if (code := _TYPE_CODES.get(_KINDS.get(name, float))) is None:
            is_shared = not name.endswith(("id", "trace", "cores"))
            return list(map(self._shared.setdefault, values, values) if is_shared else values)
        pack = struct.Struct(f"{len(values)}{code}").pack  # Twice as fast as the array's own.
        try:
            return array(code, pack(*values))
        except struct.error:
            return array(code, [nan if value is None else value for value in values])

    def _filled(self, name: str) -> Any:
        """The column, with the rows that came without it."""
        if name not in self._columns:
            self._columns[name] = self._packed(name, ())
        column = self._columns[name]
        if lacking := self.size - len(column):
            column += self._packed(name, [_lacking(name)]) * lacking
        return column

    def _column(self, name: str) -> Column:
        if name not in self._columns:
            return _absent(name, self.size)
        self._filled(name)
        values, kind = self._columns.pop(name), _KINDS.get(name, float)
        return np.fromiter(values, kind) if kind is object else np.frombuffer(values, kind)


def _row_of(request: "Request") -> Row:
    row = row_of(request, request.cores, request.main_core)
    row.per_token, row.derived = request.per_token, request.is_derived
    if blame := request.blame:  # Any name will do where a file has no span id.
        known = request.culprit.span_id if request.culprit else blame.span_id
        row.culprit_span_id = known or blame.request_id
    return row


def table_of(requests: Sequence["Request"]) -> Table:
    builder = TableBuilder()
    builder.add_traces(requests)
    return Table(builder.finish())
