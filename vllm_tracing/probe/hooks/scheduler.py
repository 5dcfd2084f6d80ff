"""The hooks on a Scheduler's steps.

A step costs two small records. Only requests that change phase are looked at, and nothing here
grows with the number that wait.

A subclass's override and the base method are both wrapped. The outer wrapper acts, and the inner
one finds `inside` set and does nothing.
"""

import sys
import weakref
from collections.abc import Collection, Sequence
from operator import index
from time import monotonic_ns
from typing import Any

from vllm_tracing.probe.extractors import config, engine_settings, waiting
from vllm_tracing.probe.extractors import scheduler as extract
from vllm_tracing.probe.extractors.fields import read
from vllm_tracing.probe.hooks import stalls
from vllm_tracing.probe.hooks.open_requests import OpenRequests
from vllm_tracing.probe.hooks.owned import ATTRIBUTE
from vllm_tracing.probe.hooks.patching import patcher
from vllm_tracing.schema import settings
from vllm_tracing.schema.records import (
    CACHE_RESET,
    Chunk,
    EngineGone,
    EngineInfo,
    FirstTokens,
    Interval,
    Kept,
    LoadFailed,
    Plan,
    Prefix,
    StepDone,
)
from vllm_tracing.transport import address
from vllm_tracing.transport.sender import sender

_note = sender.note
_read_batch, _read_queues = extract.BATCH.of, extract.QUEUES.of
_read_progress, _read_standing = extract.PROGRESS.of, extract.STANDING.of
_read_output = extract.OUTPUT.of
_MAX_PENDING_STEPS = 64
_KV_USAGE_EVERY = 16  # Steps; often enough for `status`.
_TOKENS_FOR_A_FINGERPRINT = 256


