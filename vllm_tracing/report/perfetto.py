"""The traces in the JSON trace event format, which Perfetto opens.

Each request is a track, with its phases as slices, and a flow leads from a culprit to its victim.
Each engine is a process of its own, with its counters and its freezes and crashes.
"""

import itertools
import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

from vllm_tracing.analysis.crashes import describe
from vllm_tracing.analysis.diagnosis import diagnose
from vllm_tracing.analysis.facts import facts_of
from vllm_tracing.analysis.model import EngineEvent, Request, Server, Timeline, Traces
from vllm_tracing.analysis.notes import SIMULATED_NOTE
from vllm_tracing.analysis.wording import escape, moment
from vllm_tracing.report.overview import events_of, extent_of
from vllm_tracing.report.page import OnProgress
from vllm_tracing.schema.attributes import Spanned
from vllm_tracing.schema.core import Phase

Entry = dict[str, Any]
_REQUESTS = 1  # The process that has them.
# Perfetto takes a thread's number to be unique across processes, and requests count up from 2.
_FIRST_ENGINE_TRACK = 2**30


def _name(kind: str, name: str, **place: int) -> Entry:
    args = {"name": escape(name)}
    return {"ph": "M", "name": f"{kind}_name", "pid": _REQUESTS, **place, "args": args}


def _samples(timeline: Timeline) -> Iterator[tuple[int, dict[str, float]]]:
    """A counter keeps its value until the next one, so an idle stretch begins with zeros."""
    seconds, gaps = timeline.seconds, timeline.mean_gaps().tolist()
    for second, gap, following in itertools.zip_longest(seconds, gaps, seconds[1:]):
        counters = {
            "running requests": second.running,
            "waiting requests": second.waiting,
            "KV cache use (%)": 100 * second.kv_usage,
            "prefill tokens/s": second.prefill_tokens,
            "decode tokens/s": second.decode_tokens,
            "mean ITL (ms)": 1000 * gap,
            "slow steps (ms/s)": 1000 * second.slow_time,
        }
        yield second.start_ns, {name: v for name, v in counters.items() if not math.isnan(v)}
        if following is None or following.start_ns > second.end_ns:
            yield second.end_ns, dict.fromkeys(counters, 0)


class _Entries:
    def __init__(self, traces: Traces) -> None:
        self._traces, self.origin_ns = traces, extent_of(traces)[0]
        # Perfetto orders tracks by their number, so a request's cores follow it.
        sizes = (1 + len(r.cores) if len(r.cores) > 1 else 1 for r in traces.requests)
        starts = itertools.accumulate(sizes, initial=_REQUESTS + 1)
        self._tracks = dict(zip(traces.requests, starts, strict=False))

    def _at(self, kind: str, name: str, time_ns: int, **more: Any) -> Entry:
        # Whole microseconds: slices must nest exactly, and fractions would round apart.
        time = max(time_ns - self.origin_ns, 0) // 1000
        return {"ph": kind, "name": name, "pid": _REQUESTS, "ts": time, **more}

    def _slice(
        self, name: str, span: Spanned | EngineEvent, args: dict[str, str], **place: int
    ) -> Entry:
        args = {key: escape(value) for key, value in args.items()}
        entry = self._at("X", name, span.start_ns, cat="vllm", args=args, **place)
        return entry | {"dur": max(span.end_ns - self.origin_ns, 0) // 1000 - entry["ts"]}

    def _phases(self, track: int, phases: Iterable[Phase]) -> Iterator[Entry]:
        for phase in phases:
            args = {"wait_reason": phase.wait_reason} if phase.wait_reason else {}
            yield self._slice(phase.name, phase, args, tid=track)

    def of_the_engines(self) -> Iterator[Entry]:
        traces, events = self._traces, events_of(self._traces)
        engines: list[tuple[Server, int | None]] = [(t.server, t.engine) for t in traces.timelines]
        owners = [(e.server, None if e.of_event_loop else e.span.engine or 0) for e in events]
        pids = dict(zip(dict.fromkeys(engines + owners), itertools.count(_REQUESTS + 1)))
        for (server, engine), pid in pids.items():
            name = "API server" if engine is None else f"Engine {engine}"
            yield _name("process", name + f" of {server.name}" * (len(traces.servers) > 1), pid=pid)
        for timeline in traces.timelines:
            pid = pids[timeline.server, timeline.engine]
            for time_ns, counters in _samples(timeline):
                for name, value in counters.items():
                    yield self._at("C", name, time_ns, pid=pid, args={"value": round(value, 2)})
        # A freeze can end in a crash, and Perfetto drops slices that overlap, so each has a track.
        for track, event, owner in zip(itertools.count(_FIRST_ENGINE_TRACK), events, owners):
            place, args = {"pid": pids[owner], "tid": track}, {"explanation": describe(event)}
            yield _name("thread", event.kind, **place)
            yield self._slice(f"vllm.engine.{event.kind}", event, args, **place)

    def of(self, request: Request) -> Iterator[Entry]:
        track = self._tracks[request]
        args = {
            "id": request.id,
            "trace_id": request.trace_id,
            "outcome": request.outcome,
            "explanation": diagnose(request).sentence,
            **dict(facts_of(request)),
            **({"culprit": request.culprit_id} if request.culprit_id else {}),
        }
        yield _name("thread", request.id, tid=track)
        yield self._slice("llm_request", request, args, tid=track)
        yield from self._phases(track, request.timeline())
        for number, core in enumerate(request.cores if len(request.cores) > 1 else (), start=1):
            yield _name("thread", f"{request.id} core {number}", tid=track + number)
            yield self._slice("llm_core", core, {}, tid=track + number)
            yield from self._phases(track + number, core.phases)
        if request.culprit:
            yield from self._flow(request.culprit, request)

    def _flow(self, culprit: Request, victim: Request) -> Iterator[Entry]:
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
            yield self._at("s", "stalls", middle - 1000, tid=self._tracks[culprit], **flow)
            yield self._at("f", "stalls", middle, tid=self._tracks[victim], bp="e", **flow)


def perfetto(traces: Traces, on_progress: OnProgress = lambda share: None) -> Iterator[str]:
    title, entries = "vLLM requests" + " (simulated device)" * traces.simulated, _Entries(traces)
    yield '{"traceEvents":[\n' + json.dumps(_name("process", title))
    for entry in entries.of_the_engines():
        yield ",\n" + json.dumps(entry, separators=(",", ":"))
    for index, request in enumerate(traces.requests):
        yield ",\n" + json.dumps(list(entries.of(request)), separators=(",", ":"))[1:-1]
        on_progress(index / len(traces.requests))
    about = {"start": moment(entries.origin_ns)}
    about |= {"note": SIMULATED_NOTE} if traces.simulated else {}
    yield f'\n],"displayTimeUnit":"ms","otherData":{json.dumps(about)}}}\n'
