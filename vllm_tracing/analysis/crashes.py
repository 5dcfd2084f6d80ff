"""Freezes, crashes and failed starts in words, and what the suspects of several crashes share.

The sentences can hold client text.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec import Struct

from vllm_tracing.analysis.model import EngineEvent, Request, Traces
from vllm_tracing.analysis.wording import count, duration, listed, percent

# A trait is worth naming if chance alone would put it in those steps less often than this.
_CHANCE = 0.02
_STAGE_MATTERS = 0.03  # As a share of the start.
_WORKER = re.compile(r"rank (\d+): ")  # How `vllm.freeze.stacks` names its thread.


class CrashTrait(Struct, order=True):
    """Something that a request in the failing step had, in most of the crashes."""

    text: str
    just_joined: bool  # That request had just joined the step, too.
    crashes: int
    usual_share: float  # Of the requests that were in no failing step.


def _listed(ids: Sequence[str], total: int) -> str:
    return listed(list(dict.fromkeys(ids)), total=total)


def _batch(event: EngineEvent) -> str:
    batch, sentences = event.batch, []
    if batch.size:
        step = "The failing step" if event.kind == "crash" else "The step"
        tokens = batch.prefill_tokens
        prompts = f" and {count(tokens, 'prompt token')}" if tokens else ""
        ids = f": {_listed(batch.request_ids, batch.size)}" if batch.request_ids else ""
        sentences.append(f"{step} held {count(batch.size, 'request')}{prompts}{ids}.")
        if joined := batch.joined or len(batch.joined_ids or ()):
            names = _listed(batch.joined_ids, joined) if batch.joined_ids else f"{joined:,}"
            sentences.append(
                f"{names} had just joined." if batch.joined_ids else f"{names} were new."
            )
        else:
            sentences.append("None had just joined.")
    elif event.kind == "crash":
        sentences.append("No step is known to have been running.")
    if batch.waiting:
        sentences.append(f"{count(batch.waiting, 'other request')} only waited.")
    return " ".join(sentences)


def _stages(event: EngineEvent) -> str:
    """In the order in which they began."""
    least = _STAGE_MATTERS * event.seconds
    long = [f"{name} {duration(time)}" for name, time in event.own_time.items() if time > least]
    return f" Its longest stages: {', '.join(long)}." if long else ""


def describe(event: EngineEvent) -> str:
    engine = f"Engine {event.span.engine}" if event.span.engine else "The engine"
    error = f" ({event.span.error_type})" if event.span.error_type else ""
    if event.kind == "startup":
        stage = f" in the stage {event.state}" if event.state else ""
        what = f"failed to start{error}{stage} after" if event.is_trouble else "started in"
        return f"{engine} {what} {duration(event.seconds)}.{_stages(event)}"
    if event.kind == "crash":
        signal = getattr(event.span, "signal", None)
        how = {
            "killed": f"was killed by {signal}" if signal else "died without an exception",
            "out_of_memory": "was killed, most likely by the kernel for lack of memory",
        }.get(event.state or "", f"died of an exception{error}")
        return f"{engine} {how}. {_batch(event)}"
    who = "An API server's event loop" if event.of_event_loop else engine
    end = {
        "recovered": ", and then went on",
        "died": ", and then died",
        "ongoing": " at least: its end is not in the file",
    }.get(event.state or "", " at least")
    sentences = [f"{who} stood still for {duration(event.seconds)}{end}.", _batch(event)]
    if ranks := getattr(event.span, "ranks", None):
        sentences.insert(1, f"Its other workers waited for {_ranks(ranks)}.")
    return " ".join(sentences).strip()


def _ranks(ranks: Sequence[object]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def where_it_stood(event: EngineEvent, frames: int = 3) -> list[str]:
    """The innermost frames of the first thread, or else what the kernel said. Then the workers',
    with those that stood in one place together, and the rarest place first."""
    own, workers = [], defaultdict(list)
    for stack in event.stacks:
        thread, *calls = [line.strip() for line in stack.split("\n")]
        if worker := _WORKER.match(thread):
            workers[tuple(calls[-frames:])].append(worker[1])
        else:
            own.append(calls[-frames:])
    by_kernel = [line for text in event.threads for line in text.splitlines()]
    lines = own[0] if own else by_kernel[:frames]
    for place, ranks in sorted(workers.items(), key=lambda item: len(item[1])):
        lines += [f"{_ranks(ranks)}:", *(f"  {call}" for call in place)]
    return lines


def describe_role(request: Request) -> str:
    if request.crash is None:
        return ""
    if request.crash.role == "in_step":
        new = "had just joined" if request.crash.just_joined else "had been in steps before it too"
        return f"It was in the step in which the engine crashed, and {new}."
    return {
        "waiting": "It was only waiting when the engine crashed.",
        "running": "It was not in the failing step when the engine crashed.",
        "other_engine": "Another engine crashed, which ended it too.",
    }.get(request.crash.role or "", "The engine crashed, and its part in that is not known.")


def _traits(request: Request, long_prompt: float) -> set[str]:
    labels = {"tenant": request.tenant, "model": request.model, "route": request.route}
    traits = {f"{name} {value}" for name, value in labels.items() if value}
    traits.add(f"the id {request.id}")
    for name, value in request.shape.items():
        if value:
            traits.add(f"{name} set" if isinstance(value, int) and value > 0 else f"{name}={value}")
    if tokens := request.input_tokens:
        traits.add(f"a prompt of exactly {count(tokens, 'token')}")
        if tokens > long_prompt:
            traits.add(f"a prompt of over {count(int(long_prompt), 'token')}")
    return traits


def common_traits(traces: Traces) -> list[CrashTrait] | None:
    """The least likely by chance first. None without two crashes whose requests are here."""
    steps: dict[str, list[Request]] = {}
    others = []
    for request in traces.requests:
        if request.crash and request.crash.role == "in_step":
            steps.setdefault(request.crash.id or "", []).append(request)
        elif request.cores:
            others.append(request)
    if len(steps) < 2:
        return None
    others = others[:: len(others) // 20_000 + 1]
    lengths = sorted(request.input_tokens or 0 for request in others)
    long_prompt = lengths[len(lengths) * 99 // 100] if lengths else math.inf
    usual = Counter(trait for request in others for trait in _traits(request, long_prompt))
    found: dict[str, tuple[float, CrashTrait]] = {}
    # A request that had just joined is the better suspect, and among few a trait means more.
    for just_joined in (True, False):
        groups = [
            [r for r in step if not just_joined or (r.crash and r.crash.just_joined)]
            for step in steps.values()
        ]
        held = [{trait for r in group for trait in _traits(r, long_prompt)} for group in groups]
        for text, crashes in Counter(trait for traits in held for trait in traits).items():
            share = (usual[text] + 1) / (len(others) + 2)
            odds = [
                1 - (1 - share) ** len(g) for g, t in zip(groups, held, strict=True) if text in t
            ]
            chance = math.prod(odds) * math.comb(len(steps), crashes)
            # There are hundreds of lengths and ids, so one of them would often repeat by chance.
            if text.startswith(("a prompt of exactly", "the id")):
                chance *= min(map(len, filter(None, groups)))
            if crashes >= max(2, 0.6 * len(steps)) and chance < _CHANCE:
                trait = CrashTrait(text, just_joined, crashes, usual[text] / (len(others) or 1))
                found.setdefault(text, (chance, trait))
    return [trait for _, trait in sorted(found.values())]


def describe_traits(traits: list[CrashTrait], traces: Traces) -> list[str]:
    crashes = len({r.crash.id for r in traces.requests if r.crash and r.crash.role == "in_step"})
    if not traits:
        return [f"The requests in the {crashes} failing steps share nothing beyond chance."]
    return [
        f"In {trait.crashes} of {crashes} crashes, a request "
        f"{'that had just joined' if trait.just_joined else 'in the failing step'} had "
        f"{trait.text}, as {percent(trait.usual_share)} of the other requests do."
        for trait in traits[:4]
    ]