class SchedulerState(OpenRequests):
    def __init__(self, scheduler: Any) -> None:
        vllm_config = read(scheduler, "Scheduler", "vllm_config")
        in_force = engine_settings.of_scheduler(scheduler)
        super().__init__(scheduler, in_force.get("pipeline_parallel_size", 1))
        self._pending_steps: dict[int, int] = {}  # From the id of a SchedulerOutput to its step.
        self._skipped_a_plan = False  # While tracing was paused.
        self._last_step_before_skip = 0
        self._running_before: int | None = None
        self._last_idle_plan: Any = None
        self._paused = False
        block = extract.hash_block_size(scheduler) or _TOKENS_FOR_A_FINGERPRINT
        self._blocks_for_a_fingerprint = max(_TOKENS_FOR_A_FINGERPRINT // block, 1)
        self._stride = self._blocks_for_a_fingerprint * block
        self._caches_prefixes = bool(in_force.get("enable_prefix_caching"))
        self._traces_steps = False
        settings.follow(self._read_settings)
        if self.is_silent:
            return
        rank, model = config.data_parallel_rank(vllm_config), config.served_model(vllm_config)
        self.introduction = EngineInfo(self._engine, rank, model, in_force)
        self._note_gone = weakref.finalize(self, _note, EngineGone(self._engine))
        self._note_gone.atexit = False
        address.adopt_builtin_endpoint(config.builtin_endpoint(vllm_config))
        sender.start(self)
        stalls.watch_collections()

    def retire(self) -> None:
        self._note_gone.detach()
        super().retire()

    def _read_settings(self) -> None:
        self._traces_steps = settings.STEP_SAMPLE_RATE.get() > 0

    def begin_plan(self, throttled: Any) -> Any:
        """Returns the scheduler, or None if this call is not followed."""
        if self.inside is not None:
            return None
        if not self.open and (sender.paused or self.is_silent) and not self.kept:
            self._skipped_a_plan, self._last_step_before_skip = True, self._step
            return None
        scheduler = self._owner()
        if self.sessions:
            self._follow_sessions(scheduler)
        _, running = _read_queues(scheduler)
        self._running_before = None if running is None else len(running)
        self._preempted = False
        self._step += 1
        self.obstacles.watch_plan(scheduler, throttled)
        self.inside = self._last_plan = (self._step, monotonic_ns())
        return scheduler

    def end_plan(self, scheduler: Any, output: Any) -> None:
        if scheduler is not None:
            try:
                self._note_plan(scheduler, output)
            finally:
                self.inside = None

    def interrupted(self, scheduler: Any, _: Any) -> None:
        if scheduler is not None:
            self.inside = None
            self.obstacles.admission.end()

    def _note_plan(self, scheduler: Any, output: Any) -> None:
        obstacles, queued = self.obstacles, self.waiting
        obstacles.admission.end()
        step, now = self.inside or self._now()
        batch, tokens, encoder_inputs = _read_batch(output)
        requests, running = _read_queues(scheduler)
        if batch is None or requests is None:
            self._lose_track()
            return
        count = None if running is None else len(running)
        if count is None or count != self._running_before or self._preempted:
            self._follow_queues(requests, batch, count)
        reason = "paused" if self._paused else None
        size = len(batch)
        if queued:
            shared = obstacles.shared(scheduler, running=count, batch=size, tokens=tokens)
            # vLLM admits nobody in a step in which it preempts.
            reason = "kv_cache" if self._preempted else reason or shared
            obstacles.review(scheduler, requests, reason, now)
        lane = 0
        chunks: Sequence[Chunk] = ()
        left: Sequence[int] = ()
        joined: Sequence[int] = ()
        if batch:
            if len(self._pending_steps) > _MAX_PENDING_STEPS:
                self._pending_steps.clear()
                self._lose_track()
            self._pending_steps[id(output)] = step
            prefills = self.prefilling.keys() & batch.keys() if self.prefilling else ()
            lanes = self._lanes
            if len(lanes.members) > 1:
                lane = lanes.lane_of(batch, self.running)
            if not len(self.running) == size == len(lanes.members[lane]) + len(prefills):
                left, joined = lanes.follow(lane, batch, prefills, self.running)
            if prefills:
                chunks = self._chunks(requests, batch, prefills, lane)
        elif self._last_idle_plan == (reason, count, len(queued)):
            return  # The scheduler spins while a grammar compiles or remote KV loads.
        self._last_idle_plan = None if batch else (reason, count, len(queued))
        usage = None
        if self._traces_steps or chunks or not batch or step % _KV_USAGE_EVERY == 0:
            usage = extract.kv_usage(scheduler)
        leaves_prefills_out = self.prefilling and batch and not chunks
        plan = Plan(
            self._engine,
            step,
            now,
            tokens,
            size,
            count,
            len(queued),
            usage,
            reason,
            chunks,
            left,
            joined,
            lane,
            encodes=bool(encoder_inputs),
            deferral=obstacles.step.deferral if leaves_prefills_out else None,
        )
        _note(plan)
        # If this step kills the process, whoever has just joined is the first suspect.
        if chunks and self._has_news:
            self._has_news = False
            sender.send()

    def _follow_queues(self, requests: Any, batch: Any, running: int | None) -> None:
        if not self._preempted and (running is None or running < (self._running_before or 0)):
            # Releases before 0.13 preempt inline, with no method to hook.
            for request_id in self.running.keys() - batch.keys():
                if extract.status_name(request := requests.get(request_id)) == extract.PREEMPTED:
                    self.preempt(request, still_counted=False)
        obstacles = self.obstacles
        long_prompts = []
        # Python walks the smaller of the two, so a long queue costs nothing here.
        for request_id in self.waiting.keys() & batch.keys():
            if obstacles.own:
                obstacles.set(request_id, None, self._now()[1])
            tracked = self.waiting.pop(request_id)
            self._has_news = True
            self.running[request_id] = self.prefilling[request_id] = tracked
            if tracked.lora:
                obstacles.running_loras[tracked.lora] += 1
            if tracked.scheduled is None:
                tracked.scheduled = self.inside
                request = requests.get(request_id)
                tracked.cache_hits = extract.cache_hits(request, obstacles.limits.has_connector)
                if obstacles.limits.has_connector and extract.has_failed_load(request):
                    _note(LoadFailed(tracked.serial))
                if tracked.is_session:
                    self.sessions[request_id] = tracked
                elif self._caches_prefixes and (tracked.start.prompt_tokens or 0) > self._stride:
                    long_prompts.append((tracked.serial, tracked.start.prompt_tokens, request))
        # In the order of arrival, so that of two with one prefix it is the second that misses it.
        for serial, prompt_tokens, request in sorted(long_prompts):
            self._note_prefix(serial, prompt_tokens, request)

    def _note_prefix(self, serial: int, tokens: Any, request: Any) -> None:
        # The last token is never a hit: vLLM always computes a prompt's, and never an answer's.
        count = (tokens - 1) // self._stride
        if found := extract.fingerprints(request, self._blocks_for_a_fingerprint, count):
            limit, partly = extract.hit_limit(request), extract.partly_cached(request)
            _note(Prefix(serial, self._stride, found, limit, partly))

    def _chunks(
        self, requests: Any, batch: Any, prefills: Collection[str], lane: int
    ) -> list[Chunk]:
        chunks: list[Any] = []  # Plain tuples look the same on the wire, and are far cheaper.
        decoding = self._lanes.members[lane]
        for request_id in prefills:
            tracked = self.prefilling[request_id]
            computed, known = _read_progress(requests.get(request_id))
            if computed is not None and known is not None:
                # vLLM has already counted this step's tokens, drafts included.
                first = computed - index(batch[request_id])
                end = computed if computed < known else known
                chunks.append((tracked.serial, first, end - first, known))
                if end < known:
                    tracked.computed = computed
                    continue
            del self.prefilling[request_id]
            tracked.computed, tracked.lane = None, lane
            decoding.add(request_id)
            if tracked.first_token is None:
                self.without_token[request_id] = tracked
        return chunks

    def pause_changed(self, *_: Any) -> None:
        """A paused scheduler may plan no step at all, so an empty plan announces the change."""
        if not self.is_silent:
            self._paused, self._last_idle_plan = waiting.is_paused(self._owner()), None
            reason = "paused" if self._paused else None
            queues = len(self.running), len(self.waiting)
            _note(Plan(self._engine, *self._now(), 0, 0, *queues, None, reason))

    def cache_reset(self, _: Any, succeeded: Any) -> None:
        if succeeded and not self.is_silent:
            now = monotonic_ns()
            _note(Interval(CACHE_RESET, now, now))

    def shutting_down(self) -> None:
        """vLLM finishes no request here. A core that failed gets here from a `finally`."""
        kind = sys.exc_info()[0]
        failure = kind.__name__ if kind is not None and issubclass(kind, Exception) else None
        if not self.is_silent:
            self.end_all(failure)
            self._note_gone()
            sender.drain()  # The core exits with no `atexit`, so nothing may stay in the backlog.

    def begin_update(self, output: Any) -> Any:
        """Returns the scheduler, or None if this call is not followed."""
        if self.inside or (self._skipped_a_plan and not (self._pending_steps or self.kept)):
            return None
        # With async scheduling a later step has been planned since, so go by the object.
        step, now = self._pending_steps.pop(id(output), None), monotonic_ns()
        if step is not None:
            # With async scheduling, a step from before the pause can end ahead of the skipped one.
            if step > self._last_step_before_skip:
                self._skipped_a_plan = False
            _note(StepDone(self._engine, step, now))
        elif not self._skipped_a_plan and _read_batch(output)[0] != {}:
            self._lose_track()
        self.inside = (step or self._step, now)
        return self._owner()

    def end_update(self, scheduler: Any, _: Any) -> None:
        if scheduler is None:
            return
        try:
            requests, _ = _read_queues(scheduler)
            if requests is None:
                return
            if self.without_token:
                self._note_first_tokens(requests)
            if self.sessions:
                self._follow_sessions(scheduler)
            if self.kept:
                self._follow_kept(requests)
            if len(self.open) > len(requests):
                self._end_departed(requests)
        finally:
            self.inside = None
        # Sent before the outputs leave, as the core may be killed right after the last response.
        if self._has_news:
            self._has_news = False
            sender.send()

    def finish(self, arguments: tuple[Any], _: Any) -> None:
        if not self.open:
            return
        (request,) = arguments
        request_id, status, output_tokens, counts = _read_standing(request)
        if (tracked := self.open.get(request_id)) is None:
            return
        # The next turn of a chat begins with this answer, which the cache holds too.
        if output_tokens and self._caches_prefixes and not tracked.is_session:
            prompt_tokens = tracked.start.prompt_tokens
            if prompt_tokens and (prompt_tokens - 1) % self._stride + output_tokens >= self._stride:
                self._note_prefix(tracked.serial, prompt_tokens + output_tokens, request)
        # The scheduler holds on to an ended request only while a connector needs its blocks.
        if self.obstacles.limits.has_connector:
            requests, _ = _read_queues(self._owner())
            if request_id in (requests or ()) and (tokens := _read_progress(request)[0]):
                self.kept[request_id] = tracked.serial
                _note(Kept(self._engine, tracked.serial, monotonic_ns(), tokens))
        drafts = None if counts is None else extract.drafts(counts)
        self._end(request_id, extract.ending(status), output_tokens, drafts)
        # Ctrl-C aborts a whole queue outside any step, and a write for each would be slow.
        if self.inside is None and (len(self.open) < 1024 or len(self.open) % 256 == 0):
            sender.send()

    def _end_departed(self, requests: Any) -> None:
        """Ends those that left by a way that has no hook. Most often they were running."""
        for table in (self.running, self.open):
            if len(self.open) > len(requests):
                for request_id in [name for name in table if name not in requests]:
                    self._end(request_id, None, None, None)

    def _note_first_tokens(self, requests: Any) -> None:
        counts = []
        for request_id, tracked in list(self.without_token.items()):
            (count,) = _read_output(requests.get(request_id))
            if count != 0:
                del self.without_token[request_id]
            if count is None:
                self._lose_track()
            elif count:
                tracked.first_token = self.inside
                counts.append((tracked.serial, count))
        if counts:
            self._has_news = True
            _note(FirstTokens(self._now(), counts))


def built(scheduler: Any, *_: Any) -> None:
    SchedulerState.of(scheduler)
    patcher.follow_overrides(type(scheduler))


def step_capped(cap: Any, _: Any, tokens: Any) -> None:
    state = getattr(extract.owner_of_cap(cap), ATTRIBUTE, None)
    if state is not None:
        state.obstacles.step.cap = int(tokens)
