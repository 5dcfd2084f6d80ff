"""How the commands reach this user's running servers."""

import contextlib
import glob
import json
import os
from collections.abc import Iterator, Mapping
from typing import IO, Any

from vllm_tracing.schema.records import Query
from vllm_tracing.transport import QueryError, address, frames, protocol

NO_SERVER = (
    "No traced vLLM server of this user is running here. One appears when it is started with "
    "vllm-tracing-run or TRACE_VLLM_ENABLED=true. Run this as the same user, in the same "
    "container and with the same TRACE_VLLM_RUNTIME_DIR."
)
# Ends the body of an answer, so that one that was cut short is noticed.
END_OF_BODY = b".\n"


class _Gone(QueryError):
    """The export process is exiting, or it was killed and left its socket file."""


class RunningServer:
    def __init__(self, path: str) -> None:
        self.path = path
        self.name = os.path.basename(path).removesuffix(address.SUFFIX)

    def ask(
        self, question: str, arguments: Mapping[str, Any] | None = None, timeout: float = 10.0
    ) -> dict[str, Any]:
        with self._asking(Query(question, arguments or {}), timeout) as (answer, _):
            return answer

    def recorded_lines(self, last: float | None = None, timeout: float = 30.0) -> Iterator[bytes]:
        """The recorder as the lines of a trace file; with `last`, only so many seconds of it."""
        with self._asking(Query("dump", {"last": last}), timeout) as (_, lines):
            for line in lines:
                if line == END_OF_BODY:
                    return
                if line.endswith(b"\n"):
                    yield line
        raise QueryError(f"Server {self.name} ended in the middle of its answer.")

    @contextlib.contextmanager
    def _asking(self, query: Query, timeout: float) -> Iterator[tuple[dict[str, Any], IO[bytes]]]:
        try:
            with address.connect(self.path) as connection, connection.makefile("rb") as lines:
                connection.settimeout(timeout)
                # It speaks first, so that an older one never gets a question that it would misread.
                greeting = protocol.parse_greeting(_line_of(lines))
                if not greeting.is_compatible:
                    raise QueryError(
                        f"Server {self.name} runs {greeting}, and this command is "
                        f"{protocol.ours()}. Use the command of that release, or restart it."
                    )
                connection.sendall(protocol.greeting() + frames.encode([query])[0])
                answer = dict(json.loads(_line_of(lines)))
                if "error" in answer:
                    raise QueryError(f"Server {self.name}: {answer['error']}.")
                yield answer, lines
        except (ConnectionError, FileNotFoundError):
            raise _Gone(f"Server {self.name} has ended.") from None
        except (OSError, ValueError) as error:
            raise QueryError(f"There is no answer from server {self.name} ({error}).") from None


def _line_of(lines: IO[bytes]) -> bytes:
    line = lines.readline()
    if not line.endswith(b"\n"):
        raise ConnectionResetError
    return line


def _sockets() -> Iterator[RunningServer]:
    for directory in address.candidate_directories():
        try:
            address.check_private(directory)
        except OSError:
            continue
        pattern = os.path.join(glob.escape(directory), "*" + address.SUFFIX)
        yield from map(RunningServer, sorted(glob.glob(pattern)))


def _statuses(question: str, timeout: float) -> Iterator[tuple[RunningServer, dict[str, Any]]]:
    for server in _sockets():
        try:
            yield server, {"server": server.name, **server.ask(question, timeout=timeout)}
        except _Gone:
            continue
        except QueryError as error:
            yield server, {"server": server.name, "error": str(error)}


def running_servers(timeout: float = 2.0) -> list[dict[str, Any]]:
    """Each server's status, or an `error` that says why there is none."""
    return [status for _, status in _statuses("status", timeout)]


def choose_server(wanted: str | None = None) -> RunningServer:
    """The only running server, or the one with this name, start of a name, model or process id."""
    servers = list(_statuses("identify", timeout=2.0))
    if not servers:
        raise QueryError(NO_SERVER)
    matching = [
        server
        for server, about in servers
        if wanted is None
        or server.name.startswith(wanted)
        or wanted in (about.get("model"), *map(str, about.get("pids", ())))
    ]
    if len(matching) == 1:
        return matching[0]
    problem = "Several servers are running"
    if wanted is not None:
        problem = f"{'Several servers match' if matching else 'No server matches'} {wanted!r}"
    choices = "; ".join(_describe(about) for _, about in servers)
    raise QueryError(f"{problem}. Choose one with --server, by name, model or pid: {choices}.")


def _describe(about: dict[str, Any]) -> str:
    facts = [about.get("model"), *(f"pid {pid}" for pid in about.get("pids", ())[:1])]
    return (
        f"{about['server']} ({', '.join(filter(None, facts)) or about.get('error') or 'starting'})"
    )
