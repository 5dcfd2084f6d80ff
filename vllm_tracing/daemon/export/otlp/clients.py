"""What a client must offer, how its attempts can fail, and the simplest one."""

import os
import random
from typing import NamedTuple, Protocol

_STDERR = 2
_FIRST_DELAY, _LONGEST_DELAY = 0.1, 4.0
# The cap on Retry-After, in seconds. In a longer pause the queue would overflow.
_LONGEST_RETRY_AFTER = 300.0


class SendFailure(NamedTuple):
    """`cause` is logged, so it holds no secret. No exception is kept: it would pin its frames."""

    cause: str
    retry: bool = False
    retry_after: float = 0.0
    # In a partial success, how many spans or points were refused. Otherwise all of them were.
    rejected: int | None = None
    # The server is there, but does not serve this signal at this address.
    unsupported: bool = False

    @property
    def pause(self) -> float:
        """Seconds for which the server has asked to be left alone."""
        return min(self.retry_after, _LONGEST_RETRY_AFTER)


class Client(Protocol):
    """Used by one thread at a time. `send` returns None if all was accepted."""

    def send(self, payload: bytes) -> SendFailure | None: ...

    def close(self) -> None: ...


class Console:
    """Bypasses `sys.stderr`, whose lock a write to a full pipe would hold against other threads."""

    def send(self, payload: bytes) -> SendFailure | None:
        try:
            write_all(_STDERR, payload.removesuffix(b"\n") + b"\n")
        except OSError as error:
            return SendFailure(f"standard error cannot be written ({error.strerror})")
        return None

    def close(self) -> None:
        """Standard error is not ours to close."""


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def backoff(failures: int) -> float:
    """Seconds to wait after this many failures in a row. Jitter keeps a fleet out of step."""
    return min(_FIRST_DELAY * 2.0 ** min(failures - 1, 16), _LONGEST_DELAY) * random.uniform(0.5, 1)
