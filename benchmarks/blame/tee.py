"""Saves what the export process reads, and plays it to a new one with no vLLM and no waiting.

So a change to the analysis can be scored in seconds. A change to the records themselves needs a
new recording.

    python -m benchmarks.blame.tee replay RECORDS TRACE_FILE RUNTIME_DIRECTORY
"""

import itertools
import os
import pickle
import socket
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

FILE = "ACCURACY_BENCHMARK_RECORDS"
ARRIVALS = "arrivals.txt"
_TICK_NS = 20_000_000
# A socket's buffer takes this much at once.
_PIECE = 32 << 10


class Received(NamedTuple):
    time: int  # On the monotonic clock.
    peer: int
    data: bytes  # Empty at the peer's end-of-file.


class WithoutCpu(NamedTuple):
    """What the export process read in /proc: the core lost these seconds in this period."""

    start: int
    end: int
    seconds: list[float]
    core: int  # In the order in which they connected.


class Connected(NamedTuple):
    """A worker finds its core by this."""

    peer: int
    pid: int


def install() -> None:
    """In the process of a server that is about to start."""
    from vllm_tracing.transport import launch

    last_call = ";main()"
    assert launch._BOOT.endswith(last_call), "the export process is started in another way now"
    tee = f";import {__spec__.name} as tee;tee.record()"
    launch._BOOT = launch._BOOT.removesuffix(last_call) + tee + last_call
    _log_arrivals_at_the_core(Path(os.environ[FILE]).with_name(ARRIVALS))


def _log_arrivals_at_the_core(path: Path) -> None:
    """For the truth: until then a request waits for the API server, and not for other requests."""
    import wrapt

    log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def logged(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        os.write(log, f"{args[0].request_id} {time.time()}\n".encode())
        return wrapped(*args, **kwargs)

    wrapt.wrap_function_wrapper("vllm.v1.engine.core", "EngineCore.preprocess_add_request", logged)


def record() -> None:
    """Runs in the export process, before its `main`."""
    from vllm_tracing.daemon import cpu_watch
    from vllm_tracing.transport.listener import Listener

    file = open(os.environ[FILE], "wb", buffering=0)
    settings = {name: value for name, value in os.environ.items() if name.startswith("TRACE_VLLM_")}
    start = {"settings": settings, "origin": sys.argv[4]}
    file.write(pickle.dumps({**start, "monotonic": time.monotonic_ns(), "wall": time.time_ns()}))
    read, numbers = Listener.read, defaultdict(itertools.count().__next__)

    def read_and_save(listener: Any, timeout: float) -> Iterator[Any]:
        for peer, data in read(listener, timeout):
            if peer not in numbers:
                file.write(pickle.dumps((numbers[peer], peer.pid)))
            file.write(pickle.dumps((time.monotonic_ns(), numbers[peer], data)))
            yield peer, data

    cores, start_watching = itertools.count(), cpu_watch.CpuWatch.__init__

    def watch_and_save(watch: Any, pid: int) -> None:
        start_watching(watch, pid)
        totals, core = watch._lost[None], next(cores)
        add = totals.add

        def add_and_save(*period: Any) -> None:
            file.write(pickle.dumps((*period, core)))
            add(*period)

        totals.add = add_and_save

    Listener.read, cpu_watch.CpuWatch.__init__ = read_and_save, watch_and_save


def replay(records: Path, spans: Path, directory: Path) -> None:
    """Become an export process that gets the saved bytes at their saved times. Never returns."""
    file = records.open("rb")
    start = pickle.load(file)
    for name in [name for name in os.environ if name.startswith(("OTEL_", "TRACE_VLLM_"))]:
        del os.environ[name]
    os.environ.update(start["settings"], TRACE_VLLM_FILE=str(spans))
    os.environ["TRACE_VLLM_RUNTIME_DIR"] = str(directory)
    spans.unlink(missing_ok=True)

    # Before the import, as modules take these functions by name.
    now = start["monotonic"]
    real_sleep = time.sleep
    time.monotonic_ns = lambda: now
    time.time_ns = lambda: now - start["monotonic"] + start["wall"]
    time.sleep = lambda seconds: real_sleep(0)
    from vllm_tracing.daemon import cpu_watch
    from vllm_tracing.daemon.intake import Intake
    from vllm_tracing.daemon.process import main
    from vllm_tracing.transport import address, protocol
    from vllm_tracing.transport.listener import Listener

    path = os.path.join(directory, "replay.sock")
    listening = socket.socket(socket.AF_UNIX)
    listening.bind(path)
    listening.listen(64)
    senders: dict[int, socket.socket] = {}
    entries = list(_entries(file))
    cores = itertools.count()

    def watch_saved(watch: Any, pid: int) -> None:
        watch.saved, core = cpu_watch.RunningTotals(1, capacity=len(entries)), next(cores)
        for entry in entries:
            if isinstance(entry, WithoutCpu) and entry.core == core:
                watch.saved.add(entry.start, entry.end, entry.seconds)

    cpu_watch.CpuWatch.__init__ = watch_saved
    cpu_watch.CpuWatch.tick = Intake.nap = lambda *_: None
    cpu_watch.CpuWatch.time_without_cpu = lambda watch, a, b, _: watch.saved.between(a, b)[0]
    saved, read = (entry for entry in entries if isinstance(entry, Received)), Listener.read
    due = next(saved, None)
    pids = {entry.peer: entry.pid for entry in entries if isinstance(entry, Connected)}
    address.peer_of = lambda connection: pids.get(due.peer if due else -1, os.getpid())

    def read_what_is_due(listener: Any, timeout: float) -> Iterator[Any]:
        nonlocal now, due
        now += _TICK_NS
        while due and due.time <= now:
            if due.peer not in senders:
                senders[due.peer] = socket.socket(socket.AF_UNIX)
                senders[due.peer].connect(path)
                senders[due.peer].sendall(protocol.greeting())
                yield from read(listener, 0)
            for offset in range(0, len(due.data), _PIECE):
                senders[due.peer].sendall(due.data[offset : offset + _PIECE])
                yield from read(listener, 0)
            if not due.data:
                senders[due.peer].shutdown(socket.SHUT_WR)
            due = next(saved, None)
        if due is None:
            for sender in senders.values():
                sender.close()
        yield from read(listener, 0)

    Listener.read = read_what_is_due
    now = max(now, due.time if due else 0)
    sys.argv = ["-c", "vllm-tracing-export", str(listening.detach()), path, start["origin"]]
    main()


def _entries(file: Any) -> Iterator[Connected | Received | WithoutCpu]:
    kinds = {len(kind._fields): kind for kind in (Connected, Received, WithoutCpu)}
    while file.peek(1):
        fields = pickle.load(file)
        yield kinds[len(fields)](*fields)


if __name__ == "__main__":
    replay(*map(Path, sys.argv[2:]))
