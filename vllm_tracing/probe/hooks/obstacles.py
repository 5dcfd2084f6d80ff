"""What holds one scheduler's waiting requests: a limit that they share, or one of their own."""

from collections import Counter, OrderedDict
from itertools import islice
from typing import Any

from vllm_tracing.probe.extractors import scheduler as extract
from vllm_tracing.probe.extractors import waiting
from vllm_tracing.probe.hooks.admission import AdmissionWatch
from vllm_tracing.probe.hooks.core_request import OpenRequest
from vllm_tracing.schema.records import Blocked, Loading
from vllm_tracing.transport.sender import sender

# A step looks at this many waiting requests at most, so that its cost does not follow the queue.
_WINDOW = 128
# After a wait that no plain limit explained, admission is watched for this many steps.
_WATCHED_STEPS = 256
_PLAIN_LIMITS = ("max_num_seqs", "token_budget", "paused")


class Obstacles:
    def __init__(self, scheduler: Any, queue: dict[str, OpenRequest]) -> None:
        self.limits = waiting.Limits(scheduler)
        # Ordered, because a plain dict is slow to read from the front after many deletions.
        self.own: OrderedDict[str, str] = OrderedDict()
        self.running_loras: Counter[int] = Counter()
        self.step = waiting.Step()
        self.admission = AdmissionWatch(self.step)
        self._steps_to_watch = _WATCHED_STEPS
        self._queue = queue

    def watch_plan(self, scheduler: Any, throttled: Any) -> None:
        step = self.step
        if throttled or step.deferral or self.limits.holds_prefills:
            step.deferral = waiting.deferral(scheduler, self.limits, throttled)
        if self._queue:
            step.refusal, step.loads_started = None, 0
            if self._steps_to_watch:
                self.admission.begin(scheduler)
        if self._steps_to_watch:
            self._steps_to_watch -= 1

    def shared(self, scheduler: Any, *, running: int | None, batch: int, tokens: int | None) -> str:
        """The reason for every waiting request that has none of its own."""
        reason = waiting.shared_reason(scheduler, self.limits, self.step, running, batch, tokens)
        if reason not in _PLAIN_LIMITS or self.step.refusal:
            self._steps_to_watch = _WATCHED_STEPS
        return reason

    def review(self, scheduler: Any, requests: Any, shared: str, now: int) -> None:
        """Sees whether own obstacles have come or gone. Many of them take turns."""
        limits, loras, own = self.limits, self.running_loras, self.own
        slots_full = limits.loras and len(loras) >= limits.loras
        in_use = loras if slots_full and shared in ("kv_cache", "unknown") else ()
        due = list(islice(own, _WINDOW)) if own else []
        for request_id in due:
            own.move_to_end(request_id)
        if in_use or limits.has_connector:
            next_up = waiting.front_of_queues(scheduler, _WINDOW)
            due += [name for name in next_up if name in self._queue and name not in own]
        for request_id in due:
            request = requests.get(request_id)
            reason = waiting.own_reason(scheduler, request, in_use)
            if reason == "remote_kv" and own.get(request_id) != reason:
                tokens, _ = extract.PROGRESS.of(request)
                sender.note(Loading(self._queue[request_id].serial, now, tokens or 0))
            self.set(request_id, reason, now)

    def set(self, request_id: str, reason: str | None, now: int) -> None:
        if self.own.get(request_id) != reason:
            if reason is None:
                del self.own[request_id]
            else:
                self.own[request_id] = reason
            sender.note(Blocked(self._queue[request_id].serial, now, reason))
