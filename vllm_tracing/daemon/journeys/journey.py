"""One `llm_request` while its records come in, and when it is complete."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from vllm_tracing.daemon.causes.usage import RequestUsage
from vllm_tracing.daemon.journeys.core import CoreRequest
from vllm_tracing.daemon.journeys.engine import EngineLog
from vllm_tracing.daemon.journeys.source import Source
from vllm_tracing.schema.endings import Ending
from vllm_tracing.schema.records import ApiEnd, CallEnd, CallStart, Handoff, Queued

SECOND = 1_000_000_000
# An abort reaches the core only after the step that it is running.
CORE_GRACE = 5 * SECOND
FRONTEND_GRACE = 5 * SECOND
# For a record that would change the trace: a shutdown, another choice, a background request.
SHORT_GRACE = SECOND
# A core that has run no step for this long is waiting for input, and reads it at once.
_IDLE = SECOND // 20

DIED = "process_died"
BACKGROUND_ROUTE = "/v1/responses"
_MAYBE_SHUTDOWN = (Ending.CORE_ABORT, Ending.ENGINE_ERROR)


class EngineRequest(Struct, eq=False, gc=False):
    """One engine request, seen from either side or both."""

    join_key: str
    start: Handoff | Queued  # The hand-off, once it is known.
    handoff: Handoff | None = None
    api_end: ApiEnd | None = None
    core: CoreRequest | None = None

    @property
    def ending(self) -> Ending | None:
        if self.api_end is not None and self.api_end.ending is not None:
            return self.api_end.ending
        ending = self.core.end.ending if self.core and self.core.end else None
        # To the core alone, a stop string and a hang-up look the same.
        return None if ending is Ending.CORE_ABORT and self.api_end else ending

    @property
    def never_ran(self) -> bool:
        """vLLM refused it after the hand-off, and before the scheduler."""
        end = self.api_end
        if self.core is not None or end is None or end.first_output is not None:
            return False
        return bool(end.ending and end.ending.is_refusal) or end.error_type == "engine_paused"


class Journey(Struct, eq=False, gc=False):
    key: str
    children: dict[str, EngineRequest] = {}
    call: CallStart | None = None
    call_end: CallEnd | None = None
    first: Handoff | None = None
    open_api_sides: int = 0
    ended_cores: int = 0
    last_core_end: int = 0  # When its last engine request left its scheduler. Set at its end.
    usages: tuple[tuple[EngineLog, RequestUsage], ...] = ()
    source: Source | None = None  # The API process that reports it.
    losses_before: int = 0  # The records that its source had lost when it began.
    lost_records: bool = False
    remote_cores: bool = False
    only_cores: bool = False  # Only llm_core is ours to export.
    foreign: bool = False  # Its API side reports to another export process.
    has_stand_in: bool = False  # It has no API side, so its core's records stand in for those.
    is_cut_short: bool = False  # We ended its API side ourselves, and the real end may still come.
    may_be_shutdown: bool = False
    stopped: bool = False  # The server was being stopped on purpose when it ended.
    cores_in_step_since: int | None = None  # Set if every core is still in a step, or died in one.

    @property
    def opening(self) -> CallStart | Handoff | None:
        """None if no `llm_request` is ours to export."""
        return None if self.only_cores else self.call or self.first

    @property
    def begins_its_trace(self) -> bool:
        return self.opening is not None and not self.opening.parent

    @property
    def reached_no_core(self) -> bool:
        if not self.children:
            return not self.lost_records
        return not self.remote_cores and all(child.never_ran for child in self.children.values())

    @property
    def in_call(self) -> bool:
        if self.only_cores:
            return False
        return self.call is not None or (self.first is not None and self.first.arrival is None)

    @property
    def runs_in_background(self) -> bool:
        """The response said only that the work had begun."""
        end = self.call_end
        if end is None or end.start.route != BACKGROUND_ROUTE or end.outcome is not None:
            return False
        # A client that hangs up also ends its engine request just after the call.
        slack: dict[Ending | None, int] = {Ending.CLIENT_DISCONNECT: SECOND // 10}
        return not self.api_ends or any(
            max(each.start.time, each.time - slack.get(each.ending, 0)) > end.time
            for each in self.api_ends
        )

    def handed_off(self, handoff: Handoff) -> EngineRequest:
        if (child := self.children.get(handoff.join_key)) is None:
            child = self.children[handoff.join_key] = EngineRequest(handoff.join_key, handoff)
        if child.handoff is None:
            child.handoff = child.start = handoff
            self.first = self.first or handoff
            self.open_api_sides += 1
            if child.core is not None:
                self._match_sides(handoff, child.core)
        return child

    def api_ended(self, end: ApiEnd) -> None:
        child = self.handed_off(end.start)
        if child.api_end is None:
            child.api_end = end
            self.open_api_sides -= 1
            self.may_be_shutdown |= end.ending in _MAYBE_SHUTDOWN

    def call_ended(self, end: CallEnd) -> None:
        if self.call_end is None or (end.outcome and not self.children and self.runs_in_background):
            self.call, self.call_end = end.start, end
            self.may_be_shutdown |= end.outcome in _MAYBE_SHUTDOWN

    def end_api_side(
        self, time: int, ending: Ending, error: str | None, tokens: Mapping[str, int | None]
    ) -> None:
        """In place of the end records that will never come."""
        for key, child in self.children.items():
            if (handoff := child.handoff) and not child.api_end:
                counts = handoff.prompt_tokens, tokens.get(key)
                self.api_ended(ApiEnd(handoff, time, ending, None, *counts, error_type=error))
        if self.call is not None:
            self.call_ended(CallEnd(self.call, time, None, ending, error))
        self.only_cores |= self.call is None and self.in_call

    def queued(self, record: Queued, engine: EngineLog) -> None:
        if (child := self.children.get(record.join_key)) is None:
            child = self.children[record.join_key] = EngineRequest(record.join_key, record)
        if child.core is None:
            usage = self._usage_on(engine, record)
            child.core = CoreRequest.enqueue(record, engine, usage, self.key)
            if child.handoff is not None:
                self._match_sides(child.handoff, child.core)

    def stand_in(self, noted: Handoff, engine: EngineLog) -> None:
        """The core reads its input before each plan, so the request came after the last one."""
        arrival, time = noted.arrival or noted.time, noted.time
        if engine.last_plan and engine.busy_period(time)[1] > max(arrival, time - _IDLE):
            time = min(max(arrival, engine.last_plan.time), time)
        self.has_stand_in = True
        self.handed_off(replace(noted, time=time, model=engine.about and engine.about.model))

    def core_ended(self, core: CoreRequest) -> None:
        self.ended_cores += 1
        if self.has_stand_in and (handoff := self.children[core.queued.join_key].handoff):
            self.api_ended(core.as_api_end(handoff))

    def _match_sides(self, handoff: Handoff, core: CoreRequest) -> None:
        core.usage.request_id, core.usage.tenant = handoff.request_id, handoff.tenant
        # The core reads its input only between steps, so it may have waited for one.
        began, until = core.busy_on_arrival
        if handoff is self.first and until > handoff.time:
            core.engine.history.arrived_during_steps(max(handoff.time, began), until)

    def _usage_on(self, engine: EngineLog, first: Queued) -> RequestUsage:
        for known, usage in self.usages:
            if known is engine:
                return usage
        usage = RequestUsage(first.join_key, first.engine_request_id, first.tenant)
        usage.priority, usage.arrival = first.priority or 0, first.time
        self.usages += ((engine, usage),)
        return usage

    @property
    def api_ends(self) -> list[ApiEnd]:
        return [child.api_end for child in self.children.values() if child.api_end]

    @property
    def cores(self) -> list[CoreRequest]:
        return [child.core for child in self.children.values() if child.core]

    @property
    def is_idle(self) -> bool:
        """None of its engine requests has a place in a step, or holds KV blocks."""
        return not any(core.parked or (core.scheduled and not core.end) for core in self.cores)

    @property
    def keeps_others_out(self) -> bool:
        """It holds KV blocks without running, and its engine's queue waits for blocks."""
        return any(core.parked and core.engine.wait_reason == "kv_cache" for core in self.cores)

    def is_orphan(self, died_at: int) -> bool:
        """Its core has died, and its API side says nothing: an offline `LLM` just hangs."""
        for child in self.children.values():
            if child.api_end is not None or child.handoff is None:
                continue
            if child.core is not None:
                if child.core.end is not None and child.core.end.error_type:
                    return True
            # One that no scheduler has reported was still in the dead core's input queue.
            elif not self.remote_cores and child.handoff.time <= died_at:
                return True
        return False

    def was_ended_by(self, stop: int, now: int) -> bool:
        """Another engine may be built in the process later, so a stop explains only its time."""
        api_ends = [child.api_end.time for child in self.children.values() if child.api_end]
        end = max(api_ends, default=self.call_end.time if self.call_end else now)
        began_in_time = self.in_call or self.first is None or self.first.time <= stop
        return began_in_time and -SECOND <= end - stop <= 30 * SECOND

    def grace(self) -> int | None:
        """How long to wait for more records; None while it is still running."""
        if self.open_api_sides or (self.call_end is None and self.in_call):
            return None
        cores_open = self.ended_cores < len(self.children)
        if self.call is None and self.first is None:
            return None if cores_open else 0 if self.only_cores else FRONTEND_GRACE
        if cores_open:
            elsewhere = self.remote_cores and not self.usages
            return SHORT_GRACE if elsewhere or self.may_be_shutdown else CORE_GRACE
        if self.call is None and self.first and not self.only_cores:
            if len(self.children) < (self.first.choices or 1):
                return SHORT_GRACE
        for engine, _ in self.usages:
            # What its blocks cost others is known only once the connector has freed them.
            if engine.kept and any(core.parked for core in self.cores):
                return CORE_GRACE
            # In lock step, the other ranks' records of its last steps are still to come.
            if len(engine.history.ranks) > 1:
                return SHORT_GRACE
        # It blocked the event loop, and what that cost the others is not all counted yet.
        if self.call and self.source and self.source.loop.blocking_by(self.call.request_key):
            return SHORT_GRACE
        return SHORT_GRACE if self.may_be_shutdown or self.runs_in_background else 0

    def close(self) -> None:
        """Nothing more will be asked of its usages."""
        for _, usage in self.usages:
            usage.close()
