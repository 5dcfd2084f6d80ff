"""Connects to a server's export process, starting it if there is none."""

import contextlib
import fcntl
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping

import vllm_tracing
from vllm_tracing.schema import settings
from vllm_tracing.transport import address

_PATH = settings.INTERNAL_PREFIX + "PYTHON_PATH"
# The fork detaches it: vLLM kills the whole process tree of a core or an API worker.
_BOOT = (
    "import os,sys;os.fork() and os._exit(0);"
    f"sys.path[:]=os.environ.pop({_PATH!r}).split(os.pathsep);"
    "from vllm_tracing.daemon.process import main;main()"
)

# A core forked in the middle of a launch would inherit the lock and the listening socket.
_launching = threading.RLock()


def _after_fork_in_child() -> None:
    global _launching
    _launching = threading.RLock()


os.register_at_fork(
    before=lambda: _launching.acquire(),
    after_in_parent=lambda: _launching.release(),
    after_in_child=_after_fork_in_child,
)


@contextlib.contextmanager
def binding_lock(path: str) -> Iterator[None]:
    """Raises BlockingIOError if another process is binding a socket there; try again later."""
    directory = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        fcntl.flock(directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(directory)


def listen_at(path: str) -> socket.socket:
    return socket.create_server(path, family=socket.AF_UNIX, backlog=256)


def connect_or_launch(path: str, origin: str, environment: Mapping[str, str]) -> socket.socket:
    """We bind the socket ourselves, so records can be sent while the process still starts."""
    with _launching, binding_lock(path), contextlib.ExitStack() as stack:
        with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
            return address.connect(path)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        listener = stack.enter_context(listen_at(path))
        connection = address.connect(path)
        try:
            _start_process(listener.fileno(), path, origin, environment)
        except BaseException:
            connection.close()
            os.unlink(path)
            raise
        return connection


def _start_process(listener: int, path: str, origin: str, environment: Mapping[str, str]) -> None:
    """After an upgrade this starts the new release, so `_BOOT` and the arguments must last."""
    home = os.path.dirname(os.path.dirname(os.path.abspath(vllm_tracing.__file__)))
    search_path = [entry for entry in sys.path if entry and isinstance(entry, str)]
    subprocess.run(
        # -S keeps out other tracers' sitecustomize, which would trace our own exports.
        [sys.executable, "-S", "-c", _BOOT, "vllm-tracing-export", str(listener), path, origin],
        env={
            **environment,
            # numpy would start a thread for each core, for matrices that need none.
            "OPENBLAS_NUM_THREADS": "1",
            # glibc would keep what each burst took: in a heap for each thread, large buffers too.
            "MALLOC_ARENA_MAX": "1",
            "MALLOC_MMAP_THRESHOLD_": str(128 << 10),
            _PATH: os.pathsep.join([*search_path, home]),
        },
        stdin=subprocess.DEVNULL,
        pass_fds=[listener],
        start_new_session=True,
        timeout=30,
        check=True,
    )
