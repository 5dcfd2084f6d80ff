"""The requests that one Scheduler has open, and the notes on their arrival, preemption and end."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sized
from time import monotonic_ns
from typing import Any

from vllm_tracing.probe import context
from vllm_tracing.probe.extractors import config, waiting
from vllm_tracing.probe.extractors import scheduler as extract
from vllm_tracing.probe.extractors.fields import UNREADABLE, read
from vllm_tracing.probe.hooks.core_request import OpenRequest
from vllm_tracing.probe.hooks.lanes import Lanes
from vllm_tracing.probe.hooks.obstacles import Obstacles
from vllm_tracing.probe.hooks.owned import Owned
from vllm_tracing.probe.hooks.stand_in import handoff_for
from vllm_tracing.schema.endings import Ending
from vllm_tracing.schema.records import (
    CACHE_RESET,
    JOIN_HEADER,
    JOIN_KEY_LENGTH,
    LOAD_FAILED,
    MAX_ID_LENGTH,
    NO_ROOM,
    ORIGIN,
    CoreEnd,
    Handoff,
    Kept,
    Moment,
    Preempted,
    Queued,
    Turn,
)
from vllm_tracing.transport.sender import sender
from vllm_tracing.transport.trackers import MAX_SNAPSHOT_ROWS

_numbers = itertools.count(1)
_note = sender.note
_read_new_request, _read_standing = extract.NEW_REQUEST.of, extract.STANDING.of
Requests = dict[str, OpenRequest]


class OpenRequests(Owned):
    """The limit on sequences bounds each table but `open`, `waiting` and `kept`."""

    def __init__(self, scheduler: Any, pipeline_stages: int) -> None:
        self.open: Requests = {}
        self.waiting: Requests = {}
        self.running: Requests = {}
        self.prefilling: Requests = {}
        self.without_token: Requests = {}
        self.sessions: Requests = {}  # Streaming-input sessions that have been admitted.
        self.kept: dict[str, int] = {}  # The serials of ended requests whose blocks are not free.
        self.inside: Moment | None = None  # The step being planned or updated.
        self._last_plan: Moment | None = None  # It is `inside` for as long as that is planned.
        self.obstacles = Obstacles(scheduler, self.waiting)
        self._lanes = Lanes(pipeline_stages)
        self._engine, self._step = next(_numbers), 0
        # The steps of requests with a lower serial could not be followed.
        self._followed_from = 0
        self._preempted = self._has_news = self._saw_join_key = False
        self._policy = context.Policy()
        # Under `external_launcher` every rank runs the same scheduler, and one of them reports.
        self.is_silent = config.repeats_another_rank(read(scheduler, "Scheduler", "vllm_config"))
        super().__init__(scheduler)

    def queue(self, request: Any) -> None:
        if self.is_silent:
            return
        request_id, headers, prompt_tokens, max_tokens, priority, is_session, grammar = (
            _read_new_request(request)
        )
        if headers is UNREADABLE:
            headers, self._saw_join_key = None, True  # The API side will report it.
        join_key = headers.get(JOIN_HEADER) if headers else None
        if join_key is not None:
            # Take our header out, as vLLM would echo it on every output.
            request.trace_headers = (
                {name: value for name, value in headers.items() if name != JOIN_HEADER}
                if len(headers) > 1
                else None
            )
            self._saw_join_key = True
        if request_id is None or request_id in self.open:
            return
        tenant = stand_in = None
        if type(join_key) is not str or len(join_key) < JOIN_KEY_LENGTH:
            if sender.paused:
                return
            join_key, stand_in = self._without_join_key(request, headers)
        elif len(join_key) > JOIN_KEY_LENGTH:
            tenant = join_key[JOIN_KEY_LENGTH : JOIN_KEY_LENGTH + MAX_ID_LENGTH]
            join_key = join_key[:JOIN_KEY_LENGTH]
        is_named_here = join_key[ORIGIN] == sender.origin and not stand_in
        lora = waiting.lora_of(request) if self.obstacles.limits.loras else None
        now, serial = monotonic_ns(), next(_numbers)
        start = Queued(
            engine=self._engine,
            serial=serial,
            join_key=join_key,
            step=self._step,
            time=now,
            prompt_tokens=prompt_tokens,
            max_tokens=max_tokens,
            engine_request_id=None if is_named_here else request_id[:MAX_ID_LENGTH],
            priority=priority,
            tenant=tenant,
            has_lora=lora is not None,
            stand_in=stand_in,
        )
        tracked = OpenRequest(start, serial, lora, is_session)
        self.open[request_id] = self.waiting[request_id] = tracked
        _note(start)
        if grammar is not None:
            self.obstacles.set(request_id, waiting.own_reason(self._owner(), request, ()), now)

    def _without_join_key(
        self, request: Any, headers: Mapping[str, Any] | None
    ) -> tuple[str, Handoff | None]:
        if self._saw_join_key or sender.was_just_paused() or extract.is_stub(request):
            return context.untraced_join_key(), None  # Its API side chose not to trace it.
        caller = self._policy.caller_in(headers or {})
        self._policy.origin = sender.origin
        join_key, parent = self._policy.new_join_key(caller), caller.parent if caller else None
        return join_key, handoff_for(self._owner(), request, join_key, parent, monotonic_ns())

    def preempt(self, request: Any, *, still_counted: bool = True) -> None:
        """`still_counted` is false once vLLM has reset the request's count of computed tokens."""
        request_id, _, output_tokens, _ = _read_standing(request)
        tracked = self.running.get(request_id)
        if tracked is None:
            return
        computed = tracked.computed
        if still_counted:
            computed, _ = extract.PROGRESS.of(request)
        elif computed is None:
            computed = extract.computed_before_preemption(request)
        self._preempted = True
        tracked.preemptions += 1
        self._stop_running(request_id, tracked)
        self.waiting[request_id] = tracked
        if tracked.is_session:
            output_tokens = None
        reason = NO_ROOM
        if self.inside is None:
            reason = CACHE_RESET
        elif self.inside is not self._last_plan and extract.has_failed_load(request):
            reason = LOAD_FAILED
        _note(Preempted(tracked.serial, self._now(), computed, output_tokens, reason))

    def _stop_running(self, request_id: str, tracked: OpenRequest) -> None:
        if self.running.pop(request_id, None) is None:
            return
        if tracked.lane is None:
            self.prefilling.pop(request_id, None)
        else:
            self._lanes.members[tracked.lane].discard(request_id)
            tracked.lane = None
        if tracked.lora:
            self.obstacles.running_loras -= Counter([tracked.lora])

    def _follow_sessions(self, scheduler: Any) -> None:
        """A session goes idle, or takes its next chunk, with no method of its own in between."""
        requests, _ = extract.QUEUES.of(scheduler)
        for request_id, tracked in self.sessions.items():
            request = requests.get(request_id) if requests else None
            status = extract.status_name(request)
            idle = status == extract.SESSION_IDLE
            if status is None:
                self._lose_track()
            if request_id in self.waiting or status is None or (idle and tracked.idle):
                continue
            if idle or status == extract.WAITING:
                self._stop_running(request_id, tracked)
                tracked.idle = idle
                if not idle:
                    self.waiting[request_id] = tracked
                prompt_tokens = extract.prompt_tokens(request)
                _note(Turn(tracked.serial, self._now()[1], idle, prompt_tokens))

    def _lose_track(self) -> None:
        """A step went unseen, so the phases and counts of all open requests would be guesses."""
        self._followed_from = next(_numbers)

    def _follow_kept(self, requests: Mapping[str, Any]) -> None:
        """The blocks bound how many are kept, and no Python code runs for those that stay."""
        for request_id in list(itertools.filterfalse(requests.__contains__, self.kept)):
            _note(Kept(self._engine, self.kept.pop(request_id), monotonic_ns(), 0))

    def end_all(self, failure: str | None) -> None:
        requests, _ = extract.QUEUES.of(self._owner())
        self.inside = None
        ending = Ending.ERROR if failure else Ending.SHUTDOWN
        for request_id in list(self.open):
            (tokens,) = extract.OUTPUT.of(requests.get(request_id) if requests else None)
            self._end(request_id, ending, tokens, None, failure)

    def _end(
        self,
        request_id: str,
        ending: Ending | None,
        output_tokens: int | None,
        drafts: tuple[int, int] | None,
        error_type: str | None = None,
    ) -> None:
        """The one way out, for every kind of end. Ending twice is harmless."""
        tracked = self.open.pop(request_id, None)
        if tracked is None:
            return
        if self.waiting.pop(request_id, None) is None:
            self._stop_running(request_id, tracked)
        else:
            self.obstacles.own.pop(request_id, None)
        self._has_news = True
        followed = tracked.serial > self._followed_from
        if self.without_token.pop(request_id, None) and output_tokens != 0:
            # It finishes in the step of its first token.
            tracked.first_token = self.inside if output_tokens else None
            followed = followed and bool(output_tokens)
        if output_tokens and tracked.first_token is None:
            followed = False
        if tracked.is_session:
            self.sessions.pop(request_id, None)
            output_tokens = None  # vLLM counts only the last chunk's.
        end = CoreEnd(
            start=tracked.start,
            at=(self.inside[0] if self.inside else self._step, monotonic_ns()),
            ending=ending,
            scheduled=tracked.scheduled,
            first_token=tracked.first_token,
            output_tokens=output_tokens,
            preemptions=tracked.preemptions if followed else None,
            cache_hits=tracked.cache_hits,
            drafts=drafts,
            error_type=error_type,
        )
        _note(end)

    def _now(self) -> Moment:
        return self.inside or (self._step, monotonic_ns())

    def queues(self) -> list[tuple[int, int, int]]:
        return [(self._engine, len(self.running), len(self.waiting))]

    def entries(self) -> int:
        tables: list[Sized] = [self.open, self.waiting, self.running, self.prefilling]
        tables += self.without_token, self.sessions, *self._lanes.members
        tables += self.obstacles.own, self.obstacles.running_loras, self.kept
        return sum(map(len, tables))

    def rows(self) -> Iterator[tuple[str, int | None]]:
        requests = read(self._owner(), "Scheduler", "requests", Mapping) or {}
        # Keys only: making tuples can start a collection, in which the engine's thread runs.
        for request_id in list(itertools.islice(self.open, MAX_SNAPSHOT_ROWS)):
            if (tracked := self.open.get(request_id)) is not None:
                yield tracked.start.join_key, extract.OUTPUT.of(requests.get(request_id))[0]
