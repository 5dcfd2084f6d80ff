"""Writes traces from a script of phases, so that a test knows the truth beforehand.

They go through the schema and the product's encoder, and are parsed again so that tests can edit
them.
"""

import itertools
import json
import random
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from vllm_tracing.analysis.reader import read_traces
from vllm_tracing.daemon.export.otlp.encode_json import JsonEncoder
from vllm_tracing.daemon.export.otlp.model import Event, Span
from vllm_tracing.daemon.request_log import log_span
from vllm_tracing.schema.attributes import from_attributes, to_attributes
from vllm_tracing.schema.causes import NO_LOSS, advice_for, threshold
from vllm_tracing.schema.core import Core
from vllm_tracing.schema.coverage import FORMAT, FORMAT_ATTRIBUTE
from vllm_tracing.schema.request import Request
from vllm_tracing.schema.request_log import COPIED_FROM_CORE, CoreRow, row_of
from vllm_tracing.schema.verdict import Culprit, Verdict

FIXTURES = Path(__file__).with_name("fixtures")
RECORDINGS = sorted(path for path in FIXTURES.iterdir() if "client" not in path.name)
EPOCH_NS = 1_800_000_000 * 10**9
_ids = random.Random(0)
ENCODER = JsonEncoder({FORMAT_ATTRIBUTE: FORMAT})
_STRUCTS = {kind.span_name: kind for kind in (Request, Core)}

HOSTILE_IDS = [
    "</script><script>window.pwned=1</script>",
    '"><img src=x onerror="window.pwned=1"><!--<script>',
    "esc\x1b[2J\x1b]0;title\x07\r\nforged\x9b31m",
    "bidi\u202egnp.exe\u2066\u200b\u2028",
    "@SCRIPT@ @DATA@ ${x} \\u003c",
    "宽字符-😀-" + "x" * 240,
]


def attributes(values):
    def typed(value):
        if isinstance(value, bool):
            return {"boolValue": value}
        if isinstance(value, list):
            return {"arrayValue": {"values": list(map(typed, value))}}
        if isinstance(value, int):
            return {"intValue": str(value)}
        return {"doubleValue" if isinstance(value, float) else "stringValue": value}

    return [{"key": key, "value": typed(v)} for key, v in values.items() if v is not None]


def _ns(seconds):
    return EPOCH_NS + round(seconds * 1e9)


def span(name, trace_id, parent, start, end, values=None, events=()):
    ids = trace_id, f"{_ids.getrandbits(64):016x}", parent["spanId"] if parent else ""
    times, values = (_ns(start), _ns(end)), values or {}
    if name in _STRUCTS:
        known = {key: value for key, value in values.items() if value is not None}
        values = to_attributes(from_attributes(_STRUCTS[name], known, *ids, *times))
    return json.loads(ENCODER.trace([Span(*ids, name, *times, values, events)]))


@dataclass
class Journey:
    id: str
    spans: list

    @property
    def trace_id(self):
        return self.spans[0]["traceId"]

    @property
    def span_id(self):
        return self.spans[0]["spanId"]


def _event(name, time, phase, prompt, generated, more=None):
    values = {
        "scheduler.step": 1,
        "phase": phase,
        "prefill.done_tokens": prompt,
        "prefill.total_tokens": prompt,
        "decode.done_tokens": generated,
        "decode.max_tokens": 512,
        "num_preemptions": 0,
        **(more or {}),
    }
    return Event(name, _ns(time), values)


def core_spans(root, request_id, start, phases, *, tokens=(100, 11), status="length", values=None):
    """`phases` are (name, seconds) or (name, seconds, wait reason)."""
    edges = list(itertools.accumulate((phase[1] for phase in phases), initial=start))
    entered = {"queue": "QUEUED", "decode": "FIRST_TOKEN", "preempted": "PREEMPTED"}
    events = [
        _event(f"journey.{entered.get(name, 'SCHEDULED')}", time, name, tokens[0], 0)
        for (name, *_), time in zip(phases, edges, strict=False)
    ]
    last = {"finish.status": status}
    events.append(_event("journey.FINISHED", edges[-1], phases[-1][0], *tokens, last))
    own = {
        "vllm.request.id": f"{request_id}-0",
        "vllm.engine.index": 0,
        "vllm.preemption.count": sum(name == "preempted" for name, *_ in phases),
    }
    spans = [
        span("llm_core", root["traceId"], root, start, edges[-1], own | (values or {}), events)
    ]
    for (name, _, *reason), times in zip(phases, itertools.pairwise(edges), strict=True):
        wait = {"vllm.wait.reason": reason[0]} if reason else {}
        spans.append(span(f"vllm.{name}", root["traceId"], spans[0], *times, wait))
    return spans


