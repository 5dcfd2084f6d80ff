"""What the page gets besides its requests: notes, bad periods, events and the engines' seconds."""

import os
from typing import Any

from vllm_tracing.analysis.as_json import slo_json
from vllm_tracing.analysis.attainment import attainment_of
from vllm_tracing.analysis.crashes import common_traits, describe, describe_traits
from vllm_tracing.analysis.model import Event, Timeline, Traces
from vllm_tracing.analysis.period_words import title_of, what_happened, why
from vllm_tracing.analysis.periods import BadPeriod, bad_periods
from vllm_tracing.analysis.summary import SIMULATED_NOTE, models_of, notes_on
from vllm_tracing.analysis.wording import count, duration, escape
from vllm_tracing.report.rows import MOST_TRAFFIC, Rows, microseconds
from vllm_tracing.schema.causes import NO_LOSS, cause_named
from vllm_tracing.schema.slo import Slo
from vllm_tracing.timeline import seconds_of

_NO_TIMELINE = (
    "This trace has no engine timeline, so it cannot tell KV use, slow steps or ITL. "
    "TRACE_VLLM_FILE records one."
)
_MOST_WARNINGS = 5


def extent_of(traces: Traces) -> tuple[int, int]:
    """All that the charts show. With sampling, a timeline can reach past the requests."""
    times = [*traces.extent()]
    for timeline in traces.timelines:
        if seconds := timeline.seconds:
            times += seconds[0].start_ns, seconds[-1].start_ns + 10**9
    return min(times), max(times)


def _period(period: BadPeriod, rows: Rows) -> dict[str, Any]:
    return {
        "start": rows.time(period.start_ns),
        "end": rows.time(period.end_ns),
        "server": escape(period.server.name),
        "title": escape(title_of(period)),
        "what": escape(what_happened(period)),
        "why": escape(why(period)),
    }


def _title(event: Event) -> str:
    if event.kind != "startup":
        return event.kind
    return "failed start" if event.is_trouble else "start"


def _event(event: Event, rows: Rows) -> dict[str, Any]:
    batch, joined = event.batch, event.batch.joined_ids or ()
    stages = [f"{stage}: {duration(seconds)}" for stage, seconds in event.stages.items()]
    details = [*event.stacks, *event.threads, *stages]
    return {
        "kind": event.kind,
        "start": rows.time(event.start_ns),
        "end": rows.time(event.end_ns),
        "server": escape(event.server.name),
        "title": _title(event),
        "what": escape(describe(event)),
        # The suspects come first.
        "ids": list(map(escape, dict.fromkeys([*joined, *(batch.request_ids or ())]))),
        "joined": len(set(joined)),
        "details": [escape(line) for text in details for line in text.splitlines()],
    }


def _timeline(timeline: Timeline, rows: Rows) -> dict[str, Any]:
    seconds = [
        [
            rows.time(second.start_ns),
            round(second.running, 1),
            round(second.waiting, 1),
            round(second.kv_usage, 3),
            microseconds(second.slow_time),
            [microseconds(seconds_of(bucket)) for bucket in second.gaps],
            list(second.gaps.values()),
        ]
        for second in timeline.seconds
    ]
    return {"server": escape(timeline.server.name), "seconds": seconds}


def _notes(traces: Traces, scale: float) -> list[str]:
    notes = [
        note.replace("--by server compares them", "Choose one at the top")
        for note in notes_on(traces)
        if note != SIMULATED_NOTE
    ]
    if scale > 1:
        notes.append(
            f"This page estimates its figures from {MOST_TRAFFIC:,} requests drawn at random. "
            "Those of vllm-tracing explain are exact."
        )
    if not traces.timelines:
        notes.append(_NO_TIMELINE)
    for warning in traces.warnings[:_MOST_WARNINGS]:
        for path in traces.files:
            warning = warning.replace(path, os.path.basename(path))
        notes.append(warning)
    return notes


def _slo(traces: Traces, slo: Slo | None, rows: Rows) -> dict[str, Any] | None:
    """As in `explain --json`, with the page's times and with names that are safe to show."""
    if slo is None or (found := attainment_of(traces, slo)) is None:
        return None
    data = slo_json(found)
    data["words"] = slo.in_words()
    for part in data["over_time"]:
        part |= {edge: rows.time(part.pop(f"{edge}_unix_nano")) for edge in ("start", "end")}
    for group in (*data["tenants"], *data["servers"]):
        group["value"] = group["value"] and escape(group["value"])
    return data


def overview_of(traces: Traces, rows: Rows, scale: float, slo: Slo | None = None) -> dict[str, Any]:
    """Call it after the rows are made, since it describes the causes that they named."""
    # Only base names: the page gets passed on, and a path says who and where its author is.
    names = [os.path.basename(path) for path in traces.files]
    about = [names[0] if len(names) == 1 else count(len(names), "file")]
    about += models_of(traces.table)[:2]
    periods, traits = bad_periods(traces).found, common_traits(traces)
    first_ns = extent_of(traces)[0]
    # A start among the requests is a restart. The first one is news only if it failed.
    events = [event for event in traces.events if event.is_trouble or event.start_ns >= first_ns]
    return {
        "about": escape(" · ".join(about)),
        "simulated": SIMULATED_NOTE if traces.simulated else None,
        "notes": list(map(escape, _notes(traces, scale))),
        "originMs": rows.origin_ns // 10**6,
        "extent": list(map(rows.time, extent_of(traces))),
        "causes": [
            [
                escape(cause),
                escape(cause_named(cause).label),
                cause_named(cause).phase,
                cause not in NO_LOSS,
            ]
            for cause in sorted(rows.causes)
        ],
        "slo": _slo(traces, slo, rows),
        "periods": None if periods is None else [_period(period, rows) for period in periods],
        "events": [_event(event, rows) for event in events],
        "crashTraits": [] if traits is None else list(map(escape, describe_traits(traits, traces))),
        "timelines": [_timeline(timeline, rows) for timeline in traces.timelines],
    }
