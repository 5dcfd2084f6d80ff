"""Which requests are kept although the sampling ratio left them out."""

from collections import Counter
from typing import Any

from vllm_tracing import guard
from vllm_tracing.daemon.journeys.journey import SECOND
from vllm_tracing.daemon.journeys.summary import Summary
from vllm_tracing.schema import settings

CULPRIT = "culprit"
_BURST_SECONDS = 60


def sampler_in_force() -> dict[str, Any]:
    """Its name, and the share of requests that it takes. A plug-in's share is not known."""
    sampler = settings.SAMPLER.get()
    ratio = {"always_on": 1.0, "always_off": 0.0, "traceidratio": settings.SAMPLER_ARG.get()}
    return {"sampler": sampler, "ratio": ratio.get(sampler.removeprefix("parentbased_"))}


def can_be_kept(summary: Summary) -> bool:
    """A side that reports to another host follows the ratio, so the trace would not be whole."""
    if summary.request is None:
        return False
    return not (summary.journey.remote_cores and summary.answers and not summary.cores)


class Keeper:
    """Each reason has its own allowance, so a flood of one kind crowds out no other."""

    def __init__(self) -> None:
        self.kept: Counter[str] = Counter()
        self.over_limit: Counter[str] = Counter()
        self._rate = settings.KEEP_RATE.get()
        self._allowances: dict[str, tuple[float, int]] = {}  # Traces, and as of when.
        settings.follow(self._read_settings)

    def _read_settings(self) -> None:
        self._slower_than = settings.KEEP_SLOWER_THAN.get()

    def reason_to_keep(self, summary: Summary) -> str | None:
        """The value for `vllm.kept_for`, if the request has one."""
        request = summary.request
        if request is None or not can_be_kept(summary):
            return None
        if (ending := summary.result.ending) is not None and not ending.is_natural:
            if ending.is_routine_refusal:
                return None
            return "error" if ending.is_failure or ending.is_refusal else "aborted"
        if any(core.child.core and core.child.core.preemptions for core in summary.cores):
            return "preempted"
        slower_than = self._slower_than
        if slower_than is not None and request.seconds > slower_than:
            return "slow"
        if request.verdict is not None and request.verdict.unusual:
            return "unusual_loss"
        return "slo_miss" if request.slo_missed else None

    def admit(self, reason: str, now: int) -> bool:
        """Counts one more trace for this reason, as kept or as over the limit."""
        most = max(self._rate * _BURST_SECONDS, 1) if self._rate else 0
        allowance, since = self._allowances.get(reason, (most, now))
        allowance = min(allowance + self._rate * (now - since) / SECOND, most)
        admitted = allowance >= 1
        self._allowances[reason] = allowance - admitted, now
        (self.kept if admitted else self.over_limit)[reason] += 1
        if not admitted and self._rate:
            guard.warn(
                "keep rate",
                f"More than {self._rate:g} requests a second qualify to be kept beyond the "
                f"sampling ratio ({reason}); {self.over_limit.total()} were left out so far. "
                f"{settings.KEEP_RATE.variable} sets the limit.",
            )
        return admitted

    def status(self) -> dict[str, Any]:
        return {**sampler_in_force(), "kept": dict(self.kept), "over_limit": dict(self.over_limit)}