def _verdict(phases, edges, stall, culprit):
    """As the export process gives it when no step holds anything but the stall."""
    ledger = Counter(preprocess=edges[0], respond=edges[1])
    own = {"prefill": "own_prefill", "decode": "own_decode", "recompute": "preempted"}
    for name, seconds, *reason in phases:
        is_wait = name in ("queue", "preempted")
        ledger[f"queue_{(*reason, 'unknown')[0]}" if is_wait else own.get(name, name)] += seconds
    ledger.update({"own_decode": -stall, "others_prefill": stall} if stall else {})
    least = threshold(ledger.total())
    losses = [cause for cause in ledger if cause not in NO_LOSS and ledger[cause] >= least]
    cause = max(losses or ledger, key=ledger.get)
    verdict = Verdict(ledger=dict(ledger), cause=cause)
    if culprit:
        verdict.culprit = Culprit(stall, "others_prefill", culprit.span_id, culprit.id, None, 6000)
    if (culprit or cause != "others_prefill") and (advice := advice_for(cause, {})):
        verdict.advice, verdict.advice_for = advice.text, cause
    return to_attributes(verdict)


CALM = (("queue", 0.01, "running_step"), ("prefill", 0.08), ("decode", 0.4))


def journey(
    request_id,
    start=0.0,
    phases=CALM,
    *,
    outcome="success",
    tokens=(100, 11),
    culprit=None,
    stall=None,
    trace_id=None,
    values=None,
    core_values=None,
    edges=(0.005, 0.005),
    verdict=None,
):
    """One request. `edges` are its preprocess and respond times."""
    times = {"preprocess": edges[0]}
    first_token = None
    for name, seconds, *_ in phases:
        if name == "decode" and first_token is None:
            first_token = sum(times.values())
        times[name] = times.get(name, 0.0) + seconds
    times["respond"] = edges[1]
    end = start + sum(times.values())
    root_values = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "vllm",
        "gen_ai.request.id": request_id,
        "gen_ai.request.model": "tiny-model",
        "gen_ai.request.temperature": 1.0,
        "gen_ai.request.top_p": 1.0,
        "gen_ai.request.max_tokens": 512,
        "gen_ai.usage.input_tokens": tokens[0] if phases else None,
        "gen_ai.usage.output_tokens": tokens[1] if phases else None,
        "gen_ai.latency.time_to_first_token": first_token,
        "gen_ai.latency.e2e": end - start,
        "http.route": "/v1/chat/completions",
        "http.response.status_code": 400 if outcome == "validation_error" else 200,
        "vllm.outcome": outcome,
        **{f"vllm.time.{name}": float(seconds) for name, seconds in times.items()},
        **(verdict or _verdict(phases, edges, stall, culprit)),
        **(values or {}),
    }
    events = [Event("api.ARRIVED", _ns(start), {}), Event("api.DEPARTED", _ns(end), {})]
    trace_id = trace_id or f"{_ids.getrandbits(128):032x}"
    root = span("llm_request", trace_id, None, start, end, root_values, events=events)
    if not phases:
        return Journey(request_id, [root])
    if culprit:
        root["links"] = [{"traceId": culprit.trace_id, "spanId": culprit.span_id}]
    gap = {"vllm.stall.longest_gap": stall / 2 if stall else None}
    status = "length" if outcome == "success" else "aborted"
    core = core_spans(
        root,
        request_id,
        start + edges[0],
        phases,
        tokens=tokens,
        status=status,
        values=gap | (core_values or {}),
    )
    return Journey(request_id, [root, *core])


def decided(
    request_id, start=0.0, *, lost=None, own=(0.1, 2.0), culprit=None, values=None, **options
):
    """A request with a verdict. `lost` is seconds by cause; `culprit` is (journey, own share)."""
    lost = lost or {}
    waits = [("queue", s, cause[6:]) for cause, s in lost.items() if cause.startswith("queue_")]
    in_steps = sum(lost.values()) - sum(wait[1] for wait in waits)
    phases = [*waits, ("prefill", own[0]), ("decode", own[1] + in_steps)]
    ledger = {"preprocess": 0.005, "own_prefill": own[0], "own_decode": own[1], "respond": 0.005}
    worst = max(lost, key=lost.get, default=None)
    verdict = {f"vllm.cause.time.{cause}": float(s) for cause, s in (ledger | lost).items()}
    verdict["vllm.cause.name"] = worst if worst and lost[worst] >= 0.3 else "own_decode"
    verdict["vllm.device.time"] = own[0] + own[1] / 20
    if culprit:
        verdict["vllm.culprit.request_id"], verdict["vllm.culprit.cause"] = culprit[0].id, worst
        verdict["vllm.culprit.time"], verdict["vllm.culprit.span_id"] = (
            culprit[1],
            culprit[0].span_id,
        )
    request = journey(request_id, start, phases, verdict=verdict, values=values, **options)
    if culprit:
        request.spans[0]["links"] = [{"traceId": culprit[0].trace_id, "spanId": culprit[0].span_id}]
    return request


def engine_span(name, start, end, values):
    """A trace of its own, such as a freeze."""
    values = {"vllm.engine.index": 0, **values}
    return Journey(name, [span(name, f"{_ids.getrandbits(128):032x}", None, start, end, values)])


