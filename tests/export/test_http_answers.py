"""HTTP servers that are not quite an OTLP receiver: web pages, redirects and proxies."""

import json
import os
import threading
import time
from contextlib import closing, suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from vllm_tracing.daemon.export.otlp.destinations import resolve


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.paths.append(self.path)
        status, headers, body = self.server.answer
        self.send_response(status)
        for header in {**headers, "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        with suppress(ConnectionError):  # The client does not read a huge one to its end.
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = server.url
        os.environ["OTEL_EXPORTER_OTLP_PROTOCOL"] = "http"
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.shutdown()


def outcome(server, status, headers=None, body=b""):
    server.answer = status, headers or {}, body
    with closing(resolve("traces")) as client:
        return client.send(b"payload")


def test_a_web_page_is_no_delivery(server):
    failure = outcome(server, 200, {"Content-Type": "text/html"}, b"<!doctype html>")
    assert "web page" in failure.cause and not failure.retry


@pytest.mark.parametrize("status, body", [(202, b"{}"), (204, b""), (200, b"OK"), (200, b"\xff")])
def test_any_other_success_is_one(server, status, body):
    assert outcome(server, status, body=body) is None


def test_a_redirect_is_not_followed(server):
    assert "final URL" in outcome(server, 307, {"Location": f"{server.url}/moved"}).cause
    assert server.paths == ["/v1/traces"]


def test_retry_after_as_a_date_or_nonsense(server):
    def pause(text):
        return outcome(server, 503, {"Retry-After": text}).pause

    assert 60 < pause(formatdate(time.time() + 120, usegmt=True)) <= 120
    assert [pause(text) for text in ("soon", "nan", "-3", "1e99")] == [0, 0, 0, 300]


def test_a_proxy_is_used_except_for_loopback(server):
    os.environ["HTTP_PROXY"] = server.url
    assert outcome(server, 200) is None
    os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = "http://collector.invalid:4318"
    assert outcome(server, 200) is None
    assert server.paths == ["/v1/traces", "http://collector.invalid:4318/v1/traces"]


@pytest.mark.parametrize("length, rejected", [(100_000, 500), (5 << 20, None)])
def test_a_long_answer_that_rejects_spans_is_a_failure(server, length, rejected):
    """Past the limit it is not read, and so all of the batch counts as refused."""
    partial = {"partialSuccess": {"rejectedSpans": "500", "errorMessage": "x" * length}}
    body = json.dumps(partial).encode()
    failure = outcome(server, 200, {"Content-Type": "application/json"}, body)
    assert (failure.rejected, failure.retry) == (rejected, False) and len(failure.cause) < 400
