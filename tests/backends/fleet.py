"""Three live replicas behind the shipped Collector, and a client with a clock of its own."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.support.server import Server

SERVICE = "fleet"
TTFT_LIMIT, TPOT_LIMIT = 0.6, 0.075
# Slow, so that what a busy host adds between the client and the server is a small part.
STEP_MS, TOKEN_US = 40.0, 400.0
RATE = 1.5  # Requests a second, at the usual load.
# Each tenant's share of the requests, and its shortest and longest prompt.
TENANTS = {"web": (0.6, 300, 600), "docs": (0.15, 900, 1300), "agents": (0.25, 400, 800)}


class Replica(NamedTuple):
    slowness: float = 1.0
    load: float = 1.0


REPLICAS = {"usual": Replica(), "busy": Replica(load=1.5), "slow": Replica(slowness=1.3)}


class Seen(NamedTuple):
    """A request as its client saw it. The times have the names that `explain` gives them."""

    replica: str
    tenant: str
    input_tokens: int
    output_tokens: int
    first_token: float
    per_token: float
    duration: float

    @property
    def met_the_slo(self):
        return self.first_token <= TTFT_LIMIT and self.per_token <= TPOT_LIMIT


def replica_server(directory, name, collector, receiver):
    """With the variables that docs/deploy.md gives a fleet."""
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector,
        "OTEL_SERVICE_NAME": SERVICE,
        "OTEL_RESOURCE_ATTRIBUTES": f"service.instance.id={name}",
        "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
        "OTEL_TRACES_SAMPLER_ARG": "0.05",
        "TRACE_VLLM_EXPORT_TIMELINE": "true",
        "TRACE_VLLM_SLO": f"ttft={TTFT_LIMIT}s,tpot={TPOT_LIMIT}s",
        "TRACE_VLLM_TENANT": "header:x-tenant",
    }
    slowness = REPLICAS[name].slowness
    speed = {"step_ms": STEP_MS * slowness, "token_us": TOKEN_US * slowness}
    return Server(directory / name, env=env, receiver=receiver, wait=False, **speed)


def _call(name, server, due, tenant, prompt, tokens):
    time.sleep(max(due - time.monotonic(), 0))
    headers = {"x-tenant": tenant, "traceparent": None}
    sent = time.monotonic()
    reply = server.complete(prompt, max_tokens=tokens, stream=True, headers=headers, wait=False)
    reply.next_event()
    first = time.monotonic()
    input_tokens, output_tokens = reply.usage
    end = time.monotonic()
    times = first - sent, (end - first) / (output_tokens - 1), end - sent
    return Seen(name, tenant, input_tokens, output_tokens, *times)


def send_traffic(servers, seconds, seed):
    """Each replica gets exactly its share of requests, at random times."""
    rng, began, calls = random.Random(seed), time.monotonic(), []
    for name, server in servers.items():
        count = round(seconds * RATE * REPLICAS[name].load)
        for tenant, (share, shortest, longest) in TENANTS.items():
            for _ in range(round(count * share)):
                prompt = rng.choices(range(100, 40_000), k=rng.randint(shortest, longest))
                due = began + rng.uniform(0, seconds)
                calls.append((name, server, due, tenant, prompt, rng.randint(20, 60)))
    with ThreadPoolExecutor(len(calls)) as clients:
        return list(clients.map(lambda call: _call(*call), calls))
