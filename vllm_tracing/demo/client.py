"""The demo's HTTP client. It notes what each response said, for comparison with the traces."""

import json
import operator
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import urllib3

from vllm_tracing.analysis.errors import Refused

TENANT_HEADER = "X-Tenant"
# It knows of no proxy. No connection is used twice, as it could meet the server closing it.
_HTTP = urllib3.PoolManager(headers={"Connection": "close"}, retries=False, timeout=120)
_THREADS = ThreadPoolExecutor(16)


def fetch(url: str) -> str | None:
    """None unless the server answers well."""
    try:
        response = _HTTP.request("GET", url, timeout=10)
    except urllib3.exceptions.HTTPError:
        return None
    return response.data.decode() if response.status == 200 else None


class DemoCall:
    """One request, sent at once from another thread. Its public attributes are its record."""

    def __init__(
        self,
        url: str,
        name: str,
        *,
        tenant: str = "chat",
        has_parent: bool = False,
        hang_up_after: int | None = None,
        **body: Any,
    ) -> None:
        self.name = self.request_id = name  # The id is vLLM's own once a response has given that.
        # The span of an application that calls vLLM.
        self.trace_id = secrets.token_hex(16) if has_parent else None
        self.parent_span_id = secrets.token_hex(8) if has_parent else None
        self.tenant = tenant
        self.route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        self.status: int | None = None
        self.hung_up = False
        self.usage: dict[str, Any] | None = None
        self.finish_reasons: list[str] = []
        self.seconds = 0.0
        self.first_token_seconds: float | None = None
        self.longest_gap_seconds: float | None = None
        self._hang_up_after, self._begun = hang_up_after, threading.Event()
        self._sent_at = time.monotonic()
        self._sending = _THREADS.submit(self._send, url, body)
        self._sending.add_done_callback(lambda _: self._begun.set())

    @property
    def has_begun(self) -> bool:
        return self._begun.is_set()

    @property
    def has_ended(self) -> bool:
        return self._sending.done()

    def begin(self) -> "DemoCall":
        """Waits for its first token."""
        self._begun.wait()
        return self.end() if self.has_ended else self

    def end(self) -> "DemoCall":
        if problem := self._sending.exception():
            raise Refused(f"The request {self.name!r} failed: {problem!r}")
        return self

    def record(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def _send(self, url: str, body: dict[str, Any]) -> None:
        headers = {**_HTTP.headers, "Content-Type": "application/json"}
        headers |= {"X-Request-Id": self.name, TENANT_HEADER: self.tenant}
        if self.trace_id:
            headers["traceparent"] = f"00-{self.trace_id}-{self.parent_span_id}-01"
        if body.get("stream"):
            body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
        with _HTTP.request(
            "POST", url + self.route, body=json.dumps(body), headers=headers, preload_content=False
        ) as response:
            self.status = response.status
            if response.status not in (200, 400):
                raise ValueError(f"status {response.status}: {response.read()[:300]!r}")
            if response.status == 200 and body.get("stream"):
                self._read_stream(response)
            else:
                self._note(json.load(response))
        self.seconds = time.monotonic() - self._sent_at

    def _read_stream(self, lines: Any) -> None:
        times: list[float] = []
        for event in (json.loads(line[6:]) for line in lines if line.startswith(b"data: {")):
            if "error" in event:
                raise ValueError(event["error"])
            self._note(event)
            if any(c.get("text") or c.get("delta", {}).get("content") for c in event["choices"]):
                times.append(time.monotonic() - self._sent_at)
                self._begun.set()
            if len(times) == self._hang_up_after:
                self.hung_up = True
                break
        self.first_token_seconds = min(times, default=None)
        self.longest_gap_seconds = max(map(operator.sub, times[1:], times), default=None)

    def _note(self, reply: dict[str, Any]) -> None:
        self.request_id = reply.get("id") or self.request_id
        self.usage = reply.get("usage") or self.usage
        choices = reply.get("choices", ())
        self.finish_reasons += [c["finish_reason"] for c in choices if c.get("finish_reason")]
