"""A run's spans as flat statements, which can be compared with those of the healthy run."""

import collections
import re

from vllm_tracing.schema import names

MEASURED = "a time"  # These differ from run to run, so only their presence is compared.
_TIMES = (
    *("vllm.time.", "gen_ai.latency.", "vllm.stall.", "vllm.preprocess.", "vllm.time_per_"),
    *("gen_ai.response.time_to_first_chunk", "vllm.stream.longest_gap", "vllm.cache.miss.age"),
)
# Whether these are there depends on how fast the run happened to be.
_BY_CHANCE = (
    *("vllm.cause.", "vllm.culprit.", "vllm.slowdown", "vllm.slow_step.", "vllm.api."),
    "vllm.crash.",
    *("vllm.delayed_others.", "vllm.device.", "vllm.stream.held.", "vllm.preprocess.wait"),
)
# They say that something is not known, so they are never wrong.
_ADMISSIONS = ("vllm.partial", "vllm.abort.unconfirmed")
_MODEL_TIMES = ("prefill", "decode", "inference")
_ON_A_SHARED_CORE = ("http", "direct", "batch")  # Its steps count on from run to run.
_NO_REASON = ("unknown", "running_step")


def _plain(name):
    """Without the suffix that makes an id unique."""
    return re.sub(r"-[0-9a-f]{8}$", "", name)


def _of_span(span):
    for name, value in span.attributes.items():
        if name.startswith(_BY_CHANCE):
            continue
        if name.startswith(_TIMES):
            yield name, MEASURED
        elif name not in _ADMISSIONS:
            yield name, _plain(value) if name.endswith(".id") else value
    model = [span.attributes.get(f"gen_ai.latency.time_in_model_{part}") for part in _MODEL_TIMES]
    if None not in model:
        yield "prefill and decode make up inference", abs(sum(model[:2]) - model[2]) < 1e-6
    if span.failed:
        yield "status", "ERROR"
    seen = collections.Counter()
    for event in span.events:
        seen[event.name] += 1
        yield f"{event.name}#{seen[event.name]}", True
        for name, value in event.attributes.items():
            if name != "finish.status" or "vllm.abort.unconfirmed" not in span.attributes:
                yield f"{event.name}#{seen[event.name]} {name}", value


def facts(run, spans):
    """Pairs of (span, what) and a value. A span that is exported twice states both."""
    found = []
    for span in spans:
        if span.name == names.REQUEST_SPAN:
            who = f"request {run['names'].get(span.trace_id)}"
            found.append(((who, "parent"), span.parent_id))
        elif span.name == names.CORE_SPAN:
            who = f"core {_plain(span.attributes.get('vllm.request.id', ''))}"
            phases = [phase for phase in spans if phase.parent_id == span.span_id]
            if phases:
                found.append(((who, "phases"), [phase.name for phase in phases]))
            for number, phase in enumerate(phases):
                reason = phase.attributes.get("vllm.wait.reason", "unknown")
                if reason not in _NO_REASON:
                    found.append(((who, f"wait#{number}"), reason))
        else:
            continue
        found += [((who, what), value) for what, value in _of_span(span)]
    if run["scenario"] in _ON_A_SHARED_CORE:
        return [fact for fact in found if not fact[0][1].endswith("scheduler.step")]
    return found
