"""Trace a real `vllm serve` with no GPU: only its forward pass is simulated.

Sends everyday requests and stages incidents, explains each incident, says who
caused it and whether the SLO was met, and writes the traces and a page. Needs
vLLM, and downloads a small model's configuration and tokenizer once. If
OTEL_EXPORTER_OTLP_ENDPOINT names a collector, the traces and metrics go there too.
"""

import argparse
import shlex
import shutil
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from vllm_tracing import simulator
from vllm_tracing.analysis.attainment import attainment_of
from vllm_tracing.analysis.crashes import describe
from vllm_tracing.analysis.errors import Refused
from vllm_tracing.analysis.facts import facts_of
from vllm_tracing.analysis.model import Request, Traces
from vllm_tracing.analysis.wording import clock, duration
from vllm_tracing.cli.report import write_report
from vllm_tracing.cli.slo import chosen_slo, headline
from vllm_tracing.cli.terminal import Progress, Terminal, error, warn
from vllm_tracing.cli.trace_files import load
from vllm_tracing.cli.waterfall import outcome_text, waterfall
from vllm_tracing.demo import output as demo_output
from vllm_tracing.demo import run as demo
from vllm_tracing.demo.client import DemoError
from vllm_tracing.demo.traffic import STEP_MS, TOKEN_US
from vllm_tracing.schema import parsers, settings
from vllm_tracing.schema.causes import cause_named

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
  {demo_output.TRACES:17} the traces, as OTLP JSON Lines
  {demo_output.REPORT:17} the timeline page
  {demo_output.REQUESTS:17} what the client saw of each request: id, status, usage, times
  {demo_output.METRICS:17} vLLM's own /metrics at the end
  {demo_output.LOG:17} vLLM's log
  {demo_output.DUMPS + "/":17} the recent traces that the tracer saved at the freeze"""


def run(args: argparse.Namespace) -> int:
    directory, terminal = args.output.expanduser(), Terminal()
    try:
        demo.check_set_up()
        with demo.signals_raise(), demo_output.claimed(directory):
            terminal.print(*terminal.wrap(_SIMULATED, "yellow", indent=""), "")
            if variable := demo.collector_variable():
                terminal.print(f"Traces also go to the collector that {variable} names.", "")
            with Progress("") as progress:
                played = demo.play(directory, args.start_timeout, _Display(progress))
            traces = load([directory / demo_output.TRACES])
            write_report(traces, str(directory / demo_output.REPORT))
            traced = demo.traces_by_call(traces)
            _print_scenes(played, traced, terminal)
            _print_freezes(traces, terminal)
            _print_culprits(played, traced, terminal)
            _print_slo(args, traces, terminal)
            _print_next_steps(directory, traces, terminal)
    except demo.Signalled as signalled:
        return 128 + signalled.number
    except BrokenPipeError:
        raise
    except (DemoError, Refused, OSError) as problem:
        first, *details = str(problem).split("\n")
        error(first)
        errors = Terminal(sys.stderr)
        for line in details:
            errors.print(errors.text(line))
        return 1
    missing = demo.untraced(played, traced)
    if missing and not demo.keeps_every_trace():
        warn(f"{settings.SAMPLER.variable} left {len(missing)} requests without a trace.")
    elif missing:
        error(f"No trace for {', '.join(missing)}. See {directory / demo_output.LOG}.")
        return 1
    return 0


class _Display:
    """Progress goes to stderr: on one line in a terminal, and otherwise a line now and then."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._terminal = progress, Terminal(sys.stderr)
        self._started = time.monotonic()
        self._stage = ""
        self.note(f"Starting vllm serve {simulator.MODEL}. This can take a minute or two.")

    def starting(self, stage: str) -> None:
        self._progress.update(None, stage)
        if stage != self._stage and not self._terminal.interactive:
            self._stage = stage
            self.note(f"  {time.monotonic() - self._started:3.0f} s  {stage}")

    def ready(self, port: int) -> None:
        self._progress.clear()
        self.note(f"Ready on port {port} after {time.monotonic() - self._started:.0f} s. Sending:")

    def note(self, text: str) -> None:
        self._terminal.print(text)

    def warn(self, text: str) -> None:
        warn(text)


