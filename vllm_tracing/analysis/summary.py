"""What `explain` and the report say about a whole set of requests."""

import heapq
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from vllm_tracing.analysis.figures import Figures, figures_of
from vllm_tracing.analysis.joining import culprit_ids
from vllm_tracing.analysis.model import Request, Traces
from vllm_tracing.analysis.rebuilding import requests_of
from vllm_tracing.analysis.selection import Groups, group_by
from vllm_tracing.analysis.table import Table, among
from vllm_tracing.analysis.wording import clock, count, duration, listed
from vllm_tracing.schema.causes import ROUTINE

NOTABLE_SECONDS = 1.0

SIMULATED_NOTE = "The device was simulated: vLLM and its scheduler ran, but no model did."
_DERIVED = (
    "no verdict, so the causes are derived from the phases. Own prefill and own decode can then "
    "include slow steps and what other requests added, and no one is named for a queue."
)


@dataclass(slots=True)
class Offender:
    """A request that others name, or a tenant (with no `id`) whose requests did so together."""

    id: str | None
    tenant: str | None
    request: Request | None  # None if its own trace is not in the files.
    cause: str | None
    victims: int = 0
    seconds: float = 0.0  # Its own share of what those victims lost.
    beyond_routine: float = 0.0  # The part that was unusual, or much of its victim's time.

    @property
    def is_notable(self) -> bool:
        return self.cause not in ROUTINE or self.beyond_routine >= NOTABLE_SECONDS

    @property
    def delayed_others(self) -> float | None:
        """What it cost all requests, also those that it cost too little to be named."""
        return self.request.verdict.delayed_others if self.request else None


@dataclass(slots=True)
class Summary:
    start_ns: int
    end_ns: int
    models: list[str]
    figures: Figures
    tenants: Groups | None  # None if no request has one.
    slowest: list[Request]
    culprits: list[Offender]
    notes: list[str]


def culprits_of(traces: Traces, top: int) -> list[Offender]:
    """By each one's own share of what these requests lost."""
    rows = traces.rows
    victims = rows.rows(rows["has_culprit"] & (~rows["uncounted"] | traces.is_beyond_the_ratio))
    span_ids, tenants, ids = (
        victims["culprit_span_id"],
        victims["culprit_tenant"],
        culprit_ids(rows),
    )
    owed = np.nan_to_num(victims["culprit_time"])
    beyond_routine = owed * (victims["unusual"] | (owed >= victims["duration"] / 3))
    members: defaultdict[tuple[str, str | None], list[int]] = defaultdict(list)
    for row, (span_id, tenant) in enumerate(zip(span_ids, tenants, strict=True)):
        members[span_id, None if span_id else tenant].append(row)
    worst = heapq.nlargest(top, members.values(), key=lambda own: sum(owed[own].tolist()))
    traced = rows.whole.rows(among(rows.whole["span_id"], span_ids[[own[0] for own in worst]]))
    requests = {each.span_id: each for each in requests_of(traced.rows(traced.has("id")))}
    return [
        Offender(
            id=span_id and ids.get(span_id, f"span {span_id}"),
            tenant=tenants[own[0]],
            request=requests.get(span_id),
            cause=victims["culprit_cause"][own[0]],
            victims=len(own),
            seconds=float(owed[own].sum()),
            beyond_routine=float(beyond_routine[own].sum()),
        )
        for own in worst
        for span_id in [span_ids[own[0]]]
    ]


def _servers_note(traces: Traces) -> str | None:
    servers, starts = traces.table.groups("server"), traces.table["start_ns"]
    if len(servers) < 2:
        return None
    runs = sorted((starts[rows[0]], starts[rows[-1]]) for rows in servers.values())
    in_turn = all(earlier[1] < later[0] for earlier, later in zip(runs, runs[1:], strict=False))
    kinds = {(server.host, server.resource.get("service.name")) for server in servers}
    what = "runs of a server" if in_turn and len(kinds) == 1 else "servers"
    names = listed(sorted(server.name for server in servers))
    return f"These are {len(servers):,} {what} ({names}), read as one. --by server compares them."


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
    """What a reader must know before trusting the figures."""
    notes = [
        SIMULATED_NOTE if traces.simulated else None,
        _servers_note(traces),
        coverage_note(traces),
    ]
    columns = traces.table
    if (with_trace := traces.traced) < traces.table.size:
        traced = f"{with_trace:,} of these" if with_trace else "none"
        notes.append(f"The figures are from the request log. The files have traces of {traced}.")
    if kept := int(traces.is_beyond_the_ratio.sum()):
        notes.append(
            f"Sampling kept {kept:,} more for being slow, unsuccessful or a culprit. They are "
            "listed, but stay out of the figures, as the file has no request log."
        )
    if core_only := sum([request.core_only for request in traces.requests]):
        notes.append(f"Only the engine core's side is known in {count(core_only, 'trace')}.")
    if wholes := np.count_nonzero(columns["prefill_server"]):
        notes.append(
            f"{wholes:,} of these ran on a prefill node and a decode node, and count once. "
            "--by server shows each node's half."
        )
    if halves := np.count_nonzero(columns["split_role"]):
        notes.append(f"{halves:,} of these are one half of a request that was split between nodes.")
    if partial := sum([request.partial for request in traces.requests]):
        notes.append(f"Some records were missing for {count(partial, 'trace')}.")
    if derived := int((columns["derived"] & ~columns["turned_away"]).sum()):
        subject = "This trace has" if columns["derived"].all() else f"{derived:,} of these have"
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


def models_of(table: Table) -> list[str]:
    """The most used first."""
    return [name for name, _ in Counter(table["model"].tolist()).most_common() if name]


def summarize(traces: Traces, top: int, most_tenants: int) -> Summary:
    start_ns, end_ns = traces.extent()
    has_tenants = traces.table["tenant"].astype(bool).any()
    return Summary(
        start_ns=start_ns,
        end_ns=end_ns,
        models=models_of(traces.table),
        figures=figures_of(traces.table, traces.timelines),
        tenants=group_by(traces, "tenant", most_tenants) if has_tenants else None,
        slowest=requests_of(
            traces.rows.rows(np.argsort(-traces.rows["duration"], kind="stable")[:top])
        ),
        culprits=culprits_of(traces, top),
        notes=notes_on(traces),
    )
