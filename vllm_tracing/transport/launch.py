"""Connects to a server's export process, starting it if there is none."""

import contextlib
import fcntl
import os
import socket
import subprocess
import sys
import threading

import vllm_tracing
from vllm_tracing import settings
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


def connect_or_launch(path: str) -> socket.socket:
    """We bind the socket ourselves, so records can be sent while the process still starts."""
    with _launching, contextlib.ExitStack() as stack:
        directory = os.open(os.path.dirname(path), os.O_RDONLY)
        stack.callback(os.close, directory)
        # Raises if another process is launching; the caller tries again.
        fcntl.flock(directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
            return address.connect(path)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(path)
        listener.listen(256)
        connection = address.connect(path)
        try:
            _start_process(listener.fileno(), path)
        except BaseException:
            connection.close()
            os.unlink(path)
            raise
        return connection


def _start_process(listener: int, path: str) -> None:
    home = os.path.dirname(os.path.dirname(os.path.abspath(vllm_tracing.__file__)))
    search_path = [entry for entry in sys.path if entry and isinstance(entry, str)]
    subprocess.run(
        # -S keeps out other tracers' sitecustomize, which would trace our own exports.
        [sys.executable, "-S", "-c", _BOOT, "vllm-tracing-export", str(listener), path],
        env={**os.environ, _PATH: os.pathsep.join([*search_path, home])},
        stdin=subprocess.DEVNULL,
        pass_fds=[listener],
        start_new_session=True,
        timeout=30,
        check=True,
    )
