"""Takes ended journeys through their analysis together, one stage at a time.

A stage's code then stays in the CPU's caches and branch predictors, which saves about a quarter
of the process's time.
"""

from collections.abc import Sequence

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.daemon.journeys.journey import Journey
from vllm_tracing.daemon.journeys.summarizer import Summarizer
from vllm_tracing.daemon.part import Part
from vllm_tracing.daemon.publisher import Publisher, wall_offset
from vllm_tracing.schema import settings

_MOST_EVENTS = 256  # Those of 64 ordinary requests.


class Batch:
    def __init__(self, summary_takers: Sequence[Part], publisher: Publisher) -> None:
        self._takers, self._publisher = summary_takers, publisher
        self._summarizer = Summarizer(settings.SLO.get())
        self._journeys: list[Journey] = []
        self._events = 0  # A measure of the traces that are not yet published.
        # They are queued with no wait for room, so they must fit half of a queue.
        is_tight = otel.MAX_QUEUE_SPANS.get() or otel.QUEUE_SIZE.get() < otel.QUEUE_SIZE.default
        self._most_events = 1 if is_tight or settings.content_limit() else _MOST_EVENTS

    def add(self, journey: Journey) -> None:
        self._journeys.append(journey)
        self._events += 1
        for child in journey.children.values():
            self._events += len(child.core.milestones) if child.core else 1
        if self._events >= self._most_events:
            self.publish()

    def analyse(self) -> None:
        """All that reads the engines' histories, so call it before those move on."""
        if self._journeys:
            journeys, self._journeys = self._journeys, []
            site, summarizer, wall = "the analysis of a request", self._summarizer, wall_offset()
            summaries = guard.each(
                site, lambda journey: summarizer.outline(journey, wall), journeys
            )
            summaries = guard.each(site, summarizer.add_verdict, summaries)
            for part in self._takers:
                guard.each(
                    f"the export process's {type(part).__name__}", part.on_summary, summaries
                )

    def publish(self) -> None:
        if self._events:
            self.analyse()
            self._events = 0
            self._publisher.publish()
