"""Requests whose core has died and whose API side says nothing: an offline `LLM` just hangs."""

from collections.abc import Iterable, Iterator, Mapping

from vllm_tracing.journeys.journey import EngineRequest, Journey
from vllm_tracing.journeys.source import Source


def orphans(
    journeys: Iterable[Journey], died_at: int
) -> Iterator[tuple[Journey, Mapping[str, int | None]]]:
    """Each with the output tokens that its API side has told of since, by token."""
    waiting = [
        (
            j,
            [child for child in j.children.values() if not child.api_end],
        )
        for j in journeys
    ]
    bereaved = {
        journey.source for journey, children in waiting if any(map(_lost_its_core, children))
    }
    tokens: dict[object, Mapping[str, int | None]] = {
        source: dict(source.snapshot.rows)
        for source in bereaved
        if isinstance(source, Source) and source.snapshot and source.snapshot.time >= died_at
    }
    for journey, children in waiting:
        # One that no scheduler has told of was still in the dead core's input queue.
        unread = not journey.remote_cores and any(
            child.core is None and child.start.time <= died_at for child in children
        )
        if journey.source in bereaved and (unread or any(map(_lost_its_core, children))):
            yield journey, tokens.get(journey.source, {})


def _lost_its_core(child: EngineRequest) -> bool:
    return bool(child.handoff and child.core and child.core.end and child.core.end.error_type)
