"""The HTML report: the assets beside this file, around the traces as compressed JSON."""

import base64
import gzip
import hashlib
from collections.abc import Callable, Iterator
from importlib import resources
from typing import Any

import msgspec

from vllm_tracing.analysis.as_json import as_json
from vllm_tracing.analysis.model import Traces
from vllm_tracing.analysis.periods import bad_periods
from vllm_tracing.analysis.wording import escape
from vllm_tracing.report.exact import summaries
from vllm_tracing.report.overview import extent_of, overview_of, seconds_in_a_block
from vllm_tracing.report.rows import Rows
from vllm_tracing.report.traffic import PageRows
from vllm_tracing.schema.slo import Slo

# They share one scope, and the last one starts the page.
_SCRIPTS = """data format address search figures answers series charts incidents summary groups
lanes draw panel gestures main""".split()
OnProgress = Callable[[float], None]


def _asset(path: str) -> str:
    return resources.files(__package__).joinpath(f"assets/{path}").read_text("utf-8")


def _policy_hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _escaped(data: Any) -> Any:
    """Any text can be a client's. A list that begins with a number holds no text."""
    if isinstance(data, dict):
        return {escape(key): _escaped(value) for key, value in data.items()}
    if isinstance(data, list | tuple) and data and not isinstance(data[0], int):
        return list(map(_escaped, data))
    return escape(data) if isinstance(data, str) else data


def _data_of(
    traces: Traces, by_node: Traces | None, slo: Slo | None, on_progress: OnProgress
) -> dict[str, Any]:
    """What assets/data.js unpacks. `by_node` has split requests as their halves."""
    periods = bad_periods(traces)
    traffic = PageRows(traces, by_node, periods.found or [])
    rows = Rows(traffic.requests, origin_ns=extent_of(traces)[0] // 10**9 * 10**9)
    requests = []
    for request, row in zip(traffic.requests, traffic.rows_of_requests, strict=True):
        requests.append(rows.of(request, row))
        on_progress(len(requests) / len(traffic.requests))
    is_exact = not traffic.is_thinned and seconds_in_a_block(traces) == 1
    return {
        "overview": overview_of(traces, rows, traffic, periods, slo),
        "exact": [] if is_exact else summaries(traces, by_node, periods.found or [], slo, rows),
        "requests": requests,
        "traffic": traffic.columns(rows, slo),
        "words": list(rows.words),
    }


def page(
    traces: Traces,
    on_progress: OnProgress = lambda share: None,
    slo: Slo | None = None,
    by_node: Traces | None = None,
) -> Iterator[str]:
    style = _asset("uplot/uPlot.min.css") + _asset("style.css")
    # The licence asks to be included with every copy, and each page is one.
    library = f"/* uPlot\n{_asset('uplot/LICENSE')}*/\n{_asset('uplot/uPlot.iife.min.js')}"
    script = "\n".join(['"use strict";', library, *(_asset(f"{name}.js") for name in _SCRIPTS)])
    data = msgspec.json.encode(_escaped(as_json(_data_of(traces, by_node, slo, on_progress))))
    parts = {
        "STYLE": style,
        "SCRIPT": script,
        "LOADER": _asset("load.js"),
        "DATA": base64.b64encode(gzip.compress(data, 6, mtime=0)).decode(),
    }
    # The policy forbids every request, and every script but these.
    parts |= {f"{name}_HASH": _policy_hash(parts[name]) for name in ("STYLE", "SCRIPT", "LOADER")}
    for piece in _asset("page.html").split("@"):
        yield parts.get(piece, piece)
