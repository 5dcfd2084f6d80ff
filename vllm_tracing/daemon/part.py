"""The shape of each job that the export process does beside the join, and what the jobs share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Concatenate, ParamSpec

from vllm_tracing import guard
from vllm_tracing.daemon.causes.step_timing import StepTiming
from vllm_tracing.daemon.engine_traces import EngineTraces
from vllm_tracing.daemon.export.otlp.exporter import Exporter
from vllm_tracing.daemon.intake import Intake, Sender
from vllm_tracing.daemon.journeys.engine import EngineLog, StepSummary
from vllm_tracing.daemon.journeys.journey import SECOND
from vllm_tracing.daemon.journeys.table import JourneyTable
from vllm_tracing.daemon.recorder import Recorder
from vllm_tracing.schema.records import Query, Record
from vllm_tracing.transport.listener import Peer

P = ParamSpec("P")
# Work that must wait for something. It yields for as long as it does, and goes on at the next tick.
Task = Iterator[None]


class Parts(list["Part"]):
    def __init__(self) -> None:
        self._listeners: dict[object, list[Any]] = {}
        self.tasks: list[Task] = []
        self.is_ending = False  # Every request has been closed, and no more records will come.

    def tell(
        self, hook: Callable[Concatenate["Part", P], None], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Call a method of `Part` on each that overrides it. A fault costs the others nothing."""
        if hook not in self._listeners:
            methods = (getattr(part, hook.__name__) for part in self)
            self._listeners[hook] = [method for method in methods if method.__func__ is not hook]
        for method in self._listeners[hook]:
            try:
                method(*args, **kwargs)
            except Exception as error:
                guard.failed(f"the export process's {type(method.__self__).__name__}", error)

    def teller(self, hook: Callable[Concatenate["Part", P], None]) -> Callable[P, None]:
        return partial(self.tell, hook)

    def tick(self, now: int) -> None:
        for part in self:
            if now >= part.due:
                part.due = now + part.period
                with guard.guarded(f"the export process's {type(part).__name__}"):
                    part.tick(now)
        tasks, self.tasks = self.tasks, []
        for task in tasks:
            with guard.guarded("a task of the export process"):
                if next(task, False) is None:
                    self.tasks.append(task)


@dataclass
class Missing:
    """What the traces lack, since the export process began. The names are a coverage note's."""

    unsampled_requests: int = 0
    unrecorded: int = 0  # Those of them that are not in the recorder either.
    shed_requests: int = 0
    dropped_records: int = 0


@dataclass
class Hub:
    intake: Intake
    table: JourneyTable
    exporter: Exporter
    recorder: Recorder
    traces: EngineTraces
    parts: Parts
    missing: Missing = field(default_factory=Missing)


class Part:
    """Override what the job needs, and add an instance to the list in `ExportProcess`.

    No method may block. `on_arrival`, `on_query`, `tick`, `status` and the tasks also run between
    two journeys of a long burst, so they may only read the join.
    """

    period, due = SECOND // 4, 0  # Of `tick`.

    def __init__(self, hub: Hub) -> None:
        self.intake, self.table, self.parts = hub.intake, hub.table, hub.parts
        self.exporter, self.metrics = hub.exporter, hub.exporter.metrics
        self.recorder, self.traces, self.missing = hub.recorder, hub.traces, hub.missing

    def wait(self, longest: float, until: Callable[[], object] = lambda: False) -> Task:
        """For a task to yield from. It goes by the join's clock, and the process's end ends it."""
        deadline = self.intake.clock + longest
        while not (until() or self.intake.clock >= deadline or self.parts.is_ending):
            yield

    def on_query(self, peer: Peer, query: Query) -> None:
        """A command's question. One part answers it."""

    def on_arrival(self, sender: Sender, record: Record | None) -> None:
        """An urgent record, or None for the sender's end-of-file, ahead of the spool."""

    def on_record(self, sender: Sender, record: Record) -> None:
        """A record of a kind that `process.py` lists, in its turn and after the join."""

    def on_sender_gone(self, sender: Sender) -> None:
        """A sender's end-of-file, in its turn and before the join closes its requests."""

    def on_step(self, engine: EngineLog, step: StepSummary) -> None:
        """A scheduler step has finished."""

    def on_timed(self, engine: EngineLog, step: StepTiming) -> None:
        """The step model has judged a step, up to some seconds after it finished."""

    def tick(self, now: int) -> None:
        """At most once in each `period`. `now` is the real time; the join is at `Intake.clock`."""

    def status(self) -> dict[str, Any]:
        """Keys to add to `vllm-tracing status --json`."""
        return {}

    def write_now(self) -> None:
        """Write what it has been collecting, as a flush, a dump or the end is near."""

    def finish(self) -> None:
        """The tasks are done, and the destinations are still open."""
