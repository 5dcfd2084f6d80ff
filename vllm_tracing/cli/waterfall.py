"""One request in the terminal: a row for each phase on a common time axis, and what it means."""

from collections.abc import Sequence

from vllm_tracing.analysis.diagnosis import diagnose
from vllm_tracing.analysis.facts import facts_of
from vllm_tracing.analysis.model import Handover, Request
from vllm_tracing.analysis.wording import count, duration, moment, percent
from vllm_tracing.cli.terminal import PHASE_STYLES, Terminal, spaced, width_of
from vllm_tracing.schema.causes import HANDOVER, cause_named, threshold
from vllm_tracing.schema.core import Phase
from vllm_tracing.schema.names import TIME_PARTS

_MOST_CORES = 8
_MOST_VICTIMS = 5
_ROOM_BESIDE_THE_BARS = 52


def outcome_text(outcome: str, terminal: Terminal) -> str:
    style = {"success": "green", "engine_error": "red"}.get(outcome, "yellow")
    return terminal.paint(terminal.text(outcome, 20), style)


def cause_text(cause: str | None, terminal: Terminal) -> str:
    return terminal.text(cause_named(cause or "").label, 26)


def cause_row(cause: str, seconds: float, share: float, terminal: Terminal) -> list[str]:
    style = PHASE_STYLES.get(cause_named(cause).phase, "cyan")
    bar = terminal.bar(share, min(max(terminal.width - 70, 6), 30), style)
    return [cause_text(cause, terminal), duration(seconds), percent(share), bar]


def waterfall(request: Request, terminal: Terminal) -> list[str]:
    name, outcome = terminal.text(request.id), outcome_text(request.outcome, terminal)
    title = f"{terminal.paint(name, 'bold')}  {outcome}  {duration(request.seconds)}"
    if request.handover:
        title += " across two nodes"
        phases = _rows_by_node(request.handover, request, terminal)
    else:
        phases = terminal.table((), _rows(request, request, terminal), "<><<")
    diagnosis = diagnose(request)
    return spaced(
        [title, *_facts(request, terminal)],
        phases,
        _ledger(request, terminal),
        terminal.wrap(diagnosis.sentence),
        *(_advice(*each, terminal) for each in diagnosis.advice),
        _culprit(request, terminal),
        _victims(request, terminal),
    )


def _facts(request: Request, terminal: Terminal) -> list[str]:
    trace = "caller's trace" if request.parent_id else "trace"
    facts = [f"{label} {value}" for label, value in facts_of(request)]
    facts += [moment(request.start_ns), f"{trace} {request.trace_id}", f"span {request.span_id}"]
    lines = terminal.flow(terminal.text(fact, max(terminal.width - 2, 40)) for fact in facts)
    return [terminal.paint(line, "dim") for line in lines]


def _track(phases: Sequence[Phase], axis: Request, terminal: Terminal) -> str:
    width = max(terminal.width - _ROOM_BESIDE_THE_BARS, 12)
    scale = width / max(axis.end_ns - axis.start_ns, 1)
    full, sliver, empty = "█▏·" if terminal.unicode else "#|."
    cells = [terminal.paint(empty, "dim")] * width
    # Longer phases are drawn last, and win a cell that several share.
    for phase in sorted(phases, key=lambda phase: phase.seconds):
        start = min(max((phase.start_ns - axis.start_ns) * scale, 0), width)
        end = min(max((phase.end_ns - axis.start_ns) * scale, 0), width)
        first = min(round(start), width - 1)
        mark = terminal.paint(
            full if end - start >= 0.5 else sliver, PHASE_STYLES.get(phase.name, "cyan")
        )
        for cell in range(first, max(round(end), first + 1)):
            cells[cell] = mark
    return "".join(cells)


def _note(name: str, phases: list[Phase], request: Request) -> str:
    core = request.main_core if len(request.followed_cores) == 1 else None
    notes = [f"{len(phases)} times"] if len(phases) > 1 and name != "decode" else []
    longest = max(phases, key=lambda phase: phase.seconds)
    # Every request passes through the queue, and an instant there needs no reason.
    instant = longest.wait_reason == "unknown" and longest.seconds < 0.2 * request.seconds
    if longest.wait_reason and not instant:
        notes.append(longest.wait_reason)
    if core and name == "prefill" and core.prompt_tokens:
        notes.append(count(core.prompt_tokens, "token"))
    if core and name == "recompute" and core.recomputed_tokens:
        notes.append(count(core.recomputed_tokens, "token"))
    if core and name == "decode":
        # A core can be a token ahead of what the client was sent.
        if tokens := (request if len(request.cores) == 1 else core).output_tokens:
            notes.append(count(tokens, "token"))
    return ", ".join(notes)


