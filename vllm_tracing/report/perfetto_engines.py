"""The engines' counters, freezes and crashes, in the JSON trace event format."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from vllm_tracing.analysis.crashes import describe
from vllm_tracing.analysis.model import Server, Timeline, Traces
from vllm_tracing.analysis.wording import escape
from vllm_tracing.timeline import Second

# Perfetto takes a thread's number to be unique across processes, and requests count up from 2.
_FIRST_TRACK = 2**30


def _counters(second: Second, gap: float) -> dict[str, float]:
    return {
        "running requests": second.running,
        "waiting requests": second.waiting,
        "KV cache use (%)": 100 * second.kv_usage,
        "prefill tokens/s": second.prefill_tokens,
        "decode tokens/s": second.decode_tokens,
        "mean ITL (ms)": 1000 * gap,
        "slow steps (ms/s)": 1000 * second.slow_time,
    }


def _samples(timeline: Timeline) -> Iterator[tuple[int, dict[str, float]]]:
    """A counter keeps its value until the next one, so an idle stretch begins with zeros."""
    seconds, gaps = timeline.seconds, timeline.mean_gaps().tolist()
    for second, gap, following in itertools.zip_longest(seconds, gaps, seconds[1:]):
        counters = _counters(second, gap)
        yield second.start_ns, counters
        if following is None or following.start_ns > second.end_ns:
            yield second.end_ns, dict.fromkeys(counters, 0)


def engine_events(traces: Traces, origin_ns: int, first_process: int) -> Iterator[dict[str, Any]]:
    events = [event for event in traces.events if event.is_trouble or event.start_ns >= origin_ns]
    owners: list[tuple[Server, int | None]] = [(t.server, t.engine) for t in traces.timelines]
    owners += [(e.server, None if e.of_event_loop else e.span.engine or 0) for e in events]
    processes = {owner: pid for pid, owner in enumerate(dict.fromkeys(owners), first_process)}
    for (server, engine), pid in processes.items():
        name = "API server" if engine is None else f"Engine {engine}"
        name += f" of {escape(server.name)}" if len(traces.servers) > 1 else ""
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
    for timeline in traces.timelines:
        pid = processes[timeline.server, timeline.engine]
        for time_ns, counters in _samples(timeline):
            at = {"ph": "C", "pid": pid, "ts": (time_ns - origin_ns) // 1000}
            for name, value in counters.items():
                if not math.isnan(value):
                    yield at | {"name": name, "args": {"value": round(value, 2)}}
    # A freeze can end in a crash, and Perfetto drops slices that overlap, so each has a track.
    for track, event in enumerate(events, _FIRST_TRACK):
        pid = processes[event.server, None if event.of_event_loop else event.span.engine or 0]
        at = {"pid": pid, "tid": track}
        yield at | {"ph": "M", "name": "thread_name", "args": {"name": event.kind}}
        yield at | {
            "ph": "X",
            "name": f"vllm.engine.{event.kind}",
            "cat": "vllm",
            "ts": (event.start_ns - origin_ns) // 1000,
            "dur": (event.end_ns - event.start_ns) // 1000,
            "args": {"explanation": escape(describe(event))},
        }
