"""What `explain` says of a recording, or of a part of its trace file, against what was staged."""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.blame import recording
from benchmarks.blame.recording import Period, Recording
from benchmarks.investigation.scenes import played_in
from vllm_tracing.analysis.as_json import period_json
from vllm_tracing.analysis.model import Traces
from vllm_tracing.analysis.periods import bad_periods
from vllm_tracing.analysis.reader import read_traces

_END = re.compile(rb'"endTimeUnixNano":"(\d+)"')
# A period of these causes is the host's doing, and true, though no one staged it.
_HOST = ("slow_step_cpu", "api_blocked")


class Truth(NamedTuple):
    causes: tuple[str, ...]
    tenant: str | None = None  # The culprit.


_SLOWED = Truth(("slow_step_unexplained", "device_speed"))
TRUTHS = {
    "slot holders": Truth(("queue_max_num_seqs",), "batch"),
    "every slot": Truth(("queue_max_num_seqs",), "batch"),
    "throttled card": _SLOWED,
    "drift": _SLOWED,
    "long prompts": Truth(("others_prefill", "queue_token_budget"), "research"),
    "timestamp": Truth(("cache_hit_rate",)),
    "bad drafts": Truth(("draft_acceptance",)),
}


class Score(NamedTuple):
    scene: str
    kind: str
    view: str  # "whole", or after three quarters of the incident: "live" or "cut file".
    found: str  # The cause and the culprit.
    is_right: bool
    seconds_off: tuple[float, float] | None = None  # At its start and its end.


def explain(spans: Path) -> Any:
    command = [sys.executable, "-m", "vllm_tracing", "explain", spans, "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def _periods(spans: Path, start: float, end: float) -> list[Any]:
    """Of the lines that were written in that time."""
    with spans.open("rb") as file, tempfile.NamedTemporaryFile() as part:
        for line in file:
            written = max(map(int, _END.findall(line)), default=0) / 1e9
            if written > end:
                break
            if written >= start:
                part.write(line)
        part.flush()
        return explain(Path(part.name))["bad_periods"] or []


def _periods_so_far(traces: Traces, start: float, now: float) -> list[Any]:
    """Of what the server knew then, as `explain --live` reads it: a file can be 10 s behind."""
    first_ns, last_ns, columns = start * 1e9, now * 1e9, traces.table
    ended = traces.table.rows((columns["start_ns"] >= first_ns) & (columns["end_ns"] <= last_ns))
    timelines = [
        replace(each, seconds=[s for s in each.seconds if first_ns <= s.start_ns < last_ns - 2e9])
        for each in traces.timelines
    ]
    found = bad_periods(replace(traces, rows=ended, timelines=timelines, events=[])).found
    return list(map(period_json, found or ()))


def _during(periods: list[Any], start: float, end: float) -> list[Any]:
    return [
        p for p in periods if p["start_unix_nano"] < end * 1e9 and p["end_unix_nano"] > start * 1e9
    ]


def _score(scene: str, staged: Period, end: float, periods: list[Any], view: str) -> Score:
    own, truth = _during(periods, staged.start, end), TRUTHS[staged.kind]
    if len(own) != 1:
        return Score(scene, staged.kind, view, f"{len(own)} periods", is_right=False)
    [period] = own
    culprit = period["culprit_tenant"] or period["culprit_id"]
    is_right = period["cause"] in truth.causes and culprit == truth.tenant
    off = period["start_unix_nano"] / 1e9 - staged.start, period["end_unix_nano"] / 1e9 - end
    found = f"`{period['cause']}`, {culprit or 'no one'}"
    return Score(scene, staged.kind, view, found, is_right, off if view == "whole" else None)


def _recoveries(run: Recording) -> list[float]:
    """The times at which a new request was on the device within 0.5 s, as there was no backlog."""
    first_step: dict[str, float] = {}
    for step in run.steps():
        for request_id in step["requests"]:
            first_step.setdefault(recording.name_in(request_id), step["start"])
    return sorted(r.sent for r in run.requests.values() if first_step[r.name] - r.sent < 0.5)


def scores(run: Recording, spans: Path) -> Iterator[Score]:
    recoveries, traces = _recoveries(run), read_traces([str(spans)])
    for name, start, end, incidents in played_in(run):
        others = periods = _periods(spans, start, end)
        for staged in incidents:
            over = min(next((time for time in recoveries if time >= staged.end), end), end)
            yield _score(name, staged, over, periods, "whole")
            others = [each for each in others if each not in _during(periods, staged.start, over)]
            cut = staged.start + 0.75 * (staged.end - staged.start)
            yield _score(name, staged, cut, _periods_so_far(traces, start, cut), "live")
            yield _score(name, staged, cut, _periods(spans, start, cut), "cut file")
        for each in others:
            yield Score(name, "not staged", "whole", each["explanation"], each["cause"] in _HOST)


def report(found: list[Score]) -> list[str]:
    """Prints them, and returns what was missed."""
    print("| Scene | Incident | View | Found | Start and end off by |\n|---|---|---|---|--:|")
    for each in found:
        off = "{:+.1f} s, {:+.1f} s".format(*each.seconds_off) if each.seconds_off else ""
        mark = "" if each.is_right else " (missed)"
        print(f"| {each.scene} | {each.kind} | {each.view} | {each.found}{mark} | {off} |")
    print()
    for view in ("whole", "live", "cut file"):
        own = [each.is_right for each in found if each.view == view and each.kind in TRUTHS]
        print(f"{view}: {sum(own)} of {len(own)} right")
    # A cut file may hold next to nothing of a short incident. It must only not be wrong about it.
    return [
        f"{each.scene}: {each.kind}, {each.view}"
        for each in found
        if not each.is_right and (each.view, each.found) != ("cut file", "0 periods")
    ]
