"""Turns finished journeys into metrics, and into traces for the destinations and the recorder."""

import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from vllm_tracing import guard
from vllm_tracing.daemon import sampling
from vllm_tracing.daemon.causes.step_timing import StepTiming
from vllm_tracing.daemon.export.metrics.measure import measure, measure_step
from vllm_tracing.daemon.export.metrics.tenant_labels import TenantLabels
from vllm_tracing.daemon.export.otlp.exporter import Exporter
from vllm_tracing.daemon.export.otlp.model import Span
from vllm_tracing.daemon.export.plugins import Plugins
from vllm_tracing.daemon.export.spans.request_spans import spans_of
from vllm_tracing.daemon.export.spans.step_spans import StepSpans
from vllm_tracing.daemon.intake import Intake
from vllm_tracing.daemon.journeys.engine import EngineLog, StepSummary
from vllm_tracing.daemon.journeys.summary import Summary
from vllm_tracing.daemon.journeys.table import JourneyTable
from vllm_tracing.daemon.part import Part
from vllm_tracing.daemon.recorder import Recorder
from vllm_tracing.daemon.request_log import RequestLog
from vllm_tracing.schema import names, settings
from vllm_tracing.schema.attributes import name_of
from vllm_tracing.schema.records import DECISION, OUTSIDE_RATIO, REFUSED_BY_CALLER, SAMPLED
from vllm_tracing.schema.request import Request

_MAX_RUNNING_CULPRITS = 4096


def wall_offset() -> int:
    """What turns a monotonic time into Unix time right now. One trace uses one reading."""
    # A pause between the two clocks lowers a reading, and would look like the clock stepping back.
    return max(time.time_ns() - time.monotonic_ns(), time.time_ns() - time.monotonic_ns())


class _Ended(Struct):
    summary: Summary
    spans: list[Span] = []
    outgoing: list[tuple[list[Span], bool]] = []  # Traces, and whether each is important.
    is_kept: bool = False
    is_recorded: bool = True


