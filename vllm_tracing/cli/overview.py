"""Many requests in the terminal: bad periods, percentiles, causes, the slowest, the culprits."""

from collections.abc import Sequence

from msgspec.structs import astuple

from vllm_tracing.analysis.diagnosis import is_mostly_shared
from vllm_tracing.analysis.figures import MEASURES, Figures
from vllm_tracing.analysis.investigation import Investigation
from vllm_tracing.analysis.model import Request
from vllm_tracing.analysis.period_words import title_of, what_happened, why
from vllm_tracing.analysis.periods import BadPeriod
from vllm_tracing.analysis.wording import clock, count, duration, listed, moment, percent
from vllm_tracing.cli.bill import cost_lines
from vllm_tracing.cli.engine_events import event_lines
from vllm_tracing.cli.replica_table import replica_lines
from vllm_tracing.cli.side_by_side import comparison_sections, group_tables
from vllm_tracing.cli.slo import slo_lines
from vllm_tracing.cli.terminal import Terminal
from vllm_tracing.cli.waterfall import cause_row, cause_text, outcome_text
from vllm_tracing.schema.causes import NO_LOSS


def overview(found: Investigation, terminal: Terminal, top: int = 5) -> list[str]:
    figures = found.figures
    hint = "For one request, add --request and part of its id."
    sections = {}
    if found.slo:
        sections["SLO"] = slo_lines(found.slo, terminal, found.by, found.spans_days)
    if found.cost:
        sections["Cost"] = cost_lines(found.cost, found.by, terminal)
    if found.by and found.groups:
        if found.by == "server":
            sections["Replicas"] = replica_lines(found.replicas, terminal, top)
        latency, time = group_tables(found.by, found.groups, figures, terminal)
        sections |= {"Latency": latency, "Time used, cost to others and lost": time}
        hint = f"For one of them, add --where {terminal.text(found.by)}=VALUE."
    else:
        sections["Bad periods"] = _bad_periods(found, terminal, top)
        sections["Replicas"] = replica_lines(found.replicas, terminal, top)
        sections["Freezes, crashes and starts"] = event_lines(found, terminal, top)
        if found.against_the_rest:
            sections |= comparison_sections(found.against_the_rest, terminal, period=True)
        else:
            sections["Latency"] = _latency(figures, terminal)
            sections["Where the time went"] = cause_lines(figures, terminal)
            sections["Engine"] = _engine(figures, terminal)
        sections["Prefix cache"] = _cache(figures, terminal)
        if found.tenants and found.tenants.size > 1:
            _, sections["Tenants"] = group_tables("Tenant", found.tenants, figures, terminal)
        sections["Slowest requests"] = _slowest(found, terminal)
        sections["Worst culprits"] = _culprits(found, terminal)
    return [*_header(found, terminal), *terminal.sections(sections, hint)]


def _header(found: Investigation, terminal: Terminal) -> list[str]:
    figures = found.figures
    start_ns, end_ns = found.period or found.traces.extent()
    length = duration((end_ns - start_ns) / 1e9)
    title = (
        f"{count(figures.requests, 'request')} {'in flight ' if found.period else ''}in {length}"
    )
    lines = [f"{terminal.paint(title, 'bold')}, from {moment(start_ns)}"]
    counts = [f"{n:,} {outcome_text(name, terminal)}" for name, n in figures.outcomes.items()]
    counts += [f"{figures.preempted:,} preempted"] if figures.preempted else []
    lines += terminal.flow(counts)
    lines += terminal.wrap(listed(found.models, 3), "dim")
    notes, rest = list(found.notes), found.against_the_rest
    if found.period and not found.by:
        notes += (
            rest.warnings if rest else ["No request lies outside this period to compare it with."]
        )
    return lines + terminal.wrap(notes, "yellow")


def _bad_periods(found: Investigation, terminal: Terminal, top: int) -> list[str]:
    periods, with_date = found.bad_periods, found.spans_days
    if periods is None:
        return terminal.wrap("Too little traffic to tell: it takes half a minute's worth.", "dim")
    names = listed([server.name for server in found.too_little_traffic])
    untold = terminal.wrap(f"Too little traffic to tell on {names}.", "dim") if names else []
    if not periods:
        where = " on the others" if names else ""
        return [*untold, f"  None{where}: nothing stayed far from its usual level."]
    worst = sorted(periods, key=lambda period: -period.severity)[: max(top, 10)]
    lines = []
    for period in (each for each in periods if each in worst):
        server = f" on {period.server.name}" if len(found.traces.servers) > 1 else ""
        when = f"{clock(period.start_ns, with_date=with_date)} to {_end(period, False)}"
        title = terminal.paint(terminal.text(title_of(period)), "red", "bold")
        lines.append(f"  {when} ({duration(period.seconds)}){terminal.text(server)}  {title}")
        lines += terminal.wrap(f"{what_happened(period)} {why(period)}", indent="    ")
    lines += terminal.more(len(periods) - len(worst), "milder ones")
    if not found.period:
        times = clock(worst[0].start_ns, with_date=with_date), _end(worst[0], with_date)
        since, until = (f"'{time}'" if with_date else time for time in times)
        lines += terminal.wrap(f"For more on one, add --since {since} --until {until}", "dim")
    return lines + untold


