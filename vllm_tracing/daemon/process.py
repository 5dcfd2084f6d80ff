"""The export process: one for each server and host. It imports neither vLLM nor torch."""

import contextlib
import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from time import monotonic_ns

from vllm_tracing import guard
from vllm_tracing.daemon.batch import Batch
from vllm_tracing.daemon.causes.step_timing import StepTiming
from vllm_tracing.daemon.coverage import Coverage
from vllm_tracing.daemon.crashes import Crashes
from vllm_tracing.daemon.dumps import Dumps
from vllm_tracing.daemon.engine_traces import EngineTraces
from vllm_tracing.daemon.export.otlp.exporter import Exporter
from vllm_tracing.daemon.export.plugins import Plugins
from vllm_tracing.daemon.flushes import LAST_DELIVERY, LONGEST_LAST_DELIVERY, Flushes, Receipts
from vllm_tracing.daemon.freezes import Freezes
from vllm_tracing.daemon.health import ExitNotice, Losses, Reconciler
from vllm_tracing.daemon.intake import Intake, Sender
from vllm_tracing.daemon.journeys.engine import EngineLog, StepSummary
from vllm_tracing.daemon.journeys.journey import SECOND, Journey
from vllm_tracing.daemon.journeys.table import JourneyTable
from vllm_tracing.daemon.live_settings import Control
from vllm_tracing.daemon.part import Part
from vllm_tracing.daemon.publisher import Publisher, Steps
from vllm_tracing.daemon.recorder import Recorder
from vllm_tracing.daemon.request_log import RequestLog
from vllm_tracing.daemon.startups import Startups
from vllm_tracing.daemon.status import Status
from vllm_tracing.daemon.tenants import Tenants
from vllm_tracing.daemon.timelines import Timelines
from vllm_tracing.schema import settings
from vllm_tracing.schema.records import (
    ApiEnd,
    CallEnd,
    CallStart,
    CoreEnd,
    EngineRecord,
    Flush,
    LiveSettings,
    Query,
    Record,
    StepDone,
)
from vllm_tracing.transport.commands import Goodbye
from vllm_tracing.transport.listener import Listener, Peer

# Sleeping between reads, rather than blocking on the socket, spares the engine our wake-up.
_NAP, _IDLE_WAIT = 0.02, 0.25
_ATTEND_EVERY = SECOND // 50
_NOT_FOR_THE_JOIN = {Flush, LiveSettings, *EngineRecord.__args__}
# After any other record, the analysis of a request that ended before it could differ.
_KEEPS_THE_HISTORY = {CoreEnd, ApiEnd, CallEnd, CallStart}


def main() -> None:
    # It ends when its last sender has, so that their last records are not lost.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    guard.log_only_from_a_thread()
    if settings.DEBUG.get():
        guard.log.setLevel(logging.DEBUG)
    descriptor, path, origin = sys.argv[2:5]
    listener = Listener(socket.socket(fileno=int(descriptor)), path)
    with guard.guarded("the export process"):
        try:
            process = ExportProcess(listener, origin)
            # Full collections over thousands of journeys are slow, and find little.
            gc.freeze()
            gc.set_threshold(50_000)
            process.serve()
        finally:
            listener.stop_listening()
        process.finish()
    guard.wait_for_log(0.5)
    listener.close()
    os._exit(0)  # A thread stuck on a hanging collector must not keep us.


