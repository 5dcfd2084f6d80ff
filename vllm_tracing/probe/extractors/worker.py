"""What we read in a worker, and of the calls that a core serves between steps."""

from typing import Any

from vllm_tracing.probe.extractors.fields import read


def place_of(wrapper: Any) -> tuple[int, int] | None:
    """Its rank among the workers of its engine, and its stage of the pipeline."""
    paths = ("rank", "parallel_config.world_size", "parallel_config.pipeline_parallel_size")
    rank, ranks, stages = (read(wrapper, "WorkerWrapperBase", f"worker.{p}", int) for p in paths)
    return None if None in (rank, ranks, stages) else (rank, rank * stages // ranks)


def adapter_name(_: Any, lora_request: Any) -> str | None:
    return read(lora_request, "LoRARequest", "lora_name", str)


def kernel_name(kernel: Any) -> str | None:
    """Of Triton's `JITFunction`, or of an `Autotuner` around one."""
    return getattr(getattr(kernel, "base_fn", kernel), "__name__", None)


def function_name(_: Any, code: Any) -> str | None:
    """Of what `torch.compile` was given."""
    return getattr(code, "co_name", None)


def called_method(kind: Any, request: Any) -> str | None:
    """A utility request holds a client's index, a call's id, a method's name and its arguments."""
    return str(request[2]) if getattr(kind, "_name_", None) == "UTILITY" else None
