"""What /proc says of a process."""

import os
import time

STOPPED = ("T", "t")  # By a signal, or by a debugger.


def read(pid: int, name: str) -> bytes:
    """The start of one of its files. Raises OSError once it has gone."""
    descriptor = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
    try:
        return os.read(descriptor, 4096)
    finally:
        os.close(descriptor)


def _stat(pid: int, number: int) -> bytes | None:
    """A field of its `stat` file, numbered as in proc(5). The second can hold spaces."""
    try:
        return read(pid, "stat").rpartition(b")")[2].split()[number - 3]
    except (OSError, IndexError):
        return None


def state_of(pid: int) -> str | None:
    """The kernel's letter for its main thread, such as R for running."""
    return letter.decode() if (letter := _stat(pid, 3)) else None


def age_of(pid: int) -> int | None:
    """In nanoseconds."""
    if (ticks := _stat(pid, 22)) is None:
        return None
    began = int(ticks) * 10**9 // os.sysconf("SC_CLK_TCK")
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) - began


def exit_code_of_dying(pid: int) -> int | None:
    """A process closes its files some time before its parent can wait for it."""
    return os.waitstatus_to_exitcode(int(_stat(pid, 52) or 0)) or None


def workers_of(pid: int) -> list[int]:
    """Its children that vLLM has named as workers."""
    try:
        children = map(int, read(pid, f"task/{pid}/children").split())
        return [child for child in children if b"::Worker" in read(child, "cmdline")]
    except OSError:
        return []
