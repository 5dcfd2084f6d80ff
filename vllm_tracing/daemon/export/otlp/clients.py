"""What a destination's client must offer, how its attempts can fail, and the simplest one."""

import os
import random
from collections.abc import Callable
from typing import Any, NamedTuple

from vllm_tracing.daemon.export.otlp.encode_json import JsonLinesEncoder
from vllm_tracing.daemon.export.otlp.encoding import Encoder
from vllm_tracing.daemon.export.otlp.model import Attributes

_STDERR = 2
_FIRST_DELAY, _LONGEST_DELAY = 0.1, 4.0
# The cap on Retry-After, in seconds. In a longer pause the queue would overflow.
LONGEST_PAUSE = 300.0


class SendFailure(NamedTuple):
    """`cause` is logged, so it holds no secret. No exception is kept: it would pin its frames."""

    cause: str
    retry: bool = False
    pause: float = 0.0  # Seconds for which the server has asked to be left alone.
    # In a partial success, how many spans or points were refused. Otherwise all of them were.
    rejected: int | None = None
    # The server is there, but does not serve this signal at this address.
    unsupported: bool = False


class Client:
    """All that a `Sink` needs to know of one destination. One thread at a time sends."""

    name: str
    target: str  # For people to read: it holds no secret.
    encoder: Callable[[Attributes], Encoder] = JsonLinesEncoder
    # Well under gRPC's 4 MB, and under the 1 MB that nginx takes by default.
    batch_bytes = 900_000
    # Seconds after which an attempt that has not returned is reported as blocked.
    stuck_after = 3.0
    # A third party's exporter may be slow by nature, so it never sets the pace for the others.
    is_plugin = False
    # Why nothing can ever be sent. It has had its one warning at start-up.
    problem = ""

    def send(self, payload: bytes) -> SendFailure | None:
        """None if all was accepted."""
        raise NotImplementedError

    def close(self) -> None:
        """Let go of what is held between attempts."""

    def health(self) -> dict[str, Any]:
        return {"name": self.name, "target": self.target}


class Console(Client):
    """Bypasses `sys.stderr`, whose lock a write to a full pipe would hold against other threads."""

    name, target = "console", "stderr"

    def send(self, payload: bytes) -> SendFailure | None:
        try:
            write_all(_STDERR, payload)
        except OSError as error:
            return SendFailure(f"standard error cannot be written ({error.strerror})")
        return None


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def backoff(failures: int) -> float:
    """Seconds to wait after this many failures in a row. Jitter keeps a fleet out of step."""
    return min(_FIRST_DELAY * 2.0 ** min(failures - 1, 16), _LONGEST_DELAY) * random.uniform(0.5, 1)
