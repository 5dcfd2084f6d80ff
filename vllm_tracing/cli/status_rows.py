"""The rows of `status` that are about the tracer: destinations, sampling, and what was lost."""

from collections.abc import Iterator
from typing import Any

from vllm_tracing.analysis.wording import count, duration
from vllm_tracing.cli.terminal import Terminal
from vllm_tracing.daemon.export.otlp.sink import DROP_REASONS
from vllm_tracing.schema import settings

Status = dict[str, Any]


def tracer_rows(server: Status, terminal: Terminal) -> list[list[str]]:
    """Each row is a label and the pieces of its text."""
    rows = []
    for sink in (server.get("export") or {}).get("sinks") or ():
        rows += _sink(sink, terminal)
    rows += _sampling(server.get("sampling") or {}, terminal)
    rows += _recorder(server.get("recorder") or {}, terminal)
    rows += [["set", setting_text(each, terminal)] for each in server.get("settings") or ()]
    rows += [["note", terminal.paint(terminal.text(note), "yellow")] for note in _notes(server)]
    problems = (terminal.text(problem, 300) for problem in _problems(server))
    return rows + [["problem", terminal.paint(problem, "red")] for problem in problems]


def setting_text(setting: Status, terminal: Terminal) -> str:
    left = setting["seconds_left"]
    period = "" if left is None else f" for another {duration(left)}"
    return terminal.text(f"{setting['name']}={setting['value']}{period}")


def _sink(sink: Status, terminal: Terminal) -> list[list[str]]:
    dropped = f"{sink.get('dropped') or 0:,} dropped"
    parts = [
        terminal.text(sink.get("target")),
        f"{count(sink.get('sent') or 0, 'span')} sent",
        f"{sink.get('queued') or 0:,} queued",
        terminal.paint(dropped, "red") if sink.get("dropped") else dropped,
    ]
    rows = [[terminal.text(sink.get("name")), *parts]]
    troubles = [
        f"{count(spans, 'span')} dropped, as {DROP_REASONS.get(reason, reason)}"
        for reason, spans in (sink.get("dropped_by") or {}).items()
    ]
    troubles += filter(None, [sink.get("last_error")])
    rows += [["", terminal.paint(terminal.text(trouble, 300), "red")] for trouble in troubles]
    if deleted := sink.get("traces_deleted_by_rotation"):
        words = f"{count(deleted, 'trace')} deleted by rotation ({settings.FILE_MAX_SIZE.variable})"
        rows.append(["", terminal.paint(words, "yellow")])
    return rows


def _sampling(sampling: Status, terminal: Terminal) -> list[list[str]]:
    ratio, kept, over_limit = (sampling.get(key) for key in ("ratio", "kept", "over_limit"))
    if not sampling or (ratio == 1 and not kept and not over_limit):
        return []
    parts = [terminal.text(sampling.get("sampler")) if ratio is None else f"{ratio * 100:g}%"]
    if kept:
        parts.append(f"also kept {_by_reason(kept, terminal)}")
    rows = [["sampling", *parts]]
    if over_limit:
        words = f"not kept {_by_reason(over_limit, terminal)} ({settings.KEEP_RATE.variable})"
        rows.append(["", terminal.paint(words, "yellow")])
    return rows


def _by_reason(counts: dict[str, int], terminal: Terminal) -> str:
    ranked = sorted(counts.items(), key=lambda item: -item[1])
    return terminal.text(", ".join(f"{number:,} {reason}" for reason, number in ranked))


def _recorder(recorder: Status, terminal: Terminal) -> list[list[str]]:
    if not recorder.get("traces"):
        return []
    held = f"{count(recorder['traces'], 'trace')} of the last {duration(recorder['seconds'])}"
    saved = [["", f"saved to {terminal.text(path)}"] for path in recorder.get("saved") or ()]
    return [["recorder", held], *saved[-1:]]


def _notes(server: Status) -> Iterator[str]:
    if server.get("paused"):
        yield "tracing is paused; new requests are not traced"
    if server.get("server_has_exited"):
        yield f"vLLM has exited; process {server.get('export_pid')} is delivering the rest"
    if server.get("behind"):
        megabytes = (server.get("spool") or {}).get("bytes", 0) / 2**20
        yield f"traces are {duration(server['behind'])} behind; {megabytes:,.0f} MB of records wait"


def _problems(server: Status) -> Iterator[str]:
    yield from server.get("freezes") or ()
    spool = settings.SPOOL_SIZE.variable
    was_full = (server.get("spool") or {}).get("times_full")
    for key, noun, verb in (
        ("records_dropped", "record", f"dropped ({spool} was reached)" if was_full else "dropped"),
        ("traces_shed", "trace", f"shed under load (half of {spool} was reached)"),
        ("requests_past_limit", "request", "traced only in part (too many were in flight)"),
        ("guard_failures", "fault", "caught (see the server's log)"),
    ):
        if server.get(key):
            yield f"{count(server[key], noun)} {verb}"
    for process in server.get("processes") or ():
        if not process.get("responsive"):
            yield f"process {process.get('pid')} does not answer"
    for process in server.get("incompatible_processes") or ():
        yield f"process {process['pid']} is untraced until a restart: it runs {process['version']}"
    for plugin in (server.get("export") or {}).get("plugins") or ():
        if plugin.get("last_error"):
            yield f"the {plugin['kind']} {plugin['name']} failed: {plugin['last_error']}"
