"""Freezes, crashes and starts in the terminal."""

from operator import attrgetter

from vllm_tracing.analysis.crashes import describe, describe_traits, where_it_stood
from vllm_tracing.analysis.investigation import Investigation
from vllm_tracing.analysis.wording import clock
from vllm_tracing.cli.terminal import Terminal


def event_lines(found: Investigation, terminal: Terminal, top: int) -> list[str]:
    """The latest ones. Of the starts that went well, the slowest stands for all."""
    traces = found.traces
    events = [event for event in traces.events if event.is_trouble or traces.is_empty]
    starts = [event for event in traces.events if not event.is_trouble and not traces.is_empty]
    slowest = max(starts, key=attrgetter("seconds"), default=None)
    lines = [f"  {len(events) - top:,} earlier ones (--top)"] if len(events) > top else []
    for event in sorted(filter(None, (slowest, *events[-top:])), key=attrgetter("start_ns")):
        server = f" on {event.server.name}" if len(traces.servers) > 1 else ""
        title = terminal.paint(event.kind, "red" if event.is_trouble else "green", "bold")
        when = clock(event.start_ns, with_date=found.spans_days)
        lines.append(f"  {when}{terminal.text(server)}  {title}")
        if event is slowest and len(starts) > 1:
            lines[-1] += f", the slowest of {len(starts):,}"
        lines += terminal.wrap(describe(event), indent="    ")
        for frame in where_it_stood(event):
            lines.append("      " + terminal.paint(terminal.text(frame, terminal.width - 6), "dim"))
    if found.crash_traits is not None:
        lines += terminal.wrap(describe_traits(found.crash_traits, traces), "bold")
    return lines
