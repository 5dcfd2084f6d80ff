"""Standard error as a destination."""

from vllm_tracing.daemon.export.otlp.attempts import SendFailure
from vllm_tracing.daemon.export.otlp.trace_file import write_all

_STDERR = 2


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
