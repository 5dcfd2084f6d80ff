"""Makes one request of the halves that a proxy sent to a prefill node and to a decode node."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from vllm_tracing.analysis.culprits import name_culprits
from vllm_tracing.analysis.joining import link_culprits
from vllm_tracing.analysis.model import Handover, Request, Traces
from vllm_tracing.analysis.rebuilding import requests_from, requests_of
from vllm_tracing.analysis.table import Column, Table, among, in_order, stacked
from vllm_tracing.schema.causes import HANDOVER, NO_LOSS, threshold

# Clients can repeat an id, so halves must also be near in time.
_NEAR_SECONDS, _LINKED_NEAR_SECONDS = 60, 600
_MOST_NAMESAKES = 64  # More under one key cannot be told apart, and would take quadratic time.
_ADDED = ("preemptions", "device_time", "delayed_others", "missed_tokens")
# Where a decode node that got the request early spends the prefill node's time.
_WAITS_FOR_PREFILL = ("preprocess", "queue_remote_kv")
_FROM_ROW = (
    "id trace_id span_id start_ns end_ns first_token first_chunk cached_tokens tenant split_role "
    "verdict"
).split()

Pairs = list[tuple[int, int]]  # The rows of the prefill node's half and of the decode node's.


def join_halves(traces: Traces) -> Traces:
    """A half whose other half is not in the files stays as it is."""
    if len(traces.servers) < 2:
        return traces
    table, pairs = traces.rows, _linked(traces.rows)
    for key in ("id", "trace_id"):
        pairs += _alike(table, key, taken=[row for pair in pairs for row in pair])
    if not pairs:
        return traces
    prefills, decodes = map(table.rows, np.array(pairs).T)
    wholes = _whole_rows(prefills, decodes)
    # The nodes sample apart, so a half that has no trace is drawn from its row.
    is_traced = prefills.has("trace") | decodes.has("trace")
    halves = map(Handover, *(requests_of(each.rows(is_traced)) for each in (prefills, decodes)))
    wholes["trace"][is_traced] = list(map(_whole, halves, requests_from(wholes.rows(is_traced))))
    columns = stacked(table.rows(np.delete(np.arange(table.size), np.ravel(pairs))), wholes)
    # A victim names its culprit's half on its own node.
    whole_of = {
        own: whole
        for half in (prefills, decodes)
        for own, whole in zip(half["span_id"], wholes["span_id"], strict=True)
        if own
    }
    columns["culprit_span_id"][:] = [whole_of.get(key, key) for key in columns["culprit_span_id"]]
    joined = in_order(columns, np.arange(table.size - len(pairs)))
    traces = dataclasses.replace(traces, rows=name_culprits(joined))
    for request in traces.requests:
        request.culprit, request.victims = None, ()
    link_culprits(traces.requests)
    return traces


def _linked(table: Table) -> Pairs:
    """By `vllm.split.id`."""
    names = ("split_id", "split_role", "outcome", "start_ns", "end_ns")
    rows = np.flatnonzero(table.has("split_id") & ~table["uncounted"])
    links, roles, outcomes, starts, ends = (table[name][rows].tolist() for name in names)
    prefills: defaultdict[str, list[int]] = defaultdict(list)
    decodes: list[int] = []
    for at, role in enumerate(roles):
        (prefills[links[at]] if role == "prefill" else decodes).append(at)
    pairs = []
    # A proxy can try several decode nodes with one KV cache. The client got the one that answered.
    for decode in sorted(decodes, key=lambda at: outcomes[at] != "success"):
        if 0 < len(candidates := prefills[links[decode]]) <= _MOST_NAMESAKES:
            gap, prefill = min([(abs(starts[decode] - ends[at]), at) for at in candidates])
            if gap <= _LINKED_NEAR_SECONDS * 1e9:
                candidates.remove(prefill)
                pairs.append((int(rows[prefill]), int(rows[decode])))
    return pairs


def _alike(table: Table, key: str, taken: list[int]) -> Pairs:
    """Some connectors pass no id. Their proxies give both nodes one request id, or one trace."""
    ids, is_free = table[key], table.has(key) & ~table["uncounted"]
    is_free[taken] = False
    could_be_prefill = is_free & (table["output_tokens"] == 1) & (table["split_role"] != "decode")
    prefills: defaultdict[str, list[int]] = defaultdict(list)
    for row in np.flatnonzero(could_be_prefill).tolist():
        prefills[ids[row]].append(row)
    candidates = [
        (prefill, decode)
        for decode in np.flatnonzero(is_free & among(ids, prefills)).tolist()
        if len(prefills[ids[decode]]) <= _MOST_NAMESAKES
        for prefill in prefills[ids[decode]]
    ]
    both = np.array(candidates, int).reshape(-1, 2)
    found = both[_look_split(*map(table.rows, both.T))].tolist()
    uses = Counter(row for pair in found for row in pair)
    return [(prefill, decode) for prefill, decode in found if uses[prefill] == uses[decode] == 1]


def _look_split(prefill: Table, decode: Table) -> Column:
    same_id = prefill["id"] == decode["id"]
    is_possible = (
        (prefill["server"] != decode["server"])
        & (decode["split_role"] != "prefill")
        & (same_id | ~(prefill.has("split_id") & decode.has("split_id")))
        & ((prefill["input_tokens"] == decode["input_tokens"]) | ~(decode["input_tokens"] > 0))
        & (abs(decode["start_ns"] - prefill["end_ns"]) <= _NEAR_SECONDS * 1e9)
    )
    has_loaded = (decode["transferred_tokens"] > 0) | (decode.ledger.get("queue_remote_kv", 0) > 0)
    # A transfer that failed shows no tokens. A shared trace alone could be any two calls.
    is_split: Column = is_possible & (has_loaded | same_id & (decode["output_tokens"] > 1))
    return is_split


def _whole(halves: Handover, row: Request) -> Request:
    """`row` has the figures of the whole, and the halves have the detail."""
    prefill, decode = halves
    whole = replace(
        decode,
        **{name: getattr(row, name) for name in _FROM_ROW},
        parent_id=(decode if decode.trace_id else prefill).parent_id,
        tpot=decode.tpot or row.tpot,
        handover=halves,
        last_token=decode.last_token and decode.last_token + (decode.start_ns - row.start_ns) / 1e9,
        partial=decode.partial or prefill.partial,
        kept_for=min([half.kept_for or "" for half in halves if half.trace_id], default="") or None,
        cores=(*prefill.cores, *decode.cores),
        times={},
    )
    for phase in whole.timeline():
        whole.times[phase.name] = whole.times.get(phase.name, 0.0) + phase.seconds
    verdict = whole.verdict
    lead = max(halves, key=lambda half: half.verdict.ledger.get(verdict.cause or "", 0.0)).verdict
    verdict.advice, verdict.advice_for = lead.advice, lead.advice_for
    victim = max(halves, key=lambda half: half.blame.seconds if half.blame else -1)
    verdict.culprit, whole.linked_trace_id = victim.verdict.culprit, victim.linked_trace_id
    return whole


def _whole_rows(prefill: Table, decode: Table) -> Table:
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
    whole |= {name: first[name] | second[name] for name in ("unusual", "derived", "partial")}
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
