"""One call's time before the engine, part by part."""

from time import monotonic_ns

from vllm_tracing.schema.records import PreprocessPart

# A tool loop renders again for each turn. Later turns than this allows are not split into parts.
MAX_PARTS = 64
NO_PART = ""


class PartTimer:
    """The event loop switches parts. Worker threads only report when the call's jobs run."""

    def __init__(self) -> None:
        self.current = NO_PART
        self._fetches = 0  # How many of its conversations are fetching media.
        self._fetching_since = self._since = 0
        self._submitted = self._started = self._ended = 0  # Its jobs for the renderer's threads.
        self._wait, self._waiting_since = NO_PART, 0
        self._parts: list[PreprocessPart] = []

    def first_part(self, name: str, start: int) -> None:
        """It ends now."""
        self.current, self._since = name, start
        self.switch(NO_PART)

    def switch(self, name: str, now: int = 0) -> None:
        """End the current part, and begin this one."""
        now = now or monotonic_ns()
        if self.current:
            self._add(self.current, self._since, now)
        self.current, self._since = name, now

    def fetch_began(self) -> None:
        if not self._fetches:
            self._fetching_since = monotonic_ns()
        self._fetches += 1

    def fetch_ended(self) -> None:
        self._fetches -= 1
        if not self._fetches:
            self._add("fetch", self._fetching_since, monotonic_ns())

    def _add(self, name: str, start: int, end: int) -> None:
        if name and end >= start and len(self._parts) < MAX_PARTS:
            self._parts.append(PreprocessPart(name, start, end))

    def job_submitted(self, wait: str) -> None:
        """Queueing behind the call's own jobs is its own work, and no wait."""
        if self._submitted == self._ended:
            self._wait, self._waiting_since = wait, monotonic_ns()
        self._submitted += 1

    def job_started(self, free_since: int) -> None:
        if self._started == self._ended:
            self._add(self._wait, self._waiting_since, free_since)
        self._started += 1

    def job_ended(self) -> None:
        self._waiting_since = monotonic_ns()
        self._ended += 1

    def finish(self, now: int) -> list[PreprocessPart]:
        """The client may have left during a fetch or a wait."""
        self.switch(NO_PART, now)
        if self._fetches:
            self._add("fetch", self._fetching_since, now)
        if self._submitted > self._started == self._ended:
            self._add(self._wait, self._waiting_since, now)
        return self._parts.copy()
