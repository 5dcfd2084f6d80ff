"""The replay process: imports vLLM once, and forks for the jobs. `process` is its other end."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor, wait
from functools import partial

from vllm_tracing.replay.jobs import Job, Result

_MOST_WORKERS = 4


def _run(index: int) -> Result:
    result = engine.replay(_jobs[index], partial(_progress.__setitem__, index))
    _progress[index] = 1.0
    gc.unfreeze()  # vLLM froze the heap with this job's engine in it.
    gc.collect()
    return result


def _send(message: float | str | list[Result]) -> None:
    try:
        pickle.dump(message, _replies)
        _replies.flush()
    except BrokenPipeError:  # The command was killed. This process leads a group of its own.
        os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    _replies = os.fdopen(int(sys.argv[1]), "wb")
    _jobs: list[Job] = pickle.load(sys.stdin.buffer)
    _fork = multiprocessing.get_context("fork")
    _progress = _fork.RawArray("d", len(_jobs))
    try:
        from vllm_tracing.replay import engine

        # Half of the cores at most, as this host may be serving.
        workers = max(min(len(_jobs), (os.cpu_count() or 1) // 2, _MOST_WORKERS), 1)
        pool = ProcessPoolExecutor(workers, mp_context=_fork)
        futures = [pool.submit(_run, index) for index in range(len(_jobs))]
        while wait(futures, timeout=0.2).not_done:
            _send(sum(_progress) / len(_jobs))
        _send([future.result() for future in futures])
    except Exception as problem:
        traceback.print_exc()
        _send(f"{type(problem).__name__}: {problem}")
