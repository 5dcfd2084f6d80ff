"""Reports a step or an event loop that stands still: while it does, and again when that ends."""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import Struct

from vllm_tracing import guard
from vllm_tracing.daemon.dumps import Dumps
from vllm_tracing.daemon.incidents import freeze_report as report
from vllm_tracing.daemon.incidents import kernel, unfinished
from vllm_tracing.daemon.incidents.freeze_report import FreezeReport, FrozenProcess
from vllm_tracing.daemon.intake import Sender
from vllm_tracing.daemon.journeys.engine import EngineLog, StepSummary
from vllm_tracing.daemon.journeys.journey import SECOND
from vllm_tracing.daemon.part import Hub, Part
from vllm_tracing.schema import names, settings
from vllm_tracing.schema.records import Health, Pulse, Record
from vllm_tracing.transport.commands import Probe

_FROZEN_AFTER = 10 * SECOND
# A suspect gets this long to send its stacks, or to show that it was we who stood still.
_TIME_TO_ANSWER = SECOND
_PROBE_EVERY, _PROBE_EVERY_WHEN_IDLE = SECOND, 3 * SECOND
_METRICS_EVERY = 10 * SECOND
_ENGINE_LOOP = "vllm/v1/engine/core.py"


class _Suspect(NamedTuple):
    sender: Sender
    engine: EngineLog | None  # None for the process's event loop.

    @property
    def labels(self) -> tuple[str | None, str]:
        about = self.engine.about if self.engine else self.sender.source.frontend
        return about.model if about else None, report.STEP if self.engine else report.EVENT_LOOP


class _Suspicion(Struct):
    since: int
    asked_at: int
    seen_at: int  # When it was last seen to stand still.
    pulses: dict[Sender, Pulse] = {}  # With stacks: of the process and its workers.
    freeze: FreezeReport | None = None


