"""What a reader must know before trusting the figures."""

import numpy as np

from vllm_tracing.analysis.model import Request, Traces
from vllm_tracing.analysis.wording import clock, count, duration, listed

SIMULATED_NOTE = "The device was simulated: vLLM and its scheduler ran, but no model did."
_DERIVED = (
    "no verdict, so the causes are derived from the phases. Own prefill and own decode can then "
    "include slow steps and what other requests added, and no one is named for a queue."
)


def _servers_note(traces: Traces) -> str | None:
    servers, starts = traces.table.groups("server"), traces.table["start_ns"]
    if len(servers) < 2:
        return None
    runs = sorted((starts[rows[0]], starts[rows[-1]]) for rows in servers.values())
    in_turn = all(earlier[1] < later[0] for earlier, later in zip(runs, runs[1:], strict=False))
    kinds = {(server.host, server.resource.get("service.name")) for server in servers}
    what = "runs of a server" if in_turn and len(kinds) == 1 else "servers"
    names = listed(sorted(server.name for server in servers))
    return f"These are {len(servers):,} {what} ({names}), read as one."


def coverage_note(traces: Traces) -> str | None:
    """Whether these are all of the traffic."""
    coverage, parts = traces.coverage, []
    unlogged = [each for each in coverage if not each.server.is_logged]
    ratios = sorted({each.ratio for each in unlogged if each.ratio is not None})
    if unsampled := sum(each.unsampled_requests for each in unlogged):
        at = f" at {' and '.join(f'{100 * ratio:g}%' for ratio in ratios)}" if ratios else ""
        by = "the callers' own sampling" if ratios == [1] else f"sampling{at}"
        parts.append(f"{by} left out {count(unsampled, 'request')}")
    elif ratios and ratios[0] < 1:
        parts.append(f"it was sampled at {100 * ratios[0]:g}%")
    if key := traces.only_traced_for:
        parts.append(f"only the sampled traces have {key}")
    if shed := sum(each.shed_requests for each in unlogged):
        parts.append(f"the tracer gave up {count(shed, 'request')} under overload")
    if dropped := sum(each.dropped_records + each.dropped_spans for each in coverage):
        parts.append(f"{dropped:,} records or spans were lost")
    if paused := sum(each.end_ns - each.start_ns for each in coverage if each.paused):
        parts.append(f"tracing was paused for {duration(paused / 1e9)}")
    if holes := [hole for hole in traces.holes if hole.requests]:
        first = f"{clock(holes[0].start_ns)} to {clock(holes[0].end_ns)}"
        more = f" and at {count(len(holes) - 1, 'other time')}" if len(holes) > 1 else ""
        parts.append(
            f"it lacks {count(sum(hole.requests or 0 for hole in holes), 'request')} from "
            f"{first}{more}, which went to another file or were lost. Rates leave that time out"
        )
    return f"This is not all of the traffic: {'; '.join(parts)}." if parts else None


def notes_on(traces: Traces) -> list[str]:
    notes = [
        SIMULATED_NOTE if traces.simulated else None,
        _servers_note(traces),
        coverage_note(traces),
    ]
    table = traces.table
    if (with_trace := traces.traced) < traces.table.size:
        traced = f"{with_trace:,} of these" if with_trace else "none"
        notes.append(f"The figures are from the request log. The files have traces of {traced}.")
    if kept := int(traces.is_beyond_the_ratio.sum()):
        notes.append(
            f"Sampling kept {kept:,} more for being slow, unsuccessful or a culprit. They are "
            "listed, but stay out of the figures, as the file has no request log."
        )
    if core_only := int(traces.rows["core_only"].sum()):
        notes.append(f"Only the engine core's side is known for {count(core_only, 'request')}.")
    if wholes := np.count_nonzero(table["prefill_server"]):
        notes.append(
            f"{wholes:,} of these ran on a prefill node and a decode node, and count once. "
            "A server's own figures are of its half."
        )
    if halves := np.count_nonzero(table["split_role"]):
        notes.append(f"{halves:,} of these are one half of a request that was split between nodes.")
    if partial := int(traces.rows["partial"].sum()):
        notes.append(f"Some records were missing for {count(partial, 'request')}.")
    if derived := int((table["derived"] & ~table["turned_away"]).sum()):
        subject = "This trace has" if table["derived"].all() else f"{derived:,} of these have"
        notes.append(f"{subject} {_DERIVED}")
    return [note for note in notes if note]


def notes_on_request(request: Request, traces: Traces) -> list[str]:
    notes = [SIMULATED_NOTE] if traces.simulated else []
    if request.split_role:
        notes.append(f"This is only the {request.split_role} node's half of a split request.")
    if request.is_derived and request.cores:
        notes.append(f"This trace has {_DERIVED}")
    if omitted := sum(core.phases_omitted for core in request.cores):
        notes.append(f"{omitted:,} phases were left out, so the bars give totals, not their order.")
    return notes