def _core_row(core, origin):
    starts = {phase.name: phase.start_ns for phase in reversed(core.phases)}
    times = core.start_ns, starts.get("prefill"), starts.get("decode"), core.end_ns
    names = "prompt_tokens", "output_tokens", "finish_status", *COPIED_FROM_CORE
    return CoreRow(*(t and (t - origin) / 1e9 for t in times), *(getattr(core, n) for n in names))


def logged(directory, journeys, exported, resource=None):
    """The same traffic as a sampled file has it: the request log, and the `exported` traces."""
    rows, ids = [], {each.span_id for each in exported}
    for request in read_traces([write(directory / "whole.jsonl", journeys, resource)]).requests:
        rows.append(row := row_of(request, request.cores, request.main_core))
        row.span_id, row.per_token = row.span_id if row.span_id in ids else None, request.per_token
        row.cores = [_core_row(core, request.start_ns) for core in request.cores]
    rows.sort(key=lambda row: row.start_ns / 1e9 + row.duration)
    spans = [log_span(rows[first : first + 100], first) for first in range(0, len(rows), 100)]
    return [*exported, *(Journey("log", [json.loads(ENCODER.trace([each]))]) for each in spans)]


def line(spans, resource=None):
    batch = {
        "resource": {
            "attributes": attributes(
                {"service.name": "vllm", FORMAT_ATTRIBUTE: FORMAT, **(resource or {})}
            )
        },
        "scopeSpans": [{"scope": {"name": "vllm_tracing"}, "spans": spans}],
    }
    return json.dumps({"resourceSpans": [batch]}, separators=(",", ":")) + "\n"


def text_of(journeys, resource=None):
    return "".join(line(each.spans, resource) for each in journeys)


def write(path, journeys, resource=None):
    with open(path, "w") as file:
        file.writelines(line(each.spans, resource) for each in journeys)
    return str(path)


def incidents():
    """One request of each kind, by id and in order of arrival."""
    big = journey(
        "big-prompt",
        0.5,
        [("queue", 0.01, "running_step"), ("prefill", 1.2), ("decode", 0.08)],
        tokens=(6000, 4),
    )
    preempted = [
        ("queue", 0.01, "running_step"),
        ("prefill", 0.08),
        ("decode", 0.2),
        ("preempted", 0.9, "kv_cache"),
        ("recompute", 0.1),
        ("decode", 0.2),
    ]
    journeys = [
        journey("victim", 0.0, [*CALM[:2], ("decode", 1.9)], culprit=big, stall=1.1),
        big,
        journey("queued", 1.0, [("queue", 2.5, "max_num_seqs"), *CALM[1:]]),
        journey("evicted", 2.0, preempted, core_values={"vllm.preemption.recomputed_tokens": 120}),
        journey("calm", 3.0),
        journey(
            "gone", 3.1, [("queue", 0.3, "kv_cache")], outcome="client_disconnect", tokens=(100, 0)
        ),
        journey("refused", 3.2, (), outcome="validation_error"),
    ]
    return {each.id: each for each in journeys}


def traffic(requests, seed=0):
    """Twenty requests a second, with a stall, a queue and a preemption now and then."""
    rng = random.Random(seed)
    culprit = None
    for index in range(requests):
        start, name = index / 20, f"chatcmpl-{rng.getrandbits(128):032x}"
        queue = ("queue", rng.uniform(0.001, 0.02), "running_step")
        if index % 500 > 440:
            queue = ("queue", rng.uniform(0.5, 2), "max_num_seqs")
        phases = [queue, ("prefill", rng.uniform(0.02, 0.1)), ("decode", rng.uniform(0.5, 2.5))]
        if index % 97 == 50:
            phases += [("preempted", 0.6, "kv_cache"), ("recompute", 0.1), ("decode", 0.5)]
        if index % 100 == 0:
            culprit = journey(name, start, [queue, ("prefill", 1.0), ("decode", 0.2)])
            yield culprit
        elif index % 100 < 6:
            yield journey(name, start, phases, culprit=culprit, stall=0.4)
        else:
            yield journey(name, start, phases)


def two_tenants(kept_for=lambda number, is_slow: None):
    """600 requests in a minute. Every tenth is `batch`'s, and waits long behind the one before."""
    rng, journeys = random.Random(1), []
    for number in range(600):
        is_slow = number % 10 == 3
        values = {
            "vllm.tenant": "batch" if is_slow else "chat",
            "vllm.kept_for": kept_for(number, is_slow),
            "vllm.cause.ttft.queue_max_num_seqs": 4.0 if is_slow else None,
            "http.request.header.x-team": ["a" if number % 40 else "b"],
        }
        lost = {"queue_max_num_seqs": rng.uniform(4, 6)} if is_slow else {}
        culprit = (journeys[-1], 2 + number / 1000) if is_slow else None
        own = rng.uniform(0.05, 0.3), rng.uniform(1, 2)
        journeys.append(
            decided(f"r{number}", number / 10, lost=lost, own=own, culprit=culprit, values=values)
        )
    return journeys
