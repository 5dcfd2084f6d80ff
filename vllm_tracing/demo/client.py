"""The demo's HTTP client. It notes what each response said, for comparison with the traces."""

import http.client
import json
import threading
import time
from typing import Any, NamedTuple

HOST = "127.0.0.1"
TIMEOUT = 120.0
TENANT_HEADER = "X-Tenant"


class DemoError(Exception):
    """Ends the demo. The message is for the user."""


class Caller(NamedTuple):
    """The span of an application that calls vLLM."""

    trace_id: str
    span_id: str


def fetch(port: int, path: str) -> str:
    connection = http.client.HTTPConnection(HOST, port, timeout=10)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        if response.status != 200:
            raise OSError(f"GET {path} gave status {response.status}")
        return response.read().decode()
    except http.client.HTTPException as error:
        raise OSError(f"GET {path} failed: {error!r}") from None
    finally:
        connection.close()


class Call:
    """One request, sent at once from a thread of its own."""

    def __init__(
        self,
        port: int,
        name: str,
        body: dict[str, Any],
        *,
        tenant: str,
        caller: Caller | None = None,
        hang_up_after: int | None = None,
    ) -> None:
        self.name, self._caller, self._hang_up_after = name, caller, hang_up_after
        self._tenant = tenant
        self.route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        self.request_id = name  # Until a response gives vLLM's own.
        self.status: int | None = None
        self.usage: dict[str, Any] | None = None
        self.hung_up = False
        self.token_times: list[float] = []
        self.sent_at = self.ended_at = time.monotonic()
        self._finish_reasons: list[str] = []
        self._failure: str | None = None
        self._begun, self._ended = threading.Event(), threading.Event()
        threading.Thread(target=self._run, args=(port, body), daemon=True).start()

    @property
    def has_begun(self) -> bool:
        return self._begun.is_set()

    def first_token(self) -> "Call":
        return self._wait_for(self._begun)

    def end(self) -> "Call":
        return self._wait_for(self._ended)

    def record(self) -> dict[str, Any]:
        times = self.token_times
        gaps = [later - earlier for earlier, later in zip(times, times[1:], strict=False)]
        return {
            "name": self.name,
            "request_id": self.request_id,
            "trace_id": self._caller.trace_id if self._caller else None,
            "parent_span_id": self._caller.span_id if self._caller else None,
            "tenant": self._tenant,
            "route": self.route,
            "status": self.status,
            "hung_up": self.hung_up,
            "usage": self.usage,
            "finish_reasons": self._finish_reasons,
            "seconds": self.ended_at - self.sent_at,
            "first_token_seconds": times[0] - self.sent_at if times else None,
            "longest_gap_seconds": max(gaps, default=None),
        }

    def _wait_for(self, event: threading.Event) -> "Call":
        if not event.wait(TIMEOUT):
            raise DemoError(f"vLLM did not answer the request {self.name!r} in {TIMEOUT:g} s.")
        if self._failure:
            raise DemoError(f"The request {self.name!r} failed: {self._failure}")
        return self

    def _run(self, port: int, body: dict[str, Any]) -> None:
        headers = {"Content-Type": "application/json", "X-Request-Id": self.name}
        headers[TENANT_HEADER] = self._tenant
        if self._caller:
            headers["traceparent"] = "00-{}-{}-01".format(*self._caller)
        connection = http.client.HTTPConnection(HOST, port, timeout=TIMEOUT)
        try:
            connection.request("POST", self.route, json.dumps(body).encode(), headers)
            with connection.getresponse() as response:
                self.status = response.status
                if response.status not in (200, 400):
                    self._failure = f"status {response.status}: {response.read()[:300]!r}"
                elif response.status == 200 and body.get("stream"):
                    self._read_stream(response)
                else:
                    self._note(json.load(response))
        except (OSError, ValueError, http.client.HTTPException) as error:
            self._failure = repr(error)
        finally:
            connection.close()
            self.ended_at = time.monotonic()
            self._begun.set()
            self._ended.set()

    def _read_stream(self, response: http.client.HTTPResponse) -> None:
        for line in response:
            if not line.startswith(b"data: {"):
                continue
            event = json.loads(line[6:])
            if "error" in event:
                raise ValueError(event["error"])
            self._note(event)
            if any(c.get("text") or c.get("delta", {}).get("content") for c in event["choices"]):
                self.token_times.append(time.monotonic())
                self._begun.set()
            if len(self.token_times) == self._hang_up_after:
                self.hung_up = True
                return

    def _note(self, reply: dict[str, Any]) -> None:
        self.request_id = reply.get("id") or self.request_id
        self.usage = reply.get("usage") or self.usage
        choices = reply.get("choices", ())
        self._finish_reasons += [c["finish_reason"] for c in choices if c.get("finish_reason")]
