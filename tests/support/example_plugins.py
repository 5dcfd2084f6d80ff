"""Plug-ins as a third party would write them, and a stand-in for a Zipkin server."""

import json
import os
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.sdk.trace import SpanProcessor, sampling
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

ENTRY_POINTS = f"""
[opentelemetry_traces_exporter]
recording = {__name__}:RecordingExporter
raising = {__name__}:RaisingExporter
hanging = {__name__}:HangingExporter
slow = {__name__}:SlowExporter
broken = no_such_module:Exporter
[opentelemetry_traces_sampler]
example = {__name__}:DeclinesAnId
raising = {__name__}:RaisingSampler
slow = {__name__}:SlowSampler
[opentelemetry_propagator]
example = {__name__}:OtherHeader
[opentelemetry_otlp_credential_provider]
example = {__name__}:session_with_a_key
"""
REDACTOR = f"{__name__}:Redactor"
PROMPT = "a private prompt"
released = threading.Event()


def install_examples(directory):
    """Makes `directory` hold a package with these entry points. Put it on the Python path."""
    package = directory / "example_plugins-1.0.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text(
        "Metadata-Version: 2.1\nName: example-plugins\nVersion: 1.0\n"
    )
    (package / "entry_points.txt").write_text(ENTRY_POINTS)
    return directory


class RecordingExporter(SpanExporter):
    latest = None

    def __init__(self):
        self.spans, self.shutdowns = [], 0
        RecordingExporter.latest = self

    def export(self, spans):
        self.spans += spans
        return SpanExportResult.SUCCESS

    def shutdown(self):
        self.shutdowns += 1


class RaisingExporter(SpanExporter):
    def export(self, spans):
        raise SystemExit(PROMPT)


class HangingExporter(SpanExporter):
    def export(self, spans):
        released.wait()


class SlowExporter(SpanExporter):
    def export(self, spans):
        time.sleep(0.2)
        return SpanExportResult.SUCCESS


class DeclinesAnId(sampling.Sampler):
    """Declines the requests whose id holds its argument."""

    def __init__(self, argument):
        self._declined = argument

    def should_sample(self, parent_context, trace_id, name, kind=None, attributes=None, links=None):
        if self._declined and self._declined in attributes.get("gen_ai.request.id", ""):
            return sampling.SamplingResult(sampling.Decision.DROP)
        attributes = {**attributes, "sampler.type": "example"}
        return sampling.SamplingResult(sampling.Decision.RECORD_AND_SAMPLE, attributes)

    def get_description(self):
        return "example"


class RaisingSampler(DeclinesAnId):
    def should_sample(self, *arguments):
        raise ValueError(PROMPT)


class SlowSampler(DeclinesAnId):
    def should_sample(self, *arguments):
        time.sleep(0.03)
        return super().should_sample(*arguments)


class Redactor(SpanProcessor):
    """Hides the model's name in the three ways that processors do, and fails on request."""

    def on_start(self, span, parent_context=None):
        span.set_attribute("team", "search")

    def on_end(self, span):
        request_id = span.attributes.get("gen_ai.request.id", "")
        if "raise" in request_id:
            raise ValueError(PROMPT)
        if "hang" in request_id:
            released.wait()
        if "gen_ai.request.model" in span.attributes:
            span.set_attribute("gen_ai.request.model", "hidden")
        span._attributes = {k: v for k, v in span.attributes.items() if v != PROMPT}
        for event in span.events:
            event._attributes.pop("prompt", None)


class OtherHeader(TraceContextTextMapPropagator):
    _TRACEPARENT_HEADER_NAME = "x-parent"


def session_with_a_key():
    import requests

    session = requests.Session()
    session.headers["x-provided-key"] = "from the provider"
    return session


def channel_credentials():
    import grpc

    def add_key(context, answer):
        answer([("x-provided-key", "from the provider")], None)

    with open(os.environ["EXAMPLE_CA"], "rb") as file:
        tls = grpc.ssl_channel_credentials(file.read())
    return grpc.composite_channel_credentials(tls, grpc.metadata_call_credentials(add_key))


@contextmanager
def zipkin_server():
    """Gives its URL, and the list of the spans that it has received."""
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            spans.extend(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(202)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}/api/v2/spans", spans
        finally:
            server.shutdown()
