"""Builds, uses and deletes one `LLM` after another: untraced, traced, and with our code failing."""

import atexit
import gc
import multiprocessing
import os
import sys
import threading
import time
import weakref
from unittest import mock

import vllm_tracing
from tests.journeys.scripts.common import ENGINE, describe, ids, own_span
from tests.support.report import report
from vllm_tracing.probe.extractors import config, frontend

raised = []


class Fault(ImportError):
    """The built-in exceptions take no weak reference."""

    def __init__(self):
        super().__init__("staged")
        raised.append(weakref.ref(self))


def failing_once(module, name):
    function = getattr(module, name)

    def stand_in(*args):
        if not raised:
            raise Fault
        return function(*args)

    return mock.patch.object(module, name, stand_in)


class NoContentModule:
    def find_spec(self, name, *_):
        if name == "vllm_tracing.schema.messages":
            raise Fault


def within(seconds, probe):
    deadline = time.monotonic() + seconds
    while not probe() and time.monotonic() < deadline:
        time.sleep(0.05)
    return probe()


def live_once(name, *, abandon=False, **sampling):
    from vllm import LLM, SamplingParams

    raised.clear()
    llm = LLM(**ENGINE)
    with own_span() as span:
        (output,) = llm.generate("Hello", SamplingParams(max_tokens=5, **sampling), use_tqdm=False)
    if abandon:
        llm.llm_engine.add_request("abandoned", "Hello", SamplingParams(max_tokens=1000))
        llm.llm_engine.step()
    cores = len(multiprocessing.active_children())
    parts = {"LLM": llm, "engine": llm.llm_engine, "processor": llm.llm_engine.output_processor}
    parts = {part: weakref.ref(value) for part, value in parts.items()}

    def alive():
        return [part for part, reference in parts.items() if reference() is not None]

    gc.disable()
    del llm
    without_collector = alive()
    exceptions_alive = sum(reference() is not None for reference in raised)
    gc.enable()
    gc.collect()
    outcome = {
        "caller": ids(span),
        "usage": describe(output)["usage"],
        "alive without the collector": without_collector,
        "alive": alive(),
        "exceptions": len(raised),
        "exceptions alive": exceptions_alive,
        "cores": cores,
        "core exited": within(20, lambda: not multiprocessing.active_children()),
    }
    report(**{name: outcome})


def structured_output():
    from vllm import sampling_params

    if hasattr(sampling_params, "StructuredOutputsParams"):
        return {"structured_outputs": sampling_params.StructuredOutputsParams(regex="( one)+")}
    return {"guided_decoding": sampling_params.GuidedDecodingParams(regex="( one)+")}


def main():
    # Registered first, so it runs after the tracer's own exit handler.
    atexit.register(lambda: report(threads=[thread.name for thread in threading.enumerate()]))
    live_once("untraced")
    vllm_tracing.patch()
    live_once("traced", abandon=True)
    with failing_once(config, "cores_may_be_remote"):
        live_once("fault in __init__")
    with failing_once(frontend, "ending"):
        live_once("fault in generate")
    capture = {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "true"}
    with mock.patch.dict(os.environ, capture):
        with mock.patch.object(sys, "meta_path", [NoContentModule(), *sys.meta_path]):
            live_once("failed import")
    # Only a core in this process holds its grammars until the interpreter exits.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    live_once("structured output", **structured_output())


if __name__ == "__main__":
    main()
