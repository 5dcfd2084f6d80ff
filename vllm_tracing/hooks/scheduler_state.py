"""The requests that one Scheduler has open, and the notes on its steps.

A step costs two small records. Only requests that change phase are looked at.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from time import monotonic_ns
from typing import Any

from vllm_tracing import context, guard, settings
from vllm_tracing.extractors import config, waiting
from vllm_tracing.extractors import scheduler as extract
from vllm_tracing.extractors.fields import UNREADABLE, read
from vllm_tracing.hooks import builtin_endpoint
from vllm_tracing.hooks.core_request import OpenRequest
from vllm_tracing.hooks.obstacles import Obstacles
from vllm_tracing.hooks.owned import Owned
from vllm_tracing.records import (
    DECISION,
    JOIN_HEADER,
    JOIN_KEY_LENGTH,
    MAX_ID_LENGTH,
    REFUSED_BY_CALLER,
    Chunk,
    CoreEnd,
    EngineInfo,
    FirstTokens,
    Moment,
    Plan,
    Preempted,
    Queued,
    StepDone,
    Turn,
)
from vllm_tracing.transport.sender import sender

_numbers = itertools.count(1)
_note = sender.note
_MAX_STEPS_IN_FLIGHT = 64
_KV_USAGE_EVERY = 16  # Steps; often enough for `status`.
Requests = dict[str, OpenRequest]


class SchedulerState(Owned):
    def __init__(self, scheduler: Any) -> None:
        self.open: Requests = {}
        self.waiting: Requests = {}
        self.prefilling: Requests = {}
        self.without_token: Requests = {}
        self.sessions: Requests = {}
        self.inside: Moment | None = None  # The step being planned or updated.
        self._engine, self._step = next(_numbers), 0
        self._steps_in_flight: dict[int, int] = {}
        self._running_before: int | None = None
        self._last_idle_plan: Any = None
        self._preempted = self._has_news = self._saw_join_key = False
        self._traces_steps = settings.STEP_SAMPLE_RATE.get() > 0
        self._obstacles = Obstacles(scheduler, self.waiting)
        vllm_config = read(scheduler, "Scheduler", "vllm_config")
        rank, model = config.data_parallel_rank(vllm_config), config.served_model(vllm_config)
        self.introduction = EngineInfo(self._engine, rank, model)
        self._policy = context.Policy()
        builtin_endpoint.adopt(config.builtin_endpoint(vllm_config))
        sender.start(self)
        super().__init__(scheduler)

    def queue(self, scheduler: Any, request: Any) -> None:
        request_id, headers, prompt_tokens, max_tokens, is_session, grammar = (
            extract.NEW_REQUEST.of(request)
        )
        if headers is UNREADABLE:
            headers, self._saw_join_key = None, True  # The API side will tell of it.
        join_key = headers.get(JOIN_HEADER) if headers else None
        if join_key is not None:
            # vLLM would echo it on every output.
            request.trace_headers = (
                {name: value for name, value in headers.items() if name != JOIN_HEADER}
                if len(headers) > 1
                else None
            )
            self._saw_join_key = True
        if request_id is None or request_id in self.open:
            return
        if type(join_key) is not str or len(join_key) != JOIN_KEY_LENGTH:
            join_key = self._core_only_join_key(request, headers)
        name = None if join_key.startswith(sender.origin) else request_id[:MAX_ID_LENGTH]
        now = monotonic_ns()
        start = Queued(
            self._engine, next(_numbers), join_key, self._step, now, prompt_tokens, max_tokens, name
        )
        self.open[request_id] = self.waiting[request_id] = tracked = OpenRequest(start)
        _note(start)
        if self._obstacles.limits.loras:
            tracked.lora = waiting.lora_of(request)
        if is_session:
            self.sessions[request_id] = tracked
        if grammar is not None:
            self._obstacles.set(request_id, waiting.own_reason(scheduler, request, ()), now)

    def _core_only_join_key(self, request: Any, headers: Mapping[str, Any] | None) -> str:
        join_key = self._policy.core_only_join_key(self._policy.caller_in(headers or {}))
        if self._saw_join_key or extract.is_stub(request):
            # Its API side chose not to trace it. We follow it still, as it can stall others.
            return join_key[:DECISION] + REFUSED_BY_CALLER + join_key[DECISION + 1 :]
        guard.warn_once(
            "lone core",
            "Requests reach this core through no traced Python API server (the Rust frontend?), "
            "so they get llm_core spans but no llm_request.",
        )
        return join_key

    def begin_plan(self, scheduler: Any) -> None:
        if self.sessions:
            self._follow_sessions(scheduler)
        _, running = extract.QUEUES.of(scheduler)
        self._running_before = None if running is None else len(running)
        self._preempted = False
        self._step += 1
        self.inside = (self._step, monotonic_ns())

    def end_plan(self, scheduler: Any, output: Any) -> None:
        step, now = self.inside or self._now()
        batch, tokens = extract.BATCH.of(output)
        requests, running = extract.QUEUES.of(scheduler)
        if batch is None or requests is None:
            self._lose_track()
            return
        count = None if running is None else len(running)
        if count is None or count != self._running_before or self._preempted:
            self._follow_queues(requests, batch, count)
        chunks = self._chunks(requests, batch) if self.prefilling else ()
        reason = None
        if self.waiting:
            reason = "kv_cache"  # vLLM admits nobody in a step in which it preempts.
            if not self._preempted:
                reason = self._obstacles.shared(scheduler, requests, count, tokens)
            self._obstacles.review(scheduler, requests, reason, now)
        left_out: Any = ()
        if batch:
            if len(self._steps_in_flight) > _MAX_STEPS_IN_FLIGHT:
                self._steps_in_flight.clear()
                self._lose_track()
            self._steps_in_flight[id(output)] = step
            if count is None or count > len(batch):
                absent = self.open.keys() - batch.keys()
                left_out = [self.open[r].start.serial for r in absent if r not in self.waiting]
        elif self._last_idle_plan == (reason, count, len(self.waiting)):
            return  # The scheduler spins while a grammar compiles or remote KV loads.
        self._last_idle_plan = None if batch else (reason, count, len(self.waiting))
        usage, queued = None, len(self.waiting)
        if self._traces_steps or chunks or not batch or step % _KV_USAGE_EVERY == 0:
            usage = extract.kv_usage(scheduler)
        _note(
            Plan(
                self._engine,
                step,
                now,
                tokens,
                len(batch),
                count,
                queued,
                usage,
                reason,
                chunks,
                left_out,
            )
        )

    def _lose_track(self) -> None:
        """A step went unseen, so these requests' phases and counts would be guesses."""
        for tracked in self.open.values():
            tracked.lost = True

    def _follow_queues(self, requests: Any, batch: Any, running: int | None) -> None:
        if not self._preempted and (running is None or running < (self._running_before or 0)):
            # Releases before 0.13 preempt inline, with no method to hook.
            for request_id in self.open.keys() - batch.keys() - self.waiting.keys():
                if extract.status_name(request := requests.get(request_id)) == "PREEMPTED":
                    self.preempt(request, still_counted=False)
        for request_id in self.waiting.keys() & batch.keys():
            if self._obstacles.own:
                self._obstacles.set(request_id, None, self._now()[1])
            self.prefilling[request_id] = tracked = self.waiting.pop(request_id)
            if tracked.lora:
                self._obstacles.running_loras[tracked.lora] += 1
            if tracked.scheduled is None:
                tracked.scheduled = self.inside
                connector = self._obstacles.limits.has_connector
                tracked.cache_hits = extract.cache_hits(requests.get(request_id), connector)

    def _chunks(self, requests: Any, batch: Any) -> list[Chunk]:
        chunks = []
        for request_id in self.prefilling.keys() & batch.keys():
            tracked = self.prefilling[request_id]
            computed, known = extract.PROGRESS.of(requests.get(request_id))
            if computed is not None and known is not None:
                # vLLM has already counted this step's tokens, drafts included.
                first = computed - int(batch[request_id])
                chunks.append((tracked.start.serial, first, min(computed, known) - first, known))
                if computed < known:
                    tracked.computed = computed
                    continue
            del self.prefilling[request_id]
            tracked.computed = None
            if tracked.first_token is None:
                self.without_token[request_id] = tracked
        return chunks

    def note_pause(self, scheduler: Any) -> None:
        """A paused scheduler may plan no step at all, so say it here."""
        reason = "paused" if waiting.is_paused(scheduler) else None
        running, self._last_idle_plan = len(self.open) - len(self.waiting), None
        step, now = self._now()
        _note(Plan(self._engine, step, now, 0, 0, running, len(self.waiting), None, reason, (), ()))

    def preempt(self, request: Any, *, still_counted: bool) -> None:
        request_id, _, output_tokens, _ = extract.STANDING.of(request)
        tracked = self.open.get(request_id)
        if tracked is None or request_id in self.waiting:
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
        if request_id in self.sessions:
            output_tokens = None
        _note(Preempted(tracked.start.serial, self._now(), computed, output_tokens))

    def _stop_running(self, request_id: str, tracked: OpenRequest) -> None:
        self.prefilling.pop(request_id, None)
        if tracked.lora and not tracked.idle and request_id not in self.waiting:
            self._obstacles.running_loras -= Counter([tracked.lora])

    def begin_update(self, output: Any) -> None:
        # With async scheduling a later step has been planned since, so go by the object.
        step = self._steps_in_flight.pop(id(output), None)
        self.inside = (step or self._step, monotonic_ns())
        if step is not None:
            _note(StepDone(self._engine, step, self.inside[1]))
        elif extract.BATCH.of(output)[0] != {}:
            self._lose_track()

    def end_update(self, scheduler: Any) -> None:
        requests, _ = extract.QUEUES.of(scheduler)
        if requests is None:
            return
        if self.without_token:
            self._note_first_tokens(requests)
        if self.sessions:
            self._follow_sessions(scheduler)
        if len(self.open) > len(requests):  # They left by a way that has no hook.
            for request_id in self.open.keys() - requests.keys():
                self._end(request_id, None, None, None)
        # Before the outputs leave: the core may be killed right after the last response.
        if self._has_news:
            self._has_news = False
            sender.send()

    def _note_first_tokens(self, requests: Any) -> None:
        counts = []
        for request_id, tracked in list(self.without_token.items()):
            count = extract.output_tokens(requests.get(request_id))
            if count != 0:
                del self.without_token[request_id]
                tracked.lost = tracked.lost or count is None
            if count:
                tracked.first_token = self.inside
                counts.append((tracked.start.serial, count))
        if counts:
            self._has_news = True
            _note(FirstTokens(self._now(), counts))

    def _follow_sessions(self, scheduler: Any) -> None:
        """A session goes idle, or takes its next chunk, with no method of its own in between."""
        requests, _ = extract.QUEUES.of(scheduler)
        for request_id, tracked in self.sessions.items():
            request = requests.get(request_id) if requests else None
            status = extract.status_name(request)
            idle = status == "WAITING_FOR_STREAMING_REQ"
            tracked.lost = tracked.lost or status is None
            if request_id in self.waiting or status is None or (idle and tracked.idle):
                continue
            if idle or status == "WAITING":
                self._stop_running(request_id, tracked)
                tracked.idle = idle
                if not idle:
                    self.waiting[request_id] = tracked
                prompt_tokens = extract.prompt_tokens(request)
                _note(Turn(tracked.start.serial, self._now()[1], idle, prompt_tokens))

    def finish(self, request: Any) -> None:
        request_id, status, output_tokens, counts = extract.STANDING.of(request)
        drafts = None if counts is None else extract.drafts(counts)
        self._end(request_id, extract.finish_status(status), output_tokens, drafts)
        if self.inside is None:
            sender.send()

    def end_all(self, scheduler: Any, failure: str | None) -> None:
        requests, _ = extract.QUEUES.of(scheduler)
        self.inside = None
        for request_id in list(self.open):
            tokens = extract.output_tokens(requests.get(request_id) if requests else None)
            self._end(request_id, "error" if failure else "shutdown", tokens, None, failure)
        sender.send()

    def _end(
        self,
        request_id: str,
        status: str | None,
        output_tokens: int | None,
        drafts: tuple[int, int] | None,
        error_type: str | None = None,
    ) -> None:
        """The one way out, for every kind of end. Ending twice is harmless."""
        tracked = self.open.pop(request_id, None)
        if tracked is None:
            return
        self._stop_running(request_id, tracked)
        self.waiting.pop(request_id, None)
        self._obstacles.own.pop(request_id, None)
        self._has_news = True
        if self.without_token.pop(request_id, None) and output_tokens != 0:
            # It finishes in the step of its first token.
            tracked.first_token = self.inside if output_tokens else None
            tracked.lost = tracked.lost or not output_tokens
        lost = tracked.lost or (output_tokens and tracked.first_token is None)
        if self.sessions.pop(request_id, None):
            output_tokens = None  # vLLM counts only the last chunk's.
        at = (self.inside[0] if self.inside else self._step, monotonic_ns())
        _note(
            CoreEnd(
                tracked.start,
                at,
                status,
                tracked.scheduled,
                tracked.first_token,
                output_tokens,
                None if lost else tracked.preemptions,
                tracked.cache_hits,
                drafts,
                error_type,
            )
        )

    def _now(self) -> Moment:
        return self.inside or (self._step, monotonic_ns())

    def entries(self) -> int:
        tables = self.open, self.waiting, self.prefilling, self.without_token, self.sessions
        return sum(map(len, tables)) + len(self._obstacles.own) + len(self._obstacles.running_loras)

    def rows(self) -> Iterator[tuple[str, int | None]]:
        requests = read(self._owner(), "Scheduler", "requests", Mapping) or {}
        for request_id, tracked in list(self.open.items()):
            yield tracked.start.join_key, extract.output_tokens(requests.get(request_id))
