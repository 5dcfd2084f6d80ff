"""Requests in the JSON trace event format, which Perfetto opens.

Each request is a track, with its phases as slices, and a flow leads from a culprit to its victim.
Each engine is a process of its own, with its counters and its freezes and crashes.
"""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from vllm_tracing.analysis.diagnosis import diagnose
from vllm_tracing.analysis.facts import facts_of
from vllm_tracing.analysis.model import Request, Traces
from vllm_tracing.analysis.summary import SIMULATED_NOTE
from vllm_tracing.analysis.wording import escape, moment
from vllm_tracing.report.overview import extent_of
from vllm_tracing.report.perfetto_engines import engine_events
from vllm_tracing.schema.core import Phase

Event = dict[str, Any]
_PROCESS = 1


class _Events:
    def __init__(self, requests: list[Request], origin_ns: int) -> None:
        self._origin_ns = origin_ns
        # Perfetto orders tracks by their number, so a request's cores follow it.
        sizes = (1 + len(r.cores) if len(r.cores) > 1 else 1 for r in requests)
        starts = itertools.accumulate(sizes, initial=_PROCESS + 1)
        self._tracks = dict(zip(requests, starts, strict=False))

    def _at(self, kind: str, name: str, track: int, time_ns: int, **more: Any) -> Event:
        # Whole microseconds: slices must nest exactly, and fractions would round apart.
        time = max(time_ns - self._origin_ns, 0) // 1000
        return {"ph": kind, "name": name, "pid": _PROCESS, "tid": track, "ts": time, **more}

    def _slice(self, name: str, track: int, start_ns: int, end_ns: int, args: Event) -> Event:
        event = self._at("X", name, track, start_ns, cat="vllm", args=args)
        return event | {"dur": max(end_ns - self._origin_ns, 0) // 1000 - event["ts"]}

    def _track(self, track: int, name: str) -> Event:
        return self._at("M", "thread_name", track, 0, args={"name": escape(name)})

    def _phases(self, track: int, phases: Iterable[Phase]) -> Iterator[Event]:
        for phase in phases:
            args = {"wait_reason": escape(phase.wait_reason)} if phase.wait_reason else {}
            yield self._slice(phase.name, track, phase.start_ns, phase.end_ns, args)

    def of(self, request: Request) -> Iterator[Event]:
        track = self._tracks[request]
        args = {
            "id": request.id,
            "trace_id": request.trace_id,
            "outcome": request.outcome,
            "explanation": diagnose(request).sentence,
            **dict(facts_of(request)),
            **({"culprit": request.culprit_id} if request.culprit_id else {}),
        }
        args = {name: escape(value) for name, value in args.items()}
        yield self._track(track, request.id)
        yield self._slice("llm_request", track, request.start_ns, request.end_ns, args)
        yield from self._phases(track, request.timeline())
        for number, core in enumerate(request.cores if len(request.cores) > 1 else (), start=1):
            yield self._track(track + number, f"{request.id} core {number}")
            yield self._slice("llm_core", track + number, core.start_ns, core.end_ns, {})
            yield from self._phases(track + number, core.phases)
        if request.culprit:
            yield from self._flow(request.culprit, request)

    def _flow(self, culprit: Request, victim: Request) -> Iterator[Event]:
        """From the culprit's prefill to the victim's decode, in the middle of their overlap."""
        overlaps = (
            (max(cause.start_ns, effect.start_ns), min(cause.end_ns, effect.end_ns))
            for cause in culprit.timeline()
            if cause.name in ("prefill", "recompute")
            for effect in victim.timeline()
            if effect.name == "decode"
        )
        start, end = max(overlaps, key=lambda span: span[1] - span[0], default=(0, 0))
        if end <= start or (victim.blame and victim.blame.cause != "others_prefill"):
            start, end = max(culprit.start_ns, victim.start_ns), min(culprit.end_ns, victim.end_ns)
        if end > start:
            middle, flow = (start + end) // 2, {"cat": "stall", "id": self._tracks[victim]}
            yield self._at("s", "stalls", self._tracks[culprit], middle - 1000, **flow)
            yield self._at("f", "stalls", self._tracks[victim], middle, bp="e", **flow)


def perfetto(traces: Traces, on_progress: Callable[[float], None] | None = None) -> Iterator[str]:
    title = "vLLM requests" + (" (simulated device)" if traces.simulated else "")
    first = {"ph": "M", "name": "process_name", "pid": _PROCESS, "args": {"name": title}}
    yield '{"traceEvents":[\n' + json.dumps(first)
    origin_ns = extent_of(traces)[0]
    for event in engine_events(traces, origin_ns, first_process=_PROCESS + 1):
        yield ",\n" + json.dumps(event, separators=(",", ":"))
    events = _Events(traces.requests, origin_ns)
    for index, request in enumerate(traces.requests):
        yield ",\n" + json.dumps(list(events.of(request)), separators=(",", ":"))[1:-1]
        if on_progress:
            on_progress(index / len(traces.requests))
    about = {"start": moment(origin_ns)}
    if traces.simulated:
        about["note"] = SIMULATED_NOTE
    yield f'\n],"displayTimeUnit":"ms","otherData":{json.dumps(about)}}}\n'
