"""Sentences and advice for a request whose span has no verdict, as in the files of 0.1.0.

Such a span has phases, and nothing on the steps or the server's settings. So these words say where
the time went, and claim no more than that.
"""

from typing import NamedTuple

from vllm_tracing.analysis.causes import matters, time_by_phase
from vllm_tracing.analysis.model import Request
from vllm_tracing.analysis.wording import count, duration, share_of

LIMITS = (
    "This trace has no verdict, like those of vllm-tracing 0.1.0. So it cannot tell slow steps or "
    "others' prefill from a request's own prefill, name who held up a queue, or show the server's "
    "settings. A stall's culprit is named only if its own tokens account for much of the stall."
)


class Advice(NamedTuple):
    setting: str | None
    effect: str


WAITS = {
    "max_num_seqs": "because every sequence slot was taken",
    "token_budget": "because other requests used up each step's tokens",
    "kv_cache": "because the KV cache was full",
    "lora_slots": "because other adapters held every LoRA slot",
    "grammar": "while its structured-output grammar compiled",
    "remote_kv": "while a KV connector loaded its cache",
    "paused": "because the scheduler was paused",
    "running_step": "behind a step that was already running",
}

_KV_ROOM = Advice(
    "--gpu-memory-utilization",
    "A higher value gives the KV cache more room, as does --kv-cache-dtype fp8.",
)
_SHORTER_STEPS = Advice(
    "--max-num-batched-tokens",
    "A lower value cuts long prompts into shorter steps, as does --long-prefill-token-threshold. "
    "Those prompts then take longer to their first token.",
)
# Nothing for `running_step`, `preprocess` or `respond`: the trace does not say why they were long.
_ADVICE = {
    "max_num_seqs": Advice(
        "--max-num-seqs",
        "It sets the slots, unless --max-num-active-seqs is lower. With priority scheduling, "
        "more urgent requests may have passed this one instead: the trace cannot tell.",
    ),
    "token_budget": Advice(
        "--max-num-batched-tokens",
        "It sets each step's tokens, unless --max-num-scheduled-tokens is lower. "
        "--long-prefill-token-threshold keeps one prompt from taking them all.",
    ),
    "kv_cache": _KV_ROOM,
    "lora_slots": Advice("--max-loras", "A higher value runs more adapters in one batch."),
    "grammar": Advice(
        "--structured-outputs-config",
        "It chooses the back end that compiles grammars. A simpler schema compiles sooner.",
    ),
    "remote_kv": Advice("--kv-transfer-config", "It sets the connector that loads the cache."),
    "preempted": Advice(
        _KV_ROOM.setting,
        f"{_KV_ROOM.effect} A lower --max-num-seqs queues requests instead of preempting them.",
    ),
}
_LOSSES = ("queue", "stall", "preempted")


def derive(request: Request) -> tuple[list[str], list[Advice]]:
    """What got in its way comes first, and only that gets advice."""
    parts = {phase: seconds for (phase, _), seconds in time_by_phase(request).items()}
    lost = parts.pop("preempted", 0.0) + parts.pop("recompute", 0.0)
    if lost or request.preemptions:
        parts["preempted"] = lost
    if request.blame:
        parts["stall"] = request.stall_time
    ranked = sorted(parts, key=lambda phase: -parts[phase])
    losses = [
        phase
        for phase in ranked
        if phase in _LOSSES
        and (
            phase in (ranked[0], "preempted")
            or (phase == "stall" and request.blame)
            or parts[phase] >= 0.2 * request.seconds > 0
        )
    ]
    sentences = [_describe_loss(request, phase, parts[phase]) for phase in losses]
    if ranked and ranked[0] not in _LOSSES:
        subject = "Besides that, it" if losses else "It"
        sentences.append(f"{subject} {describe_work(request, ranked[0], parts[ranked[0]])}")
        if ranked[0] == "decode" and (gap := _standstill(request)):
            sentences.append(
                f"One gap between two tokens took {duration(gap)} of that, with no prefill or "
                "preemption to explain it."
            )
    if request.victims:
        sentences.append(f"Its prefill stalled {count(len(request.victims), 'other request')}.")
    advice = [_advice_for(request, phase, parts[phase]) for phase in losses]
    advice.append(_SHORTER_STEPS if request.victims else None)
    # One setting can cut both ways: the first mention is for the cause that matters more.
    by_setting: dict[str | None, Advice] = {}
    for item in filter(None, advice):
        by_setting.setdefault(item.setting, item)
    return sentences, list(by_setting.values())


