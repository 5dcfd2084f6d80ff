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
        self._fetches = 0  # How many of its media are being fetched.
        self._fetching_since = self._since = 0
        self._submitted = self._started = self._ended = 0  # Its jobs for the renderer's threads.
        self._wait, self._waiting_since = NO_PART, 0
        self._queues: dict[str, set[PartTimer]] = {}
        self._parts: list[PreprocessPart] = []

    def add(self, name: str, start: int, end: int) -> None:
        if len(self._parts) < MAX_PARTS:
            self._parts.append(PreprocessPart(name, start, end))

    def switch(self, name: str) -> None:
        """End the current part, and begin this one."""
        now = monotonic_ns()
        if self.current and len(self._parts) < MAX_PARTS:
            self._parts.append(PreprocessPart(self.current, self._since, now))
        self.current, self._since = name, now

    def fetch_began(self) -> None:
        if not self._fetches:
            self._fetching_since = monotonic_ns()
        self._fetches += 1

    def fetch_ended(self) -> None:
        self._fetches -= 1
        if not self._fetches:
            self.add("fetch", self._fetching_since, monotonic_ns())

    def job_submitted(self, wait: str, queue: "set[PartTimer]") -> None:
        """It is in `queue` until a job begins. Queueing behind its own jobs is no wait."""
        if self._submitted == self._ended:
            self._wait, self._waiting_since = wait, monotonic_ns()
        self._submitted += 1
        self._queues[wait] = queue
        queue.add(self)

    def job_started(self, free_since: int) -> None:
        """Once a thread is free, the time that it takes to wake is no wait for others."""
        if self._started == self._ended and free_since >= self._waiting_since:
            self.add(self._wait, self._waiting_since, free_since)
        self._started += 1

    def job_ended(self, now: int) -> None:
        self._waiting_since = now
        self._ended += 1

    def finish(self, now: int) -> list[PreprocessPart]:
        """The client may have left during a part, a fetch or a wait."""
        if self.current:
            self.add(self.current, self._since, now)
        if self._fetches:
            self.add("fetch", self._fetching_since, now)
        if self._submitted > self._started == self._ended and now >= self._waiting_since:
            self.add(self._wait, self._waiting_since, now)
        return self._parts.copy()

    def leave_queues(self) -> None:
        """A job that is cancelled never begins."""
        if self._submitted > self._started:
            for queue in self._queues.values():
                queue.discard(self)
