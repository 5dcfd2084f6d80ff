"""What `explain` and the report say about a whole set of requests."""

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from vllm_tracing.analysis.figures import Figures, figures_of
from vllm_tracing.analysis.model import Request, Traces
from vllm_tracing.analysis.selection import Groups, group_by
from vllm_tracing.analysis.table import Table
from vllm_tracing.analysis.wording import count, duration
from vllm_tracing.schema.causes import MATTERS_SECONDS, ROUTINE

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
    is_notable: bool = False  # It cost someone more than the routine sharing of steps.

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


def culprits_of(requests: Sequence[Request]) -> list[Offender]:
    """By each one's own share of what these requests lost."""
    culprits: dict[tuple[str | None, str | None], Offender] = {}
    for victim in requests:
        if blame := victim.blame:
            key = victim.culprit.span_id if victim.culprit else blame.span_id or blame.request_id
            culprit = culprits.setdefault(
                (key, None if key else blame.tenant),
                Offender(
                    id=victim.culprit_id,
                    tenant=blame.tenant,
                    request=victim.culprit,
                    cause=blame.cause,
                ),
            )
            culprit.victims += 1
            culprit.seconds += blame.seconds
            is_routine = blame.cause in ROUTINE and not victim.verdict.unusual
            culprit.is_notable |= not is_routine or blame.seconds >= MATTERS_SECONDS
    return sorted(culprits.values(), key=lambda culprit: -culprit.seconds)


def _servers_note(traces: Traces) -> str | None:
    spans = {request.server: [request.start_ns, 0] for request in reversed(traces.requests)}
    if len(spans) < 2:
        return None
    for request in traces.requests:
        spans[request.server][1] = request.start_ns
    runs = sorted(spans.values())
    in_turn = all(earlier[1] < later[0] for earlier, later in zip(runs, runs[1:], strict=False))
    what = "runs of a server" if in_turn and len({s.host for s in spans}) == 1 else "servers"
    names = sorted(server.name for server in spans)
    listed = ", ".join(names[:4]) + (", ..." if len(names) > 4 else "")
    return f"These are {len(names):,} {what} ({listed}), read as one. --by server compares them."


def coverage_note(traces: Traces) -> str | None:
    """Whether these are all of the traffic."""
    coverage, ratios, parts = traces.coverage, traces.sampling_ratios, []
    if unsampled := sum(each.unsampled_requests for each in coverage):
        at = f" at {' and '.join(f'{100 * ratio:g}%' for ratio in ratios)}" if ratios else ""
        by = "the callers' own sampling" if ratios == [1] else f"sampling{at}"
        parts.append(f"{by} left out {count(unsampled, 'request')}")
    elif ratios and ratios[0] < 1:
        parts.append(f"it was sampled at {100 * ratios[0]:g}%")
    if shed := sum(each.shed_requests for each in coverage):
        parts.append(f"the tracer gave up {count(shed, 'request')} under overload")
    if dropped := sum(each.dropped_records + each.dropped_spans for each in coverage):
        parts.append(f"{dropped:,} records or spans were lost")
    if paused := sum(each.end_ns - each.start_ns for each in coverage if each.paused):
        parts.append(f"tracing was paused for {duration(paused / 1e9)}")
    return f"This is not all of the traffic: {'; '.join(parts)}." if parts else None


def notes_on(traces: Traces) -> list[str]:
    """What a reader must know before trusting the figures."""
    notes = [
        SIMULATED_NOTE if traces.simulated else None,
        _servers_note(traces),
        coverage_note(traces),
    ]
    if kept := sum([request.kept_for is not None for request in traces.requests]):
        notes.append(
            f"Sampling kept {kept:,} of these for being slow, unsuccessful or a culprit, so the "
            "figures look worse than the whole traffic's."
        )
    if core_only := sum([request.core_only for request in traces.requests]):
        notes.append(f"Only the engine core's side is known for {core_only:,} of these.")
    if wholes := sum([request.handover is not None for request in traces.requests]):
        notes.append(
            f"{wholes:,} of these ran on a prefill node and a decode node, and count once. "
            "--by server shows each node's half."
        )
    if halves := sum([request.split_role is not None for request in traces.requests]):
        notes.append(f"{halves:,} of these are one half of a request that was split between nodes.")
    if partial := sum([request.partial for request in traces.requests]):
        notes.append(f"Only part of the trace is here for {partial:,} of these.")
    if derived := sum([r.is_derived and not r.was_turned_away for r in traces.requests]):
        is_all = all(request.is_derived for request in traces.requests)
        notes.append(f"{'This trace has' if is_all else f'{derived:,} of these have'} {_DERIVED}")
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


def summarize(traces: Traces, table: Table, top: int, most_tenants: int) -> Summary:
    requests = traces.requests
    figures, (start_ns, end_ns) = figures_of(table, traces.timelines), traces.extent()
    return Summary(
        start_ns=start_ns,
        end_ns=end_ns,
        models=[name for name, _ in Counter([r.model for r in requests if r.model]).most_common()],
        figures=figures,
        tenants=group_by(traces, table, "tenant", most_tenants)
        if any(r.tenant for r in requests)
        else None,
        slowest=heapq.nlargest(top, requests, key=lambda request: request.seconds),
        culprits=culprits_of(requests)[:top],
        notes=notes_on(traces),
    )
