"""The `vllm-tracing-run` command: sets the environment, then becomes the command.

It stands in front of every server start, so it imports little and parses its own few options.
"""

import errno
import os
import signal
import sys

from vllm_tracing import __version__

USAGE = "usage: vllm-tracing-run [--info] [--debug] [--version] [--] COMMAND..."
HELP = f"""\
{USAGE}

Run COMMAND with vLLM request tracing on. The launcher replaces itself with the
command, so the process id, the signals and the exit code are the command's.

options:
  --info      check the set-up and send a test span; COMMAND, if given, is
              checked too but not run. Exits with 1 if something is wrong
  --debug     log each hook as it attaches, and the traceback of each fault
  --version   print the version
  -h, --help  print this help

examples:
  OTEL_EXPORTER_OTLP_ENDPOINT=http://localhost:4317 vllm-tracing-run vllm serve MODEL
  TRACE_VLLM_FILE=traces.jsonl vllm-tracing-run python batch_job.py
  vllm-tracing-run --info

To read a trace file, see vllm-tracing --help."""

# The shell's codes.
CANNOT_RUN = 126
NOT_FOUND = 127


def main(argv: list[str] | None = None) -> int:
    command = list(sys.argv[1:] if argv is None else argv)
    info = False
    while command and command[0].startswith("-"):
        option = command.pop(0)
        if option == "--":
            break
        if option in ("-h", "--help", "--version"):
            print(f"vllm-tracing {__version__}" if option == "--version" else HELP)
            return 0
        if option == "--debug":
            os.environ["TRACE_VLLM_DEBUG"] = "true"
        elif option == "--info":
            info = True
        else:
            return _refuse(f"unknown option {option!r}; the command's options go after its name")
    if info:
        from vllm_tracing.cli.info import run

        return run(command)
    if not command or not command[0]:
        return _refuse("no command given; try: vllm-tracing-run vllm serve MODEL")
    return _become(command, _prepare(command))


def _refuse(problem: str) -> int:
    print(f"{USAGE}\nvllm-tracing-run: {problem}", file=sys.stderr)
    return 2


def _prepare(command: list[str]) -> dict[str, str]:
    """The command's environment. No fault of ours may keep a server from starting."""
    environment = dict(os.environ)
    try:
        from vllm_tracing import guard
        from vllm_tracing.cli.interpreter import why_untraced
        from vllm_tracing.probe import activation
        from vllm_tracing.schema import settings

        switched_off = settings.switched_off_by()
        environment = activation.launcher_environment()
        if not switched_off and (problem := why_untraced(command, environment)):
            guard.log.warning(problem)
    except Exception as error:
        print(
            f"WARNING [vllm-tracing] could not prepare tracing ({type(error).__name__}: {error}). "
            "The command runs all the same, but may not be traced.",
            file=sys.stderr,
        )
    return environment


def _become(command: list[str], environment: dict[str, str]) -> int:
    # Python ignores these at start-up, and an ignored signal stays ignored across exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        print(f"vllm-tracing-run: {_why_not_run(command[0], error)}", file=sys.stderr)
        return NOT_FOUND if error.errno == errno.ENOENT else CANNOT_RUN


def _why_not_run(name: str, error: OSError) -> str:
    import shutil

    from vllm_tracing.cli.main import COMMANDS

    if name.endswith(".py") and os.path.isfile(name) and not shutil.which(name):
        return f"cannot run {name!r} by itself; try: vllm-tracing-run python {name}"
    if error.errno != errno.ENOENT:
        return f"cannot run {name!r}: {'Is a directory' if os.path.isdir(name) else error.strerror}"
    if shutil.which(name):
        return f"cannot run {name!r}: the interpreter named on its first line does not exist"
    missing = f"{name!r}: command not found"
    beside = os.path.join(os.path.dirname(sys.executable), name)
    if os.sep not in name and shutil.which(beside):
        return f"{missing}; activate the environment, or give its path: {beside}"
    if "=" in name:
        return f"{missing}; variables go in front of vllm-tracing-run"
    if " " in name:
        return f"{missing}; give the command as separate words, without quotes around it"
    if name in COMMANDS:
        return f"{missing}; try: vllm-tracing {name}"
    if name == "vllm":
        return f"{missing}; install vLLM and vllm-tracing in the same Python environment"
    return missing


if __name__ == "__main__":
    sys.exit(main())
