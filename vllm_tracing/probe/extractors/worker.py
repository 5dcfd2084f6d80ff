"""What we read in a worker, and of the calls that a core serves between steps."""

from typing import Any

from vllm_tracing.probe.extractors.fields import read


def rank_of(wrapper: Any) -> int | None:
    """Among the workers of its engine."""
    rank: int | None = read(wrapper, "WorkerWrapperBase", "worker.rank", int)
    return rank


def adapter_name(_: Any, lora_request: Any) -> str | None:
    name: str | None = read(lora_request, "LoRARequest", "lora_name", str)
    return name


def kernel_name(kernel: Any) -> str | None:
    """Of Triton's `JITFunction`, or of an `Autotuner` around one."""
    return getattr(getattr(kernel, "base_fn", kernel), "__name__", None)


def called_method(kind: Any, request: Any) -> str | None:
    """A utility request holds a client's index, a call's id, a method's name and its arguments."""
    return str(request[2]) if getattr(kind, "_name_", None) == "UTILITY" else None
