"""Pairs of traffic and device. Each is recorded at about half of what it can take."""

import itertools
import json
import math
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from benchmarks import workload


class Sent(NamedTuple):
    time: float
    prompt: list[int]
    output_tokens: int


# The first generator decides times and lengths, and the second the tokens.
Traffic = Callable[[random.Random, random.Random, float], Iterator[Sent]]


def chat(shape: random.Random, text: random.Random, rate: float) -> Iterator[Sent]:
    """As in Azure's conversation trace, with answers a third as long."""
    for each in workload.conversations(seed=shape.getrandbits(32), rate=rate):
        prompt = workload.token_ids(text, min(each.prompt_tokens, 7000))
        yield Sent(each.time, prompt, max(each.output_tokens // 3, 2))


def code(shape: random.Random, text: random.Random, rate: float) -> Iterator[Sent]:
    """Long prompts and short answers, in bursts."""
    time = 0.0
    while True:
        time += shape.gammavariate(0.5, 2 / rate)
        prompt = workload.token_ids(text, min(round(shape.lognormvariate(7.2, 0.7)), 7000))
        yield Sent(time, prompt, 2 + min(round(shape.lognormvariate(2.7, 0.8)), 200))


def turns(shape: random.Random, text: random.Random, rate: float) -> Iterator[Sent]:
    """Twenty-four chats at a time, whose prompts grow from one system prompt."""
    system, time = workload.token_ids(text, 600), 0.0
    chats = [system] * 24
    while True:
        time += shape.expovariate(rate)
        which = shape.randrange(len(chats))
        earlier = system if len(chats[which]) > 3000 else chats[which]
        chats[which] = earlier + workload.token_ids(text, shape.randrange(100, 900))
        yield Sent(time, chats[which], shape.randrange(20, 120))


def short(shape: random.Random, text: random.Random, rate: float) -> Iterator[Sent]:
    """What a small model on one CPU thread can serve."""
    time = 0.0
    while True:
        time += shape.expovariate(rate)
        yield Sent(time, workload.token_ids(text, shape.randrange(16, 80)), shape.randrange(6, 20))


class Case(NamedTuple):
    traffic: Traffic
    rate: float
    slo: str
    device: dict[str, Any]
    flags: dict[str, Any]
    is_tuned: bool = False
    seconds: float = 90.0  # Of the recording.


HELD_SECONDS = 60.0
# The device takes four times the card's time, so that a busy host's delays count for less.
_STAIRS = {"curve": "stairs", "scale": 4.0}
_LAUNCH = _STAIRS | {"eager_ms": 160, "launch_ms": 120}
_ROOFLINE = _STAIRS | {"curve": "roofline"}
_FLAGS = {"max-num-batched-tokens": 2048, "max-num-seqs": 128, "num-gpu-blocks-override": 20000}
_NGRAM = json.dumps({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3})
_DRAFTS = {"speculative-config": _NGRAM, "async-scheduling": False, "max-num-seqs": 12}
SIMULATED = {
    "chat": Case(chat, 1.8, "ttft=2s,tpot=200ms", _STAIRS, _FLAGS),
    "chat-launch": Case(chat, 1.4, "ttft=3s,tpot=140ms", _LAUNCH, _FLAGS, is_tuned=True),
    "code-roofline": Case(code, 1.2, "ttft=3s,tpot=400ms", _ROOFLINE, _FLAGS),
    "code-launch": Case(
        code, 1.2, "duration=15s", _LAUNCH, _FLAGS | {"max-num-batched-tokens": 1024}
    ),
    "turns-window": Case(
        turns,
        1.5,
        "ttft=2s,tpot=200ms",
        _STAIRS | {"sliding_window": 512},
        _FLAGS | {"num-gpu-blocks-override": 4000},
    ),
    "chat-drafts": Case(chat, 1.6, "ttft=2s,tpot=120ms", _STAIRS, _FLAGS | _DRAFTS, is_tuned=True),
}
_CPU = {"max-num-batched-tokens": 256, "max-num-seqs": 16, "block-size": 32, "dtype": "float32"}
REAL = {"cpu": Case(short, 1.5, "ttft=2s,tpot=400ms", {}, _CPU, seconds=40)}


def recorded(case: Case, text: str = "recorded") -> list[Sent]:
    arrivals = case.traffic(random.Random(1), random.Random(text), case.rate)
    return list(itertools.takewhile(lambda each: each.time < case.seconds, arrivals))


def at_load(case: Case, load: float) -> list[Sent]:
    """The recorded requests, faster, and again with other prompts until the time is full."""
    first = recorded(case)
    start, lap = first[0].time, (first[-1].time - first[0].time) * len(first) / (len(first) - 1)
    sent = [
        each._replace(time=(each.time - start + number * lap) / load)
        for number in range(math.ceil(HELD_SECONDS * load / lap))
        for each in recorded(case, f"{load} {number}")
    ]
    return [each for each in sent if each.time < max(HELD_SECONDS, lap / load)]
