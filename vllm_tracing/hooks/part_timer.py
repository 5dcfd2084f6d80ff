"""One call's time before the engine, part by part."""

from vllm_tracing.records import PreprocessPart

# A tool loop renders again for each turn. Later turns than this allows are not split into parts.
MAX_PARTS = 64
NO_PART = ""  # Time in no named part, which is recorded only for its wait.


class PartTimer:
    """The event loop switches parts. Worker threads only report when the call's jobs run."""

    def __init__(self) -> None:
        self.current = NO_PART
        self.fetches = 0  # How many of its conversations are fetching media.
        self.fetching_since = self._since = self._wait = 0
        self._running_jobs = self._last_job_end = 0
        self._parts: list[PreprocessPart] = []

    def switch(self, name: str, now: int) -> None:
        """End the current part, and begin this one."""
        wait, self._wait = self._wait, 0
        if self.current or (wait and self._since):
            self.add(PreprocessPart(self.current, self._since, now, wait))
        self.current, self._since = name, now

    def add(self, part: PreprocessPart) -> None:
        if len(self._parts) < MAX_PARTS:
            self._parts.append(part)

    def job_started(self, submitted: int, now: int) -> None:
        """Queueing behind the call's own jobs is its own work, and no wait."""
        if not self._running_jobs:
            self._wait += max(now - max(submitted, self._last_job_end), 0)
        self._running_jobs += 1

    def job_ended(self, now: int) -> None:
        self._running_jobs -= 1
        self._last_job_end = now

    def finish(self, now: int) -> list[PreprocessPart]:
        if self.fetches:  # The client left during the fetch.
            self.add(PreprocessPart("fetch", self.fetching_since, now))
        self.switch(NO_PART, now)
        return list(self._parts)
