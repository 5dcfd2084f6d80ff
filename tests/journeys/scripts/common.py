"""What the offline scripts share. They run in a process of their own, with vLLM."""

import os
import sys
import traceback
from pathlib import Path

import vllm_tracing
from vllm_tracing import simulator

ENGINE = {"model": simulator.MODEL, "enforce_eager": True, "block_size": 16, "max_model_len": 1024}
PACKAGE = os.path.dirname(vllm_tracing.__file__)


def own_span():
    """An application's span, from a provider that exports nothing."""
    from opentelemetry.sdk.trace import TracerProvider

    return TracerProvider().get_tracer("application").start_as_current_span("work")


def ids(span):
    context = span.get_span_context()
    return {"trace_id": f"{context.trace_id:032x}", "span_id": f"{context.span_id:016x}"}


def describe(output):
    """What vLLM itself says of a request."""
    return {
        "id": output.request_id,
        "prompt": output.prompt,
        "usage": [len(output.prompt_token_ids), sum(len(c.token_ids) for c in output.outputs)],
        "cached": output.num_cached_tokens,
        "reasons": [choice.finish_reason for choice in output.outputs],
        "texts": [choice.text for choice in output.outputs],
    }


def held_state():
    from vllm_tracing.transport.query import running_servers

    (status,) = running_servers(timeout=10)
    return status["open_journeys"], {process["open"] for process in status["processes"]}


def footprint():
    """Every sign that tracing is active in this process."""
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.llm_engine import LLMEngine
    from vllm.v1.engine.output_processor import OutputProcessor

    def is_ours(value):
        code = getattr(value, "__code__", None)
        by_wrapt = any(kind.__name__ == "FunctionWrapper" for kind in type(value).__mro__)
        return by_wrapt or bool(code and code.co_filename.startswith(PACKAGE))

    classes = (Scheduler, AsyncLLM, LLMEngine, OutputProcessor)
    frames = [f for top in sys._current_frames().values() for f in traceback.extract_stack(top)]
    return {
        "wrappers": [name for cls in classes for name, v in vars(cls).items() if is_ours(v)],
        "threads": [frame.name for frame in frames if frame.filename.startswith(PACKAGE)],
        "files": [str(path) for path in Path(os.environ["TRACE_VLLM_RUNTIME_DIR"]).glob("*")],
    }
