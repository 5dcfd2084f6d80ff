"""The trace of an engine's start."""

import functools
import importlib.metadata
from dataclasses import dataclass, field
from typing import Any

from vllm_tracing.daemon.export.otlp.model import Span
from vllm_tracing.daemon.export.spans.values import new_id, new_trace, span_of
from vllm_tracing.schema import names
from vllm_tracing.schema.engine import Incident, Startup
from vllm_tracing.schema.records import StartupStage


@dataclass(slots=True)
class ObservedStartup:
    start: int
    end: int
    rank: int | None = None
    model: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    stages: list[StartupStage] = field(default_factory=list)
    observed: bool = True
    error_type: str | None = None
    stack: str | None = None

    def add(self, stage: StartupStage) -> None:
        """A stage's end takes the place of its beginning."""
        self.stages = [s for s in self.stages if (s.name, s.start) != (stage.name, stage.start)]
        self.stages.append(stage)
        self.end = max(self.end, stage.end or stage.start)

    @property
    def failed_stage(self) -> str | None:
        """The innermost stage of those that the failure ended."""
        if self.error_type is None:
            return None
        went_on_at = max((s.start for s in self.stages if s.end and not s.error_type), default=0)
        broken = [s for s in self.stages if not s.end or (s.error_type and s.end > went_on_at)]
        return max(broken, key=lambda stage: stage.start).name if broken else None


def startup_spans(startup: ObservedStartup, wall: int) -> list[Span]:
    stages = sorted(startup.stages, key=lambda stage: (stage.start, -(stage.end or startup.end)))
    start = min(startup.start, stages[0].start) if stages else startup.start
    written = Startup(
        *new_trace(),
        start_ns=start + wall,
        end_ns=startup.end + wall,
        engine=startup.rank,
        error_type=startup.error_type,
        version=vllm_version(),
        config={"model": startup.model, **startup.settings},
        failed_stage=startup.failed_stage,
        stack=startup.stack,
        observed=startup.observed,
    )
    root = span_of(written, failed=bool(startup.error_type))
    spans, enclosing = [root], [root]
    for stage in stages:
        times = stage.start + wall, (stage.end or startup.end) + wall
        while len(enclosing) > 1 and enclosing[-1].end_ns < times[1]:
            enclosing.pop()
        error_type = stage.error_type if stage.end else startup.error_type
        ids = root.trace_id, new_id(), enclosing[-1].span_id
        part = Incident(*ids, *times, error_type=error_type)
        spans.append(span_of(part, names.STAGE_SPAN_PREFIX + stage.name, failed=bool(error_type)))
        enclosing.append(spans[-1])
    return spans


@functools.cache
def vllm_version() -> str | None:
    try:
        return importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        return None
