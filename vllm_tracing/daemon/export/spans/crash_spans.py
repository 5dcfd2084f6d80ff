"""What was known of an engine when it died: as its own span, and as marks on its requests."""

import signal
import weakref
from collections.abc import Sequence

from msgspec.structs import replace

from vllm_tracing.daemon.export.otlp.model import Event, Link, Span
from vllm_tracing.daemon.export.spans.batch_attributes import (
    batch_links,
    batch_of,
    batch_words,
)
from vllm_tracing.daemon.export.spans.step_spans import step_event
from vllm_tracing.daemon.export.spans.values import new_id, span_of
from vllm_tracing.daemon.journeys.batches import batches_of, running_requests, unfinished_plans
from vllm_tracing.daemon.journeys.engine import EngineLog, StepSummary
from vllm_tracing.daemon.journeys.journey import DIED, SECOND, EngineRequest
from vllm_tracing.daemon.journeys.summary import Summary
from vllm_tracing.schema import names
from vllm_tracing.schema.attributes import to_attributes
from vllm_tracing.schema.endings import Ending
from vllm_tracing.schema.engine import Crash, CrashMark
from vllm_tracing.schema.formatting import count
from vllm_tracing.schema.records import CORE_SPAN_ID, Failure

# A request with several engine requests takes the first of these that one of them has.
_JOINED, _IN_STEP, _RUNNING, _UNKNOWN, _WAITING, _OTHER_ENGINE = _ROLES = (
    "joined",
    "in_step",
    "running",
    "unknown",
    "waiting",
    "other_engine",
)
_FAILURES = (Ending.ENGINE_ERROR, Ending.ERROR)


class ObservedCrash:
    """Make it before the join closes the engine's requests."""

    def __init__(
        self,
        engine: EngineLog,
        pid: int,
        failure: Failure | None,
        now: int,
        steps_before: Sequence[StepSummary],
    ) -> None:
        self.pid, self.failure, self.time = pid, failure, failure.time if failure else now
        self.model = engine.about.model if engine.about else None
        self.exit_code: int | None = None
        self.out_of_memory = False
        self._engine, self._rank, self._steps_before = (
            weakref.ref(engine),
            engine.rank,
            steps_before,
        )
        self._is_only_engine = len(engine.peers) == 1
        self._link = Link(new_id(16), new_id())
        plans = unfinished_plans(engine)
        # A step counts as done when its output comes back, and reading that can fail too.
        if failure and " update_from_output" in failure.stack and engine.last_step:
            plans = [engine.last_step.plan]
        self._batches = batches = batches_of(engine, plans)
        self._batch = batch_of(batches)
        self._roles = {
            request.queued.join_key: role
            for role, requests in (
                (_RUNNING, running_requests(engine).values()),
                (_IN_STEP, batches.members),
                (_JOINED, batches.joined),
            )
            for request in requests
        }

    def text(self) -> str:
        batches = self._batches
        if batches.plans:
            place = f"in {batch_words(batches)}"
        elif batches.running:
            place = f"between two steps, with {count(batches.running, 'request')} running"
        else:
            place = "while idle" if self.failure else "idle"
        if batches.waiting:
            place += f"; {batches.waiting:,} more only waited"
        name = f"Engine {self._rank or 0}"
        if self.failure is not None:
            frame = self.failure.stack.rpartition("\n")[2]
            return f"{name} crashed {place}. It raised {self.failure.error_type} at {frame}."
        how = "ended without a word"
        if self.exit_code:
            code = self.exit_code
            how = f"was killed by {_signal_name(-code)}" if code < 0 else f"exited with code {code}"
        memory = " The kernel has just killed a process here for lack of memory."
        text = f"{name} died: process {self.pid} {how}. At its last report it was {place}."
        return text + memory * self.out_of_memory

    def span(self, wall: int) -> Span:
        failure, code = self.failure, self.exit_code
        # Steps from before the engine last stood idle say nothing of the crash.
        began = min([self.time, *(plan.time for plan in self._batches.plans)])
        steps = [step for step in self._steps_before if step.end > began - 10 * SECOND]
        events = [
            Event(
                names.STEP_EVENT, min(step.end, self.time) + wall, to_attributes(step_event(step))
            )
            for step in steps
        ]
        crash = Crash(
            trace_id=self._link.trace_id,
            span_id=self._link.span_id,
            parent_id="",
            start_ns=min([began, *(step.start for step in steps)]) + wall,
            end_ns=self.time + wall,
            engine=self._rank,
            error_type=failure.error_type if failure else DIED,
            pid=self.pid,
            batch=self._batch,
            id=self._link.span_id,
            kind="exception" if failure else "killed",
            text=self.text(),
            stack=failure.stack if failure else None,
            signal=_signal_name(-code) if code and code < 0 and not failure else None,
            out_of_memory=self.out_of_memory,
        )
        return span_of(crash, events=events, links=batch_links(self._batches), failed=True)

    def closeness(self, summary: Summary) -> int:
        """0 if this crash did not end that request, and the higher the more it was involved."""
        roles = self._roles_in(summary).values()
        return max((len(_ROLES) - _ROLES.index(role) for role in roles), default=0)

    def mark(self, summary: Summary, spans: list[Span], *, link: bool) -> list[Span]:
        roles = self._roles_in(summary)
        marked = []
        for span in spans:
            role = roles.get(span.span_id)
            if span.name == names.REQUEST_SPAN:
                role = min(roles.values(), key=_ROLES.index)
            if role is not None:
                mark = CrashMark(
                    id=self._link.span_id,
                    role=_IN_STEP if role == _JOINED else role,
                    just_joined={_JOINED: True, _IN_STEP: False}.get(role),
                )
                links = [*span.links, self._link] if link else span.links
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


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
