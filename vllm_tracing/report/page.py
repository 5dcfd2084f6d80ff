"""The HTML report: the assets beside this file, with the requests as JSON in the middle."""

import base64
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from importlib import resources
from typing import Any

from vllm_tracing.reading.causes import label_of, main_cause, phase_of
from vllm_tracing.reading.diagnosis import diagnose
from vllm_tracing.reading.facts import facts_of
from vllm_tracing.reading.model import Phase, Request, Traces
from vllm_tracing.reading.summary import SIMULATED_NOTE, Summary, summarize
from vllm_tracing.reading.wording import count, duration, escape, moment, percent

_SCRIPTS = ("data.js", "view.js", "draw.js", "panel.js", "controls.js")
_MOST_CORES = 16


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets").joinpath(name).read_text("utf-8")


def _policy_hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _embedded(value: object) -> str:
    # With no "<", nothing in the data can end its script element.
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


class _Rows:
    """Requests as arrays, in the order that data.js unpacks. Shared words are sent once."""

    def __init__(self, requests: list[Request]) -> None:
        self.words: dict[str, int] = {}
        self.index = {request: index for index, request in enumerate(requests)}
        self._origin_ns = requests[0].start_ns

    def _word(self, text: str | None) -> int:
        return self.words.setdefault(escape(text or ""), len(self.words))

    def _phases(self, phases: Iterable[Phase], origin_ns: int) -> list[int]:
        return [
            field
            for phase in phases
            for field in (
                self._word(phase.name),
                (phase.start_ns - origin_ns) // 1000,
                (phase.end_ns - origin_ns) // 1000,
                self._word(phase.wait_reason),
            )
        ]

    def row(self, request: Request) -> list[Any]:
        diagnosis, cause = diagnose(request), main_cause(request)
        cores = request.cores if len(request.cores) > 1 else ()
        return [
            escape(request.id),
            request.key,
            (request.start_ns - self._origin_ns) // 1000,
            (request.end_ns - request.start_ns) // 1000,
            self._word(request.outcome),
            self._word(label_of(cause) if cause else None),
            self._word(request.model),
            request.preemptions,
            round(request.stall_time * 1e6),
            self.index[request.culprit] if request.culprit else -1,
            escape(request.culprit_id or ""),
            self._phases(request.timeline(), request.start_ns),
            [self._phases(core.phases, request.start_ns) for core in cores[:_MOST_CORES]],
            len(request.cores) + request.cores_omitted,
            escape(diagnosis.sentence),
            [self._word(text) for advice in diagnosis.advice for text in advice],
            [x for label, value in facts_of(request) for x in (self._word(label), escape(value))],
        ]


def _tiles(summary: Summary, requests: int) -> list[list[str]]:
    unsuccessful = requests - summary.figures.outcomes.get("success", 0)
    tiles = [["Requests", f"{requests:,}", f"{unsuccessful:,} unsuccessful"]]
    for name, title in (
        ("duration", "Duration"),
        ("first_token", "First token"),
        ("longest_gap", "Longest gap"),
    ):
        if figures := summary.figures.latency.get(name):
            tiles.append([f"{title}, p50", duration(figures.p50), f"p99 {duration(figures.p99)}"])
    counts = {
        "With a culprit": summary.figures.with_culprit,
        "Preempted": summary.figures.preempted,
    }
    for title, number in counts.items():
        tiles.append([title, f"{number:,}", f"{percent(number / requests)} of requests"])
    return tiles


def _cause(cause: str, seconds: float, share: float) -> dict[str, Any]:
    label = escape(label_of(cause))
    return {"label": label, "phase": phase_of(cause), "us": seconds * 1e6, "share": share}


def _overview(traces: Traces, rows: _Rows) -> dict[str, Any]:
    summary = summarize(traces)
    # Only base names: the page gets passed on, and a path says who and where its author is.
    names = [os.path.basename(path) for path in traces.files]
    about = [
        names[0] if len(names) == 1 else count(len(names), "file"),
        *summary.models[:2],
        f"{duration((summary.end_ns - summary.start_ns) / 1e9)} from {moment(summary.start_ns)}",
    ]
    notes = [note for note in summary.notes if note != SIMULATED_NOTE]
    for warning in traces.warnings[:5]:
        for path, name in zip(traces.files, names, strict=True):
            warning = warning.replace(path, name)
        notes.append(warning)
    return {
        "about": escape(" · ".join(about)),
        "simulated": SIMULATED_NOTE if traces.simulated else None,
        "notes": [escape(note) for note in notes],
        "originMs": summary.start_ns // 1000 / 1000,
        "tiles": _tiles(summary, len(traces.requests)),
        "causes": [_cause(*total[:3]) for total in summary.figures.causes],
        "slowest": [rows.index[request] for request in summary.slowest],
        "culprits": [
            {
                "id": escape(culprit.id or f"tenant {culprit.tenant}"),
                "index": rows.index[culprit.request] if culprit.request else -1,
                "victims": culprit.victims,
                "us": culprit.seconds * 1e6,
            }
            for culprit in summary.culprits
        ],
    }


def page(traces: Traces, on_progress: Callable[[float], None] | None = None) -> Iterator[str]:
    style = _asset("style.css")
    script = '"use strict";\n' + "\n".join(map(_asset, _SCRIPTS))
    before, after = _asset("page.html").split("@DATA@")
    # The policy forbids every request, and every script but this one.
    before = before.replace("@STYLE_HASH@", _policy_hash(style))
    yield before.replace("@SCRIPT_HASH@", _policy_hash(script)).replace("@STYLE@", style)
    rows = _Rows(traces.requests)
    yield f'{{"overview":{_embedded(_overview(traces, rows))},"rows":['
    for index, request in enumerate(traces.requests):
        yield ("," if index else "") + "\n" + _embedded(rows.row(request))
        if on_progress:
            on_progress(index / len(traces.requests))
    yield f'],"words":{_embedded(list(rows.words))}}}'
    yield after.replace("@SCRIPT@", script)
