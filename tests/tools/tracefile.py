"""Builds OTLP JSON from a script of phases, so that a test knows the truth beforehand."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

FIXTURES = Path(__file__).with_name("fixtures")
RECORDINGS = sorted(path for path in FIXTURES.iterdir() if "client" not in path.name)
EPOCH_NS = 1_800_000_000 * 10**9
_ids = random.Random(0)

HOSTILE_IDS = [
    "</script><script>window.pwned=1</script>",
    '"><img src=x onerror="window.pwned=1"><!--<script>',
    "esc\x1b[2J\x1b]0;title\x07\r\nforged\x9b31m",
    "bidi\u202egnp.exe\u2066\u200b\u2028",
    "@SCRIPT@ @DATA@ ${x} \\u003c lone\ud800",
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
    return str(EPOCH_NS + round(seconds * 1e9))


def span(name, trace_id, parent, start, end, values=None, **more):
    return {
        "traceId": trace_id,
        "spanId": f"{_ids.getrandbits(64):016x}",
        **({"parentSpanId": parent["spanId"]} if parent else {}),
        "name": name,
        "kind": 1,
        "startTimeUnixNano": _ns(start),
        "endTimeUnixNano": _ns(end),
        "attributes": attributes(values or {}),
        **more,
    }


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
    return {"name": name, "timeUnixNano": _ns(time), "attributes": attributes(values)}


def core_spans(root, request_id, start, phases, *, tokens=(100, 11), status="length", values=None):
    """`phases` are (name, seconds) or (name, seconds, wait reason)."""
    end = start + sum(phase[1] for phase in phases)
    core = span(
        "llm_core",
        root["traceId"],
        root,
        start,
        end,
        {"vllm.request.id": f"{request_id}-0", "vllm.engine.index": 0, **(values or {})},
        events=[],
    )
    spans, cursor = [core], start
    entered = {"queue": "QUEUED", "decode": "FIRST_TOKEN", "preempted": "PREEMPTED"}
    for name, seconds, *reason in phases:
        wait = {"vllm.wait.reason": reason[0]} if reason else {}
        spans.append(span(f"vllm.{name}", root["traceId"], core, cursor, cursor + seconds, wait))
        event = f"journey.{entered.get(name, 'SCHEDULED')}"
        core["events"].append(_event(event, cursor, name, tokens[0], 0))
        cursor += seconds
    last = {"finish.status": status}
    core["events"].append(_event("journey.FINISHED", end, phases[-1][0], *tokens, last))
    return spans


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
        "vllm.bottleneck": max(times, key=times.get),
        **(values or {}),
    }
    events = [
        {"name": "api.ARRIVED", "timeUnixNano": _ns(start)},
        {"name": "api.DEPARTED", "timeUnixNano": _ns(end)},
    ]
    trace_id = trace_id or f"{_ids.getrandbits(128):032x}"
    root = span("llm_request", trace_id, None, start, end, root_values, events=events)
    if not phases:
        return Journey(request_id, [root])
    blame = {
        "vllm.stall.time": stall,
        "vllm.stall.longest_gap": stall / 2 if stall else None,
        "vllm.stall.culprit.request_id": culprit.id if culprit else None,
        "vllm.stall.culprit.prefill_tokens": 6000 if culprit else None,
    }
    status = "length" if outcome == "success" else "aborted"
    core = core_spans(
        root,
        request_id,
        start + edges[0],
        phases,
        tokens=tokens,
        status=status,
        values=blame | (core_values or {}),
    )
    if culprit:
        core[0]["links"] = [{"traceId": culprit.trace_id, "spanId": culprit.span_id}]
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
        verdict["vllm.culprit.time"] = float(culprit[1])
    request = journey(request_id, start, phases, values=verdict | (values or {}), **options)
    if culprit:
        request.spans[0]["links"] = [{"traceId": culprit[0].trace_id, "spanId": culprit[0].span_id}]
    return request


def engine_span(name, start, end, values):
    """A trace of its own, such as a freeze."""
    values = {"vllm.engine.index": 0, **values}
    return Journey(name, [span(name, f"{_ids.getrandbits(128):032x}", None, start, end, values)])


def line(spans, resource=None):
    batch = {
        "resource": {"attributes": attributes({"service.name": "vllm", **(resource or {})})},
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
