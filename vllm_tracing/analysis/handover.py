"""Makes one request of the halves that a proxy sent to a prefill node and to a decode node."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from operator import attrgetter

import numpy as np
from msgspec.structs import replace

from vllm_tracing.analysis.joining import link_culprits
from vllm_tracing.analysis.model import Handover, Request, Traces
from vllm_tracing.analysis.request_log import requests_from
from vllm_tracing.analysis.split_rows import whole_rows
from vllm_tracing.analysis.table import Column, Table, among
from vllm_tracing.analysis.wording import count, duration

# Clients can repeat an id, so halves must also be near in time.
_NEAR_SECONDS, _LINKED_NEAR_SECONDS = 60, 600
_MOST_NAMESAKES = 64  # More under one key cannot be told apart, and would take quadratic time.
_FROM_ROW = (
    "start_ns end_ns first_token first_chunk cached_tokens tenant split_role verdict".split()
)

Pairs = list[tuple[int, int]]  # The rows of the prefill node's half and of the decode node's.


def join_halves(traces: Traces) -> None:
    """In the table and among the traces. A half whose other half is in neither stays as it is."""
    table = traces.table
    if len(traces.servers) < 2:
        return
    pairs = _linked(table)
    for key in ("id", "trace_id"):
        pairs += _alike(table, key, taken={row for pair in pairs for row in pair})
    if not pairs:
        return
    prefills, decodes = np.array(pairs).T
    halves = table.rows(prefills), table.rows(decodes)
    wholes = whole_rows(*halves)
    _join_traces(traces, wholes, *halves)
    traces.table = _in_place_of(table, prefills, decodes, wholes)


def _linked(table: Table) -> Pairs:
    """By `vllm.split.id`."""
    names = ("split_id", "split_role", "outcome", "start_ns", "end_ns")
    rows = np.flatnonzero(table.columns["split_id"].astype(bool))
    links, roles, outcomes, starts, ends = (table.columns[name][rows].tolist() for name in names)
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


def _alike(table: Table, key: str, taken: set[int]) -> Pairs:
    """Some connectors pass no id. Their proxies give both nodes one request id, or one trace."""
    requests = table.columns["trace"].tolist()
    rows = [row for row, request in enumerate(requests) if request and row not in taken]
    prefills: defaultdict[str, list[int]] = defaultdict(list)
    for row in rows:
        if requests[row].output_tokens == 1 and requests[row].split_role != "decode":
            prefills[getattr(requests[row], key)].append(row)
    found = [
        (prefill, decode)
        for decode in (rows if prefills else ())
        if len(candidates := prefills.get(getattr(requests[decode], key), ())) <= _MOST_NAMESAKES
        for prefill in candidates
        if _look_split(Handover(requests[prefill], requests[decode]))
    ]
    uses = Counter(row for pair in found for row in pair)
    return [(prefill, decode) for prefill, decode in found if uses[prefill] == uses[decode] == 1]


def _look_split(halves: Handover) -> bool:
    prefill, decode = halves
    if prefill.server is decode.server or decode.split_role == "prefill":
        return False
    if prefill.split_id and decode.split_id and prefill.id != decode.id:
        return False
    same_prompt = prefill.input_tokens == (decode.input_tokens or prefill.input_tokens)
    if not same_prompt or abs(halves.between) > _NEAR_SECONDS:
        return False
    if halves.transferred_tokens or halves.kv_load:
        return True
    # A transfer that failed shows no tokens. A shared trace alone could be any two calls.
    return prefill.id == decode.id and (decode.output_tokens or 0) > 1


def _in_place_of(table: Table, prefills: Column, decodes: Column, wholes: Table) -> Table:
    """Still in the order of arrival."""
    others = table.rows(np.delete(np.arange(table.size), np.concatenate([prefills, decodes])))
    starts = np.concatenate([others.columns["start_ns"], wholes.columns["start_ns"]])
    order = np.argsort(starts, kind="stable")

    def merged(old: Mapping[str, Column], new: Mapping[str, Column]) -> dict[str, Column]:
        absent = np.zeros(others.size)
        return {name: np.concatenate([old.get(name, absent), new[name]])[order] for name in new}

    joined = Table(*map(merged, others, wholes))
    # A victim on the prefill node names its culprit's half there.
    whole_of = dict(zip(table.columns["span_id"][prefills], wholes.columns["span_id"], strict=True))
    named = joined.columns["culprit_span_id"]
    rows = np.flatnonzero(named.astype(bool))
    named[rows] = [whole_of.get(span_id, span_id) for span_id in named[rows]]
    return joined


def _join_traces(traces: Traces, wholes: Table, prefills: Table, decodes: Table) -> None:
    """The nodes sample apart, so a half that has no trace is drawn from its row."""
    # A culprit's trace can be exported after its row, which then lacks its span id.
    in_rows = set(traces.table.columns["trace"].tolist())
    late = {(r.split_id, r.server): r for r in traces.requests if r.split_id and r not in in_rows}
    found = [half.columns["trace"].copy() for half in (prefills, decodes)]
    for own, half in zip(found, (prefills, decodes), strict=True) if late else ():
        for row, key in enumerate(
            zip(half.columns["split_id"], half.columns["server"], strict=True)
        ):
            own[row] = own[row] or late.pop(key, None)
    rows = np.flatnonzero(~among(found[0], [None]) | ~among(found[1], [None]))
    halves = map(
        Handover,
        _or_rebuilt(found[0][rows], prefills.rows(rows)),
        _or_rebuilt(found[1][rows], decodes.rows(rows)),
    )
    joined = list(map(_whole, halves, requests_from(wholes.rows(rows))))
    early = {cause: column[rows].tolist() for cause, column in wholes.ttft_ledger.items()}
    for number, (row, whole) in enumerate(zip(rows.tolist(), joined, strict=True)):
        wholes.columns["trace"][row], wholes.columns["span_id"][row] = whole, whole.span_id
        if not np.isnan(per_token := wholes.columns["per_token"][row]):
            whole.tpot = whole.tpot or float(per_token)
        whole.verdict.ttft_cause = wholes.columns["ttft_cause"][row]
        whole.verdict.ttft_ledger = {cause: s[number] for cause, s in early.items() if s[number]}
    replaced = {half for whole in joined for half in whole.handover or ()}
    others = [request for request in traces.requests if request not in replaced]
    traces.requests = sorted(others + joined, key=attrgetter("start_ns"))
    for request in traces.requests:
        request.culprit, request.victims = None, ()
    link_culprits(traces.requests)


def _or_rebuilt(requests: Column, table: Table) -> Iterator[Request]:
    rebuilt = requests_from(table.rows(among(requests, [None])))
    return (request or _with_times(next(rebuilt)) for request in requests)


def _with_times(request: Request) -> Request:
    """A row has no phases, but its ledger and its first token tell where they ended."""
    ledger = request.verdict.ledger
    times = {part: ledger.get(part, 0.0) for part in ("preprocess", "respond")} | request.times
    in_engine = request.seconds - times["respond"]
    prefilled = min(request.first_token or in_engine, in_engine)
    times["prefill"] = max(prefilled - times["preprocess"] - times.get("queue", 0.0), 0.0)
    request.times = times | {"decode": (in_engine - prefilled) * (request.output_tokens != 1)}
    return request


def _whole(halves: Handover, row: Request) -> Request:
    """`row` has the figures of the whole, and the halves have the detail."""
    prefill, decode = halves
    traced = decode if decode.trace_id else prefill
    whole = replace(
        decode,
        **{name: getattr(traced, name) for name in ("id", "trace_id", "span_id", "parent_id")},
        **{name: getattr(row, name) for name in _FROM_ROW},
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


def describe(halves: Handover) -> str:
    prefill, decode = halves
    text = f"Prefill took {duration(prefill.seconds)} on {prefill.server.name}. "
    if halves.between >= 0:
        text += f"It reached {decode.server.name} {duration(halves.between)} later"
    else:
        text += f"It had reached {decode.server.name} {duration(-halves.between)} before that ended"
    if halves.transferred_tokens:
        text += f", which loaded the KV cache of {count(halves.transferred_tokens, 'token')}"
        text += f" in {duration(halves.kv_load)}." if halves.kv_load else "."
    else:
        text += ", which loaded no KV cache from a connector." if decode.cores else "."
    if not halves.same_clock:
        text += " Times across the two hosts are only as good as their clocks agree."
    return text
