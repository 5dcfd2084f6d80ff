"""Change the tracing of a running server, in all of its processes on this host.

  OTEL_TRACES_SAMPLER, OTEL_TRACES_SAMPLER_ARG   the sampler and its ratio
  TRACE_VLLM_KEEP_SLOWER_THAN                    keep slower requests whatever the ratio
  TRACE_VLLM_STEP_SAMPLE_RATE                    the share of scheduler steps to export
  TRACE_VLLM_FILE                                a new file, or a trace file to append to
  TRACE_VLLM_ENABLED                             false pauses tracing, and true resumes it

An empty value, as in NAME=, means the variable's default.
"""

import argparse

from vllm_tracing.cli.servers import add_server_option, period
from vllm_tracing.cli.status_rows import setting_text
from vllm_tracing.cli.terminal import Terminal, error, warn
from vllm_tracing.schema import parsers, settings
from vllm_tracing.transport.query import choose_server


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text[:80]!r}")
    if name == settings.FILE.variable and value.strip():
        value = parsers.path(value.strip())  # The server has another working directory.
    return settings.ENABLED.variable if name == settings.ENABLED.alias else name, value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("values", nargs="*", type=_assignment, metavar="NAME=VALUE")
    parser.add_argument(
        "--for", dest="seconds", type=period, metavar="TIME", help="undo it after 30s, 10m, ..."
    )
    parser.add_argument(
        "--reset", action="store_true", help="first go back to the settings that it started with"
    )
    add_server_option(parser)


def run(args: argparse.Namespace) -> int:
    if not (args.values or args.reset):
        error("Give NAME=VALUE or --reset. `vllm-tracing set --help` lists the names.")
        return 2
    server = choose_server(args.server)
    arguments = {"values": dict(args.values), "seconds": args.seconds, "reset": args.reset}
    answer = server.ask("set", arguments)
    terminal, late = Terminal(), answer["unconfirmed"]
    reached = f"{answer['processes'] - len(late)} of {answer['processes']} processes"
    changed = [f"  {setting_text(setting, terminal)}" for setting in answer["settings"]]
    heading = f"Server {server.name} ({reached}) now has"
    terminal.print(f"{heading}:" if changed else f"{heading} its first settings.", *changed)
    for pid in late:
        warn(f"Process {pid} has not answered. It will follow when it runs again.")
    return 0
