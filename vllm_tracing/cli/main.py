"""The `vllm-tracing` command. Only the subcommand that was asked for is imported."""

import argparse
import gc
import importlib
import os
import sys

from vllm_tracing import __version__
from vllm_tracing.cli.terminal import quiet_exits

# Each is a module of this package with a docstring, `add_arguments(parser)` and `run(args)`.
COMMANDS = {
    "demo": "trace a real vLLM server on a simulated device; needs no GPU",
    "explain": "say where the time went, for a trace file or one request in it",
    "report": "turn a trace file into a timeline on one HTML page",
    "compare": "set two trace files side by side: settings, latency and causes",
    "whatif": "predict what other settings or more load would do to the recorded traffic",
    "capacity": "find the highest load that meets an SLO, and the replicas that you need",
    "workload": "write the recorded traffic in Mooncake's format, for vllm bench serve",
    "table": "write one row for each request as Parquet, for SQL",
    "status": "list the requests in flight on your running servers",
    "dump": "save a running server's latest requests as a trace file, whatever its sampling",
    "set": "change a running server's sampling or trace file, or pause its tracing",
}

_EXAMPLES = """\
examples:
  vllm-tracing demo
  vllm-tracing explain traces.jsonl
  vllm-tracing explain traces.jsonl --request chatcmpl-3f2a
  vllm-tracing explain traces.jsonl --since 14:05 --until 14:10
  vllm-tracing explain traces.jsonl --by tenant
  vllm-tracing compare before.jsonl after.jsonl
  vllm-tracing whatif traces.jsonl --max-num-batched-tokens 512,2048,8192
  vllm-tracing capacity traces.jsonl --slo ttft=1s,tpot=50ms
  vllm-tracing report traces.jsonl -o report.html
  vllm-tracing status --watch
  vllm-tracing dump -o latest.jsonl
  vllm-tracing set OTEL_TRACES_SAMPLER=always_on --for 10m

To trace your own server, start it with the launcher:
  TRACE_VLLM_FILE=traces.jsonl vllm-tracing-run vllm serve MODEL
To find out why no spans arrive:
  vllm-tracing-run --info
"""


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vllm-tracing",
        description="Try vLLM request tracing, and read the traces that it writes.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"vllm-tracing {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        if name == chosen:
            module = importlib.import_module(f"vllm_tracing.cli.{name}")
            command.description = module.__doc__
            module.add_arguments(command)
            command.set_defaults(run_command=module.run)
    return parser


@quiet_exits
def main(argv: list[str] | None = None) -> int:
    # numpy would else reserve memory for a thread on each core, and has no use for them here.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    words = sys.argv[1:] if argv is None else argv
    chosen = next((word for word in words if not word.startswith("-")), None)
    # Imports make no garbage, and to walk what they made takes a tenth of a short command's time.
    gc.disable()
    parser = _parser(chosen)
    gc.freeze()
    gc.enable()
    if words and words[0] in ("vllm", "serve", "run", "info", "--info"):
        parser.error("to start a traced server or check the set-up, use vllm-tracing-run")
    args = parser.parse_args(words)
    if chosen is None:
        parser.print_help(sys.stderr)
        return 2
    status: int = args.run_command(args)
    return status
