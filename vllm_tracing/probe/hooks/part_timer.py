"""One call's time before the engine, part by part."""

from time import monotonic_ns

from vllm_tracing.schema.records import PreprocessPart

# A tool loop renders again for each turn. Later turns than this allows are not split into parts.
MAX_PARTS = 64
NO_PART = ""  # Time in no named part, which is recorded only for its wait.


class PartTimer:
    """The event loop switches parts. Worker threads only report when the call's jobs run."""

    def __init__(self) -> None:
        self.current = NO_PART
        self._fetches = 0  # How many of its conversations are fetching media.
        self._fetching_since = self._since = self._wait = 0
        self._running_jobs = self._last_job_end = 0
        self._parts: list[PreprocessPart] = []

    def first_part(self, name: str, start: int) -> None:
        """It ends now."""
        self.current, self._since, self._wait = name, start, 0
        self.switch(NO_PART)

    def switch(self, name: str, now: int = 0) -> None:
        """End the current part, and begin this one."""
        wait, self._wait, now = self._wait, 0, now or monotonic_ns()
        if (self.current or (wait and self._since)) and len(self._parts) < MAX_PARTS:
            self._parts.append(PreprocessPart(self.current, self._since, now, wait))
        self.current, self._since = name, now

    def fetch_began(self) -> None:
        if not self._fetches:
            self._fetching_since = monotonic_ns()
        self._fetches += 1

    def fetch_ended(self) -> None:
        self._fetches -= 1
        if not self._fetches:
            self._add_fetch(monotonic_ns())

    def _add_fetch(self, end: int) -> None:
        if len(self._parts) < MAX_PARTS:
            self._parts.append(PreprocessPart("fetch", self._fetching_since, end))

    def job_started(self, submitted: int) -> None:
        """Queueing behind the call's own jobs is its own work, and no wait."""
        if not self._running_jobs:
            free = self._last_job_end
            self._wait += monotonic_ns() - (submitted if submitted > free else free)
        self._running_jobs += 1

    def job_ended(self, now: int) -> None:
        self._running_jobs -= 1
        self._last_job_end = now

    def finish(self, now: int) -> list[PreprocessPart]:
        if self._fetches:  # The client left during the fetch.
            self._add_fetch(now)
        self.switch(NO_PART, now)
        return self._parts.copy()
