"""The notes that vLLM's processes take, and the export process reads.

Times are `time.monotonic_ns()`, which all processes of one host share. None means unknown.
An end record holds its start record, so that it stands on its own.
"""

from typing import Any

from vllm_tracing.schema.endings import Ending
from vllm_tracing.schema.records.api import *
from vllm_tracing.schema.records.core import *
from vllm_tracing.schema.records.engine import *
from vllm_tracing.schema.records.keys import *
from vllm_tracing.schema.records.process import *

Record = ApiRecord | CoreRecord | EngineRecord | ProcessRecord
_TYPES: dict[str, Any] = {kind._field_defaults["kind"]: kind for kind in Record.__args__}
_STARTS: dict[Any, Any] = {CallEnd: CallStart, ApiEnd: Handoff, CoreEnd: Queued}

# `new_record(Plan, fields)` takes every field in order, at half the cost of `Plan(...)`. It is for
# what runs inside vLLM for each request or step.
new_record = tuple.__new__


def from_row(row: list[Any]) -> Record:
    """The record that was encoded as this JSON array; raises if there is none."""
    kind = _TYPES[row[-1]]
    if kind in _STARTS:
        row[0] = _STARTS[kind]._make(row[0])
        at = kind._fields.index("outcome" if kind is CallEnd else "ending")
        row[at] = row[at] and Ending(row[at])
    record: Record = kind._make(row)
    return record
