"""One row for each request, in columns. Every figure about requests is computed from these."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from vllm_tracing.schema.request_log import FAMILIES, Row, columns_of, row_of

if TYPE_CHECKING:
    from vllm_tracing.analysis.model import Request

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
# Python's own values take four times the room, so they are packed after so many rows.
_ROWS_IN_A_CHUNK = 1 << 14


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
    def __init__(self) -> None:
        self.size = self._packed = 0
        self._pending: defaultdict[str, list[Any]] = defaultdict(list)
        # Each column in one piece, so that its room can be used again when it is sorted.
        self._columns: dict[str, Any] = {}

    def add(self, size: int, columns: Mapping[str, Sequence[Any]]) -> None:
        """Columns may be missing. One with a single value has that in every row."""
        before = self.size - self._packed
        for name, values in columns.items():
            pending = self._pending[name]
            if len(pending) < before:
                pending += [_absent(name)] * (before - len(pending))
            pending += values if len(values) == size else [values[0]] * size
        self.size += size
        if self.size - self._packed >= _ROWS_IN_A_CHUNK:
            self._pack()

    def add_traces(self, requests: Sequence["Request"], weights: Sequence[float] = (1,)) -> None:
        rows = []
        for request in requests:
            rows.append(row := row_of(request, request.cores, request.main_core))
            row.per_token, row.derived = request.per_token, request.is_derived
            if blame := request.blame:  # Any name will do where a file has no span id.
                known = request.culprit.span_id if request.culprit else blame.span_id
                row.culprit_span_id = known or blame.request_id
        if rows:
            columns = columns_of(rows)
            del columns["cores"]
            servers = [request.server for request in requests]
            columns |= {"server": servers, "trace": requests, "weight": weights}
            columns["engine_server"] = [(each.main_core or each).server for each in requests]
            self.add(len(rows), columns)

    def column(self, name: str) -> Column:
        """The rows so far, in the order in which they were added."""
        self._pack()
        kind = _KINDS.get(name, float)
        if name not in self._columns:
            return np.broadcast_to(np.array(_absent(name), kind), self.size)  # It takes no room.
        self._extend(name, self.size, [])
        if kind is object:
            return np.fromiter(self._columns[name], object, self.size)
        return np.frombuffer(self._columns[name], kind).copy()

    def replace(self, name: str, objects: list[Any]) -> None:
        self._pack()
        self._columns[name] = objects

    def finish(self, order: Column) -> Table:
        """With these of its rows."""
        self._pack()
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

    def _pack(self) -> None:
        for name, values in self._pending.items():
            self._extend(name, self._packed, values)
        self._pending.clear()
        self._packed = self.size

    def _extend(self, name: str, first: int, values: list[Any]) -> None:
        """With these values from the row `first` on."""
        if (kind := _KINDS.get(name, float)) is object:
            objects, shared = self._columns.setdefault(name, []), dict[Any, Any]()
            objects += [None] * (first - len(objects))
            objects += map(shared.setdefault, values, values)  # Rows share most of their texts.
        else:
            packed = self._columns.setdefault(name, bytearray())
            absent: Column = np.array(_absent(name), kind)
            packed += absent.tobytes() * (first - len(packed) // absent.itemsize)
            packed += np.array(values, kind).tobytes()


def _absent(name: str) -> int | None:
    if name == "weight":
        return 1
    return 0 if name in ("start_ns", "duration") or "ledger." in name else None


def table_of(requests: Sequence["Request"]) -> Table:
    builder = TableBuilder()
    builder.add_traces(requests)
    return builder.finish(np.arange(len(requests)))
