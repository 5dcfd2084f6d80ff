"""Trace a real `vllm serve` with no GPU: only its forward pass is simulated.

Sends everyday requests and stages incidents, explains each incident, says who
caused it and whether the SLO was met, and writes the traces and a page. Needs
vLLM, and downloads a small model's configuration and tokenizer once. If
OTEL_EXPORTER_OTLP_ENDPOINT names a collector, the traces and metrics go there too.
"""

import argparse
import json
import re
import shlex
import shutil
import signal
import sys
import time
from pathlib import Path

from vllm_tracing import simulator
from vllm_tracing.analysis.attainment import attainment_of
from vllm_tracing.analysis.crashes import describe
from vllm_tracing.analysis.facts import facts_of
from vllm_tracing.analysis.model import Request, Traces
from vllm_tracing.analysis.wording import clock, duration
from vllm_tracing.cli.report import write_report
from vllm_tracing.cli.slo import chosen_slo, headline
from vllm_tracing.cli.terminal import Progress, Terminal, warn
from vllm_tracing.cli.trace_files import load
from vllm_tracing.cli.waterfall import cause_text, outcome_text, waterfall
from vllm_tracing.demo import output
from vllm_tracing.demo.client import DemoError
from vllm_tracing.demo.server import Server, check_set_up
from vllm_tracing.demo.traffic import ATTEMPTS, SCENES, STEP_MS, TOKEN_US, Scene, Traffic
from vllm_tracing.schema import parsers, settings

_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
_SIMULATED = (
    "The forward pass is simulated: no model runs, every answer counts to ten, and a step takes "
    f"{STEP_MS:g} ms plus {TOKEN_US / 1e3:g} ms a token. The HTTP server, tokenizer, scheduler and "
    "KV cache are vLLM's own."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("vllm-tracing-demo"),
        metavar="DIR",
        help="where to write the files; a rerun replaces them (default: %(default)s)",
    )
    parser.add_argument(
        "--start-timeout",
        type=parsers.seconds,
        default=600.0,
        metavar="SECONDS",
        help="how long vLLM may take to start (default: 600)",
    )
    parser.set_defaults(slo=None)
    parser.epilog = f"""\
files in DIR:
  {output.TRACES:17} the traces, as OTLP JSON Lines
  {output.REPORT:17} the timeline page
  {output.REQUESTS:17} what the client saw of each request: id, status, usage, times
  {output.METRICS:17} vLLM's own /metrics at the end
  {output.LOG:17} vLLM's log
  {output.DUMPS + "/":17} the recent traces that the tracer saved at the freeze"""


def run(args: argparse.Namespace) -> int:
    directory, terminal = args.output.expanduser(), Terminal()
    check_set_up()
    for number in (signal.SIGTERM, signal.SIGHUP):  # The server must be stopped on the way out.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    with output.claimed(directory):
        terminal.print(*terminal.wrap(_SIMULATED, "yellow", indent=""), "")
        if variable := next(filter(settings.text_of, _ENDPOINT_VARIABLES), None):
            terminal.print(f"Traces also go to the collector that {variable} names.", "")
        traffic = _play(directory, args.start_timeout)
        traces = load([directory / output.TRACES])
        write_report(traces, str(directory / output.REPORT))
    # Whether a refused request gets vLLM's prefix depends on the release.
    traced = {re.sub("^(chat)?cmpl-", "", request.id): request for request in traces.requests}
    shown = {s: request for s in SCENES if (request := traced.get(traffic.shown_in(s).name))}
    sections = _scenes(shown, traces, terminal)
    if (slo := chosen_slo(args, traces)) and (found := attainment_of(traces, slo)):
        sections["Was the SLO met?"] = headline(found, terminal)
    sections["What to run next"] = _next_steps(directory, traces, terminal)
    for title, lines in sections.items():
        if lines:
            terminal.print("", terminal.paint(f"== {title} ==", "bold", "cyan"), "", *lines)
    missing = [call.name for call in traffic.calls if call.name not in traced]
    if missing and settings.SAMPLER.get().endswith("always_on"):
        raise DemoError(f"No trace for {', '.join(missing)}. See {directory / output.LOG}.")
    if missing:
        warn(f"{settings.SAMPLER.variable} left {len(missing)} requests without a trace.")
    return 0


