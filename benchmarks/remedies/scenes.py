"""Each scene makes one request lose time in one way, and returns what its client measured."""

import asyncio
import random
import time
from itertools import pairwise
from typing import Any, NamedTuple

from benchmarks import workload

MODEL, ADAPTERS = "base", ("first", "second")


class Timed(NamedTuple):
    id: str
    ttft: float
    duration: float
    longest_gap: float


class Client:
    def __init__(self, session: Any, url: str, scene: str) -> None:
        self._session, self._url, self._scene = session, url, scene
        self._random, self._sent = random.Random(scene), 0

    def prompt(self, tokens: int) -> list[int]:
        return workload.token_ids(self._random, tokens)

    def send(
        self, prompt: int | str | list[int], answer: int, *, stream: bool = False, **fields: Any
    ) -> asyncio.Task[Timed]:
        self._sent += 1
        prompt = self.prompt(prompt) if isinstance(prompt, int) else prompt
        body = {"model": MODEL, "prompt": prompt, "max_tokens": answer, "stream": stream, **fields}
        return asyncio.create_task(self._post(f"{self._scene}.{self._sent}", body))

    async def _post(self, name: str, body: dict[str, Any]) -> Timed:
        sent, url = time.monotonic(), f"{self._url}/v1/completions"
        async with self._session.post(url, json=body, headers={"X-Request-Id": name}) as response:
            times = [time.monotonic() async for _ in response.content.iter_any()]
        if response.status != 200 and not isinstance(body["prompt"], str):
            raise RuntimeError(f"{name} got status {response.status}")
        gap = max([later - earlier for earlier, later in pairwise(times)], default=0.0)
        return Timed(f"cmpl-{name}", times[0] - sent, times[-1] - sent, gap)


async def warm_up(client: Client) -> None:
    """Gives the step model steps of several sizes."""
    stream = client.send(20, 80)
    for tokens in (100, 300, 700, 1500, 3000, 200, 2500):
        await client.send(tokens, 3)
    await stream


async def _behind(client: Client, *request: Any, wait: float = 0.3, **fields: Any) -> Timed:
    await asyncio.sleep(wait)
    return await client.send(*request, stream=True, **fields)


async def behind_a_long_prompt(client: Client) -> Timed:
    client.send(24_000, 1)
    return await _behind(client, 30, 2)


async def beside_a_long_prompt(client: Client) -> Timed:
    stream = client.send(30, 60, stream=True)
    await _behind(client, 24_000, 1, wait=0.15)
    return await stream


async def behind_many_prompts(client: Client) -> Timed:
    for _ in range(40):
        client.send(700, 1)
    return await _behind(client, 30, 1, wait=0.4)


async def behind_slot_holders(client: Client) -> Timed:
    for _ in range(16):
        client.send(30, 200)
    return await _behind(client, 30, 2, wait=0.5)


async def behind_a_full_cache(client: Client) -> Timed:
    client.send(20_000, 250)
    return await _behind(client, 14_000, 1, wait=1.5)


async def preempted(client: Client) -> Timed:
    client.send(15_900, 400)
    return await _behind(client, 15_900, 150)


async def evicted(client: Client) -> Timed:
    prompt = client.prompt(12_000)
    for each in (prompt, 16_000, 16_000):
        await client.send(each, 1)
    return await _behind(client, prompt, 1, wait=0)


async def second_use_of_a_prefix(client: Client) -> Timed:
    prefix = client.prompt(12_000)
    await client.send(prefix + client.prompt(1000), 1)
    return await _behind(client, prefix + client.prompt(100), 1, wait=0)


async def behind_another_adapter(client: Client) -> Timed:
    client.send(30, 200, model=ADAPTERS[0])
    return await _behind(client, 30, 2, model=ADAPTERS[1])


async def behind_a_load(client: Client) -> Timed:
    client.send(400, 1, vllm_xargs={"sim_remote_tokens": 400, "sim_remote_seconds": 2})
    orders = {"sim_remote_tokens": 400, "sim_remote_seconds": 0.05}
    return await _behind(client, 400, 1, vllm_xargs=orders)


async def behind_a_long_text(client: Client) -> Timed:
    """These are too long for the model, which shows only once they are tokenized."""
    for _ in range(4):
        client.send("a1 b2 c3 d4 " * 30_000, 1)
    return await _behind(client, "Hello", 1, wait=0.2)


async def between_prefill_steps(client: Client) -> Timed:
    client.send(30, 250)
    return await _behind(client, 5000, 1)