class Freezes(Part):
    def __init__(self, hub: Hub, dumps: Dumps) -> None:
        super().__init__(hub)
        self._dumps = dumps
        # When the oldest unanswered probe was sent.
        self._silent_since = weakref.WeakKeyDictionary[Sender, int]()
        self._suspicions: dict[_Suspect, _Suspicion] = {}
        # A step whose end record was lost would look frozen for ever.
        self._lost_records_at = weakref.WeakKeyDictionary[Sender, int]()
        self._labels: set[tuple[str | None, str]] = set()
        self._probed_at = self._metrics_due = 0

    def on_arrival(self, sender: Sender, record: Record | None) -> None:
        if isinstance(record, Pulse):
            self._silent_since.pop(sender, None)
            for suspicion in self._suspicions.values() if record.stacks else ():
                suspicion.pulses[sender] = record

    def on_record(self, sender: Sender, record: Record) -> None:
        if isinstance(record, Health) and record.dropped:
            self._lost_records_at[sender] = self.intake.clock

    def on_step(self, engine: EngineLog, step: StepSummary) -> None:
        for suspect, suspicion in self._suspicions.items():
            # A process that was stopped first sends the steps that ended before that.
            if suspect.engine is engine and step.end > suspicion.asked_at:
                return self._end(suspect, report.RECOVERED, step.end)

    def on_sender_gone(self, sender: Sender) -> None:
        for suspect in [suspect for suspect in self._suspicions if suspect.sender is sender]:
            self._end(suspect, report.DIED, self.intake.clock)

    def tick(self, now: int) -> None:
        self._probe(now)
        is_watching = not (settings.is_paused() or self.intake.refusing)
        watched = dict(self._standing_still()) if is_watching else {}
        self._labels.update(suspect.labels for suspect in watched)
        for suspect, suspicion in list(self._suspicions.items()):
            # One standstill can be dated in two ways, by a record and by a silence.
            is_over = (since := watched.get(suspect)) is None or since > suspicion.asked_at
            if is_over and suspect.sender.peer in self.intake.senders:
                self._moved_on(suspect, self._clock_of(suspect, now), is_watching=is_watching)
        for suspect, since in watched.items():
            clock = self._clock_of(suspect, now)
            if since is not None and clock - since >= _FROZEN_AFTER - _TIME_TO_ANSWER:
                self._examine(suspect, since, clock)
        if self._measure() and now >= self._metrics_due:
            self._deliver(now)

    def finish(self) -> None:
        for suspect in list(self._suspicions):
            self._end(suspect, report.UNKNOWN, self.intake.clock)

    def status(self) -> dict[str, Any]:
        held = self._suspicions.values()
        return {"freezes": [s.freeze.text(report.ONGOING, s.seen_at) for s in held if s.freeze]}

    def _clock_of(self, suspect: _Suspect, now: int) -> int:
        """Steps are known only as far as the join has come. Answers to probes are current."""
        return self.intake.clock if suspect.engine else now

    def _probe(self, now: int) -> None:
        every = _PROBE_EVERY if self.table.open or self._suspicions else _PROBE_EVERY_WHEN_IDLE
        if is_due := now - self._probed_at >= every:
            self._probed_at = now
        for sender in self.intake.senders.values():
            is_watched = sender.source.frontend or sender.engines
            if is_watched and (is_due or sender.latest(Pulse) is None):
                self._silent_since.setdefault(sender, now)
                sender.peer.send(Probe())

    def _standing_still(self) -> Iterator[tuple[_Suspect, int | None]]:
        """Each event loop and engine, with since when it has stood still, if it has."""
        for sender in [each for each in self.intake.senders.values() if not each.leaving]:
            pulse, silent_since = sender.latest(Pulse), self._silent_since.get(sender)
            if pulse and pulse.serves_http:
                yield _Suspect(sender, None), pulse.loop_stuck_since or silent_since
            for engine in [each for each in sender.engines if not each.has_crashed]:
                since, plan = unfinished.stuck_since(engine), engine.last_plan
                if since and since <= self._lost_records_at.get(sender, 0):
                    since = None
                # An idle core that is stopped has no step, but requests are sent to it.
                if not since and pulse and not sender.source.frontend and self.table.open:
                    since = silent_since
                is_paused = plan and plan.wait_reason == "paused" and not plan.batch
                yield _Suspect(sender, engine), None if is_paused else since

    def _examine(self, suspect: _Suspect, since: int, clock: int) -> None:
        sender, engine = suspect
        suspicion = self._suspicions.get(suspect)
        if suspicion is None:
            if engine is None or not unfinished.is_expected(engine, (clock - since) / SECOND):
                self._suspicions[suspect] = _Suspicion(since, asked_at=clock, seen_at=clock)
                for process in (sender, *self.intake.workers_of(sender)):
                    process.peer.send(Probe(stacks=True))
            return
        suspicion.seen_at = clock
        if suspicion.freeze is None and clock - suspicion.asked_at >= _TIME_TO_ANSWER:
            # A core in the caller's own process moves only when the caller steps it.
            pulse = suspicion.pulses.get(sender) if engine and sender.source.frontend else None
            if pulse is None or any(_ENGINE_LOOP in stack for stack in pulse.stacks):
                self._report(suspect, suspicion, clock)
            elif clock - suspicion.asked_at >= _FROZEN_AFTER:
                del self._suspicions[suspect]  # To look again.

    def _report(self, suspect: _Suspect, suspicion: _Suspicion, now: int) -> None:
        def frozen(process: Sender, stage: int) -> FrozenProcess:
            state = kernel.main_thread_state(process.pid or 0)
            return FrozenProcess(stage, suspicion.pulses.get(process), state)

        sender, engine = suspect
        places = self.intake.workers_of(sender) if engine else {}
        workers = {place.rank: frozen(worker, place.stage) for worker, place in places.items()}
        freeze = FreezeReport(suspicion.since, sender.pid or 0, engine, frozen(sender, 0), workers)
        suspicion.freeze = freeze
        guard.log.error(freeze.text(report.ONGOING, now))
        self.traces.publish([freeze.span(report.ONGOING, now)])
        self.metrics.add(names.FREEZES, suspect.labels, 1)
        self._metrics_due = 0
        self._dumps.save("freeze")

    def _moved_on(self, suspect: _Suspect, now: int, *, is_watching: bool) -> None:
        sender, engine = suspect
        is_dead = engine and (engine not in self.table.engines or engine.has_crashed)
        if sender.leaving or is_dead:
            self._end(suspect, report.DIED, now)
        elif not is_watching:
            self._end(suspect, report.UNKNOWN, now)
        else:
            pulse, asked_at = sender.latest(Pulse), self._suspicions[suspect].asked_at
            times = (pulse.loop_ran_at, pulse.time) if pulse else ()
            # A pulse from long after where the join is says nothing of when this ended.
            end = next((time for time in times if time and asked_at < time < now + SECOND), now)
            self._end(suspect, report.RECOVERED, end)

    def _end(self, suspect: _Suspect, state: str, end: int) -> None:
        if (freeze := self._suspicions.pop(suspect).freeze) is not None:
            guard.log.warning(freeze.text(state, end))
            self.traces.publish([freeze.span(state, end)])
            self._measure()
            self._deliver(end)

    def _measure(self) -> bool:
        """Returns whether anything is frozen."""
        frozen = [(who.labels, each) for who, each in self._suspicions.items() if each.freeze]
        for labels in self._labels:
            lengths = [each.seen_at - each.since for whose, each in frozen if whose == labels]
            self.metrics.set(names.FROZEN, labels, max(lengths, default=0) / SECOND)
            # An alert on a counter's increase needs it to have been 0.
            self.metrics.add(names.FREEZES, labels, 0)
        return bool(frozen)

    def _deliver(self, now: int) -> None:
        self._metrics_due = now + _METRICS_EVERY
        self.traces.deliver_now()
