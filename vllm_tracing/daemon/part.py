"""The shape of each job that the export process does beside the join."""

from collections.abc import Callable, Mapping
from typing import Any

from vllm_tracing.daemon.causes.step_timing import StepTiming
from vllm_tracing.daemon.intake import Sender
from vllm_tracing.daemon.journeys.engine import EngineLog, StepSummary
from vllm_tracing.daemon.journeys.summary import Summary
from vllm_tracing.schema.records import Record
from vllm_tracing.transport.listener import Peer

Answerer = Callable[[Peer, Mapping[str, Any]], None]


class Part:
    """Override what the job needs, and add an instance to `ExportProcess.parts`.

    Every method runs on the loop's thread and must not block. `on_arrival`, `tick`, `status` and
    the answerers also run between two journeys of a long burst, so they may only read the join.
    """

    record_types: tuple[type, ...] = ()  # Those that `on_record` gets, after the join.

    @property
    def is_busy(self) -> bool:
        """While it is, the loop ticks without resting."""
        return False

    def answerers(self) -> dict[str, Answerer]:
        """The commands that it answers, by the name of their Query."""
        return {}

    def on_arrival(self, sender: Sender, record: Record | None) -> None:
        """An urgent record, or None for the sender's end-of-file, ahead of the spool."""

    def on_record(self, sender: Sender, record: Any) -> None:
        """A record, in its turn."""

    def on_sender_gone(self, sender: Sender) -> None:
        """A sender's end-of-file, in its turn and before the join closes its requests."""

    def on_step(self, step: StepSummary) -> None:
        """A scheduler step has finished."""

    def on_timed(self, engine: EngineLog, step: StepTiming) -> None:
        """The step model has judged a step, up to some seconds after it finished."""

    def on_summary(self, summary: Summary) -> None:
        """A request has ended, whether or not it is sampled."""

    def tick(self, now: int) -> None:
        """At least four times a second. `now` is the real time; the join is at `Intake.clock`."""

    def status(self) -> dict[str, Any]:
        """Keys to add to `vllm-tracing status --json`."""
        return {}

    def finish(self) -> None:
        """Every request has been closed, and the destinations are still open."""
