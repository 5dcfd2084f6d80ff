"""Reports a step or an event loop that stands still: while it does, and again when that ends."""

import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm_tracing import guard
from vllm_tracing.daemon import kernel, standstills
from vllm_tracing.daemon.crashes import Crashes
from vllm_tracing.daemon.dumps import Dumps
from vllm_tracing.daemon.engine_traces import EngineTraces
from vllm_tracing.daemon.export.otlp.exporter import Exporter
from vllm_tracing.daemon.export.spans import freeze_spans as spans
from vllm_tracing.daemon.export.spans.freeze_spans import EVENT_LOOP, STEP, ObservedFreeze
from vllm_tracing.daemon.export.spans.frozen_workers import FrozenWorker, awaited_ranks
from vllm_tracing.daemon.intake import Intake, Sender
from vllm_tracing.daemon.journeys.batches import batches_of, unfinished_plans
from vllm_tracing.daemon.journeys.engine import EngineLog
from vllm_tracing.daemon.journeys.journey import SECOND
from vllm_tracing.daemon.journeys.table import JourneyTable
from vllm_tracing.daemon.live_settings import Control
from vllm_tracing.daemon.part import Part
from vllm_tracing.daemon.publisher import wall_offset
from vllm_tracing.schema import names
from vllm_tracing.schema.records import Health, Pulse, Record, StepDone
from vllm_tracing.transport.commands import Probe

FROZEN_AFTER = 10 * SECOND
# A suspect gets this long to send its stacks, or to show that it was we who stood still.
_TIME_TO_ANSWER = SECOND
_LOOK_EVERY = SECOND // 4
_PROBE_EVERY, _PROBE_EVERY_WHEN_IDLE = SECOND, 3 * SECOND
_METRICS_EVERY = 10 * SECOND
_ENGINE_LOOP = "vllm/v1/engine/core.py"

# A process, and its engine or None for its event loop.
_Subject = tuple[Sender, EngineLog | None]


@dataclass(slots=True)
class _Suspicion:
    since: int
    asked_at: int
    pulses: dict[Sender, Pulse] = field(default_factory=dict)  # Of the process and its workers.
    freeze: ObservedFreeze | None = None

    def stacks_of(self, sender: Sender) -> Sequence[str]:
        return self.pulses[sender].stacks if sender in self.pulses else ()


