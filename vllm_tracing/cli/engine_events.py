"""Freezes, crashes and failed starts in the terminal."""

from vllm_tracing.analysis.crashes import describe, describe_traits, where_it_stood
from vllm_tracing.analysis.investigation import Investigation
from vllm_tracing.analysis.wording import clock
from vllm_tracing.cli.terminal import Terminal


def event_lines(found: Investigation, terminal: Terminal, top: int) -> list[str]:
    """The latest ones. A start that went well is listed only if there is nothing else to show."""
    traces = found.traces
    events = [event for event in traces.events if event.is_trouble or not traces.requests]
    lines = [f"  {len(events) - top:,} earlier ones (--top)"] if len(events) > top else []
    for event in events[-top:]:
        server = f" on {event.server.name}" if len(traces.servers) > 1 else ""
        title = terminal.paint(event.kind, "red" if event.is_trouble else "green", "bold")
        when = clock(event.start_ns, with_date=found.spans_days)
        lines.append(f"  {when}{terminal.text(server)}  {title}")
        lines += terminal.wrap(describe(event), indent="    ")
        for frame in where_it_stood(event):
            lines.append("      " + terminal.paint(terminal.text(frame, terminal.width - 6), "dim"))
    if found.crash_traits is not None:
        for sentence in describe_traits(found.crash_traits, traces):
            lines += terminal.wrap(sentence, "bold")
    return lines
