"""The row of a split request, from those of its halves on a prefill node and a decode node."""

from collections.abc import Mapping

import numpy as np

from vllm_tracing.analysis.model import Server
from vllm_tracing.analysis.symptoms import Symptom
from vllm_tracing.analysis.table import Column, Table
from vllm_tracing.schema.causes import HANDOVER, NO_LOSS, threshold

_ADDED = ("preemptions", "device_time", "delayed_others", "missed_tokens")
# Where a decode node that got the request early spends the prefill node's time.
_WAITS_FOR_PREFILL = ("preprocess", "queue_remote_kv")


def whole_rows(prefill: Table, decode: Table) -> Table:
    """Row by row. The client's answer is the decode node's, and the other computed its prompt."""
    first, second = dict(prefill), dict(decode)
    whole = dict(second)
    whole["start_ns"] = np.minimum(first["start_ns"], second["start_ns"])
    whole["end_ns"] = np.maximum(first["end_ns"], second["end_ns"])
    whole["duration"] = (whole["end_ns"] - whole["start_ns"]) / 1e9
    for name in ("first_token", "first_chunk"):
        whole[name] = second[name] + (second["start_ns"] - whole["start_ns"]) / 1e9
    between = whole["duration"] - first["duration"] - second["duration"]
    whole["queue"] = _sum(first["queue"], np.maximum(second["queue"] + between.clip(max=0), 0))
    whole |= {n: _sum(first[n], second[n]) for n in first if n.startswith(_ADDED)}
    whole |= {name: first[name] | second[name] for name in ("unusual", "derived")}
    whole["tenant"] = np.where(decode.has("tenant"), second["tenant"], first["tenant"])
    # It has the ids of a half whose trace is in the files.
    is_decodes = decode.has("id") | decode.has("span_id") & ~prefill.has("id")
    whole |= {n: np.where(is_decodes, second[n], first[n]) for n in ("id", "trace_id", "span_id")}
    is_worse = np.nan_to_num(first["culprit_time"]) > np.nan_to_num(second["culprit_time"])
    whole |= {n: np.where(is_worse, first[n], second[n]) for n in first if "culprit" in n}
    whole["prefill_server"], whole["prefill_time"] = first["server"], first["duration"]
    whole["prefill_device_time"] = first["device_time"]
    whole["cached_tokens"] = first["cached_tokens"]
    whole["split_role"] = np.full(decode.size, None)

    ledger = _in_turn(prefill.ledger, between, decode.ledger)
    whole["cause"] = _main_cause(ledger, first["cause"], second["cause"], whole["duration"])
    has_token = ~np.isnan(whole["first_token"])
    early = _in_turn(prefill.ledger, between, decode.ttft_ledger)
    early = {cause: seconds * has_token for cause, seconds in early.items()}
    causes = _main_cause(early, first["cause"], second["ttft_cause"], whole["first_token"])
    whole["ttft_cause"] = np.where(has_token, causes, np.array(None))
    whole |= {f"ledger.{cause}": seconds for cause, seconds in ledger.items()}
    whole |= {f"ttft_ledger.{cause}": seconds for cause, seconds in early.items()}
    return Table(whole)


def is_of_node(server: Server, symptom: Symptom, table: Table) -> bool:
    """Whether a symptom of the requests that passed through a node arose there."""
    during = table.in_flight(symptom.start_ns, symptom.end_ns)
    if symptom.kind in ("failures", "shed"):
        during &= table["outcome"] != "success"
    nodes = table["prefill_server"][during]
    if 2 * np.count_nonzero(nodes) <= len(nodes):
        return True
    on_prefill_node = symptom.kind == "cache"
    if symptom.kind == "first_token":
        before = np.nan_to_num(table["prefill_time"])
        parts = before, np.nan_to_num(table["first_token"] - before)
        grown = [part[during].mean() - np.median(part[~during].tolist() or 0) for part in parts]
        on_prefill_node = grown[0] > grown[1]
    return on_prefill_node == (server in nodes.tolist())


def _sum(first: Column, second: Column) -> Column:
    """Unknown only where both are."""
    return np.where(np.isnan(first), second, first + np.nan_to_num(second))


def _in_turn(
    first: Mapping[str, Column], between: Column, second: Mapping[str, Column]
) -> dict[str, Column]:
    """`between` is negative where the halves ran side by side. That time is the prefill node's."""
    total = {**first, HANDOVER: between.clip(min=0)}
    overlap = (-between).clip(min=0)
    for cause in sorted(second, key=lambda cause: (cause not in _WAITS_FOR_PREFILL, cause)):
        shared = np.minimum(overlap, own := second[cause])
        total[cause], overlap = total.get(cause, 0.0) + own - shared, overlap - shared
    return total


def _main_cause(ledger: dict[str, Column], first: Column, second: Column, whole: Column) -> Column:
    """A loss that either node named, if it also matters to the whole; or else its own work."""
    least = np.fromiter(map(threshold, whole.tolist()), float, len(whole))
    best, causes = np.full(len(whole), -1.0), np.full(len(whole), None)
    for cause, seconds in ledger.items():
        if cause in NO_LOSS:
            rank = seconds
        else:
            is_named = (first == cause) | (second == cause) | (cause == HANDOVER)
            rank = np.where(is_named & (seconds >= least), whole + seconds, -1.0)
        causes[rank > best], best = cause, np.fmax(best, rank)
    return causes
