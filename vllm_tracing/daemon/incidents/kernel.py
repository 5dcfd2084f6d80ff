"""What /proc and the control group say of a process that cannot speak for itself."""

import contextlib
import re
from pathlib import Path

from vllm_tracing.transport import procfs

_STATES = {
    "R": "running",
    "S": "sleeping",
    "D": "in uninterruptible sleep, as for a disk or a driver",
    "T": "stopped by a signal",
    "t": "stopped by a debugger",
    "Z": "dead",
}
_MOST_PROCESSES = 16


def main_thread_state(pid: int) -> str | None:
    letter = procfs.state_of(pid)
    return letter and _STATES.get(letter, letter)


def thread_states(pid: int) -> list[str]:
    """A line for the process, and one for each child that vLLM has named as a worker."""
    lines = map(_describe, [pid, *procfs.workers_of(pid)[:_MOST_PROCESSES]])
    return [line for line in lines if line]


def _title(pid: int) -> str:
    """The title that vLLM gave it. A real command line can hold secrets, and is never used."""
    with contextlib.suppress(OSError):
        if found := re.match(rb"VLLM::[\w:]{1,64}", procfs.read(pid, "cmdline")):
            return found[0].decode()
    return "process"


def _describe(pid: int) -> str:
    try:
        others = [int(task.name) for task in Path(f"/proc/{pid}/task").iterdir()]
    except OSError:
        return ""
    line = f"{_title(pid)} {pid}: main thread {main_thread_state(pid)}"
    with contextlib.suppress(OSError):
        if (place := procfs.read(pid, "wchan").decode()) not in ("", "0"):
            line += f" in {place}"
    states = [main_thread_state(thread) for thread in others if thread != pid]
    counts = [f"{states.count(state)} {state}" for state in dict.fromkeys(states) if state]
    return f"{line}; other threads: {', '.join(counts)}" if counts else line


def out_of_memory_kills(root: Path = Path("/")) -> int | None:
    """How many processes of our control group the kernel has killed for lack of memory."""
    places = []
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers:
                places += [f"{path}/memory.events", "memory.events"]
            elif "memory" in controllers.split(","):
                places += [f"memory{path}/memory.oom_control", "memory/memory.oom_control"]
    for place in places:
        with contextlib.suppress(OSError):
            text = (root / "sys/fs/cgroup" / place.lstrip("/")).read_text()
            if found := re.search(r"^oom_kill (\d+)$", text, re.MULTILINE):
                return int(found[1])
    return None