def _end(period: BadPeriod, with_date: bool) -> str:
    """Rounded up, so that --until takes in all of it."""
    return clock(period.end_ns + 10**9 - 1, with_date=with_date)


def _latency(figures: Figures, terminal: Terminal) -> list[str]:
    rows = [
        [MEASURES[name], *map(duration, each.ranks), f"{each.samples:,}"]
        for name, each in figures.latency.items()
        if figures.shows(name)
    ]
    lines = terminal.table(("", "p50", "p90", "p99", "max", "Count"), rows, "<>>>>>")
    if figures.shows("token_gap") and figures.shows("stream_gap"):
        lines += terminal.wrap("ITL is the engine's. Clients were sent longer gaps.", "yellow")
    return lines


def cause_lines(figures: Figures, terminal: Terminal) -> list[str]:
    rows = [
        cause_row(cause, seconds, share, terminal)
        + [f"{requests:,}" if requests and cause not in NO_LOSS else ""]
        for cause, seconds, share, requests in map(astuple, figures.causes)
        if share >= 0.001 or requests
    ]
    header = ("Cause", "Time", "Share", "", "Main cause of")
    lines = terminal.table(header, rows, "<>><>")
    if figures.unusual is not None and any(t.cause == "others_prefill" for t in figures.causes):
        unusual = f"{figures.unusual:,} of {count(figures.requests, 'request')}"
        note = f"Sharing steps is how a busy server works. {unusual} had an unusual loss."
        lines += terminal.wrap(note, "dim")
    return lines


def _engine(figures: Figures, terminal: Terminal) -> list[str]:
    if (state := figures.engine) is None:
        return []
    means = f"{state.running:,.0f} running and {state.waiting:,.1f} waiting on average"
    most = f"at most {state.most_waiting:,.0f} waiting"
    return terminal.flow([means, most, f"KV cache {percent(state.kv_usage or 0)}"])


def _cache(figures: Figures, terminal: Terminal) -> list[str]:
    misses = [miss for miss in figures.cache_misses if miss.reason != "new"]
    if not figures.cache_hit_rate and not misses:
        return []
    text = f"It held {percent(figures.cache_hit_rate or 0)} of the prompt tokens."
    rows = [
        [terminal.text(reason, 26), f"{requests:,}", f"{tokens:,}" if tokens else "-"]
        for reason, requests, tokens in map(astuple, figures.cache_misses)
    ]
    header = ("Missed as", "Requests", "Tokens computed again")
    return terminal.wrap(text) + terminal.table(header, rows, "<>>")


def _slowest(found: Investigation, terminal: Terminal) -> list[str]:
    rows = [
        [
            terminal.text(request.id, max(terminal.width - 72, 18)),
            clock(request.start_ns),
            duration(request.seconds),
            duration(request.verdict.lost),
            _main_cause(request, terminal),
            outcome_text(request.outcome, terminal),
        ]
        for request in found.slowest
    ]
    return terminal.table(
        ("Request", "Arrived", "Time", "Lost", "Main cause", "Outcome"), rows, "<<>><<"
    )


def _main_cause(request: Request, terminal: Terminal) -> str:
    """Beside a loss of most of its time, "own decode" would read as a contradiction."""
    if is_mostly_shared(request):
        return "routine sharing"
    return cause_text(request.verdict.cause, terminal)


def _culprits(found: Investigation, terminal: Terminal) -> list[str]:
    figures, culprits = found.figures, found.worst_culprits
    if not culprits and figures.with_culprit:
        return ["  No one: those that are named account for little of the time lost."]
    if not culprits:
        return ["  No request names a culprit."] if figures.requests else []
    # Without verdicts, there is no telling what was routine.
    if figures.unusual is not None and not any(each.is_notable for each in culprits):
        return ["  None caused more than the routine sharing of steps."]
    rows, footnote = [], ""
    for each in culprits:
        name = terminal.text(each.id or f"tenant {each.tenant}", max(terminal.width - 59, 20))
        if each.id and not each.span_id:
            name, footnote = f"{name}*", " * Its own trace is not in the file."
        cause = cause_text(each.cause, terminal)
        rows.append([name, f"{each.victims:,}", duration(each.seconds), cause])
    note = f"{figures.with_culprit:,} of {count(figures.requests, 'request')} name one.{footnote}"
    table = terminal.table(("Culprit", "Victims", "Its share", "Through"), rows, "<>><")
    return table + terminal.wrap(note, "dim")


def candidates(requests: Sequence[Request], terminal: Terminal) -> list[str]:
    """Ids can repeat, so each row leads with the span id, which picks one request."""
    rows = [
        [
            request.span_id,
            moment(request.start_ns),
            duration(request.seconds),
            terminal.text(request.id, max(terminal.width - 61, 20)),
        ]
        for request in requests
    ]
    return terminal.table(("Span", "Arrived", "Time", "Request"), rows, "<<><")
