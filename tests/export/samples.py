"""Traces to export, and small helpers."""

import time

from vllm_tracing.daemon.export.otlp.diagnosis import send_test_span
from vllm_tracing.daemon.export.otlp.model import Span


def trace(number, spans=5, padding=0):
    attributes = {"number": number, "padding": "x" * padding or None}
    return [
        Span(f"{number + 1:032x}", f"{index + 1:016x}", "", "span", 1, 2, attributes)
        for index in range(spans)
    ]


def numbers(spans):
    return [span.attributes["number"] for span in spans]


def sink(exporter, name="otlp"):
    return next(sink for sink in exporter.health()["sinks"] if sink["name"] == name)


def warnings(logged):
    return [line for line in logged if line.startswith("WARNING")]


def eventually(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def error_of_the_test_span(timeout=20):
    [only] = send_test_span(timeout)["sinks"]
    assert bool(only["sent"]) != bool(only["last_error"])
    return only["last_error"]
