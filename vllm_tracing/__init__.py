"""OpenTelemetry traces of every request's journey through stock vLLM."""

__version__ = "0.3.0"
__all__ = ["flush", "patch", "unpatch"]


def patch() -> None:
    """Trace the engines built from now on, in this process and in the cores that it starts.

    Safe to repeat. `TRACE_VLLM_ENABLED=false` overrides it.
    """
    from vllm_tracing.probe import activation

    activation.patch()


def unpatch() -> None:
    """Remove the wrappers from this process and deliver what has finished. Safe to repeat."""
    from vllm_tracing.probe import activation

    activation.unpatch()


def flush(timeout: float = 5.0) -> bool:
    """Wait up to `timeout` seconds for the traces of finished requests to be delivered.

    Returns False if some are still waiting, or if any was lost since the previous call.
    """
    from vllm_tracing.probe import activation

    return activation.flush(timeout)