class Publisher(Part):
    """The metrics and the log get every journey. Under overload only failures become traces."""

    def __init__(
        self,
        exporter: Exporter,
        plugins: Plugins,
        recorder: Recorder,
        table: JourneyTable,
        intake: Intake,
        log: RequestLog,
    ) -> None:
        # Requests with no exported trace. The unrecorded are not in the recorder either.
        self.shed = self.unsampled = self.unrecorded = 0
        self.keeper = sampling.Keeper()
        self._exporter, self._plugins, self._recorder = exporter, plugins, recorder
        self._table, self._intake, self._log = table, intake, log
        self._tenant_labels = TenantLabels(exporter.metrics)
        # Each adds to a request's spans what another part knows.
        self.annotators: list[Callable[[Summary, list[Span]], list[Span]]] = []
        # Culprits that a kept trace links to, and that will be exported when they end.
        self._running_culprits: OrderedDict[str, None] = OrderedDict()
        self._batch: list[_Ended] = []
        self._undecided: set[str] = set()  # The batch's span ids, until each one's turn.
        self._outgoing: list[tuple[list[Span], bool]] = []
        settings.follow(self._read_settings)

    def _read_settings(self) -> None:
        replaced = settings.SAMPLER.get() in settings.STANDARD_SAMPLERS
        self._sampler = None if replaced else self._plugins.sampler

    def on_summary(self, summary: Summary) -> None:
        self._batch.append(_Ended(summary))
        self._undecided.add(sampling.request_span_id(summary))

    def publish(self) -> None:
        """Takes the journeys so far through one stage at a time."""
        batch, self._batch = self._batch, []
        for stage in (self._draft, self._decide, self._send, self._add_to_log, self._measure):
            guard.each("the publishing of a request", stage, batch)
        self._undecided.clear()

    def _draft(self, ended: _Ended) -> None:
        """The spans of one that is sampled, unless it must be shed."""
        if sampling.head_decision(summary := ended.summary) == SAMPLED:
            if not self._intake.is_overloaded or _failed(summary):
                ended.spans = self._build(summary)

    def _decide(self, ended: _Ended) -> None:
        self._undecided.discard(sampling.request_span_id(ended.summary))
        self._outgoing, unrecorded = ended.outgoing, self.unrecorded + self.shed
        ended.is_kept = self._publish(ended.summary, ended.spans)
        ended.is_recorded = self.unrecorded + self.shed == unrecorded

    def _send(self, ended: _Ended) -> None:
        for spans, important in ended.outgoing:
            self._exporter.export(spans, important=important)

    def _add_to_log(self, ended: _Ended) -> None:
        self._log.add(ended.summary, exported=ended.is_kept, recorded=ended.is_recorded)

    def _measure(self, ended: _Ended) -> None:
        if (metrics := self._exporter.metrics).enabled:
            measure(metrics, self._tenant_labels, ended.summary, kept=ended.is_kept)

    def status(self) -> dict[str, Any]:
        return {"traces_shed": self.shed, "sampling": self.keeper.status()}

    def _publish(self, summary: Summary, spans: list[Span]) -> bool:
        """Returns whether the trace was exported."""
        decision = sampling.head_decision(summary)
        if decision == REFUSED_BY_CALLER:
            self.unrecorded += 1
            self.unsampled += 1
            return False
        failed = _failed(summary)
        if not (spans or failed) and self._intake.is_overloaded:
            if decision == SAMPLED:
                self._shed(summary)
            else:
                self.unrecorded += 1
                self.unsampled += 1
            return False
        if decision == SAMPLED and self._sampler is not None:
            decision = SAMPLED if self._sampler.keeps(spans) else OUTSIDE_RATIO
        span_id = sampling.request_span_id(summary)
        kept_for = self._kept_for(summary, span_id) if decision == OUTSIDE_RATIO else None
        kept = decision == SAMPLED or kept_for is not None
        self.unsampled += not kept
        if not kept and not self._recorder.enabled:
            return False
        spans = spans or self._build(summary)
        if linked := summary.linked:
            declined = {s for s, key in linked.items() if key[DECISION] == REFUSED_BY_CALLER}
            spans = _without_links_to(declined, spans)
        if kept:
            self._export(self._with_culprits(spans, linked), kept_for, important=failed)
        may_be_wanted = decision == OUTSIDE_RATIO or self._sampler is not None
        findable = may_be_wanted and sampling.can_be_kept(summary)
        self._recorder.add(spans, span_id=span_id if findable else None, exported=kept)
        return kept

    def _build(self, summary: Summary) -> list[Span]:
        spans = spans_of(summary)
        for annotate in self.annotators:
            spans = annotate(summary, spans)
        return spans

    def _kept_for(self, summary: Summary, span_id: str) -> str | None:
        reason = self.keeper.reason_to_keep(summary)
        if span_id in self._running_culprits:
            del self._running_culprits[span_id]
            return reason or sampling.CULPRIT
        return reason if reason and self._admit(reason) else None

    def _admit(self, reason: str) -> bool:
        admitted = self.keeper.admit(reason, self._intake.clock)
        self._exporter.metrics.add(names.TRACES_OVER_LIMIT, (reason,), int(not admitted))
        return admitted

    def _with_culprits(self, spans: list[Span], linked: Mapping[str, str]) -> list[Span]:
        """Each link leads to an exported trace, or is taken out. The culprit's name stays."""
        if not linked:
            return spans
        wanted = {link.span_id for span in spans for link in span.links}
        missing = {s for s in wanted if s in linked and not self._keep_culprit(s, linked[s])}
        return _without_links_to(missing, spans)

    def _keep_culprit(self, span_id: str, key: str) -> bool:
        if self._is_exported(span_id, key):
            return True
        running = span_id in self._table.open or span_id in self._undecided
        if not (running or self._recorder.can_export(span_id)):
            return False
        if not self._admit(sampling.CULPRIT):
            return False
        if running:
            self._running_culprits[span_id] = None
            if len(self._running_culprits) > _MAX_RUNNING_CULPRITS:
                self._running_culprits.popitem(last=False)
            return True
        spans = self._recorder.take_for_export(span_id)
        # Its own culprits are not fetched in turn, or one victim could pull in a long chain.
        links = {link.span_id for span in spans for link in span.links}
        unexported = {each for each in links if not self._recorder.was_exported(each)}
        self._export(_without_links_to(unexported, spans), sampling.CULPRIT, important=False)
        return True

    def _is_exported(self, span_id: str, key: str) -> bool:
        """Or will be, when it ends."""
        if key[DECISION] == SAMPLED and self._sampler is None:
            return True
        return span_id in self._running_culprits or self._recorder.was_exported(span_id)

    def _export(self, spans: list[Span], kept_for: str | None, *, important: bool) -> None:
        if spans and kept_for is not None:
            attributes = {**spans[0].attributes, name_of(Request, "kept_for"): kept_for}
            spans = [replace(spans[0], attributes=attributes), *spans[1:]]
        self._outgoing.append((spans, important))

    def _shed(self, summary: Summary) -> None:
        spans = sum(1 + len(core.phases) for core in summary.written_cores)
        self._exporter.shed(spans + (summary.request is not None))
        self.shed += 1


def _failed(summary: Summary) -> bool:
    results = [summary.result] if summary.request else [c.result for c in summary.cores]
    return any(result.ending is not None and result.ending.is_failure for result in results)


def _without_links_to(span_ids: set[str], spans: list[Span]) -> list[Span]:
    if not span_ids:
        return spans
    return [
        replace(span, links=[link for link in span.links if link.span_id not in span_ids])
        for span in spans
    ]


class Steps(Part):
    """Exports the sampled scheduler steps, and measures the slow ones."""

    def __init__(self, exporter: Exporter, intake: Intake) -> None:
        self._exporter, self._intake = exporter, intake
        self._spans = StepSpans()

    def on_step(self, step: StepSummary) -> None:
        self._spans.offer(step)

    def on_timed(self, engine: EngineLog, step: StepTiming) -> None:
        measure_step(self._exporter.metrics, engine, step)

    def tick(self, now: int) -> None:
        self.publish(everything=False)

    def finish(self) -> None:
        self.publish(everything=True)

    def publish(self, *, everything: bool) -> None:
        for span in self._spans.take(self._intake.clock, wall_offset(), everything=everything):
            self._exporter.export([span], important=False)
