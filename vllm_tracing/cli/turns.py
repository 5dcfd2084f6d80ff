"""What `explain --session` prints."""

import heapq

from vllm_tracing.analysis.diagnosis import diagnose
from vllm_tracing.analysis.session import Session, SessionTurn
from vllm_tracing.analysis.wording import count, duration, moment, percent, share_of
from vllm_tracing.cli.overview import cause_lines
from vllm_tracing.cli.terminal import Terminal
from vllm_tracing.cli.waterfall import cause_text, outcome_text
from vllm_tracing.schema.causes import NO_LOSS

# Whole blocks are cached, so a few tokens of the last turn are always computed again.
_ROUNDING_TOKENS = 64


def _remark(turn: SessionTurn, terminal: Terminal) -> str:
    request, remarks = turn.request, []
    if request.outcome != "success":
        remarks.append(outcome_text(request.outcome, terminal))
    if request.verdict.cause and request.verdict.cause not in NO_LOSS:
        remarks.append(cause_text(request.verdict.cause, terminal))
    left, cached = turn.reusable_tokens or 0, turn.cached_tokens
    if turn.miss_reason not in (None, "new"):
        remarks.append(f"cache: {terminal.text(turn.miss_reason, 16)}")
    elif cached is not None and cached < left / 2 and left - cached > _ROUNDING_TOKENS:
        why = "other replica" if turn.has_moved else "prompt changed" * bool(turn.miss_reason)
        remarks.append(f"cache: {why or 'missed'}")
    return ", ".join(remarks)


def _row(number: int, turn: SessionTurn, terminal: Terminal) -> list[str]:
    request = turn.request
    tokens = request.input_tokens, turn.cached_tokens, request.output_tokens
    return [
        str(number),
        terminal.text(request.span_id[:8]),
        "overlaps" if (turn.between or 0) < 0 else duration(turn.between),
        *map(duration, (request.seconds, request.first_token)),
        *("-" if each is None else f"{each:,}" for each in tokens),
        _remark(turn, terminal),
    ]


def session_lines(session: Session, terminal: Terminal, top: int) -> list[str]:
    turns, whole = session.turns, session.seconds
    title = f"Session {terminal.text(session.id, 40)}: {count(len(turns), 'turn')}"
    start = moment(turns[0].request.start_ns)
    lines = [f"{terminal.paint(f'{title} in {duration(whole)}', 'bold')}, from {start}"]
    lines += terminal.wrap(session.notes, "yellow")
    text = f"It spent {share_of(whole - session.between, whole)} on the server"
    if session.between:
        text += f", and {share_of(session.between, whole)} between turns, outside it"
    held, left = session.reuse
    if left:
        text += f". The cache held {percent(held / left)} of what each turn could reuse of the last"
    lines += terminal.wrap(text + ".")
    numbered = list(enumerate(turns, start=1))
    shown = heapq.nlargest(
        top, numbered, lambda n: n[1].request.seconds + max(n[1].between or 0, 0)
    )
    header = ("Turn", "Span", "Before it", "Time", "TTFT", "Prompt", "Cached", "Output", "")
    rows = [_row(*each, terminal) for each in sorted(shown, key=lambda each: each[0])]
    table = terminal.table(header, rows, "><>>>>>><")
    table += terminal.more(len(turns) - top, "quicker ones")
    sections = {
        "Turns": table,
        "Where its turns' time went": cause_lines(session.figures, terminal),
    }
    number, worst = max(numbered, key=lambda each: each[1].request.verdict.lost)
    if worst.request.verdict.cause not in (None, *NO_LOSS):
        sections[f"Turn {number} lost most"] = terminal.wrap(diagnose(worst.request).sentence)
    return lines + terminal.sections(sections, "For one turn, give --request its span.")
