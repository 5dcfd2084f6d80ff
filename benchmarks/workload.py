"""Seeded arrivals and lengths in the shape of production chat traffic. It needs no vLLM.

    for arrival in itertools.islice(workload.conversations(seed=1, rate=9), 500):
        ...  # At arrival.time, send arrival.prompt_tokens tokens for arrival.tenant.

The shape is that of the 2023 conversation trace in Azure/AzurePublicDataset (CC BY 4.0). The
tenants are made up, as that trace has none.
"""

import csv
import itertools
import math
import random
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

MAX_PROMPT_TOKENS, MAX_OUTPUT_TOKENS = 8000, 1000
# The standard deviation of the gaps between arrivals, over their mean. A Poisson process has 1.
BURSTINESS = 1.09


class Arrival(NamedTuple):
    time: float  # Seconds from the start.
    prompt_tokens: int
    output_tokens: int
    tenant: str


class Cluster(NamedTuple):
    """Requests of a kind. Their lengths are log-normal, each given as a median and a sigma."""

    share: float
    prompt: tuple[int, float]
    output: tuple[int, float]


CLUSTERS = (
    Cluster(0.135, prompt=(160, 0.5), output=(130, 0.5)),
    Cluster(0.261, prompt=(398, 0.07), output=(92, 0.35)),
    Cluster(0.023, prompt=(810, 0.11), output=(100, 0.7)),
    Cluster(0.340, prompt=(1085, 0.1), output=(410, 0.15)),
    Cluster(0.070, prompt=(1200, 0.1), output=(105, 0.5)),
    Cluster(0.083, prompt=(2220, 0.21), output=(87, 0.43)),
    Cluster(0.088, prompt=(4120, 0.09), output=(57, 0.52)),
)
# Teams differ in what they send, so that their shares of the requests, the prompt tokens and the
# output tokens rank them differently.
TENANTS = ("assistant", "support", "writing", "documents")
_TENANT_WEIGHTS = {600: (55, 35, 5, 5), 1500: (25, 10, 60, 5), math.inf: (5, 20, 5, 70)}


def conversations(*, seed: int, rate: float) -> Iterator[Arrival]:
    """Endless arrivals, `rate` a second on average."""
    rng, time = random.Random(f"conversations {seed}"), 0.0
    shape, shares = BURSTINESS**-2, [cluster.share for cluster in CLUSTERS]
    while True:
        time += rng.gammavariate(shape, 1 / (shape * rate))
        (cluster,) = rng.choices(CLUSTERS, shares)
        prompt = _length(rng, *cluster.prompt, most=MAX_PROMPT_TOKENS)
        output = _length(rng, *cluster.output, most=MAX_OUTPUT_TOKENS)
        yield Arrival(time, prompt, output, _tenant(rng, prompt))


def from_file(path: Path, *, seed: int, rate: float) -> Iterator[Arrival]:
    """The rows of one of Azure's CSV files in a loop, from a seeded start, sped up to `rate`."""
    try:
        with path.open(newline="") as file:
            rows = [
                # The timestamps have one digit more than Python 3.10 reads.
                (
                    datetime.fromisoformat(row["TIMESTAMP"][:26]).timestamp(),
                    int(row["ContextTokens"]),
                    int(row["GeneratedTokens"]),
                )
                for row in csv.DictReader(file)
            ]
        mean_gap = (rows[-1][0] - rows[0][0]) / (len(rows) - 1)
        speed = 1 / (mean_gap * rate)
    except (LookupError, TypeError, ValueError, ZeroDivisionError):
        raise ValueError(
            f"{path} must have the columns TIMESTAMP, ContextTokens and GeneratedTokens, and "
            "rows at two times or more."
        ) from None
    rng = random.Random(f"file {seed}")

    def arrivals() -> Iterator[Arrival]:
        time, pairs = 0.0, itertools.cycle(itertools.pairwise(rows))
        for (before, *_), (at, prompt, output) in itertools.islice(
            pairs, rng.randrange(len(rows)), None
        ):
            time += (at - before) * speed
            yield Arrival(time, max(prompt, 1), max(output, 1), _tenant(rng, prompt))

    return arrivals()


def token_ids(rng: random.Random, count: int) -> list[int]:
    """A prompt that needs no tokenizer, and that shares no prefix with another."""
    first = [rng.randrange(1000, 40000) for _ in range(min(count, 4))]
    return first + [1000] * (count - len(first))


def _length(rng: random.Random, median: int, sigma: float, *, most: int) -> int:
    return max(2, min(most, round(rng.lognormvariate(math.log(median), sigma))))


def _tenant(rng: random.Random, prompt_tokens: int) -> str:
    weights = next(weights for limit, weights in _TENANT_WEIGHTS.items() if prompt_tokens < limit)
    return rng.choices(TENANTS, weights)[0]
