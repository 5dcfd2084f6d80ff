"""Trace a real `vllm serve` with no GPU: only its forward pass is simulated.

Sends everyday requests and stages three incidents, prints each journey, and
writes the traces and a timeline page. Needs vLLM, and downloads a small
model's configuration and tokenizer once. If OTEL_EXPORTER_OTLP_ENDPOINT names
a collector, the traces and metrics go there too.
"""

import argparse
import importlib.util
import json
import re
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vllm_tracing import settings, simulator
from vllm_tracing.cli.report import write_report
from vllm_tracing.cli.terminal import Progress, Terminal, error, warn
from vllm_tracing.cli.trace_files import load
from vllm_tracing.cli.waterfall import waterfall
from vllm_tracing.demo import output as demo_output
from vllm_tracing.demo.client import Call, DemoError
from vllm_tracing.demo.server import Server
from vllm_tracing.demo.traffic import ATTEMPTS, SCENES, STEP_MS, TOKEN_US, Traffic
from vllm_tracing.reading.model import Traces
from vllm_tracing.reading.source import UnreadableFile

_SIMULATED = (
    "The forward pass is simulated: no model runs, every answer counts to ten, and a step takes "
    f"{STEP_MS:g} ms plus {TOKEN_US / 1e3:g} ms a token. The HTTP server, tokenizer, scheduler and "
    "KV cache are vLLM's own."
)
_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
_REPEAT_PROGRESS_SECONDS = 15


class _Signalled(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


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
        type=settings.seconds,
        default=600.0,
        metavar="SECONDS",
        help="how long vLLM may take to start (default: 600)",
    )
    parser.epilog = f"""\
files in DIR:
  {demo_output.TRACES:17} the traces, as OTLP JSON Lines
  {demo_output.REPORT:17} the timeline page
  {demo_output.REQUESTS:17} what the client saw of each request: id, status, usage, times
  {demo_output.METRICS:17} vLLM's own /metrics at the end
  {demo_output.LOG:17} vLLM's log"""


def run(args: argparse.Namespace) -> int:
    directory, terminal = args.output.expanduser(), Terminal()
    try:
        _check_set_up()
        with _signals_unwind(), demo_output.claimed(directory):
            terminal.print(*terminal.wrap(_SIMULATED, "yellow", indent=""), "")
            if variable := next(filter(settings.text_of, _ENDPOINT_VARIABLES), None):
                terminal.print(f"Traces also go to the collector that {variable} names.", "")
            played = _serve_and_play(directory, args.start_timeout)
            traces = load([directory / demo_output.TRACES])
            write_report(traces, str(directory / demo_output.REPORT))
            missing = _print_journeys(played, traces, terminal)
            _print_next_steps(directory, terminal)
    except _Signalled as signalled:
        return 128 + signalled.number
    except BrokenPipeError:
        raise
    except (DemoError, UnreadableFile, OSError) as problem:
        first, *details = str(problem).split("\n")
        error(first)
        errors = Terminal(sys.stderr)
        for line in details:
            errors.print(errors.text(line))
        return 1
    if missing and _sampled():
        warn(f"{settings.SAMPLER.variable} left {len(missing)} requests without a trace.")
    elif missing:
        error(f"No trace for {', '.join(missing)}. See {directory / demo_output.LOG}.")
        return 1
    return 0


def _sampled() -> bool:
    return not settings.SAMPLER.get().endswith("always_on")


def _check_set_up() -> None:
    if variable := settings.switched_off_by():
        raise DemoError(f"{variable} switches tracing off. Unset it to run the demo.")
    if importlib.util.find_spec("vllm") is None:
        raise DemoError(
            "The demo runs a real vLLM server, and vLLM is not installed. It needs no GPU:\n"
            f"  {shlex.quote(sys.executable)} -m pip install vllm"
        )


@contextmanager
def _signals_unwind() -> Iterator[None]:
    """Turns a signal into an exception, so that the server is stopped on the way out."""

    def unwind(number: int, _: object) -> None:
        raise _Signalled(number)

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    before = {n: signal.signal(n, unwind) for n in numbers if signal.getsignal(n) != signal.SIG_IGN}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _serve_and_play(directory: Path, start_timeout: float) -> dict[str, list[Call]]:
    """The calls of each scene, by its title."""
    notes = Terminal(sys.stderr)
    server = Server((directory / demo_output.TRACES).absolute(), directory / demo_output.LOG)
    traffic, played = Traffic(server.port), {}
    try:
        _start(server, start_timeout, notes)
        for number, scene in enumerate(SCENES, start=1):
            notes.print(f"  [{number:2}/{len(SCENES)}] {scene.title}")
            earlier = len(traffic.calls)
            if not traffic.stage(scene):
                warn(f"That did not happen in {ATTEMPTS} tries; the traces show what did.")
            played[scene.title] = traffic.calls[earlier:]
        (directory / demo_output.METRICS).write_text(traffic.metrics(), encoding="utf-8")
        notes.print("Stopping vLLM.")
    except DemoError as problem:
        raise DemoError(f"{problem}{server.log_tail()}") from None
    finally:
        server.stop()
    for warning in server.warnings:
        warn(warning)
    records = "".join(json.dumps(call.record()) + "\n" for call in traffic.calls)
    (directory / demo_output.REQUESTS).write_text(records, encoding="utf-8")
    return played


def _start(server: Server, timeout: float, notes: Terminal) -> None:
    notes.print(f"Starting vllm serve {simulator.MODEL}. This can take a minute or two.")
    started = time.monotonic()
    shown = ("", 0.0)

    def show(stage: str) -> None:
        nonlocal shown
        elapsed = time.monotonic() - started
        progress.update(None, stage)
        due = stage != shown[0] or elapsed - shown[1] > _REPEAT_PROGRESS_SECONDS
        if due and not notes.interactive:
            shown = stage, elapsed
            notes.print(f"  {elapsed:3.0f} s  {stage}")

    with Progress("") as progress:
        server.wait_until_ready(timeout, show)
    notes.print(f"Ready on port {server.port} after {time.monotonic() - started:.0f} s. Sending:")


def _print_journeys(played: dict[str, list[Call]], traces: Traces, terminal: Terminal) -> list[str]:
    """Returns the names of the calls that have no trace."""
    # Whether a refused request gets vLLM's prefix depends on the release.
    by_name = {re.sub("^(chat)?cmpl-", "", request.id): request for request in traces.requests}
    missing = []
    for title, calls in played.items():
        terminal.print("", terminal.paint(f"== {title} ==", "bold", "cyan"))
        for call in calls:
            if request := by_name.get(call.name):
                terminal.print("", *waterfall(request, terminal, brief=True))
            else:
                missing.append(call.name)
    return missing


def _print_next_steps(directory: Path, terminal: Terminal) -> None:
    traces = shlex.quote(str(directory / demo_output.TRACES))
    tool = "vllm-tracing"
    if not shutil.which(tool) and (beside := shutil.which(tool, path=Path(sys.executable).parent)):
        tool = shlex.quote(beside)
    rows = [
        ("The timeline:", (directory / demo_output.REPORT).absolute().as_uri()),
        ("A summary:", f"{tool} explain {traces}"),
        ("One request:", f"{tool} explain {traces} --request stalled-stream"),
        ("Your own server:", "TRACE_VLLM_FILE=traces.jsonl vllm-tracing-run vllm serve MODEL"),
    ]
    terminal.print(
        "",
        terminal.paint("The forward pass was simulated, so these times are no GPU's.", "yellow"),
        *terminal.table((), rows, "<<"),
    )
