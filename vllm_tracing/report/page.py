"""The HTML report: the assets beside this file, with the traces as JSON in the middle."""

import base64
import hashlib
import json
from collections.abc import Callable, Iterator
from importlib import resources

from vllm_tracing.analysis.model import Traces
from vllm_tracing.report.overview import extent_of, overview_of
from vllm_tracing.report.rows import Rows
from vllm_tracing.schema.slo import Slo

# They share one scope, and the last one starts the page.
_SCRIPTS = (
    "data.js",
    "format.js",
    "address.js",
    "search.js",
    "figures.js",
    "series.js",
    "charts.js",
    "incidents.js",
    "summary.js",
    "lanes.js",
    "draw.js",
    "panel.js",
    "gestures.js",
    "main.js",
)


def _asset(*path: str) -> str:
    file = resources.files(__package__).joinpath("assets")
    for name in path:
        file = file.joinpath(name)
    return file.read_text("utf-8")


def _policy_hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _embedded(value: object) -> str:
    # With no "<", nothing in the data can end its script element.
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def page(
    traces: Traces, on_progress: Callable[[float], None] | None = None, slo: Slo | None = None
) -> Iterator[str]:
    style = _asset("uplot", "uPlot.min.css") + _asset("style.css")
    # The licence asks to be included with every copy, and each page is one.
    library = f"/* uPlot\n{_asset('uplot', 'LICENSE')}*/\n{_asset('uplot', 'uPlot.iife.min.js')}"
    script = "\n".join(['"use strict";', library, *map(_asset, _SCRIPTS)])
    before, after = _asset("page.html").split("@DATA@")
    # The policy forbids every request, and every script but this one.
    before = before.replace("@STYLE_HASH@", _policy_hash(style))
    yield before.replace("@SCRIPT_HASH@", _policy_hash(script)).replace("@STYLE@", style)
    rows = Rows(traces.requests, origin_ns=extent_of(traces)[0] // 10**9 * 10**9)
    yield '{"rows":['
    for index, request in enumerate(traces.requests):
        yield ("," if index else "") + "\n" + _embedded(rows.row(request))
        if on_progress:
            on_progress(index / len(traces.requests))
    traffic = rows.traffic(traces.table)
    scale = traces.table.size / len(traffic) if traffic else 1
    yield f'],"traffic":{_embedded(traffic)},"scale":{scale},'
    yield f'"overview":{_embedded(overview_of(traces, rows, scale, slo))},'
    yield f'"words":{_embedded(list(rows.words))}}}'
    yield after.replace("@SCRIPT@", script)
