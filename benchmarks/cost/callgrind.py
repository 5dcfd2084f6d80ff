"""Runs a module under callgrind, and lets it count its own instructions.

Counting starts only after vLLM is imported, as callgrind would take most of an hour over that.
"""

import ctypes
import gc
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.cost import common

KEEP = "CALLGRIND_KEEP"  # A directory that gets each profile, for callgrind_annotate.
_DIRECTORY = "CALLGRIND_DIRECTORY"
_CONTROLS = """
#include <valgrind/callgrind.h>
void start(void) { CALLGRIND_START_INSTRUMENTATION; }
void stop(void) { CALLGRIND_STOP_INSTRUMENTATION; }
void zero(void) { CALLGRIND_ZERO_STATS; }
void dump(void) { CALLGRIND_DUMP_STATS; }
"""


def enter() -> None:
    """Runs the main module again under callgrind, which follows its forks, and exits with it."""
    if _DIRECTORY in os.environ:
        return
    missing = [program for program in ("valgrind", "cc") if not shutil.which(program)]
    common.require(not missing, f"counting instructions needs {' and '.join(missing)} on PATH")
    with tempfile.TemporaryDirectory() as directory:
        build = ["cc", "-shared", "-fPIC", "-o", f"{directory}/controls.so", "-x", "c", "-"]
        subprocess.run(build, input=_CONTROLS, text=True, check=True)
        command = ["valgrind", "-q", "--tool=callgrind", "--instr-atstart=no", "--fair-sched=yes"]
        command += [f"--callgrind-out-file={directory}/out.%p", sys.executable, *sys.orig_argv[1:]]
        variables = {**os.environ, "PYTHONHASHSEED": "0", _DIRECTORY: directory}
        sys.exit(subprocess.run(command, env=variables).returncode)


class Counter:
    """Counts all threads of this process, with the garbage collector off."""

    def __init__(self) -> None:
        self._directory = Path(os.environ[_DIRECTORY])
        self._controls = ctypes.CDLL(str(self._directory / "controls.so"))

    def start(self) -> None:
        gc.collect()
        gc.disable()
        self._controls.start()

    def stop(self) -> None:
        self._controls.stop()

    def zero(self) -> None:
        self._controls.zero()

    def read(self) -> int:
        """The instructions since `zero`."""
        self._controls.dump()
        (dump,) = self._directory.glob(f"out.{os.getpid()}.*")
        total = re.search(rb"^(?:summary|totals): (\d+)", dump.read_bytes(), re.MULTILINE)
        if kept := os.environ.get(KEEP):
            shutil.copy(dump, kept)
        dump.unlink()
        assert total, "callgrind wrote no total"
        return int(total[1])