def _preprocess_parts(request: Request, terminal: Terminal) -> list[list[str]]:
    """Only where preprocess took long enough for its parts to be of interest."""
    whole = request.times.get("preprocess") or 0.0
    if whole < max(0.05, threshold(request.seconds)):
        return []
    fetch = request.media_fetch_time
    notes = {"render": f"{duration(fetch)} fetching media" if fetch else "", "wait": "for a thread"}
    return [
        [f"  {terminal.text(part, 8)}", duration(seconds), "", notes.get(part, "")]
        for part, seconds in request.preprocess.items()
        if seconds >= 0.01 * whole
    ]


def _rows(request: Request, axis: Request, terminal: Terminal) -> list[list[str]]:
    timeline, last, followed = request.timeline(), request.main_core, request.followed_cores
    rows, longest = [], max(request.times, key=request.times.__getitem__, default=None)
    for name in TIME_PARTS:
        if phases := [phase for phase in timeline if phase.name == name]:
            seconds = sum(phase.seconds for phase in phases)
            note = terminal.text(_note(name, phases, request), 25)
            label = terminal.paint(name, "bold") if name == longest else name
            rows.append([label, duration(seconds), _track(phases, axis, terminal), note])
            rows += _preprocess_parts(request, terminal) if name == "preprocess" else []
    if len(request.cores) > 1:
        rows.append([""])
        for number, core in enumerate(request.cores, start=1):
            if number <= _MOST_CORES or core is last:
                note = count(core.output_tokens, "token") if core.output_tokens else ""
                note += (", " if note else "") + "shown above" if core in followed else ""
                length = duration((core.end_ns - core.start_ns) / 1e9)
                rows.append([f"core {number}", length, _track(core.phases, axis, terminal), note])
        shown = len({*request.cores[:_MOST_CORES], last})
        if hidden := len(request.cores) - shown + request.cores_omitted:
            rows.append([f"{hidden:,} more"])
    return rows


def _ledger(request: Request, terminal: Terminal) -> list[str]:
    ledger = request.verdict.ledger if request.cores else {}
    whole = sum(ledger.values())
    rows = [
        cause_row(cause, seconds, seconds / whole, terminal)
        for cause, seconds in sorted(ledger.items(), key=lambda item: -item[1])
        if seconds >= 0.005 * whole > 0
    ]
    return terminal.table(("Cause", "Time", "Share", ""), rows, "<>><")


def _advice(setting: str | None, effect: str, terminal: Terminal) -> list[str]:
    title = f"Setting: {terminal.paint(setting, 'cyan', 'bold')}" if setting else "Advice:"
    return [f"  {title}", *terminal.wrap(effect, indent="    ")]


def _culprit(request: Request, terminal: Terminal) -> list[str]:
    if not (blame := request.blame):
        return []
    name = terminal.text(request.culprit_id or f"tenant {blame.tenant}")
    about = [f"tenant {blame.tenant}"] if request.culprit_id and blame.tenant else []
    about += [f"its share {duration(blame.seconds)}"]
    if request.culprit_id:
        about.append(f"span {request.culprit.span_id}" if request.culprit else "not in the file")
    details = terminal.paint(terminal.text(f"({', '.join(about)})"), "dim")
    line = f"  Culprit: {terminal.paint(name, 'bold')}"
    fits = width_of(f"{line} {details}") <= terminal.width
    return [f"{line} {details}"] if fits else [line, f"    {details}"]


def _victims(request: Request, terminal: Terminal) -> list[str]:
    rows = [
        [terminal.text(victim.id, 48), duration(victim.blame.seconds), victim.span_id]
        for victim in request.victims[:_MOST_VICTIMS]
        if victim.blame
    ]
    more = len(request.victims) - _MOST_VICTIMS
    lines = terminal.table(("Victim", "Cost it", "Span"), rows, "<><")
    return lines + [f"  and {more:,} more"] * (more > 0)


def _rows_by_node(handover: Handover, whole: Request, terminal: Terminal) -> list[str]:
    """A request's halves on a prefill node and a decode node, on one time axis."""
    prefill, decode = (_rows(half, whole, terminal) for half in handover)
    between = [
        ["hand-over", duration(gap.seconds), _track([gap], whole, terminal), "between the nodes"]
        for gap in whole.timeline()
        if gap.name == HANDOVER
    ]
    table = terminal.table((), prefill + between + decode, "<><<")

    def heading(role: str, half: Request) -> str:
        name = terminal.paint(terminal.text(half.server.name, 40), "bold")
        span = f"(span {half.span_id})" if half.span_id else half.id
        return f"  {role} node {name} {terminal.paint(span, 'dim')}"

    table.insert(len(prefill + between), heading("Decode", handover.decode))
    return [heading("Prefill", handover.prefill), *table]
