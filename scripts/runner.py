"""Runs jobs side by side, each as one pytest process, and reports on them."""

import subprocess
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from scripts.environments import CHECKOUT_CACHE, Environment, Venv
from scripts.suitespec import Job
from scripts.tools import ROOT, SetupError, ensure_programs

NO_TESTS_SELECTED = 5  # pytest's exit code.
LINES_ON_FAILURE = 200


class Result(NamedTuple):
    job: Job
    code: int
    seconds: float
    summary: str


class Runner:
    """`temporary` environments are removed after their last job."""

    def __init__(
        self, jobs: Sequence[Job], pytest_args: Sequence[str], temporary: Sequence[Environment]
    ) -> None:
        def order(job: Job) -> tuple[int, bool, bool]:
            # Temporary environments one after the other; else the long, live jobs first.
            turn = temporary.index(job.environment) if job.environment in temporary else -1
            return turn, job.suite.alone, not job.suite.vllm

        self._jobs = sorted(jobs, key=order)
        self._pytest_args, self._temporary = pytest_args, temporary
        self._jobs_left = Counter(job.environment for job in jobs)
        self._venvs: dict[Environment, Venv] = {}
        self._preparing = {job.environment: threading.Lock() for job in jobs}
        self._finishing = threading.Lock()

    def run(self, at_once: int) -> list[Result]:
        started: list[Future[Result]] = []
        with ThreadPoolExecutor(at_once) as pool:
            for job in self._jobs:
                room = 1 if job.suite.alone else at_once
                while len(busy := [future for future in started if not future.done()]) >= room:
                    wait(busy, return_when=FIRST_COMPLETED)
                started.append(pool.submit(self._run_job, job))
                if job.suite.alone:
                    wait(started)
        return [future.result() for future in started]

    def _venv(self, environment: Environment) -> Venv:
        """Installs for all of its jobs at once, so that nothing changes under a running one."""
        with self._preparing[environment]:
            if environment not in self._venvs:
                suites = [job.suite for job in self._jobs if job.environment == environment]
                needs = [requirement for suite in suites for requirement in suite.requirements]
                temporary = environment in self._temporary
                self._venvs[environment] = environment.prepare(needs, temporary=temporary)
            return self._venvs[environment]

    def _run_job(self, job: Job) -> Result:
        title, start = f"{job.suite.name} on {job.environment.name}", time.monotonic()
        _print_at_once(f"started {title}")
        try:
            with job.environment.in_use():
                ensure_programs(job.suite.programs)
                code, summary, details = self._pytest(job, self._venv(job.environment))
        except SetupError as error:
            code, summary, details = 1, "could not be set up", [str(error)]
        with self._finishing:
            _print_at_once(*details, f"ended {title}: {summary}")
            self._jobs_left[job.environment] -= 1
            if job.environment in self._temporary and not self._jobs_left[job.environment]:
                job.environment.remove()
        return Result(job, code, time.monotonic() - start, summary)

    def _pytest(self, job: Job, venv: Venv) -> tuple[int, str, list[str]]:
        """The exit code, pytest's closing line, and the other lines that are worth showing."""
        command = [str(venv.python), "-m", "pytest", "-q", *job.suite.tests, *self._pytest_args]
        if len(self._jobs) == 1:
            code = subprocess.run(command, cwd=ROOT, env=venv.variables()).returncode
            return code, f"exit code {code}", []
        log = CHECKOUT_CACHE / "logs" / f"{job.suite.name}-{job.environment.name}.log"
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("wb") as output:
            code = subprocess.run(
                command,
                cwd=ROOT,
                env=venv.variables(),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            ).returncode
        lines = log.read_text(errors="replace").strip().splitlines() or [f"exit code {code}"]
        failed = code not in (0, NO_TESTS_SELECTED)
        details = [*lines[-LINES_ON_FAILURE:], f"The whole output is in {log}"] if failed else []
        return code, lines[-1].strip("= "), details


def _print_at_once(*lines: str) -> None:
    """In one write, so that two suites' lines do not run together."""
    print("".join(f"{line}\n" for line in lines), end="", flush=True)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def summarize(results: Sequence[Result], *, filtered: bool) -> bool:
    """Prints the table, and tells if all passed. A filter may leave some suites with no test."""
    verdicts = {0: "passed"}
    if filtered and any(result.code == 0 for result in results):
        verdicts[NO_TESTS_SELECTED] = "empty"
    rows = [("suite", "environment", "result", "time", "pytest")]
    for job, code, seconds, summary in results:
        verdict = verdicts.get(code, "FAILED")
        rows.append((job.suite.name, job.environment.name, verdict, f"{seconds:.0f} s", summary))
    print()
    print_table(rows)
    return all(result.code in verdicts for result in results)
