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
from time import monotonic_ns

from vllm_tracing import guard
from vllm_tracing.daemon.coverage import CoverageNotes
from vllm_tracing.daemon.dumps import Dumps
from vllm_tracing.daemon.engine_traces import EngineTraces
from vllm_tracing.daemon.export.otlp.exporter import Exporter
from vllm_tracing.daemon.flushes import LAST_DELIVERY, LONGEST_LAST_DELIVERY, Flushes, Receipts
from vllm_tracing.daemon.health import Reconciler, Upkeep
from vllm_tracing.daemon.incidents.crashes import Crashes
from vllm_tracing.daemon.incidents.freezes import Freezes
from vllm_tracing.daemon.incidents.startups import Startups
from vllm_tracing.daemon.intake import Intake, Sender
from vllm_tracing.daemon.journeys.journey import SECOND, Journey
from vllm_tracing.daemon.journeys.table import JourneyTable
from vllm_tracing.daemon.live_settings import Control
from vllm_tracing.daemon.part import Hub, Part, Parts
from vllm_tracing.daemon.publisher import Publisher
from vllm_tracing.daemon.recorder import Recorder
from vllm_tracing.daemon.request_log import RequestLog
from vllm_tracing.daemon.sampling import Sampling
from vllm_tracing.daemon.status import Status
from vllm_tracing.daemon.steps import Steps
from vllm_tracing.daemon.tenants import Tenants
from vllm_tracing.daemon.timelines import Timelines
from vllm_tracing.schema import records as r
from vllm_tracing.schema import settings
from vllm_tracing.transport.commands import Goodbye
from vllm_tracing.transport.listener import Listener

# Each wake-up finds the CPU's caches cold, so they are few, unless something waits for us.
_NAP, _SHORT_NAP, _NAP_IN_A_DUMP, _IDLE_WAIT = 0.1, 0.02, 0.001, 0.25
_ATTEND_EVERY = SECOND // 50
_FOR_THE_PARTS = {r.EngineInfo, r.Health, r.Flush, r.Building, r.StartupStage, r.Failure}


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
    """One thread feeds the join, publishes each finished journey, and runs the parts."""

    def __init__(self, listener: Listener, origin: str) -> None:
        recorder = Recorder(settings.RECORDER_SIZE.get())
        self._exporter = exporter = Exporter()
        self._parts = parts = Parts()
        on_arrival, on_query = parts.teller(Part.on_arrival), parts.teller(Part.on_query)
        on_step, on_timed = parts.teller(Part.on_step), parts.teller(Part.on_timed)
        self._intake = Intake(listener, on_arrival, on_query, exporter.is_worth_waiting_for)
        self._table = JourneyTable(origin, self._on_journey, on_step, on_timed)
        traces = EngineTraces(exporter, recorder)
        hub = Hub(self._intake, self._table, exporter, recorder, traces, parts)

        self._dumps, self._flushes = Dumps(hub), Flushes(hub)
        crashes, log, tenants = Crashes(hub, self._dumps), RequestLog(hub), Tenants(hub)
        sampling = Sampling(hub)
        self._publisher = Publisher(hub, sampling, crashes, log, tenants)
        parts += [
            Control(hub),
            sampling,
            log,
            Steps(hub),
            Startups(hub),
            Timelines(hub),
            crashes,
            Freezes(hub, self._dumps),
            tenants,
            Upkeep(hub),
            CoverageNotes(hub),
            self._flushes,
            Receipts(hub),
            Reconciler(hub),
            self._dumps,
            Status(hub),
        ]
        self._attend_at = 0
        self._waits_for_room = True

    def serve(self) -> None:
        intake = self._intake
        self._attend()
        while not intake.is_over:
            for sender, records in intake.take():
                self._feed(sender, records)
                self._attend_if_due()
            with guard.guarded("the join's timers"):
                self._table.tick(intake.clock, hurry_before=self._flushes.hurry_before)
            self._publisher.publish()
            if intake.spool:
                self._attend_if_due()
            else:
                self._rest()

    def finish(self) -> None:
        clock = self._intake.clock
        self._table.tick(clock, hurry_before=clock + 1)
        self._parts.is_ending = True
        self._attend()
        while self._parts.tasks:
            self._attend(wait=_NAP_IN_A_DUMP)
        # The last deliveries block, and the senders wait for them only while they hear from us.
        delivery = threading.Thread(target=self._deliver_the_rest, daemon=True)
        delivery.start()
        while delivery.is_alive():
            self._intake.send_heartbeat()
            delivery.join(0.5)
        guard.wait_for_log(0.5)  # A container ends as soon as its first process has our goodbye.
        self._intake.broadcast(Goodbye())

    def _deliver_the_rest(self) -> None:
        self._parts.tell(Part.write_now)
        self._parts.tell(Part.finish)
        with guard.guarded("the last delivery"):
            self._exporter.shutdown(LAST_DELIVERY, longest=LONGEST_LAST_DELIVERY)

    def _rest(self) -> None:
        intake = self._intake
        if self._dumps.is_busy:
            intake.nap(_NAP_IN_A_DUMP)
        elif self._parts.tasks:
            intake.nap(_SHORT_NAP)
        elif self._table.open or monotonic_ns() - intake.last_arrival < SECOND:
            intake.nap(_NAP)
        else:
            self._attend(wait=_IDLE_WAIT)
            return
        self._attend()

    def _attend_if_due(self) -> None:
        if monotonic_ns() >= self._attend_at:
            self._attend()

    def _attend(self, wait: float = 0) -> None:
        """What cannot wait for the join: emptying the sockets, timers, and answers to commands."""
        self._publisher.publish()  # The parts take all that has left the join for published.
        with guard.guarded("the export loop"):
            self._intake.receive(wait)
        self._parts.tick(monotonic_ns())
        self._attend_at = monotonic_ns() + _ATTEND_EVERY

    def _feed(self, sender: Sender, records: list[r.Record] | None) -> None:
        publisher, source, clock = self._publisher, sender.source, self._intake.clock
        if records is None:
            publisher.publish()
            self._parts.tell(Part.on_sender_gone, sender)
            with guard.guarded("the end of a process"):
                self._table.source_gone(source, clock)
            return
        for record in records:
            try:
                self._table.feed(source, record, clock)
            except Exception as error:
                guard.failed(f"a {type(record).__name__} record", error)
            if type(record) in _FOR_THE_PARTS:
                publisher.publish()
                self._parts.tell(Part.on_record, sender, record)

    def _on_journey(self, journey: Journey) -> None:
        """Waiting here keeps memory flat when one record ends a whole batch, as a stop does."""
        self._publisher.add(journey)
        if len(self._publisher.batch) > 1:
            return  # No trace has been queued since the last look.
        while not (has_room := self._exporter.has_room()) and self._waits_for_room:
            time.sleep(_SHORT_NAP)
            self._attend()
            self._waits_for_room = self._intake.can_wait
        # One that is too slow for good must shed its own queue, and not keep all else late.
        self._waits_for_room |= has_room
        self._attend_if_due()
