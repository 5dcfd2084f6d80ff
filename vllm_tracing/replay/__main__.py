"""The replay process: imports vLLM once, and forks for the jobs. `process` is its other end."""

import gc
import multiprocessing
import os
import signal
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor, wait
from functools import partial
from multiprocessing.connection import Connection

from vllm_tracing.replay.jobs import Job, Result

# Half of the cores, as this host may be serving, but two if it has two.
_CORES = os.cpu_count() or 1
_WORKERS = min(max(_CORES // 2, 2), _CORES, 8)
_FORK = multiprocessing.get_context("fork")
_progress = _FORK.RawArray("d", 1 << 16)  # For each job, the share of it that is done.


def _run(index: int, job: Job) -> Result:
    gc.disable()  # Each full collection would walk all of the KV cache's blocks.
    result = device.replay(job, partial(_progress.__setitem__, index))
    _progress[index] = 1.0
    gc.collect()
    return result


def _serve(command: Connection, jobs: list[Job]) -> None:
    pool = ProcessPoolExecutor(_WORKERS, mp_context=_FORK)
    while True:
        _progress[: len(jobs)] = [0.0] * len(jobs)
        futures = [pool.submit(_run, index, job) for index, job in enumerate(jobs)]
        while wait(futures, timeout=0.2).not_done:
            command.send(sum(_progress[: len(jobs)]) / len(jobs))
        command.send([future.result() for future in futures])
        jobs = command.recv()


if __name__ == "__main__":
    _command = Connection(int(sys.argv[1]))
    try:
        _first_jobs = _command.recv()  # Until then, the command cannot show its progress.
        from vllm_tracing.replay import device

        gc.freeze()
        _serve(_command, _first_jobs)
    except (EOFError, ConnectionError):  # The command was killed. This process leads its own group.
        os.killpg(os.getpid(), signal.SIGKILL)
    except Exception as problem:
        traceback.print_exc()
        _command.send(f"{type(problem).__name__}: {problem}")
