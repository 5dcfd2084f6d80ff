"""The runs, their traffic, and the changes from one run to another."""

import itertools
import random
from typing import Any, NamedTuple

from benchmarks import workload


class Run(NamedTuple):
    flags: dict[str, Any]  # Those that differ from the suite's.
    load: float = 1.0
    without_tenant: str | None = None


class Sent(NamedTuple):
    name: str
    time: float
    tenant: str
    prompt: list[int]
    output_tokens: int
    hang_up_after: float | None


class Suite(NamedTuple):
    flags: dict[str, Any]
    runs: dict[str, Run]
    changes: list[tuple[str, str]]  # The recorded run, and the predicted one.
    rate: float
    seconds: float
    shrink: int  # Lengths are divided by this.
    at_a_time: int

    def flags_of(self, name: str) -> dict[str, Any]:
        return self.flags | self.runs[name].flags


# The device takes twice the card's time, so that a busy host's delays count for less.
DEVICE = {"curve": "stairs", "scale": 2.0, "noise": 0.03}
SIMULATED = Suite(
    flags={
        "max-num-batched-tokens": 2048,
        "max-num-seqs": 128,
        "long-prefill-token-threshold": 0,
        "num-gpu-blocks-override": 20000,
        "enable-prefix-caching": True,
    },
    runs={
        "base": Run({}),
        "budget-512": Run({"max-num-batched-tokens": 512}),
        "budget-8192": Run({"max-num-batched-tokens": 8192}),
        "no-caching": Run({"enable-prefix-caching": False}),
        "seqs-24": Run({"max-num-seqs": 24}),
        "small-cache": Run({"num-gpu-blocks-override": 1600}),
        "threshold-256": Run({"long-prefill-token-threshold": 256}),
        "load-1.4": Run({}, load=1.4),
        "load-2.2": Run({}, load=2.2),
        "one-tenant-less": Run({}, without_tenant="documents"),
        "base-again": Run({}),
    },
    changes=[
        *(("base", name) for name in ("budget-512", "budget-8192", "no-caching", "seqs-24")),
        *(("base", name) for name in ("small-cache", "threshold-256", "load-1.4", "load-2.2")),
        ("base", "one-tenant-less"),
        ("budget-8192", "budget-512"),
        ("budget-512", "budget-8192"),
        ("small-cache", "base"),
        ("seqs-24", "base"),
        ("budget-512", "base"),
        ("budget-8192", "no-caching"),
        ("budget-512", "seqs-24"),
    ],
    rate=3.5,
    seconds=70,
    shrink=1,
    at_a_time=4,
)
REAL = Suite(
    flags={"max-num-batched-tokens": 512, "max-num-seqs": 16, "block-size": 32},
    runs={
        "base": Run({}),
        "seqs-2": Run({"max-num-seqs": 2}),
        "budget-32": Run({"max-num-batched-tokens": 32}),
        "load-1.5": Run({}, load=1.5),
    },
    changes=[("base", "seqs-2"), ("base", "budget-32"), ("base", "load-1.5")],
    rate=0.5,
    seconds=70,
    shrink=12,
    at_a_time=1,
)
_SYSTEM_PROMPT_TOKENS = {"assistant": 100, "support": 300, "writing": 700, "documents": 0}
_HANG_UP_SHARE = 0.03


def traffic(suite: Suite, run: Run, seed: int) -> list[Sent]:
    """Every run sends the same requests. Each tenant has a system prompt."""
    rng, sent = random.Random(seed), []
    system = {
        tenant: workload.token_ids(rng, tokens // suite.shrink)
        for tenant, tokens in _SYSTEM_PROMPT_TOKENS.items()
    }
    arrivals = workload.conversations(seed=seed, rate=suite.rate)
    for index, each in enumerate(itertools.takewhile(lambda a: a.time < suite.seconds, arrivals)):
        length = max(min(each.prompt_tokens, 7000) // suite.shrink, 8)
        shared = system[each.tenant][: length - 4]
        request = Sent(
            name=f"r{index}x",
            time=each.time / run.load,
            tenant=each.tenant,
            prompt=shared + workload.token_ids(rng, length - len(shared)),
            output_tokens=max(each.output_tokens // suite.shrink, 2),
            hang_up_after=rng.uniform(0.5, 3) if rng.random() < _HANG_UP_SHARE else None,
        )
        if each.tenant != run.without_tenant:
            sent.append(request)
    return sent
