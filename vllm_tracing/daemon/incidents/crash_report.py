"""What was known of an engine when it died: as its own span, and as marks on its requests."""

import signal
import weakref

from msgspec.structs import replace

from vllm_tracing.daemon.engine_traces import wall_offset
from vllm_tracing.daemon.export.otlp.model import Link, Span
from vllm_tracing.daemon.export.spans.values import new_trace, span_of
from vllm_tracing.daemon.incidents.unfinished import Unfinished, batch_words, plans_of
from vllm_tracing.daemon.journeys.engine import EngineLog
from vllm_tracing.daemon.journeys.journey import DIED, SECOND, EngineRequest
from vllm_tracing.daemon.journeys.summary import Summary
from vllm_tracing.daemon.steps import step_event
from vllm_tracing.schema import names
from vllm_tracing.schema.attributes import to_attributes
from vllm_tracing.schema.endings import Ending
from vllm_tracing.schema.engine import Crash, CrashMark
from vllm_tracing.schema.records import CORE_SPAN_ID, Failure

# A request with several engine requests takes the first of these that one of them has.
_ROLES = ("joined", "in_step", "running", "unknown", "waiting", "other_engine")
_JOINED, _IN_STEP, _RUNNING, _UNKNOWN, _WAITING, _OTHER_ENGINE = _ROLES
_FAILURES = (Ending.ENGINE_ERROR, Ending.ERROR)
_SIGNALS = {each.value: each.name for each in signal.Signals}


class CrashReport:
    """Make it before the join closes the engine's requests. With no `failure`, it was killed."""

    def __init__(self, engine: EngineLog, pid: int, failure: Failure | None, now: int) -> None:
        self.pid, self.failure, self.time = pid, failure, failure.time if failure else now
        self._engine, self._is_only_engine = weakref.ref(engine), len(engine.peers) == 1
        plans = plans_of(engine)
        # A step counts as done when its output comes back, and reading that can fail too.
        if failure and " update_from_output" in failure.stack and engine.last_step:
            plans = [engine.last_step.plan]
        steps = Unfinished(engine, plans)
        self._batch, self._links = steps.batch, steps.links
        groups = {_RUNNING: steps.running.values(), _IN_STEP: steps.members, _JOINED: steps.joined}
        self._roles = {one.queued.join_key: role for role in groups for one in groups[role]}
        # Steps from before the engine last stood idle say nothing of the crash.
        began, wall = min([self.time, *(plan.time for plan in plans)]), wall_offset()
        before = [step for step in engine.recent_steps if step.end > began - 10 * SECOND]
        self._events = [step_event(step, min(step.end, self.time) + wall) for step in before]
        times = min([began, *(step.start for step in before)]) + wall, self.time + wall
        self.facts = crash = Crash(*new_trace(), *times, engine.rank, DIED, pid, steps.batch)
        crash.id, crash.kind = crash.span_id, "exception" if failure else "killed"
        if failure is not None:
            crash.error_type, crash.stack = failure.error_type, failure.stack

    def complete(self, exit_code: int | None) -> Span:
        """`exit_code` is negative for a signal, and None if the process's parent did not tell."""
        crash, batch, name = self.facts, self._batch, f"Engine {self.facts.engine or 0}"
        if batch.steps or batch.running:
            place = ("" if batch.steps else "between two steps, ") + batch_words(batch)
        else:
            place = "while idle" if self.failure else "idle"
        if batch.waiting:
            place += f"; {batch.waiting:,} more only waited"
        if self.failure is not None:
            frame = self.failure.stack.rpartition("\n")[2]
            crash.text = f"{name} crashed {place}. It raised {crash.error_type} at {frame}."
        else:
            how = f"exited with code {exit_code}" if exit_code else "ended without a word"
            if exit_code and exit_code < 0:
                crash.signal = _SIGNALS.get(-exit_code, f"signal {-exit_code}")
                how = f"was killed by {crash.signal}"
            crash.text = (
                f"{name} died: process {self.pid} {how}. At its last report it was {place}."
            )
            if crash.out_of_memory:
                crash.text += " The kernel has just killed a process here for lack of memory."
        return span_of(crash, events=self._events, links=self._links, failed=True)

    def closeness(self, summary: Summary) -> int:
        """0 if this crash did not end that request, and the higher the more it was involved."""
        roles = self._roles_in(summary).values()
        return max((len(_ROLES) - _ROLES.index(role) for role in roles), default=0)

    def mark(self, summary: Summary, spans: list[Span], *, link: bool) -> list[Span]:
        roles, to_crash = self._roles_in(summary), Link(self.facts.trace_id, self.facts.span_id)
        marked = []
        for span in spans:
            role = roles.get(span.span_id)
            if span.name == names.REQUEST_SPAN:
                role = min(roles.values(), key=_ROLES.index, default=None)
            if role is not None:
                mark = CrashMark(
                    id=self.facts.id,
                    role=_IN_STEP if role == _JOINED else role,
                    just_joined={_JOINED: True, _IN_STEP: False}.get(role),
                )
                links = [*span.links, to_crash] if link else span.links
                span = replace(span, attributes=span.attributes | to_attributes(mark), links=links)
            marked.append(span)
        return marked

    def _roles_in(self, summary: Summary) -> dict[str, str]:
        """By the id of each `llm_core` span."""
        return {
            core.child.join_key[CORE_SPAN_ID]: self._role_of(core.child)
            for core in summary.cores
            if core.result.ending in _FAILURES and self._was_open(core.child)
        }

    def _was_open(self, child: EngineRequest) -> bool:
        ends = [child.api_end.time] if child.api_end else []
        ends += [child.core.end.at[1]] if child.core and child.core.end else []
        # A killed core's end is seen a moment after its API server may have seen it.
        ended = max(ends, default=self.time)
        return child.start.time - SECOND <= self.time <= ended + SECOND

    def _role_of(self, child: EngineRequest) -> str:
        if child.core is not None:
            if child.core.engine is not self._engine():
                return _OTHER_ENGINE
            return self._roles.get(child.join_key, _WAITING)
        # A core that fails sends all that it knows. One that is killed takes its last notes along.
        is_certain = self.failure is not None or child.start.time > self.time
        return _WAITING if is_certain and self._is_only_engine else _UNKNOWN
