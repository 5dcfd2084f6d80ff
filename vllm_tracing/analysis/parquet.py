"""The table as a Parquet file. This needs pyarrow, which is an extra."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from vllm_tracing.analysis.table import Column, Table
from vllm_tracing.schema.causes import CAUSES
from vllm_tracing.schema.request_log import Row

_ROWS_IN_A_GROUP = 1 << 17
_NOT_PLAIN = ("start_ns", "ledger", "ttft_ledger", "missed_tokens", "cores")
_OWN = [name for name in Row.__struct_fields__ if name not in _NOT_PLAIN]
_WHOLE = ("tokens", "priority", "omitted", "media", "engine", "preemptions")
_RESOURCE = {"host": "host.name", "service": "service.name", "version": "service.version"}


def parquet_of(table: Table) -> bytes:
    """Every cause has its columns, so that files can be queried together."""
    causes, sink = list(dict.fromkeys([*CAUSES, *table.ledger])), pa.BufferOutputStream()
    schema = _arrow(table.rows([]), causes).schema
    with pq.ParquetWriter(sink, schema, compression="zstd") as writer:
        for first in range(0, table.size, _ROWS_IN_A_GROUP):
            numbers = np.arange(first, min(first + _ROWS_IN_A_GROUP, table.size))
            writer.write_table(_arrow(table.rows(numbers), causes))
    return bytes(sink.getvalue())


def _arrow(table: Table, causes: list[str]) -> pa.Table:
    zeros, servers = np.zeros(table.size), table["server"].tolist()
    texts = {
        "server": [server.name for server in servers],
        **{name: [s.resource.get(key) for s in servers] for name, key in _RESOURCE.items()},
        "request_id": table["id"].tolist(),
        "trace_id": table["trace_id"].tolist(),
    }
    return pa.table(
        {
            "arrival": pa.array(table["start_ns"] // 1000, pa.timestamp("us", "UTC")),
            **{name: pa.array(values, pa.string()) for name, values in texts.items()},
            **{name: _array(name, table[name]) for name in (*_OWN, "weight")},
            **{f"time_{cause}": table.ledger.get(cause, zeros) for cause in causes},
            **{f"ttft_time_{cause}": table.ttft_ledger.get(cause, zeros) for cause in causes},
        }
    )


def _array(name: str, column: Column) -> pa.Array:
    if column.dtype == object:
        return pa.array(column.tolist(), pa.string())
    array = pa.array(column, from_pandas=True)  # NaN becomes null.
    return array.cast(pa.int64(), safe=False) if name.endswith(_WHOLE) else array
