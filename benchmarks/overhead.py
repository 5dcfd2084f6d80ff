#!/usr/bin/env python3
"""What tracing costs, beside vLLM's built-in tracing and ddtrace. docs/overhead.md has the method.

Sets up the newest listed vLLM and the peers. The forward pass is simulated.
"""

import argparse
import subprocess
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])

from scripts import suitespec  # noqa: E402
from scripts.tools import CACHE, ROOT, SetupError, run, uv  # noqa: E402

DDTRACE = "ddtrace==4.16.1"
PARTS = ("offline", "served", "timed", "gaps", "export", "growth", "startup")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; default: all")
    parser.add_argument("--effort", type=float, default=1.0, help="scales rounds and streams")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    with suitespec.load().vllm("newest").prepared() as venv:
        # Beside the shared environment, so that the tests never meet it.
        peers = CACHE / "peers" / venv.site_packages.parent.name
        run(uv(), "pip", "install", "--python", venv.python, "--target", peers, DDTRACE)
        ambient = ("OTEL_", "TRACE_VLLM_", "DD_")
        variables = {k: v for k, v in venv.variables().items() if not k.startswith(ambient)}
        for part in options.parts or PARTS:
            command = [venv.python, "-m", f"benchmarks.cost.{part}", str(options.effort), peers]
            if code := subprocess.run(command, cwd=ROOT, env=variables).returncode:
                return code
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except SetupError as error:
        sys.exit(f"error: {error}")
