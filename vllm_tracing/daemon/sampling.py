"""Which traces are exported: those that the sampler took, and some that it left out."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp.model import Span
from vllm_tracing.daemon.journeys.journey import SECOND
from vllm_tracing.daemon.journeys.summary import Summary
from vllm_tracing.daemon.part import Hub, Part
from vllm_tracing.schema import names, settings
from vllm_tracing.schema.attributes import name_of
from vllm_tracing.schema.records import DECISION, REQUEST_SPAN_ID, SAMPLED
from vllm_tracing.schema.request import Request

_CULPRIT = "culprit"
_BURST_SECONDS = 60
_MAX_RUNNING_CULPRITS = 4096


def sampler_in_force() -> dict[str, Any]:
    """Its name, and the share of requests that it takes. A plug-in's share is not known."""
    sampler = settings.SAMPLER.get()
    ratio = {"always_on": 1.0, "always_off": 0.0, "traceidratio": settings.SAMPLER_ARG.get()}
    return {"sampler": sampler, "ratio": ratio.get(sampler.removeprefix("parentbased_"))}


def can_be_kept(summary: Summary) -> bool:
    """A side that reports to another host follows the ratio, so the trace would not be whole."""
    is_part = summary.journey.remote_cores and summary.answers and not summary.cores
    return summary.request is not None and not is_part


def reason_to_keep(summary: Summary, slower_than: float | None = None) -> str | None:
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
    if slower_than is not None and request.seconds > slower_than:
        return "slow"
    if request.verdict is not None and request.verdict.unusual:
        return "unusual_loss"
    return "slo_miss" if request.slo_missed else None


class Sampling(Part):
    """Each reason to keep has its own allowance, so a flood of one kind crowds out no other."""

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self.undecided: set[str] = set()  # Requests that have ended, until each one's turn.
        self._rate = settings.KEEP_RATE.get()
        self._kept, self._over_limit = Counter[str](), Counter[str]()
        self._allowances: dict[str, tuple[float, int]] = {}  # Traces, and as of when.
        # Culprits that a kept trace links to, and that will be exported when they end.
        self._running_culprits: dict[str, None] = {}
        settings.follow(self._read_settings)

    def _read_settings(self) -> None:
        is_standard = settings.SAMPLER.get() in settings.STANDARD_SAMPLERS
        self.plugin = None if is_standard else self.exporter.sampler
        self._slower_than = settings.KEEP_SLOWER_THAN.get()

    def status(self) -> dict[str, Any]:
        counts = {"kept": self._kept, "over_limit": self._over_limit}
        return {"sampling": sampler_in_force() | counts}

    def kept_for(self, summary: Summary) -> str | None:
        """Why a request that the sampler left out is exported all the same, if it is."""
        reason, span_id = reason_to_keep(summary, self._slower_than), summary.key[REQUEST_SPAN_ID]
        if span_id in self._running_culprits:
            del self._running_culprits[span_id]
            return reason or _CULPRIT
        return reason if reason and self._admit(reason) else None

    def with_culprits(self, spans: list[Span], linked: Mapping[str, str]) -> list[Span]:
        """Each link leads to an exported trace, or is taken out. The culprit's name stays."""
        wanted = {link.span_id for span in spans for link in span.links} & linked.keys()
        return without_links_to({s for s in wanted if not self._keep_culprit(s, linked[s])}, spans)

    def _keep_culprit(self, span_id: str, key: str) -> bool:
        """Whether it has been exported, or will be when it ends."""
        if key[DECISION] == SAMPLED and self.plugin is None:
            return True
        if span_id in self._running_culprits or self.recorder.was_exported(span_id):
            return True
        running = span_id in self.table.open or span_id in self.undecided
        if not ((running or self.recorder.can_export(span_id)) and self._admit(_CULPRIT)):
            return False
        if running:
            self._running_culprits[span_id] = None
            if len(self._running_culprits) > _MAX_RUNNING_CULPRITS:
                del self._running_culprits[next(iter(self._running_culprits))]
            return True
        spans = self.recorder.take_for_export(span_id)
        # Its own culprits are not fetched in turn, or one victim could pull in a long chain.
        links = {link.span_id for span in spans for link in span.links}
        spans = without_links_to({s for s in links if not self.recorder.was_exported(s)}, spans)
        self.exporter.export(marked_as_kept(spans, _CULPRIT), important=False)
        return True

    def _admit(self, reason: str) -> bool:
        """Counts one more trace for this reason, as kept or as over the limit."""
        now, most = self.intake.clock, max(self._rate * _BURST_SECONDS, 1) if self._rate else 0
        allowance, since = self._allowances.get(reason, (most, now))
        allowance = min(allowance + self._rate * (now - since) / SECOND, most)
        admitted = allowance >= 1
        self._allowances[reason] = allowance - admitted, now
        (self._kept if admitted else self._over_limit)[reason] += 1
        self.metrics.add(names.TRACES_OVER_LIMIT, (reason,), int(not admitted))
        if not admitted and self._rate:
            guard.warn(
                "keep rate",
                f"More than {self._rate:g} requests a second qualify to be kept beyond the "
                f"sampling ratio ({reason}); {self._over_limit.total()} were left out so far. "
                f"{settings.KEEP_RATE.variable} sets the limit.",
            )
        return admitted


def marked_as_kept(spans: list[Span], reason: str) -> list[Span]:
    attributes = {**spans[0].attributes, name_of(Request, "kept_for"): reason}
    return [replace(spans[0], attributes=attributes), *spans[1:]]


def without_links_to(span_ids: set[str], spans: list[Span]) -> list[Span]:
    if not span_ids:
        return spans
    return [
        replace(span, links=[link for link in span.links if link.span_id not in span_ids])
        for span in spans
    ]
