"""One `llm_request` while its records come in, and when it is complete."""

from vllm_tracing.daemon.causes.usage import RequestUsage
from vllm_tracing.daemon.journeys.core import CoreRequest
from vllm_tracing.daemon.journeys.engine import EngineLog
from vllm_tracing.daemon.journeys.event_loop import LoopLog
from vllm_tracing.daemon.journeys.source import Source
from vllm_tracing.schema.endings import Ending
from vllm_tracing.schema.records import ApiEnd, CallEnd, CallStart, Handoff, Queued

SECOND = 1_000_000_000
# An abort reaches the core only after the step that it is running.
CORE_GRACE = 5 * SECOND
FRONTEND_GRACE = 5 * SECOND
# For a record that would change the trace: a shutdown, another choice, a background request.
SHORT_GRACE = SECOND

DIED = "process_died"
BACKGROUND_ROUTE = "/v1/responses"
_MAYBE_SHUTDOWN = (Ending.CORE_ABORT, Ending.ENGINE_ERROR)


class EngineRequest:
    """One engine request, seen from either side or both."""

    __slots__ = ("api_end", "core", "handoff", "join_key")

    def __init__(self, join_key: str) -> None:
        self.join_key = join_key
        self.handoff: Handoff | None = None
        self.api_end: ApiEnd | None = None
        self.core: CoreRequest | None = None

    @property
    def start(self) -> Handoff | Queued:
        if self.handoff is not None:
            return self.handoff
        assert self.core is not None
        return self.core.queued

    @property
    def never_ran(self) -> bool:
        """vLLM refused it after the hand-off, and before the scheduler."""
        end = self.api_end
        if self.core is not None or end is None or end.first_output is not None:
            return False
        return (
            end.ending is not None and end.ending.is_refusal
        ) or end.error_type == "engine_paused"


class Journey:
    call: CallStart | None = None
    call_end: CallEnd | None = None
    first: Handoff | None = None
    source: Source | None = None  # The API process that reports it.
    remote_cores = False
    only_cores = False  # Only llm_core is ours to export.
    foreign = False  # Its API side reports to another export process.
    has_stand_in = False  # It has no API side, so its core's records stand in for those.
    lost_records = False
    losses_before = 0  # How often its source had lost records when it began.
    is_cut_short = False  # We ended its API side ourselves, and the real end may still come.
    usages: tuple[tuple[EngineLog, RequestUsage], ...] = ()
    stopped = False  # The server was being stopped on purpose when it ended.
    may_be_shutdown = False
    cores_in_step_since: int | None = None  # Set if every core is still in a step, or died in one.
    open_api_sides = ended_cores = 0

    def __init__(self, key: str) -> None:
        self.key = key
        self.children: dict[str, EngineRequest] = {}

    @property
    def opening(self) -> CallStart | Handoff | None:
        """None if no `llm_request` is ours to export."""
        return None if self.only_cores else self.call or self.first

    @property
    def loop(self) -> LoopLog:
        return self.source.loop if self.source else LoopLog()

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
        api_ends = [child.api_end for child in self.children.values() if child.api_end]
        # A client that hangs up also ends its engine request just after the call.
        return not api_ends or any(
            api_end.time > end.time
            and (
                api_end.ending != Ending.CLIENT_DISCONNECT or api_end.time > end.time + SECOND // 10
            )
            or api_end.start.time > end.time
            for api_end in api_ends
        )

    def child(self, join_key: str) -> EngineRequest:
        if join_key not in self.children:
            self.children[join_key] = EngineRequest(join_key)
        return self.children[join_key]

    def handed_off(self, handoff: Handoff) -> EngineRequest:
        child = self.child(handoff.join_key)
        if child.handoff is None:
            child.handoff = handoff
            self.first = self.first or handoff
            self.open_api_sides += 1
            self._match_sides(child)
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
            self.may_be_shutdown |= end.outcome == Ending.ENGINE_ERROR

    def queued(self, record: Queued, engine: EngineLog) -> None:
        child = self.child(record.join_key)
        if child.core is None:
            child.core = CoreRequest(record, engine, self._usage_on(engine, record))
            self._match_sides(child)

    def _match_sides(self, child: EngineRequest) -> None:
        """Called as each side's first record comes. It acts on the second."""
        if child.core and child.handoff:
            usage = child.core.usage
            usage.request_id, usage.tenant = child.handoff.request_id, child.handoff.tenant
            # The core reads its input only between steps, so it may have waited for one.
            began, until = child.core.busy_on_arrival
            if child.handoff is self.first and until > child.handoff.time:
                child.core.engine.history.arrived_during_steps(
                    max(child.handoff.time, began), until
                )

    def _usage_on(self, engine: EngineLog, first: Queued) -> RequestUsage:
        for known, usage in self.usages:
            if known is engine:
                return usage
        usage = RequestUsage(first.join_key)
        usage.request_id, usage.tenant = first.engine_request_id, first.tenant
        usage.priority, usage.arrival = first.priority or 0, first.time
        self.usages += ((engine, usage),)
        return usage

    @property
    def is_idle(self) -> bool:
        """None of its engine requests has a place in a step, or holds KV blocks."""
        cores = [child.core for child in self.children.values() if child.core]
        return all(core.end is not None or not (core.scheduled or core.parked) for core in cores)

    @property
    def last_core_end(self) -> int:
        """When the last of its engine requests left its scheduler."""
        cores = [child.core for child in self.children.values() if child.core]
        return max([core.end.at[1] for core in cores if core.end], default=0)

    def grace(self) -> int | None:
        """How long to wait for more records; None while it is still running."""
        cores_open = self.ended_cores < len(self.children)
        if self.call is None and self.first is None:
            return None if cores_open else 0 if self.only_cores else FRONTEND_GRACE
        if self.open_api_sides or (self.in_call and self.call_end is None):
            return None
        if cores_open:
            elsewhere = self.remote_cores and not any(
                child.core for child in self.children.values()
            )
            return SHORT_GRACE if elsewhere or self.may_be_shutdown else CORE_GRACE
        choices = 1 if self.only_cores or self.first is None else self.first.choices or 1
        expects_more = len(self.children) < choices and not self.in_call
        # In lock step, the other ranks' records of its last steps are still to come.
        expects_more |= any(len(engine.history.ranks) > 1 for engine, _ in self.usages)
        return SHORT_GRACE if expects_more or self.may_be_shutdown or self.runs_in_background else 0

    def close(self) -> None:
        """Nothing more will be asked of its usages."""
        for _, usage in self.usages:
            usage.close()
