"""What /proc says of another process."""

import os

STOPPED = ("T", "t")  # By a signal, or by a debugger.


def read(pid: int, name: str) -> bytes:
    """The start of one of its files. Raises OSError once it has gone."""
    descriptor = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
    try:
        return os.read(descriptor, 4096)
    finally:
        os.close(descriptor)


def state_of(pid: int) -> str | None:
    """The kernel's letter for its main thread, such as R for running."""
    try:
        return read(pid, "stat").rpartition(b")")[2].split()[0].decode()
    except (OSError, IndexError):
        return None


def workers_of(pid: int) -> list[int]:
    """Its children that vLLM has named as workers."""
    try:
        children = map(int, read(pid, f"task/{pid}/children").split())
        return [child for child in children if b"worker" in read(child, "cmdline").lower()]
    except OSError:
        return []
