"""The requests in flight and the engines, as `vllm-tracing status` shows them."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from vllm_tracing.daemon.journeys.core import CoreRequest
from vllm_tracing.daemon.journeys.engine import EngineLog
from vllm_tracing.daemon.journeys.journey import EngineRequest, Journey
from vllm_tracing.daemon.journeys.progress import WAITING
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
    for journey in journeys:
        call = journey.call
        children = list(islice(filter(_is_open, journey.children.values()), MAX_LISTED))
        for child in children:
            start = child.start
            name = child.handoff.request_id if child.handoff else start.engine_request_id
            row = _row(name, child.join_key, start.tenant, now - (call or start).time)
            row["prefill_total"], row["decode_max"] = start.prompt_tokens, start.max_tokens
            if child.core is not None:
                row |= _progress(child.core)
            elif not journey.remote_cores:
                row["phase"], row["wait_reason"] = "queue", unseen
            rows.append(row | {"decode_done": tokens.get(child.join_key, row["decode_done"])})
        if call is not None and not children and journey.call_end is None:
            row = _row(call.request_id, call.request_key, call.tenant, now - call.time)
            rows.append(row | {"phase": "respond" if journey.children else "preprocess"})
    return sorted(rows, key=lambda row: -row["age"])


def _is_open(child: EngineRequest) -> bool:
    if child.handoff is not None:
        return child.api_end is None
    return child.core is not None and child.core.end is None


def _row(name: str | None, key: str, tenant: str | None, age: int) -> dict[str, Any]:
    unknown = "phase", "wait_reason", "prefill_done", "prefill_total", "decode_done", "decode_max"
    row = {"id": name, "trace_id": key[TRACE_ID], "age": max(age, 0) / 1e9}
    return row | dict.fromkeys(unknown) | {"tenant": tenant}


def _progress(core: CoreRequest) -> dict[str, Any]:
    phase = core.phase if core.end is None else "respond"
    reason = core.phases.own_reason or core.engine.wait_reason
    return {
        "phase": phase,
        "wait_reason": reason if phase in WAITING else None,
        "prefill_done": core.prefill_done,
        "decode_done": None if core.first_token else 0,
    }