def _advice_for(request: Request, phase: str, seconds: float) -> Advice | None:
    if phase == "stall":
        return _SHORTER_STEPS if request.blame else None
    if phase == "preempted":
        return _ADVICE[phase] if request.wait_reason(phase) != "paused" else None
    return _ADVICE.get(request.wait_reason(phase) or "") if matters(seconds, request) else None


def _standstill(request: Request) -> float | None:
    """A gap that is most of the decoding and unlike the others, as when an engine freezes."""
    core = request.main_core
    if core is None or not core.longest_gap or core.preemptions:
        return None
    gap, other_gaps = core.longest_gap, (core.output_tokens or 0) - 2
    rest = request.times.get("decode", 0.0) - gap
    is_stall = (core.stall_time or 0) > gap / 2
    if other_gaps < 1 or is_stall or not 0 <= rest < gap:
        return None
    return gap if gap > 10 * rest / other_gaps else None


def describe_work(request: Request, cause: str, seconds: float) -> str:
    """A sentence without its subject, for a phase or a cause that is no loss."""
    spent = f"spent {share_of(seconds, request.seconds)}"
    if cause in ("prefill", "own_prefill"):
        size = f" of {count(request.input_tokens, 'token')}" if request.input_tokens else ""
        size += f", {request.cached_tokens:,} of them cached" if request.cached_tokens else ""
        where = "in prefill, with a prompt" if cause == "prefill" else "on its own prompt"
        return f"{spent} {where}{size}." if size or cause != "prefill" else f"{spent} in prefill."
    if cause in ("decode", "own_decode"):
        size = count(request.output_tokens, "token") if request.output_tokens else "its answer"
        if len(request.cores) > 1:
            size += f" in {len(request.cores) + request.cores_omitted:,} sequences"
        return f"{spent} generating {size}."
    if cause == "idle":
        return f"{spent} waiting for the client's next chunk of input."
    if cause == "preprocess":
        return f"{spent} before the engine, where it is read, templated and tokenized."
    if cause == "respond":
        return f"{spent} after the engine was done, until the response was delivered."
    return f"{spent} in ways that the trace cannot tell apart."


def _describe_loss(request: Request, phase: str, seconds: float) -> str:
    spent = share_of(seconds, request.seconds)
    if phase == "queue":
        # The span has only the reason that held longest, and others may have had their turn.
        why = WAITS.get(request.wait_reason("queue") or "")
        why = f"mainly {why}" if why else "for a reason that the trace does not show"
        return f"It waited {spent} in the queue, {why}."
    if phase == "preempted":
        return _describe_preemption(request, spent if seconds else None)
    core = request.stalled_core
    text = f"It lost {spent} in steps shared with other requests' prefill"
    if core and core.culprit_id:
        size = f" ({count(core.culprit_tokens, 'token')})" if core.culprit_tokens else ""
        text += f", above all that of {core.culprit_id}{size}"
    if core and core.longest_gap:
        text += f"; its longest gap between tokens was {duration(core.longest_gap)}"
    return text + "."


def _describe_preemption(request: Request, spent: str | None) -> str:
    times = {0: "", 1: " once", 2: " twice"}.get(
        request.preemptions, f" {request.preemptions:,} times"
    )
    text = f"It was preempted{times}"
    if request.wait_reason("preempted") == "kv_cache":
        text += " with the KV cache full"
    costs = [spent] if spent else []
    if tokens := sum(core.recomputed_tokens or 0 for core in request.cores):
        costs.append(f"{count(tokens, 'token')} computed twice")
    return f"{text}, which cost {' and '.join(costs)}." if costs else f"{text}."
