"""Turns finished journeys into metrics, and into traces for the destinations and the recorder.

Journeys go through together, one stage at a time. A stage's code then stays in the CPU's caches
and branch predictors, which saves about a quarter of the process's time.
"""

from msgspec import Struct

from vllm_tracing import guard
from vllm_tracing.daemon.engine_traces import wall_offset
from vllm_tracing.daemon.export.metrics.measure import measure
from vllm_tracing.daemon.export.metrics.tenant_labels import TenantLabels
from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.daemon.export.otlp.model import Span
from vllm_tracing.daemon.export.spans.request_spans import spans_of
from vllm_tracing.daemon.incidents.crashes import Crashes
from vllm_tracing.daemon.journeys.journey import Journey
from vllm_tracing.daemon.journeys.summarizer import Summarizer
from vllm_tracing.daemon.journeys.summary import Summary
from vllm_tracing.daemon.part import Hub, Part
from vllm_tracing.daemon.request_log import RequestLog
from vllm_tracing.daemon.sampling import Sampling, can_be_kept, marked_as_kept, without_links_to
from vllm_tracing.daemon.tenants import Tenants
from vllm_tracing.schema import settings
from vllm_tracing.schema.records import DECISION, REFUSED_BY_CALLER, REQUEST_SPAN_ID, SAMPLED

_MOST_EVENTS = 256  # In a batch: those of 64 ordinary requests.


class _Draft(Struct, gc=False):
    """A journey on its way out."""

    summary: Summary
    is_sampled: bool
    spans: list[Span] = []
    for_export: list[Span] | None = None  # If it is kept.
    is_recorded: bool = True


class Publisher(Part):
    """The metrics and the log get every journey. Under overload only failures become traces."""

    def __init__(
        self, hub: Hub, sampling: Sampling, crashes: Crashes, log: RequestLog, tenants: Tenants
    ) -> None:
        super().__init__(hub)
        self.batch: list[Journey] = []
        self._sampling, self._crashes, self._log, self._tenants = sampling, crashes, log, tenants
        self._summarizer = Summarizer(settings.SLO.get())
        self._tenant_labels = TenantLabels(self.metrics)
        self._events = 0  # A measure of the batch's traces.
        # They are queued with no wait for room, so they must fit half of a queue.
        is_tight = otel.MAX_QUEUE_SPANS.get() or otel.QUEUE_SIZE.get() < otel.QUEUE_SIZE.default
        # A plug-in may take seconds over each trace, and no heartbeat is sent during a batch.
        may_be_slow = self.exporter.sampler or settings.SPAN_PROCESSOR.get()
        goes_singly = is_tight or may_be_slow or settings.content_limit()
        self._most_events = 1 if goes_singly else _MOST_EVENTS

    def add(self, journey: Journey) -> None:
        self.batch.append(journey)
        self._events += 1
        for child in journey.children.values():
            self._events += len(child.core.milestones) if child.core else 1
        if self._events >= self._most_events:
            self.publish()

    def publish(self) -> None:
        if not self.batch:
            return
        journeys, self.batch, self._events = self.batch, [], 0
        site, summarizer, wall = "the analysis of a request", self._summarizer, wall_offset()
        summaries = guard.each(site, lambda journey: summarizer.outline(journey, wall), journeys)
        summaries = guard.each(site, summarizer.add_verdict, summaries)
        if self._tenants.has_source:
            guard.each(site, self._tenants.add, summaries)

        site, is_overloaded = "the publishing of a request", self.intake.is_overloaded
        drafts = [_Draft(summary, summary.key[DECISION] == SAMPLED) for summary in summaries]
        traced = [draft for draft in drafts if not self._leave_out(draft, is_overloaded)]
        self._sampling.undecided = {draft.summary.key[REQUEST_SPAN_ID] for draft in traced}
        guard.each(site, self._build, [d for d in traced if d.is_sampled or self.recorder.enabled])
        guard.each(site, self._decide, traced)
        guard.each(site, self._export, traced)
        guard.each(site, self._count, drafts)

    def _leave_out(self, draft: _Draft, is_overloaded: bool) -> bool:
        """Whether it gets no trace, not even in the recorder."""
        summary = draft.summary
        if summary.key[DECISION] != REFUSED_BY_CALLER and (not is_overloaded or _failed(summary)):
            return False
        if draft.is_sampled:
            spans = sum(1 + len(core.phases) for core in summary.written_cores)
            self.exporter.shed(spans + (summary.request is not None))
            self.missing.shed_requests += 1
        else:
            self.missing.unrecorded += 1
            self.missing.unsampled_requests += 1
        draft.is_recorded = False
        return True

    def _build(self, draft: _Draft) -> list[Span]:
        spans = self._crashes.mark(draft.summary, spans_of(draft.summary))
        if linked := draft.summary.linked:
            declined = {s for s, key in linked.items() if key[DECISION] == REFUSED_BY_CALLER}
            spans = without_links_to(declined, spans)
        draft.spans = spans
        return spans

    def _decide(self, draft: _Draft) -> None:
        summary, sampling, plugin = draft.summary, self._sampling, self._sampling.plugin
        span_id = summary.key[REQUEST_SPAN_ID]
        sampling.undecided.discard(span_id)
        if (is_sampled := draft.is_sampled) and plugin:
            annotated = draft.spans and plugin.sample(draft.spans)
            is_sampled, draft.spans = bool(annotated), annotated or draft.spans
        reason = None if is_sampled else sampling.kept_for(summary)
        if is_kept := is_sampled or reason is not None:
            spans = draft.spans or self._build(draft)
            spans = sampling.with_culprits(spans, summary.linked) if summary.linked else spans
            draft.for_export = marked_as_kept(spans, reason) if reason else spans
        self.missing.unsampled_requests += not is_kept
        is_findable = (plugin or not is_sampled) and can_be_kept(summary)
        self.recorder.add(draft.spans, span_id=span_id if is_findable else None, exported=is_kept)

    def _export(self, draft: _Draft) -> None:
        if draft.for_export:
            self.exporter.export(draft.for_export, important=_failed(draft.summary))

    def _count(self, draft: _Draft) -> None:
        is_kept = draft.for_export is not None
        self._log.add(draft.summary, exported=is_kept, recorded=draft.is_recorded)
        if self.metrics.enabled:
            measure(self.metrics, self._tenant_labels, draft.summary, kept=is_kept)


def _failed(summary: Summary) -> bool:
    if summary.request is None:
        return any(core.result.failed for core in summary.cores)
    return summary.result.failed
