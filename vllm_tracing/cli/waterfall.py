"""One request in the terminal: a row for each phase on a common time axis, and what it means."""

from collections.abc import Sequence

from vllm_tracing.cli.terminal import PHASE_STYLES, Terminal, width_of
from vllm_tracing.names import TIME_PARTS
from vllm_tracing.reading.causes import diagnose
from vllm_tracing.reading.facts import facts_of
from vllm_tracing.reading.model import Core, Phase, Request
from vllm_tracing.reading.wording import count, duration, moment

_MOST_CORES = 8
_MOST_VICTIMS = 5
_ROOM_BESIDE_THE_BARS = 52


def outcome_text(outcome: str, terminal: Terminal) -> str:
    style = {"success": "green", "engine_error": "red"}.get(outcome, "yellow")
    return terminal.paint(terminal.text(outcome, 20), style)


def waterfall(request: Request, terminal: Terminal, *, brief: bool = False) -> list[str]:
    """`brief` leaves out the ids and the advice, for a list of many requests."""
    title = terminal.paint(terminal.text(request.id), "bold")
    lines = [f"{title}  {outcome_text(request.outcome, terminal)}  {duration(request.seconds)}"]
    facts = [f"{label} {value}" for label, value in facts_of(request)]
    trace = (
        f"caller's trace {request.trace_id}" if request.has_caller else f"trace {request.trace_id}"
    )
    if not brief:
        facts += [moment(request.start_ns), trace, f"span {request.span_id}"]
    elif request.has_caller:
        facts.append(trace)
    lines += _flow(facts, terminal)
    gap = [] if brief else [""]
    lines += [*gap, *terminal.table((), _rows(request, terminal), "<><<"), *gap]
    diagnosis = diagnose(request)
    lines += terminal.wrap(diagnosis.sentence)
    if brief:
        return lines
    for advice in diagnosis.advice:
        lines += ["", f"  Setting: {terminal.paint(advice.setting, 'cyan', 'bold')}"]
        lines += terminal.wrap(advice.effect, indent="    ")
    return lines + _relations(request, terminal)


def _flow(facts: list[str], terminal: Terminal) -> list[str]:
    """Breaks lines between facts, never inside one."""
    lines: list[str] = []
    for fact in (terminal.text(fact, max(terminal.width - 2, 40)) for fact in facts):
        if lines and width_of(lines[-1] + terminal.dot + fact) <= terminal.width:
            lines[-1] += terminal.dot + fact
        else:
            lines.append("  " + fact)
    return [terminal.paint(line, "dim") for line in lines]


def _track(phases: Sequence[Phase], request: Request, terminal: Terminal) -> str:
    width = max(terminal.width - _ROOM_BESIDE_THE_BARS, 12)
    scale = width / max(request.end_ns - request.start_ns, 1)
    full, sliver, empty = "█▏·" if terminal.unicode else "#|."
    cells = [terminal.paint(empty, "dim")] * width
    # Longer phases are drawn last, and win a cell that several share.
    for phase in sorted(phases, key=lambda phase: phase.seconds):
        start = min(max((phase.start_ns - request.start_ns) * scale, 0), width)
        end = min(max((phase.end_ns - request.start_ns) * scale, 0), width)
        first = min(round(start), width - 1)
        mark = terminal.paint(
            full if end - start >= 0.5 else sliver, PHASE_STYLES.get(phase.name, "cyan")
        )
        for cell in range(first, max(round(end), first + 1)):
            cells[cell] = mark
    return "".join(cells)


def _note(name: str, phases: list[Phase], request: Request, core: Core | None) -> str:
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
        if core.culprit_id or (core.stall_time or 0) > 0.05 * request.seconds:
            notes.append(f"{duration(core.stall_time)} of it stalled")
        # A core can be a token ahead of what the client was sent.
        elif tokens := (request if len(request.cores) == 1 else core).output_tokens:
            notes.append(count(tokens, "token"))
    return ", ".join(notes)


def _rows(request: Request, terminal: Terminal) -> list[list[str]]:
    timeline, last = request.timeline(), request.last_core
    rows = []
    for name in TIME_PARTS:
        if phases := [phase for phase in timeline if phase.name == name]:
            seconds = sum(phase.seconds for phase in phases)
            note = terminal.text(_note(name, phases, request, last), 25)
            label = terminal.paint(name, "bold") if name == request.bottleneck else name
            rows.append([label, duration(seconds), _track(phases, request, terminal), note])
    if len(request.cores) > 1:
        rows.append(["", "", "", ""])
        for number, core in enumerate(request.cores, start=1):
            if number <= _MOST_CORES or core is last:
                note = count(core.output_tokens, "token") if core.output_tokens else ""
                note += (", " if note else "") + "shown above" if core is last else ""
                length = duration((core.end_ns - core.start_ns) / 1e9)
                rows.append(
                    [f"core {number}", length, _track(core.phases, request, terminal), note]
                )
        shown = len({*request.cores[:_MOST_CORES], last})
        if hidden := len(request.cores) - shown + request.cores_omitted:
            rows.append([f"{hidden:,} more", "", "", ""])
    return rows


def _relations(request: Request, terminal: Terminal) -> list[str]:
    lines = []
    if request.culprit_id:
        where = f"span {request.culprit.span_id}" if request.culprit else "not in the file"
        name = terminal.paint(terminal.text(request.culprit_id), "bold")
        lines += ["", f"  Culprit: {name} {terminal.paint(f'({where})', 'dim')}"]
    if request.victims:
        rows = [
            [terminal.text(victim.id, 48), duration(victim.stall_time), victim.span_id]
            for victim in request.victims[:_MOST_VICTIMS]
        ]
        lines += ["", *terminal.table(("Victim", "Stalled", "Span"), rows, "<><")]
        if len(request.victims) > _MOST_VICTIMS:
            lines.append(f"  and {len(request.victims) - _MOST_VICTIMS:,} more")
    return lines
