"""Made-up runs with the habits of real cards, as rows for `benchmarks.gpu_steps`.

No device here has the step model's form: a step is as long as the slower of its launch, its memory
traffic and its arithmetic.
"""

import random
from collections import deque
from typing import NamedTuple

from benchmarks.gpu_steps import Row

# Where a batch is launched, and what the launch does meanwhile.
IN_WORKERS = "in workers"
BESIDE_THE_STEP = "in the core, while the device runs the step before"
AFTER_THE_STEP = "in the core, once the device is free"
BEFORE_THE_DEVICE = "in the core, and the device starts only after it"


class Card(NamedTuple):
    """Milliseconds."""

    weights: float = 12.0
    experts: float = 0.0  # Their weights, once the batch needs them all.
    per_token: float = 0.028
    per_attention: float = 1.1e-6
    per_context: float = 3e-5
    graph_tokens: int = 512
    launch_in_graph: float = 14.0
    launch_past_graph: float = 35.0
    launches: str = IN_WORKERS

    @property
    def settings(self):
        return {"tensor_parallel_size": 2 if self.launches == IN_WORKERS else 1}

    def device(self, work):
        memory = self.weights + self.experts * (1 - 0.96**work.tokens)
        attention = self.per_attention * work.attention + self.per_context * work.context
        return (max(memory, self.per_token * work.tokens) + attention) / 1000

    def launch(self, work):
        if work.tokens > self.graph_tokens:
            return self.launch_past_graph / 1000
        return self.launch_in_graph / 1000 if work.has_prefill else 0.0005


def batches(rng, steps, clients=32, budget=8192, longest=16_000):
    """Each client sends its next request a few steps after its last has ended."""
    arrivals, waiting, decoding = [0] * clients, deque(), []
    for number in range(steps):
        for _ in range(arrivals.count(number)):
            waiting.append([0, round(100 * (longest / 100) ** rng.random())])
        room, chunks, count = budget - len(decoding), [], len(decoding)
        context = sum(length for length, _ in decoding)
        decoding = [(length + 1, left - 1) for length, left in decoding]
        while waiting and room:
            position, prompt = waiting[0]
            chunks.append((position, min(prompt - position, room)))
            room -= chunks[-1][1]
            waiting[0][0] += chunks[-1][1]
            if waiting[0][0] == prompt:
                decoding.append((waiting.popleft()[1], rng.randint(100, 900)))
        arrivals += [number + rng.randint(1, 3) for _, left in decoding if not left]
        decoding = [request for request in decoding if request[1]]
        positions, tokens = map(sum, zip(*chunks, strict=True)) if chunks else (0, 0)
        if chunks or count:
            yield Row(number, True, len(chunks), tokens, positions, count, context, 0.0)


def run(card, seed=1, steps=2000, noise=0.02, **traffic):
    """The rows, timed from one report to the next."""
    rng = random.Random(seed)
    rows = list(batches(rng, steps, **traffic))
    device = [card.device(row.work) * rng.lognormvariate(0, noise) for row in rows]
    launch = [card.launch(row.work) * rng.lognormvariate(0, noise) for row in rows]
    if card.launches == IN_WORKERS:
        times = list(map(max, device, launch))
    else:
        times = list(_with_launches_in_the_core(card.launches, device, launch))
    return [row._replace(seconds=seconds) for row, seconds in zip(rows, times, strict=True)]


def _with_launches_in_the_core(how, device, launch):
    reported, core, done = 0.0, launch[0], max(device[0], launch[0])
    for next_device, next_launch in zip([*device[1:], 0], [*launch[1:], 0], strict=True):
        began = max(core, done) if how == AFTER_THE_STEP and next_launch > 0.001 else core
        launched = began + next_launch
        core = max(launched, done) + 0.0002
        yield core - reported
        starts = max(done, launched if how == BEFORE_THE_DEVICE else began)
        reported, done = core, max(starts + next_device, launched + 0.001)
