"""Puts together each engine's start from its own records and its launcher's."""

from collections.abc import Iterable

from msgspec.structs import replace

from vllm_tracing.daemon.engine_traces import VLLM_VERSION, wall_offset
from vllm_tracing.daemon.export.otlp.model import Span
from vllm_tracing.daemon.export.spans.values import new_id, new_trace, span_of
from vllm_tracing.daemon.intake import Sender
from vllm_tracing.daemon.journeys.journey import DIED, SECOND
from vllm_tracing.daemon.part import Hub, Part, Task
from vllm_tracing.schema import names
from vllm_tracing.schema.engine import Incident, Startup
from vllm_tracing.schema.records import Building, EngineInfo, Failure, Record, StartupStage

# The sockets are not ordered against each other, so another process's part may still come.
_GRACE = SECOND
# A core's failure also fails the process that waits for it, which is no second failed start.
_SAME_FAILURE = 60 * SECOND
_BEFORE_THE_CORE = ("imports", "configure")


class _Start:
    """Its times are monotonic. One with no `config` failed before a core began to build."""

    def __init__(self, time: int, *, observed: bool = True) -> None:
        self.facts = Startup(*new_trace(), time, time, version=VLLM_VERSION, observed=observed)
        self._stages: dict[tuple[str, int], StartupStage] = {}

    def describe(self, about: Building | EngineInfo) -> None:
        self.facts.engine = about.rank
        self.facts.config = {"model": about.model, **(about.settings or {})}

    def add(self, stages: Iterable[StartupStage]) -> None:
        """A stage's end takes the place of its beginning."""
        for stage in stages:
            self._stages[stage.name, stage.start] = stage
            self.facts.start_ns = min(self.facts.start_ns, stage.start)
            self.facts.end_ns = max(self.facts.end_ns, stage.end or stage.start)

    def spans(self) -> list[Span]:
        facts, wall = self.facts, wall_offset()
        stages = sorted(self._stages.values(), key=lambda s: (s.start, -(s.end or facts.end_ns)))
        facts.failed_stage = facts.error_type and _innermost_failed(stages)
        spans = [span_of(facts, failed=bool(facts.error_type))]
        for stage in stages:
            end = stage.end or facts.end_ns
            parent = next((span for span in reversed(spans) if span.end_ns >= end), spans[0])
            error = stage.error_type if stage.end else facts.error_type
            ids = facts.trace_id, new_id(), parent.span_id
            part = Incident(*ids, stage.start, end, error_type=error)
            spans.append(span_of(part, names.STAGE_SPAN_PREFIX + stage.name, failed=bool(error)))
        return [replace(s, start_ns=s.start_ns + wall, end_ns=s.end_ns + wall) for s in spans]


def _innermost_failed(stages: list[StartupStage]) -> str | None:
    went_on_at = max((s.start for s in stages if s.end and not s.error_type), default=0)
    broken = [s for s in stages if not s.end or (s.error_type and s.end > went_on_at)]
    return broken[-1].name if broken else None


class Startups(Part):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._building: dict[Sender, _Start] = {}
        self._before_the_core: dict[str, StartupStage] = {}
        self._observed_ranks: set[int | None] = set()
        self._published_ranks: set[int | None] = set()
        self._core_failed_at: int | None = None

    def on_record(self, sender: Sender, record: Record) -> None:
        if isinstance(record, Building):
            self._building[sender] = _Start(record.time)
            self._building[sender].describe(record)
            self._observed_ranks.add(record.rank)
        elif isinstance(record, EngineInfo):
            start = self._building.pop(sender, None) or _Start(self.intake.clock, observed=False)
            start.describe(record)
            self.parts.tasks.append(self._publish(start))
        elif isinstance(record, Failure) and record.in_startup:
            self._failed(sender, record.time, record.error_type, record.stack)
        elif isinstance(record, StartupStage) and record.name in _BEFORE_THE_CORE:
            # Each of several API servers goes through these again.
            earlier = self._before_the_core.get(record.name)
            if earlier is None or record.error_type or record.start < earlier.start:
                self._before_the_core[record.name] = record
        elif isinstance(record, StartupStage) and sender in self._building:
            self._building[sender].add([record])

    def on_sender_gone(self, sender: Sender) -> None:
        if (start := self._building.get(sender)) is not None:
            self._failed(sender, max(self.intake.clock, start.facts.end_ns), DIED, None)

    def _failed(self, sender: Sender, time: int, error_type: str, stack: str | None) -> None:
        if sender in self._building:
            self._core_failed_at = time
        start = self._building.pop(sender, None) or _Start(time)
        start.facts.end_ns, start.facts.error_type, start.facts.stack = time, error_type, stack
        self.parts.tasks.append(self._publish(start))

    def _publish(self, start: _Start) -> Task:
        yield from self.wait(_GRACE)
        facts, failed_at = start.facts, self._core_failed_at
        if not facts.config and failed_at and abs(facts.end_ns - failed_at) < _SAME_FAILURE:
            return
        if facts.observed:
            start.add(self._earlier_stages(facts))
        elif facts.engine in self._observed_ranks:
            return  # With a slow export process, the scheduler's introduction overtakes its start.
        self.traces.publish(
            start.spans(),
            # The back end has the settings from the export process before this one.
            file_only=not facts.observed,
            repeat_as=None if facts.error_type else f"{names.STARTUP_SPAN} {facts.engine}",
        )

    def _earlier_stages(self, facts: Startup) -> list[StartupStage]:
        """They belong to the first engine of each rank, not to one that is built hours later."""
        ranks, began = self._published_ranks, facts.start_ns
        earlier = [s for s in self._before_the_core.values() if s.end and s.end <= began]
        if any(stage.error_type for stage in self._before_the_core.values()):
            if facts.config:
                return []
            self._before_the_core.clear()
            return earlier
        if facts.engine in ranks or (ranks and not facts.config):
            return []
        if facts.config:
            ranks.add(facts.engine)
        if launched := max((stage.end or 0 for stage in earlier), default=0):
            error_type = None if facts.config else facts.error_type
            earlier.append(StartupStage("launch", launched, began, error_type))
        return earlier
