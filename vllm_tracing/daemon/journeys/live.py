"""The requests in flight and the engines, as `vllm-tracing status` shows them."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from vllm_tracing.daemon.journeys.engine import EngineLog
from vllm_tracing.daemon.journeys.journey import EngineRequest, Journey
from vllm_tracing.daemon.journeys.phases import WAITING
from vllm_tracing.schema.records import TRACE_ID

MAX_LISTED = 5000


def engine_row(engine: EngineLog, now: int) -> dict[str, Any]:
    plan, last = engine.last_plan, engine.last_step
    began = engine.in_step_since
    return {
        "index": engine.rank,
        "steps": plan.step if plan else 0,
        "since_last_step": (now - last.end) / 1e9 if last else None,
        "in_step_for": None if began is None else (now - began) / 1e9,
        "running": engine.running,
        "waiting": engine.waiting,
        "kv_usage": engine.kv_usage,
    }


def request_rows(
    journeys: Iterable[Journey], engines: list[EngineLog], tokens: dict[str, int], now: int
) -> list[dict[str, Any]]:
    """A row for each open engine request, or for a call that has none. Oldest first."""
    # Until the core reads its input, a request is in no scheduler.
    unseen = engines[0].wait_reason if len(engines) == 1 else "unknown"
    if engines and unseen != "paused" and all(engine.pending_steps for engine in engines):
        unseen = "running_step"
    rows = []
    # Of a long queue only a part is listed, and never in place of a running request.
    for journey in islice(sorted(journeys, key=lambda one: one.is_idle), MAX_LISTED):
        call = journey.call
        children = list(islice(filter(_is_open, journey.children.values()), MAX_LISTED))
        for child in children:
            since = call.time if call else None
            row = _child_row(child, since, now, None if journey.remote_cores else unseen)
            rows.append(row | {"decode_done": tokens.get(child.join_key, row["decode_done"])})
        if call is not None and not children and journey.call_end is None:
            phase = "respond" if journey.children else "preprocess"
            row = _row(call.request_id, call.request_key, now - call.time, phase)
            rows.append(row | {"tenant": call.tenant})
    return sorted(rows, key=lambda row: -row["age"])


def _is_open(child: EngineRequest) -> bool:
    if child.handoff is not None:
        return child.api_end is None
    return child.core is not None and child.core.end is None


def _row(name: str | None, join_key: str, age: int, phase: str | None) -> dict[str, Any]:
    unknown = "wait_reason", "prefill_done", "prefill_total", "decode_done", "decode_max"
    row = {"id": name, "trace_id": join_key[TRACE_ID], "age": max(age, 0) / 1e9, "phase": phase}
    return row | dict.fromkeys(unknown)


def _child_row(
    child: EngineRequest, since: int | None, now: int, unseen: str | None
) -> dict[str, Any]:
    core_request, start = child.core, child.start
    name = child.handoff.request_id if child.handoff else start.engine_request_id
    row = _row(name, child.join_key, now - (since or start.time), "queue" if unseen else None)
    row |= {"prefill_total": start.prompt_tokens, "decode_max": start.max_tokens}
    row["tenant"] = start.tenant
    if core_request is None:
        return row | {"wait_reason": unseen}
    waits = core_request.phase in WAITING and core_request.end is None
    return row | {
        "phase": core_request.phase if core_request.end is None else "respond",
        "wait_reason": (core_request.phases.own_reason or core_request.engine.wait_reason)
        if waits
        else None,
        "prefill_done": core_request.prefill_done,
        "decode_done": None if core_request.first_token else 0,
    }