def _play(directory: Path, start_timeout: float) -> Traffic:
    """Starts the server, plays every scene, stops it, and saves what the client saw."""
    notes, server = Terminal(sys.stderr), Server(directory)
    try:
        _wait_for(server, start_timeout, notes)
        traffic = Traffic(server.url)
        for number, scene in enumerate(SCENES, start=1):
            notes.print(f"  [{number:2}/{len(SCENES)}] {scene.title}")
            if not traffic.stage(scene):
                warn(f"That did not happen in {ATTEMPTS} tries; the traces show what did.")
        (directory / output.METRICS).write_text(traffic.metrics(), encoding="utf-8")
        notes.print("Stopping vLLM.")
    except DemoError:
        if tail := [f"  {notes.text(line[:300])}" for line in server.log.splitlines()[-15:]]:
            notes.print(notes.text(f"The end of {directory / output.LOG}:"), *tail)
        raise
    finally:
        server.stop()
    for warning in server.warnings:
        warn(warning)
    records = "".join(json.dumps(call.record()) + "\n" for call in traffic.calls)
    (directory / output.REQUESTS).write_text(records, encoding="utf-8")
    return traffic


def _wait_for(server: Server, timeout: float, notes: Terminal) -> None:
    """A terminal has the stage on one line, and a pipe gets a line for each."""
    notes.print(f"Starting vllm serve {simulator.MODEL}. This can take a minute or two.")
    started, told = time.monotonic(), None
    with Progress("") as progress:
        for stage in server.starting(timeout):
            progress.update(None, stage)
            if stage != told and not notes.interactive:
                notes.print(f"  {time.monotonic() - started:3.0f} s  {stage}")
            told = stage
    notes.print(f"Ready at {server.url} after {time.monotonic() - started:.0f} s. Sending:")


def _scenes(
    shown: dict[Scene, Request], traces: Traces, terminal: Terminal
) -> dict[str, list[str]]:
    everyday, incidents, culprits = [], {}, []
    for scene, request in shown.items():
        if scene.fact:
            fact = {"trace": request.trace_id, **dict(facts_of(request))}.get(scene.fact)
            outcome = outcome_text(request.outcome, terminal)
            said = terminal.text(f"{scene.fact} {fact}", 38) if fact else ""
            everyday.append([scene.title, outcome, duration(request.seconds), said])
            continue
        lines = incidents[scene.title] = waterfall(request, terminal)
        for event in traces.events:
            if event.kind == "freeze" and request.start_ns <= event.start_ns <= request.end_ns:
                text = f"The tracer reported this while it lasted. {describe(event)}"
                lines += ["", *terminal.wrap(text)]
        lost, cause = duration(request.verdict.lost), cause_text(request.verdict.cause, terminal)
        culprit = terminal.text(_culprit_of(request))
        culprits.append([terminal.text(request.id), lost, cause, culprit])
    header = ("Request", "Lost", "Main cause", "Culprit")
    return {
        "Everyday requests": terminal.table((), everyday, "<<><"),
        **incidents,
        "What went wrong, and who caused it": terminal.table(header, culprits, "<><<"),
    }


def _culprit_of(request: Request) -> str:
    if (culprit := request.verdict.culprit) is None:
        return "no one"
    names = (culprit.request_id, culprit.tenant and f"tenant {culprit.tenant}")
    return " of ".join(filter(None, names)) or "not named"


def _next_steps(directory: Path, traces: Traces, terminal: Terminal) -> list[str]:
    # The last request is the frozen one, and a freeze cannot be replayed.
    last_arrival = int(max(traces.table["start_ns"], default=time.time_ns()))
    file = shlex.quote(str(directory / output.TRACES))
    tool = "vllm-tracing"
    if not shutil.which(tool) and (beside := shutil.which(tool, path=Path(sys.executable).parent)):
        tool = shlex.quote(beside)
    rows = [
        ("See it on a page:", (directory / output.REPORT).absolute().as_uri()),
        ("Sum it up:", f"{tool} explain {file}"),
        ("Cost by tenant:", f"{tool} explain {file} --price 2.50"),
        ("Try more slots:", f"{tool} whatif {file} --until {clock(last_arrival)} --max-num-seqs 8"),
        ("Your own server:", "TRACE_VLLM_FILE=traces.jsonl vllm-tracing-run vllm serve MODEL"),
    ]
    reminder = "The forward pass was simulated, so these times are no GPU's."
    return [*terminal.table((), rows, "<<"), "", terminal.paint(reminder, "yellow")]
