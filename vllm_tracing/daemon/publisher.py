"""Turns finished journeys into metrics, and into traces for the destinations and the recorder.

Journeys go through together, one stage at a time. A stage's code then stays in the CPU's caches
and branch predictors, which saves about a quarter of the process's time.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from vllm_tracing import guard
from vllm_tracing.daemon.engine_traces import wall_offset
from vllm_tracing.daemon.export.metrics.measure import measure
from vllm_tracing.daemon.export.metrics.tenant_labels import TenantLabels
from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.daemon.export.otlp.model import Span
from vllm_tracing.daemon.export.plugins import Plugins
from vllm_tracing.daemon.export.spans.request_spans import spans_of
from vllm_tracing.daemon.incidents.crashes import Crashes
from vllm_tracing.daemon.journeys.journey import Journey
from vllm_tracing.daemon.journeys.summarizer import Summarizer
from vllm_tracing.daemon.journeys.summary import Summary
from vllm_tracing.daemon.part import Hub, Part
from vllm_tracing.daemon.request_log import RequestLog
from vllm_tracing.daemon.sampling import CULPRIT, Keeper, can_be_kept
from vllm_tracing.daemon.tenants import Tenants
from vllm_tracing.schema import names, settings
from vllm_tracing.schema.attributes import name_of
from vllm_tracing.schema.records import (
    DECISION,
    OUTSIDE_RATIO,
    REFUSED_BY_CALLER,
    REQUEST_SPAN_ID,
    SAMPLED,
)
from vllm_tracing.schema.request import Request

_MOST_EVENTS = 256  # In a batch: those of 64 ordinary requests.
_MAX_RUNNING_CULPRITS = 4096


class _Draft(Struct):
    """A journey on its way out."""

    summary: Summary
    span_id: str  # Of its `llm_request`.
    decision: str
    failed: bool
    spans: list[Span] | None = None
    is_kept: bool = False
    is_recorded: bool = True


class Publisher(Part):
    """The metrics and the log get every journey. Under overload only failures become traces."""

    def __init__(
        self, hub: Hub, plugins: Plugins, crashes: Crashes, log: RequestLog, tenants: Tenants
    ) -> None:
        super().__init__(hub)
        self._ended: list[Journey] = []
        self._plugins, self._crashes, self._log, self._tenants = plugins, crashes, log, tenants
        self._keeper, self._summarizer = Keeper(), Summarizer(settings.SLO.get())
        self._tenant_labels = TenantLabels(self.metrics)
        self._undecided: set[str] = set()  # The drafts' span ids, until each one's turn.
        self._outgoing: list[tuple[list[Span], bool]] = []  # Traces, and whether each is important.
        # Culprits that a kept trace links to, and that will be exported when they end.
        self._running_culprits: OrderedDict[str, None] = OrderedDict()
        self._events = 0  # A measure of the batch's traces.
        # They are queued with no wait for room, so they must fit half of a queue.
        is_tight = otel.MAX_QUEUE_SPANS.get() or otel.QUEUE_SIZE.get() < otel.QUEUE_SIZE.default
        self._most_events = 1 if is_tight or settings.content_limit() else _MOST_EVENTS
        settings.follow(self._read_settings)

    def _read_settings(self) -> None:
        replaced = settings.SAMPLER.get() in settings.STANDARD_SAMPLERS
        self._sampler = None if replaced else self._plugins.sampler

    def status(self) -> dict[str, Any]:
        return {"sampling": self._keeper.status()}

    def add(self, journey: Journey) -> None:
        self._ended.append(journey)
        self._events += 1
        for child in journey.children.values():
            self._events += len(child.core.milestones) if child.core else 1
        if self._events >= self._most_events:
            self.publish()

    def _analyse(self, journeys: list[Journey]) -> list[_Draft]:
        site, summarizer, wall = "the analysis of a request", self._summarizer, wall_offset()
        summaries = guard.each(site, lambda journey: summarizer.outline(journey, wall), journeys)
        summaries = guard.each(site, summarizer.add_verdict, summaries)
        if self._tenants.has_source:
            guard.each(site, self._tenants.add, summaries)
        return [
            _Draft(each, each.key[REQUEST_SPAN_ID], each.key[DECISION], _failed(each))
            for each in summaries
        ]

    def publish(self) -> None:
        if not self._ended:
            return
        journeys, self._ended, self._events = self._ended, [], 0
        drafts = self._analyse(journeys)
        site, is_overloaded = "the publishing of a request", self.intake.is_overloaded
        traced = [draft for draft in drafts if not self._leave_out(draft, is_overloaded)]
        self._undecided = {draft.span_id for draft in traced}
        guard.each(site, self._build_ahead, traced)
        guard.each(site, self._decide, traced)
        guard.each(site, lambda out: self.exporter.export(out[0], important=out[1]), self._outgoing)
        self._outgoing.clear()
        guard.each(site, self._count, drafts)

    def _leave_out(self, draft: _Draft, is_overloaded: bool) -> bool:
        """Whether it gets no trace, not even in the recorder."""
        if draft.decision != REFUSED_BY_CALLER and (draft.failed or not is_overloaded):
            return False
        if draft.decision == SAMPLED:
            spans = sum(1 + len(core.phases) for core in draft.summary.written_cores)
            self.exporter.shed(spans + (draft.summary.request is not None))
            self.missing.shed += 1
        else:
            self.missing.unrecorded += 1
            self.missing.unsampled += 1
        draft.is_recorded = False
        return True

    def _build_ahead(self, draft: _Draft) -> None:
        if draft.decision == SAMPLED or self.recorder.enabled:
            draft.spans = self._crashes.mark(draft.summary, spans_of(draft.summary))

    def _decide(self, draft: _Draft) -> None:
        summary, decision = draft.summary, draft.decision
        self._undecided.discard(draft.span_id)
        if decision == SAMPLED and self._sampler:
            sampled = draft.spans and self._sampler.sample(draft.spans)
            draft.spans, decision = sampled or draft.spans, SAMPLED if sampled else OUTSIDE_RATIO
        kept_for = self._kept_for(draft) if decision == OUTSIDE_RATIO else None
        draft.is_kept = kept = decision == SAMPLED or kept_for is not None
        self.missing.unsampled += not kept
        if not kept and not self.recorder.enabled:
            return
        spans = draft.spans or self._crashes.mark(summary, spans_of(summary))
        if linked := summary.linked:
            declined = {s for s, key in linked.items() if key[DECISION] == REFUSED_BY_CALLER}
            spans = _without_links_to(declined, spans)
        if kept:
            self._export(self._with_culprits(spans, linked), kept_for, important=draft.failed)
        is_findable = (decision == OUTSIDE_RATIO or self._sampler) and can_be_kept(summary)
        self.recorder.add(spans, span_id=draft.span_id if is_findable else None, exported=kept)

    def _count(self, draft: _Draft) -> None:
        self._log.add(draft.summary, exported=draft.is_kept, recorded=draft.is_recorded)
        if self.metrics.enabled:
            measure(self.metrics, self._tenant_labels, draft.summary, kept=draft.is_kept)

    def _kept_for(self, draft: _Draft) -> str | None:
        reason = self._keeper.reason_to_keep(draft.summary)
        if draft.span_id in self._running_culprits:
            del self._running_culprits[draft.span_id]
            return reason or CULPRIT
        return reason if reason and self._admit(reason) else None

    def _admit(self, reason: str) -> bool:
        admitted = self._keeper.admit(reason, self.intake.clock)
        self.metrics.add(names.TRACES_OVER_LIMIT, (reason,), int(not admitted))
        return admitted

    def _with_culprits(self, spans: list[Span], linked: Mapping[str, str]) -> list[Span]:
        """Each link leads to an exported trace, or is taken out. The culprit's name stays."""
        if not linked:
            return spans
        wanted = {link.span_id for span in spans for link in span.links}
        missing = {s for s in wanted if s in linked and not self._keep_culprit(s, linked[s])}
        return _without_links_to(missing, spans)

    def _keep_culprit(self, span_id: str, key: str) -> bool:
        """Whether it has been exported, or will be when it ends."""
        if key[DECISION] == SAMPLED and self._sampler is None:
            return True
        if span_id in self._running_culprits or self.recorder.was_exported(span_id):
            return True
        running = span_id in self.table.open or span_id in self._undecided
        if not ((running or self.recorder.can_export(span_id)) and self._admit(CULPRIT)):
            return False
        if running:
            self._running_culprits[span_id] = None
            if len(self._running_culprits) > _MAX_RUNNING_CULPRITS:
                self._running_culprits.popitem(last=False)
            return True
        spans = self.recorder.take_for_export(span_id)
        # Its own culprits are not fetched in turn, or one victim could pull in a long chain.
        links = {link.span_id for span in spans for link in span.links}
        unexported = {each for each in links if not self.recorder.was_exported(each)}
        self._export(_without_links_to(unexported, spans), CULPRIT, important=False)
        return True

    def _export(self, spans: list[Span], kept_for: str | None, *, important: bool) -> None:
        if spans and kept_for is not None:
            attributes = {**spans[0].attributes, name_of(Request, "kept_for"): kept_for}
            spans = [replace(spans[0], attributes=attributes), *spans[1:]]
        self._outgoing.append((spans, important))


def _failed(summary: Summary) -> bool:
    if summary.request is None:
        return any(core.result.ending and core.result.ending.is_failure for core in summary.cores)
    return summary.result.ending is not None and summary.result.ending.is_failure


def _without_links_to(span_ids: set[str], spans: list[Span]) -> list[Span]:
    if not span_ids:
        return spans
    return [
        replace(span, links=[link for link in span.links if link.span_id not in span_ids])
        for span in spans
    ]
