"""Trace a real `vllm serve` with no GPU: only its forward pass is simulated.

Sends everyday requests and stages incidents, explains each incident, says who
caused it and whether the SLO was met, and writes the traces and a page. Needs
vLLM, and downloads a small model's configuration and tokenizer once. If
OTEL_EXPORTER_OTLP_ENDPOINT names a collector, the traces and metrics go there too.
"""

import argparse
import json
import signal
import sys
import time
from pathlib import Path

from vllm_tracing import simulator
from vllm_tracing.analysis.errors import Refused
from vllm_tracing.cli.terminal import Terminal, warn
from vllm_tracing.demo import output
from vllm_tracing.demo.server import DemoServer, check_set_up
from vllm_tracing.demo.traffic import ATTEMPTS, SCENES, STEP_MS, TOKEN_US, DemoTraffic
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
        # The readers are half of the imports, and nothing needs them until here.
        from vllm_tracing.cli.demo_results import show_results

        show_results(traffic, directory, terminal)
    return 0


def _play(directory: Path, start_timeout: float) -> DemoTraffic:
    """Starts the server, plays every scene, stops it, and saves what the client saw."""
    notes, started = Terminal(sys.stderr), time.monotonic()

    def tell(stage: str) -> None:
        notes.print(f"  {time.monotonic() - started:3.0f} s  {stage}")

    notes.print(f"Starting vllm serve {simulator.MODEL}. This can take a minute or two.")
    server = DemoServer(directory)
    try:
        server.wait_until_ready(start_timeout, tell)
        tell(f"ready at {server.url}")
        traffic = DemoTraffic(server.url)
        for number, scene in enumerate(SCENES, start=1):
            tell(f"[{number:2}/{len(SCENES)}] {scene.title}")
            if not traffic.stage(scene):
                warn(f"That did not happen in {ATTEMPTS} tries; the traces show what did.")
        (directory / output.METRICS).write_text(traffic.metrics(), encoding="utf-8")
        tell("stopping vLLM")
    except Refused:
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
