"""Gives a benchmark its vLLM. The Python that starts it may have only the standard library."""

import argparse
import importlib.metadata
import os
import subprocess
import sys

from scripts import suitespec

OPTIONS = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
OPTIONS.add_argument("--vllm", help="the release; default: the one installed, or the newest")


def enter() -> None:
    """If this Python lacks the vLLM that is asked for, run the script in another, and exit."""
    options, others = OPTIONS.parse_known_args()
    installed = [each.version for each in importlib.metadata.distributions(name="vllm")]
    if not installed or options.vllm not in (None, *installed):
        with suitespec.load().vllm(options.vllm or "newest").prepared() as venv:
            command = [venv.python, sys.argv[0], *others]
            sys.exit(subprocess.run(command, env=venv.variables()).returncode)
    # The user's own collector, sampler and file have no part in a benchmark.
    for name in [name for name in os.environ if name.startswith(("OTEL_", "TRACE_VLLM_", "VLLM_"))]:
        del os.environ[name]