class ExportProcess:
    """One thread feeds the join, and hands each finished journey to the parts."""

    def __init__(self, listener: Listener, origin: str) -> None:
        plugins = Plugins()
        self._exporter = exporter = Exporter(plugins)
        self._intake = intake = Intake(
            listener, self._on_arrival, self._on_query, exporter.is_worth_waiting_for
        )
        self._table = table = JourneyTable(origin, self._on_journey, self._on_step, self._on_timed)
        recorder = Recorder(settings.RECORDER_SIZE.get())
        log = RequestLog(exporter, recorder)
        publisher = Publisher(exporter, plugins, recorder, table, intake, log)
        losses = Losses(exporter, table, intake, publisher)
        steps = Steps(exporter, intake)
        control = Control(exporter, intake)
        coverage = Coverage(
            exporter, recorder, intake, control=control, publisher=publisher, losses=losses
        )
        engine_traces = EngineTraces(exporter, recorder)
        timelines = Timelines(engine_traces, table, intake)

        def bring_up_to_date() -> None:
            coverage.close_period()
            steps.publish(everything=True)
            timelines.publish()
            log.publish()

        dumps = Dumps(exporter, recorder, listener.path, before_each=bring_up_to_date)
        crashes = Crashes(exporter, engine_traces, dumps, table, intake)
        publisher.annotators.append(crashes.mark)
        freezes = Freezes(
            exporter, engine_traces, dumps, table, intake, control=control, crashes=crashes
        )
        self._flushes = Flushes(exporter, table, intake, losses, bring_up_to_date)
        self.parts: list[Part] = [
            control,
            publisher,
            log,
            steps,
            Startups(engine_traces, intake),
            timelines,
            crashes,
            freezes,
            Tenants(table, intake),
            losses,
            coverage,
            self._flushes,
            Receipts(exporter, table, intake),
            Reconciler(table, intake),
            ExitNotice(intake),
            dumps,  # Late, so that it completes a dump that another part begins at the end.
        ]
        self.parts.append(Status(exporter, plugins, table, intake, self.parts))
        self._answerers = {k: v for part in self.parts for k, v in part.answerers().items()}
        self._record_takers: dict[type, list[Part]] = {}
        for part in self.parts:
            for kind in part.record_types:
                self._record_takers.setdefault(kind, []).append(part)
        self._step_takers = self._parts_with("on_step")
        self._timing_takers = self._parts_with("on_timed")
        self._batch = Batch(self._parts_with("on_summary"), publisher)
        self._attend_at = 0
        self._waits_for_room = True

    def serve(self) -> None:
        intake = self._intake
        self._attend()
        while not intake.is_over:
            for sender, record in intake.take():
                try:
                    self._feed(sender, record)
                except Exception as error:
                    guard.failed(f"a {type(record).__name__} record", error)
                if monotonic_ns() >= self._attend_at:
                    self._attend()
            self._batch.analyse()
            with guard.guarded("the join's timers"):
                self._table.tick(intake.clock, hurry_before=self._flushes.hurry_before)
            self._batch.publish()
            if not intake.spool:
                self._rest()
            elif monotonic_ns() >= self._attend_at:
                self._attend()

    def finish(self) -> None:
        clock = self._intake.clock
        self._table.tick(clock, hurry_before=clock + 1)
        self._batch.publish()
        # The last deliveries block, and the senders wait for them only while they hear from us.
        delivery = threading.Thread(target=self._deliver_the_rest, daemon=True)
        delivery.start()
        while delivery.is_alive():
            self._intake.send_heartbeat()
            delivery.join(1)
        guard.wait_for_log(0.5)  # A container ends as soon as its first process has our goodbye.
        self._intake.broadcast(Goodbye())

    def _deliver_the_rest(self) -> None:
        self._each(self.parts, lambda part: part.finish())
        with guard.guarded("the last delivery"):
            self._exporter.shutdown(LAST_DELIVERY, longest=LONGEST_LAST_DELIVERY)

    def _rest(self) -> None:
        if any(part.is_busy for part in self.parts):
            time.sleep(0.001)
        elif monotonic_ns() - self._intake.last_arrival < SECOND:
            time.sleep(_NAP)
        else:
            self._attend(wait=_IDLE_WAIT)
            return
        self._attend()

    def _attend(self, wait: float = 0) -> None:
        """What cannot wait for the join: emptying the sockets, timers, and answers to commands."""
        self._batch.publish()  # The parts take all that has left the join for published.
        with guard.guarded("the export loop"):
            self._intake.receive(wait)
        now = monotonic_ns()
        self._each(self.parts, lambda part: part.tick(now))
        self._attend_at = monotonic_ns() + _ATTEND_EVERY

    def _feed(self, sender: Sender, record: Record | None) -> None:
        kind = type(record)
        if kind not in _KEEPS_THE_HISTORY:
            self._batch.analyse()
        if record is None:
            self._batch.publish()
            self._each(self.parts, lambda part: part.on_sender_gone(sender))
            self._table.source_gone(sender.source, self._intake.clock)
            return
        if kind not in _NOT_FOR_THE_JOIN:
            self._table.feed(sender.source, record, self._intake.clock)
        for part in self._record_takers.get(kind, ()):
            if kind is not StepDone:
                self._batch.publish()
            part.on_record(sender, record)

    def _on_journey(self, journey: Journey) -> None:
        """Waiting here keeps memory flat when one record ends a whole batch, as a stop does."""
        self._batch.add(journey)
        while not (has_room := self._exporter.has_room()) and self._waits_for_room:
            time.sleep(_NAP)
            self._attend()
            self._waits_for_room = self._intake.can_wait
        # One that is too slow for good must shed its own queue, and not keep all else late.
        self._waits_for_room |= has_room
        if monotonic_ns() >= self._attend_at:
            self._attend()

    def _on_step(self, step: StepSummary) -> None:
        self._each(self._step_takers, lambda part: part.on_step(step))

    def _on_timed(self, engine: EngineLog, step: StepTiming) -> None:
        self._each(self._timing_takers, lambda part: part.on_timed(engine, step))

    def _on_arrival(self, sender: Sender, record: Record | None) -> None:
        self._each(self.parts, lambda part: part.on_arrival(sender, record))

    def _on_query(self, peer: Peer, query: Query) -> None:
        self._answerers[query.name](peer, query.arguments)

    def _parts_with(self, method: str) -> list[Part]:
        """Those that override it. Asked once for each of the methods that run most often."""
        return [p for p in self.parts if getattr(type(p), method) is not getattr(Part, method)]

    @staticmethod
    def _each(parts: list[Part], call: Callable[[Part], None]) -> None:
        """A fault in one part costs the others nothing."""
        for part in parts:
            try:
                call(part)
            except Exception as error:
                guard.failed(f"the export process's {type(part).__name__}", error)