class Freezes(Part):
    record_types = (Health, StepDone)

    def __init__(
        self,
        exporter: Exporter,
        traces: EngineTraces,
        dumps: Dumps,
        table: JourneyTable,
        intake: Intake,
        *,
        control: Control,
        crashes: Crashes,
    ) -> None:
        self._metrics, self._traces, self._dumps = exporter.metrics, traces, dumps
        self._table, self._intake, self._control, self._crashes = table, intake, control, crashes
        self._answers: dict[Sender, standstills.Answers] = {}
        self._suspicions: dict[_Subject, _Suspicion] = {}
        # A step whose end record was lost would look frozen for ever.
        self._lost_records_at: weakref.WeakKeyDictionary[EngineLog, int]
        self._lost_records_at = weakref.WeakKeyDictionary()
        self._labels: set[tuple[str | None, str]] = set()
        self._look_at = self._metrics_due = 0

    def on_arrival(self, sender: Sender, record: Record | None) -> None:
        if not isinstance(record, Pulse):
            return
        if answers := self._answers.get(sender):
            answers.pulse, answers.silent_since = record, None
        if record.stacks:
            for suspicion in self._suspicions.values():
                suspicion.pulses[sender] = record

    def on_record(self, sender: Sender, record: Health | StepDone) -> None:
        if isinstance(record, StepDone):
            if self._suspicions:
                subject = sender, sender.source.engines[record.engine]
                suspicion = self._suspicions.get(subject)
                # A process that was stopped first sends the steps that ended before that.
                if suspicion is not None and record.time > suspicion.asked_at:
                    self._end(subject, spans.RECOVERED, record.time)
        elif record.dropped:
            for engine in sender.source.engines.values():
                self._lost_records_at[engine] = self._intake.clock

    def on_sender_gone(self, sender: Sender) -> None:
        self._answers.pop(sender, None)
        for subject in [subject for subject in self._suspicions if subject[0] is sender]:
            self._end(subject, spans.DIED, self._intake.clock)

    def tick(self, now: int) -> None:
        if now < self._look_at:
            return
        self._look_at = now + _LOOK_EVERY
        self._probe(now)
        stuck = dict(self._standing_still())
        for subject, suspicion in list(self._suspicions.items()):
            # One standstill can be dated in two ways, by a record and by a silence.
            is_over = subject not in stuck or stuck[subject] > suspicion.asked_at
            if is_over and subject[0].peer in self._intake.senders:
                self._moved_on(subject, suspicion, now)
        for subject, since in stuck.items():
            # Steps are known only as far as the join has come. Answers to probes are current.
            clock = now if subject[1] is None else self._intake.clock
            if clock - since >= FROZEN_AFTER - _TIME_TO_ANSWER:
                self._examine(subject, since, clock)
        if self._measure(now) and now >= self._metrics_due:
            self._deliver(now)

    def finish(self) -> None:
        for subject in list(self._suspicions):
            self._end(subject, spans.UNKNOWN, self._intake.clock)

    def status(self) -> dict[str, Any]:
        now = self._intake.clock
        return {"freezes": [freeze.text(spans.ONGOING, now) for freeze in self._ongoing()]}

    def _ongoing(self) -> list[ObservedFreeze]:
        return [each.freeze for each in self._suspicions.values() if each.freeze is not None]

    def _probe(self, now: int) -> None:
        every = _PROBE_EVERY if self._table.open or self._suspicions else _PROBE_EVERY_WHEN_IDLE
        for sender in self._intake.senders.values():
            if sender.source.frontend or sender.source.engines:
                answers = self._answers.setdefault(sender, standstills.Answers())
                if now - answers.probed_at >= every:
                    answers.probed_at, answers.silent_since = now, answers.silent_since or now
                    sender.peer.send(Probe())

    def _standing_still(self) -> Iterator[tuple[_Subject, int]]:
        if self._control.paused or self._intake.refusing:
            return
        for sender, answers in self._answers.items():
            if sender.leaving or sender.peer not in self._intake.senders:
                continue
            if answers.pulse and answers.pulse.serves_http:
                self._introduce((_model_of((sender, None)), EVENT_LOOP))
            if since := standstills.loop_stuck_since(answers):
                yield (sender, None), since
            for engine in sender.source.engines.values():
                if engine.about is None or self._crashes.has_crashed(engine):
                    continue
                self._introduce((engine.about.model, STEP))
                since = standstills.step_stuck_since(engine)
                if since and since <= self._lost_records_at.get(engine, 0):
                    since = None
                # An idle core that is stopped has no step, but requests are sent to it.
                if since is None and answers.pulse and not sender.source.frontend:
                    if self._table.open and not standstills.is_paused(engine):
                        since = answers.silent_since
                if since is not None:
                    yield (sender, engine), since

    def _examine(self, subject: _Subject, since: int, clock: int) -> None:
        sender, engine = subject
        suspicion = self._suspicions.get(subject)
        if suspicion is None:
            if engine is None or not standstills.is_expected(engine, clock - since):
                self._suspicions[subject] = _Suspicion(since, asked_at=clock)
                for process in (sender, *self._intake.workers_of(sender)):
                    process.peer.send(Probe(stacks=True))
        elif suspicion.freeze is None and clock - suspicion.asked_at >= _TIME_TO_ANSWER:
            stacks = suspicion.stacks_of(sender)
            if engine is not None and sender.source.frontend and stacks:
                # A core in the caller's own process moves only when the caller steps it.
                if not any(_ENGINE_LOOP in stack for stack in stacks):
                    if clock - suspicion.asked_at >= FROZEN_AFTER:
                        del self._suspicions[subject]  # To look again.
                    return
            suspicion.freeze = self._report(subject, suspicion, clock)

    def _report(self, subject: _Subject, suspicion: _Suspicion, now: int) -> ObservedFreeze:
        sender, engine = subject
        pid = sender.pid or 0
        freeze = ObservedFreeze(
            of=EVENT_LOOP if engine is None else STEP,
            since=suspicion.since,
            pid=pid,
            model=_model_of(subject),
            stacks=suspicion.stacks_of(sender),
            threads=kernel.thread_states(pid),
            main_thread_state=kernel.main_thread_state(pid),
        )
        if engine is not None:
            freeze.rank = engine.rank
            if engine.history.model.problem is None:
                freeze.expected = standstills.expected_seconds(engine)
            freeze.batches = batches_of(engine, unfinished_plans(engine))
            workers = self._intake.workers_of(sender).items()
            for worker, place in sorted(workers, key=lambda item: item[1].rank):
                pulse, state = (
                    suspicion.pulses.get(worker),
                    kernel.main_thread_state(worker.pid or 0),
                )
                freeze.workers[place.rank] = FrozenWorker(place.stage, pulse, state)
            freeze.awaited = awaited_ranks(freeze.workers)
        guard.log.error(freeze.text(spans.ONGOING, now))
        self._traces.publish([freeze.span(spans.ONGOING, now, wall_offset())])
        self._metrics.add(names.FREEZES, (freeze.model, freeze.of), 1)
        self._metrics_due = 0
        self._dumps.save("freeze")
        return freeze

    def _moved_on(self, subject: _Subject, suspicion: _Suspicion, now: int) -> None:
        sender, engine = subject
        is_gone = engine is not None and engine not in self._table.engines
        if sender.leaving or is_gone or (engine and self._crashes.has_crashed(engine)):
            self._end(subject, spans.DIED, now)
        elif self._control.paused or self._intake.refusing:
            self._end(subject, spans.UNKNOWN, now)
        else:
            pulse = self._answers[sender].pulse
            times = (pulse.loop_ran_at, pulse.time) if pulse else ()
            end = next((time for time in times if time and time > suspicion.asked_at), now)
            self._end(subject, spans.RECOVERED, end)

    def _end(self, subject: _Subject, state: str, end: int) -> None:
        if (freeze := self._suspicions.pop(subject).freeze) is not None:
            guard.log.warning(freeze.text(state, end))
            self._traces.publish([freeze.span(state, end, wall_offset())])
            self._measure(end)
            self._deliver(end)

    def _introduce(self, labels: tuple[str | None, str]) -> None:
        """An alert on a counter's increase needs it to have been 0."""
        if labels not in self._labels:
            self._labels.add(labels)
            self._metrics.add(names.FREEZES, labels, 0)

    def _measure(self, now: int) -> bool:
        """Returns whether anything is frozen."""
        longest: Counter[tuple[str | None, str]] = Counter()
        for freeze in self._ongoing():
            labels = freeze.model, freeze.of
            longest[labels] = max(longest[labels], now - freeze.since)
        for labels in self._labels:
            self._metrics.set(names.FROZEN, labels, longest[labels] / SECOND)
        return bool(longest)

    def _deliver(self, now: int) -> None:
        self._metrics_due = now + _METRICS_EVERY
        self._traces.deliver_now()


def _model_of(subject: _Subject) -> str | None:
    sender, engine = subject
    about = sender.source.frontend if engine is None else engine.about
    return about.model if about else None
