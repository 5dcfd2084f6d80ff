"""What the page gets besides its requests: notes, bad periods, events and the engines' seconds."""

import math
import os
from itertools import groupby
from typing import Any

from vllm_tracing.analysis.crashes import common_traits, describe, describe_traits
from vllm_tracing.analysis.culprits import LEAST_OWED, NOTABLE_SECONDS
from vllm_tracing.analysis.figures import models_of
from vllm_tracing.analysis.model import EngineEvent, Hole, Timeline, Traces, gap_counts
from vllm_tracing.analysis.notes import SIMULATED_NOTE, notes_on
from vllm_tracing.analysis.period_words import title_of, what_happened, why
from vllm_tracing.analysis.periods import BadPeriod, Periods
from vllm_tracing.analysis.replicas import Replica, finding_of, replicas_of
from vllm_tracing.analysis.wording import count, duration
from vllm_tracing.report.rows import Rows, microseconds
from vllm_tracing.report.traffic import PageRows
from vllm_tracing.schema.causes import CAUSES, NO_LOSS, ROUTINE, cause_named
from vllm_tracing.schema.slo import LIMITS, Slo

MOST_BLOCKS = 15_000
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
            times += seconds[0].start_ns, seconds[-1].end_ns
    return min(times), max(times)


def events_of(traces: Traces) -> list[EngineEvent]:
    """A start among the requests is a restart. The first one is news only if it failed."""
    first_ns = extent_of(traces)[0]
    return [event for event in traces.events if event.is_trouble or event.start_ns >= first_ns]


def _place(item: BadPeriod | EngineEvent | Hole, rows: Rows) -> dict[str, Any]:
    return {"server": item.server, "start": rows.time(item.start_ns), "end": rows.time(item.end_ns)}


def _period(period: BadPeriod, rows: Rows) -> dict[str, Any]:
    return {
        **_place(period, rows),
        "title": title_of(period),
        "what": what_happened(period),
        "why": why(period),
        "severity": float(period.severity),
        "hasCulprit": bool(period.culprit_id or period.culprit_tenant),
    }


def _event(event: EngineEvent, rows: Rows) -> dict[str, Any]:
    batch, joined = event.batch, event.batch.joined_ids or ()
    stages = [f"{stage}: {duration(seconds)}" for stage, seconds in event.stages.items()]
    start = "failed start" if event.is_trouble else "start"
    details = [*event.stacks, *event.threads, *stages]
    return {
        "kind": event.kind,
        **_place(event, rows),
        "title": start if event.kind == "startup" else event.kind,
        "what": describe(event),
        # The suspects come first.
        "ids": list(dict.fromkeys([*joined, *(batch.request_ids or ())])),
        "joined": len(set(joined)),
        "details": [line for text in details for line in text.splitlines()],
    }


def seconds_in_a_block(traces: Traces) -> int:
    """The page gets the engines' seconds in blocks of this many, so that they fit."""
    return max(math.ceil(sum(len(each.seconds) for each in traces.timelines) / MOST_BLOCKS), 1)


def _timeline(timeline: Timeline, length: int, rows: Rows) -> dict[str, Any]:
    blocks = []
    for number, group in groupby(timeline.seconds, lambda s: s.start_ns // (length * 10**9)):
        gaps = gap_counts(seconds := list(group))
        blocks.append(
            [
                rows.time(number * length * 10**9),
                round(sum(second.running for second in seconds) / length, 1),
                round(sum(second.waiting for second in seconds) / length, 1),
                round(max(second.kv_usage for second in seconds), 3),
                microseconds(max(second.slow_time for second in seconds)),
                list(map(microseconds, gaps)),
                list(gaps.values()),
            ]
        )
    return {"server": timeline.server.name, "blocks": blocks}


def _notes(traces: Traces, traffic: PageRows) -> list[str]:
    notes = [note for note in notes_on(traces) if note != SIMULATED_NOTE]
    thinned = []
    if len(traffic.requests) < traces.traced:
        thinned.append(
            f"lanes for {len(traffic.requests):,} of {traces.traced:,} traces, favouring the slow, "
            "the costly and the unsuccessful"
        )
    if traffic.is_thinned:
        thinned.append(f"{traffic.drawn:,} of {traces.table.size:,} requests, drawn at random")
    if (length := seconds_in_a_block(traces)) > 1:
        thinned.append(f"the engines' state for every {length} s")
    if thinned:
        notes.append(
            f"To stay small, this page holds {'; '.join(thinned)}. Its summary is exact unless it "
            "says otherwise. For all of a shorter period, run report with --since and --until."
        )
    if not traces.timelines:
        notes.append(_NO_TIMELINE)
    for warning in traces.warnings[:_MOST_WARNINGS]:
        for path in traces.files:
            warning = warning.replace(path, os.path.basename(path))
        notes.append(warning)
    return notes


def _replica(replica: Replica) -> dict[str, Any]:
    stands_out = replica.is_slow or replica.more_load
    return {
        "name": replica.server.name,
        "load": replica.requests and replica.requests.value,
        "stepTime": replica.speed and replica.speed.value,
        "isSlow": replica.is_slow,
        "isBusy": bool(replica.more_load),
        "finding": finding_of(replica) if stands_out else None,
    }


def _servers(traces: Traces, rows: Rows) -> list[dict[str, Any]]:
    """What tells them apart where their names do not."""
    found = []
    for server, own in traces.on_each_server():
        prefilled_on = set(own["prefill_server"].tolist()) - {None}
        role = "prefill node" if server in prefilled_on else "decode node" if prefilled_on else None
        edges = [own["start_ns"].min(), own["end_ns"].max()] if own.size else []
        served, model = [rows.time(int(edge)) for edge in edges], "".join(models_of(own)[:1])
        found.append({"name": server.name, "role": role, "model": model, "served": served})
    return found


def overview_of(
    traces: Traces, rows: Rows, traffic: PageRows, periods: Periods, slo: Slo | None
) -> dict[str, Any]:
    # Only base names: the page gets passed on, and a path says who and where its author is.
    names = [os.path.basename(path) for path in traces.files]
    about = [names[0] if len(names) == 1 else count(len(names), "file")]
    about += models_of(traces.table)[:2]
    traits, length = common_traits(traces), seconds_in_a_block(traces)
    return {
        "about": " · ".join(about),
        "simulated": SIMULATED_NOTE if traces.simulated else None,
        "notes": _notes(traces, traffic),
        "originMs": rows.origin_ns // 10**6,
        "extent": list(map(rows.time, extent_of(traces))),
        "causes": {
            name: {
                "label": cause_named(name).label,
                "colour": cause_named(name).phase,
                "isLoss": name not in NO_LOSS,
                "isRoutine": name in ROUTINE,
            }
            for name in (*CAUSES, *traffic.table.ledger, *traffic.table.ttft_ledger)
        },
        "notableTime": microseconds(NOTABLE_SECONDS),
        "leastOwed": LEAST_OWED,
        "slo": slo and {"words": slo.in_words(), "option": str(slo), "labels": LIMITS},
        "periods": None if periods.found is None else [_period(p, rows) for p in periods.found],
        "unjudged": periods.unjudged,
        "servers": _servers(traces, rows),
        "replicas": list(map(_replica, replicas_of(traces))),
        "holes": [_place(hole, rows) for hole in traces.holes],
        "events": [_event(event, rows) for event in events_of(traces)],
        "crashTraits": [] if traits is None else describe_traits(traits, traces),
        "blockLength": length * 10**6,
        "timelines": [_timeline(timeline, length, rows) for timeline in traces.timelines],
    }