def _print_scenes(
    played: Sequence[demo.Played], traced: dict[str, Request], terminal: Terminal
) -> None:
    everyday, incidents = [], []
    for each in played:
        scene, request = each.scene, traced.get(each.shown.name)
        if request is None:
            continue
        if scene.fact:
            fact = {"trace": request.trace_id, **dict(facts_of(request))}.get(scene.fact)
            outcome = outcome_text(request.outcome, terminal)
            shown = terminal.text(f"{scene.fact} {fact}", 38) if fact else ""
            everyday.append([scene.title, outcome, duration(request.seconds), shown])
        else:
            incidents += [*_heading(scene.title, terminal), *waterfall(request, terminal)]
    terminal.print(
        *_heading("Everyday requests", terminal), *terminal.table((), everyday, "<<><"), *incidents
    )


def _print_freezes(traces: Traces, terminal: Terminal) -> None:
    for event in traces.events:
        if event.kind == "freeze":
            text = f"The tracer reported this while it lasted. {describe(event)}"
            terminal.print("", *terminal.wrap(text))


def _print_culprits(
    played: Sequence[demo.Played], traced: dict[str, Request], terminal: Terminal
) -> None:
    victims = (traced.get(each.shown.name) for each in played if not each.scene.fact)
    rows = [
        [
            terminal.text(request.id),
            duration(request.verdict.lost),
            cause_named(request.verdict.cause or "").label,
            terminal.text(_culprit_of(request)),
        ]
        for request in filter(None, victims)
    ]
    if rows:
        terminal.print(
            *_heading("What went wrong, and who caused it", terminal),
            *terminal.table(("Request", "Lost", "Main cause", "Culprit"), rows, "<><<"),
        )


def _culprit_of(request: Request) -> str:
    if (culprit := request.verdict.culprit) is None:
        return "no one"
    names = (culprit.request_id, culprit.tenant and f"tenant {culprit.tenant}")
    return " of ".join(filter(None, names)) or "not named"


def _print_slo(args: argparse.Namespace, traces: Traces, terminal: Terminal) -> None:
    if (slo := chosen_slo(args, traces)) and (found := attainment_of(traces, slo)):
        terminal.print(*_heading("Was the SLO met?", terminal), *headline(found, terminal))


def _heading(title: str, terminal: Terminal) -> list[str]:
    return ["", terminal.paint(f"== {title} ==", "bold", "cyan"), ""]


def _print_next_steps(directory: Path, traces: Traces, terminal: Terminal) -> None:
    # The last request is the frozen one, and a freeze cannot be replayed.
    last_arrival = int(max(traces.table["start_ns"], default=time.time_ns()))
    file = shlex.quote(str(directory / demo_output.TRACES))
    tool = "vllm-tracing"
    if not shutil.which(tool) and (beside := shutil.which(tool, path=Path(sys.executable).parent)):
        tool = shlex.quote(beside)
    rows = [
        ("See it on a page:", (directory / demo_output.REPORT).absolute().as_uri()),
        ("Sum it up:", f"{tool} explain {file}"),
        ("Cost by tenant:", f"{tool} explain {file} --price 2.50"),
        ("Try more slots:", f"{tool} whatif {file} --until {clock(last_arrival)} --max-num-seqs 8"),
        ("Your own server:", "TRACE_VLLM_FILE=traces.jsonl vllm-tracing-run vllm serve MODEL"),
    ]
    terminal.print(
        *_heading("What to run next", terminal),
        *terminal.table((), rows, "<<"),
        "",
        terminal.paint("The forward pass was simulated, so these times are no GPU's.", "yellow"),
    )
