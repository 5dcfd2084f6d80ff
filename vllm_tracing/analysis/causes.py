"""A request's seconds by cause: the ledger on its span, or the nearest that its phases give."""

from vllm_tracing.analysis.model import Request
from vllm_tracing.schema.causes import OWN_WORK

# Without a ledger, these two phases cannot be split into its own work and what it lost in them.
UNDIVIDED = ("prefill", "decode")
NO_LOSS = frozenset((*OWN_WORK, *UNDIVIDED, "unknown"))

_LABELS = {
    "own_prefill": "own prefill",
    "own_decode": "own decode",
    "others_prefill": "others' prefill",
    "preempted": "recompute after preemption",
    "cache_miss": "prefix cache miss",
    "slow_step_gc": "slow steps: GC",
    "slow_step_cpu": "slow steps: no CPU",
    "slow_step_unexplained": "slow steps: unexplained",
    "api_blocked": "API server blocked",
    "unknown": "unknown cause",
}
_PHASES = {
    "own_prefill": "prefill",
    "own_decode": "decode",
    "others_prefill": "stall",
    "preempted": "recompute",
    "cache_miss": "recompute",
}


def label_of(cause: str) -> str:
    """A short name for tables. A cause from a later release is shown as it is."""
    if cause.startswith("queue_"):
        return f"queue: {cause.removeprefix('queue_')}"
    return _LABELS.get(cause, cause)


def phase_of(cause: str) -> str:
    """The phase whose colour it takes; "stall" and "preempted" are the colours of a loss."""
    if cause.startswith("queue_"):
        return "queue"
    return _PHASES.get(cause, cause if cause in NO_LOSS else "preempted")


def matters(seconds: float, request: Request) -> bool:
    """The tracer's own rule: a tenth of the request, or half a second."""
    return seconds > 0 and (seconds >= 0.5 or seconds * 10 >= request.seconds)


def ledger_of(request: Request) -> dict[str, float]:
    """Seconds by cause, which add up to the request's length."""
    if request.verdict:
        return request.verdict.ledger.unpack()
    ledger = request.times
    for wait in ("queue", "preempted"):
        if wait in ledger:
            cause = f"queue_{request.wait_reason(wait) or 'unknown'}"
            ledger[cause] = ledger.pop(wait) + ledger.get(cause, 0.0)
    if "recompute" in ledger:
        ledger["preempted"] = ledger.pop("recompute")
    if "decode" in ledger and (core := request.main_core) and core.stall_time:
        ledger["others_prefill"] = stall = min(core.stall_time, ledger["decode"])
        ledger["decode"] -= stall
    return ledger


def main_cause(request: Request, ledger: dict[str, float] | None = None) -> str | None:
    """`vllm.cause.name`: its largest loss if that matters, or else its largest cause."""
    if request.verdict and request.verdict.cause:
        return request.verdict.cause
    ledger = ledger_of(request) if ledger is None else ledger
    losses = [cause for cause in ledger if cause not in NO_LOSS]
    if losses and matters(ledger[worst := max(losses, key=ledger.__getitem__)], request):
        return worst
    return max(ledger, key=ledger.__getitem__, default=None)


def time_lost(ledger: dict[str, float]) -> float:
    return sum([seconds for cause, seconds in ledger.items() if cause not in NO_LOSS])


def time_by_phase(request: Request) -> dict[tuple[str, str | None], float]:
    """`vllm.time.*`, with the queue named by its reason and the stall taken out of decode."""
    parts: dict[tuple[str, str | None], float] = {}
    for part, seconds in request.times.items():
        if part == "decode" and (core := request.main_core) and core.stall_time:
            parts["stall", None] = stall = min(core.stall_time, seconds)
            seconds -= stall
        parts[part, request.wait_reason(part) if part == "queue" else None] = seconds
    return parts
