"""Notices a command that runs in another Python environment, where vLLM cannot find us."""

import os
import re
import shutil
import sys

_PYTHON = re.compile(r"python[\d.]*t?")
_PROBE = "import importlib.metadata as metadata; metadata.distribution('vllm-tracing')"


def python_of(command: list[str], environment: dict[str, str]) -> str | None:
    """The interpreter of `python ...` or of a `vllm` script; None for any other command."""
    search = environment.get("PATH")
    program = shutil.which(command[0], path=search)
    if program is None or _PYTHON.fullmatch(os.path.basename(program)):
        return program
    if os.path.basename(program) != "vllm":
        return None
    try:
        with open(program, "rb") as script:
            first, second, *_ = [*os.fsdecode(script.read(2048)).split("\n"), ""]
    except OSError:
        return None
    if not first.startswith("#!"):
        return None
    # Installers write a shell header instead when the path is long or has spaces.
    if header := re.match(r"""'''exec' (?:"([^"]+)"|'([^']+)'|(\S+))""", second):
        words = [word for word in header.groups() if word]
    else:
        words = first[2:].split()
    pythons = (word for word in words if _PYTHON.fullmatch(os.path.basename(word)))
    return shutil.which(next(pythons, ""), path=search)


def is_ours(python: str) -> bool:
    # Virtual environments share a binary, and system Pythons share a directory.
    return os.path.samefile(python, sys.executable) and os.path.samefile(
        os.path.dirname(os.path.abspath(python)), os.path.dirname(sys.executable)
    )


def why_untraced(command: list[str], environment: dict[str, str]) -> str | None:
    """One line if the command's Python is known to lack this package."""
    python = python_of(command, environment)
    if python is None or is_ours(python):
        return None
    import subprocess

    try:
        probe = subprocess.run(
            [python, "-c", _PROBE],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=10,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    if b"PackageNotFoundError" not in probe.stderr:
        return None
    return (
        f"nothing will be traced: the command runs on {python}, which lacks vllm-tracing. "
        "Install it in that environment."
    )
