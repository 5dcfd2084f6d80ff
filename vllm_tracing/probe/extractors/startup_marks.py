"""The marks that vLLM puts on the stages of its start with `vllm.tracing.instrument`."""

import re
import sys
from types import FrameType

_STAGES = {
    "Init device": "init_device",
    "Loading (GPU)": "load_model",
    "Loading (CPU)": "load_model",
    "Load model": "load_model",
    "Download weights - HF": "download_weights",
    "Inductor compilation": "compile",
    "Allocate KV cache": "allocate_kv_cache",
    "Warmup (GPU)": "warm_up",
    "Warmup (CPU)": "warm_up",
    "Capture model": "capture_graphs",
}
# Our own hooks time the first two, and the last comes once for each piece of the model.
_LEFT_OUT = ("Executor init", "Prepare model", "Compile graph")
_NEAREST_FRAMES = 6


def current_stage() -> str | None:
    """The name of the mark that is being entered. Only its decorator's closure holds that."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_NEAREST_FRAMES):
        if frame is None:
            break
        if "final_span_name" in frame.f_code.co_freevars:
            mark = str(frame.f_locals["final_span_name"])
            if mark in _LEFT_OUT:
                return None
            return _STAGES.get(mark) or "_".join(re.findall(r"[a-z0-9]+", mark.lower()))[:64]
        frame = frame.f_back
    return None
