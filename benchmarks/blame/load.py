"""The client of a run: ordinary traffic in the background, and the means to stage more in it.

It is cheap, so that the server is what is measured: prompts are token ids, and nothing streams.
"""

import asyncio
import json
import random
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks import workload
from benchmarks.blame.recording import Period, Sent, Setup, name_in
from benchmarks.serving import TENANT_HEADER, Server
from vllm_tracing import simulator


class Load:
    def __init__(self, session: Any, server: Server, setup: Setup, seed: int, log: Path) -> None:
        self.server, self.setup = server, setup
        self.rng = random.Random(f"incidents {seed}")
        self.requests: dict[str, Sent] = {}
        self.periods: list[Period] = []
        self.in_flight: dict[str, asyncio.Task[None]] = {}
        # While false, ordinary arrivals are dropped, so that the server can clear a backlog.
        self.admitting = True
        self._session, self._prompts = session, random.Random(f"prompts {seed}")
        self._failures: list[str] = []
        self._log, self._partial_line = log.open("rb"), b""
        self._scheduled: set[str] = set()

    def send(
        self,
        tenant: str,
        prompt_tokens: int,
        output_tokens: int,
        *,
        prompts: int = 1,
        priority: int = 0,
        staged: bool = True,
        prefix: Sequence[int] = (),
        **orders: float,
    ) -> asyncio.Task[None]:
        """The task has the request's name, and ends with its response."""
        name = f"{tenant}{len(self.requests)}"
        self.requests[name] = Sent(name, tenant, prompt_tokens, output_tokens, priority, sent=0.0)
        if staged:
            self.periods[-1].requests.append(name)
        body = {
            "model": simulator.MODEL,
            "prompt": [
                [*prefix, *workload.token_ids(self._prompts, prompt_tokens)] for _ in range(prompts)
            ],
            "max_tokens": output_tokens,
            "priority": priority,
            **({"vllm_xargs": orders} if orders else {}),
        }
        task = asyncio.create_task(self._post(self.requests[name], body), name=name)
        self.in_flight[name] = task
        return task

    async def _post(self, request: Sent, body: dict[str, Any]) -> None:
        headers = {"X-Request-Id": request.name, TENANT_HEADER: request.tenant}
        request.sent = time.time()
        try:
            url = f"{self.server.url}/v1/completions"
            async with self._session.post(url, json=body, headers=headers) as response:
                text = await response.text()
            if response.status != 200:
                self._failures.append(f"{request.name}: status {response.status}: {text[:300]}")
        except Exception as error:
            self._failures.append(f"{request.name}: {error!r}")
        request.ended = time.time()
        del self.in_flight[request.name]

    def check(self) -> None:
        if self._failures:
            raise RuntimeError(f"{len(self._failures)} requests failed. {self._failures[0]}")

    async def play(self, arrivals: Iterator[workload.Arrival]) -> None:
        start = time.monotonic()
        for arrival in arrivals:
            await asyncio.sleep(start + arrival.time - time.monotonic())
            if self.admitting:
                lengths = arrival.prompt_tokens, arrival.output_tokens
                self.send(arrival.tenant, *lengths, staged=False)

    async def drain_to(self, count: int) -> None:
        """Hold back ordinary traffic until no more than `count` requests are in flight."""
        while len(self.in_flight) > count:
            self.admitting = False
            await asyncio.sleep(0.05)
        self.admitting = True

    def not_yet_scheduled(self) -> list[Sent]:
        """The requests in flight that the device has not seen."""
        *lines, self._partial_line = (self._partial_line + self._log.read()).split(b"\n")
        for line in lines:
            self._scheduled.update(map(name_in, json.loads(line)["requests"]))
        return [self.requests[name] for name in self.in_flight if name not in self._scheduled]

    def close(self) -> None:
        self._log.close()
