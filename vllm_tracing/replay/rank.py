"""One engine's scheduler, the tokens that it is given, and each request's times and ledger.

vLLM spends its time on each request in each step, and in most of them it decides nothing: a decoder
gets one token in a block that it already has. So a decoder coasts to the end of its block. It keeps
its slot and its part of the token budget, and it can be preempted, but the scheduler sees it as
waiting for a token. It is handed all of them when it next needs a decision. The result is the
same, but for a token that is in flight at a preemption or a hang-up.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.v1.outputs import DraftTokenIds
from vllm.v1.request import RequestStatus

from vllm_tracing.daemon.causes.step_curve import Work
from vllm_tracing.replay.engine import core_with, request_of
from vllm_tracing.replay.jobs import Arrival, Job, Served, can_coast
from vllm_tracing.simulator.worker import runner_output

_PREFILL = "others_prefill"
_NEVER = 1 << 62


class History(NamedTuple):
    """What the ranks of a job share. The lists are by the number of the step."""

    ends: list[float]
    lengths: list[float]  # From the end before.
    token_gaps: Counter[float]


class Planned(NamedTuple):
    """One rank's part in a step."""

    batch: Any  # vLLM's. None if every request coasts.
    answer: dict[str, list[int]]  # The tokens of each request in it.
    work: Work
    decoding: Work  # The same without its prefills.
    counted_coasters: int


@dataclass(slots=True, eq=False)
class _Flight:
    request: Any
    arrival: Arrival
    served: Served
    totals: dict[str, float]  # The rank's, when it entered its present phase.
    last_token: float = 0.0
    decode_steps: int = 0
    accepted: int = 0
    coasted: deque[range] = field(default_factory=deque)  # Steps whose gaps are yet to be counted.
    # While it coasts, its context is offset + slope * the number of the step.
    offset: float = 0.0
    slope: float = 0.0


class Rank:
    def __init__(self, job: Job, history: History, on_end: Callable[[Arrival, Served], None]):
        self._core, self._history, self._on_end = core_with(job.settings), history, on_end
        self._settings, self._curve = job.settings, job.fit.curve
        self._scheduler, self.depth = self._core.scheduler, self._core.batch_queue_size
        self._budget = self._scheduler.max_num_scheduled_tokens
        self.flights: dict[str, _Flight] = {}
        # Seconds so far: of prefill, and of a queue for each reason.
        self._totals: dict[str, float] = defaultdict(float)
        self._wait_reason, self._planned_at = "queue_unknown", 0.0
        self._coasts, get = job.coasts and can_coast(job.settings), job.settings.get
        self._coasting: dict[_Flight, None] = {}
        self._due: dict[int, list[_Flight]] = defaultdict(list)
        self._offsets, self._slopes, self._counted_coasters = 0.0, 0.0, 0
        self._window: int = get("sliding_window", 0)
        self._windowed: float = get("windowed_share", 0)

    def add(self, request_id: str, arrival: Arrival, served: Served, now: float) -> None:
        self._count_the_wait(now)
        served.before["queue_running_step"] = now - arrival.time
        self._scheduler.add_request(request := request_of(request_id, arrival, self._core))
        self.flights[request_id] = _Flight(request, arrival, served, dict(self._totals))

    def hang_up(self, request_id: str, step: int) -> None:
        if flight := self.flights.get(request_id):
            self._wake(flight, step)
            self._scheduler.finish_requests([request_id], RequestStatus.FINISHED_ABORTED)
            self._finish(request_id)

    def plan(self, step: int, now: float) -> Planned:
        for flight in self._due.pop(step, ()):
            if flight.coasted and flight.coasted[-1].stop == step:
                self._wake(flight, step)
        all_coast = len(self.flights) == len(self._coasting)
        batch: Any = None if all_coast else self._schedule(step, now)
        decoders = decode_tokens = len(self._coasting)
        context, counted = self._offsets + self._slopes * step, self._counted_coasters
        answer, prefills, prefill_tokens, attention = {}, 0, 0, 0.0
        for request_id, position in self._members(batch, now) if batch else ():
            flight, tokens = self.flights[request_id], batch.num_scheduled_tokens[request_id]
            drafts = len(batch.scheduled_spec_decode_tokens.get(request_id, ()))
            is_whole = position + tokens >= flight.request.num_tokens
            answer[request_id] = self._sample(flight, drafts) if is_whole else []
            if tokens - drafts > 1 or not is_whole:
                prefills, prefill_tokens = prefills + 1, prefill_tokens + tokens
                attention += tokens * self._attended(position + tokens / 2)
            else:
                decoders, decode_tokens = decoders + 1, decode_tokens + tokens
                context += self._attended(position + 1)
                if self._coasts:
                    self._coast(flight, position, step)
        work = decoding = Work(decoders, decode_tokens, 0.0, context, False)
        if prefills:
            work = Work(
                decoders + prefills, decode_tokens + prefill_tokens, attention, context, True
            )
        return Planned(batch, answer, work, decoding, counted)

    def report(self, planned: Planned, step: int, now: float, prefill: float) -> None:
        """The step has ended, and `prefill` of its seconds went to prompts."""
        self._totals[_PREFILL] += prefill
        if planned.counted_coasters:
            gap = round(self._history.lengths[step], 4)
            self._history.token_gaps[gap] += planned.counted_coasters
        if planned.batch is None:
            return
        sampled = runner_output(list(planned.answer), list(planned.answer.values()))
        by_client = self._scheduler.update_from_output(planned.batch, sampled)
        for output in (output for own in by_client.values() for output in own.outputs):
            flight = self.flights[output.request_id]
            if output.new_token_ids:
                self._deliver(flight, step, now)
            if output.finish_reason is not None:
                if flight.request.status != RequestStatus.FINISHED_LENGTH_CAPPED:
                    raise RuntimeError(f"a request ended as {flight.request.status.name}")
                self._close_the_ledger(flight, now)
                self._finish(output.request_id)
        # With asynchronous scheduling, the scheduler makes room for whole drafts by itself.
        get = self._settings.get
        if get("num_speculative_tokens") and not get("async_scheduling"):
            self._propose(planned.answer)

    def _schedule(self, step: int, now: float) -> Any:
        scheduler, settings = self._scheduler, self._settings
        self._count_the_wait(now)
        scheduler.max_num_scheduled_tokens = left = self._budget - len(self._coasting)
        defers = step % settings.get("prefill_schedule_interval", 1) != 0
        batch = scheduler.schedule(True) if defers else scheduler.schedule()
        if len(scheduler.running) == len(self.flights):
            self._wait_reason = "queue_unknown"
            return batch
        for flight in [each for each in self._coasting if not each.request.num_computed_tokens]:
            self._wake(flight, step)  # It was preempted.
        adapters = {self.flights[each.request_id].arrival.adapter for each in scheduler.running}
        reasons = {
            "max_num_seqs": len(scheduler.running) >= scheduler.max_num_running_reqs,
            "token_budget": batch.total_num_scheduled_tokens >= 0.9 * left,
            "prefill_interval": defers,
            "lora_slots": len(adapters - {0}) == settings.get("max_loras"),
        }
        self._wait_reason = "queue_" + next(filter(reasons.get, reasons), "kv_cache")
        return batch

    def _attended(self, length: float) -> float:
        """As the step model counts a context, of which windowed layers see only the end."""
        return length - self._windowed * max(length - self._window, 0)

    def _count_the_wait(self, now: float) -> None:
        self._totals[self._wait_reason] += now - self._planned_at
        self._planned_at = now

    def _members(self, batch: Any, now: float) -> list[tuple[str, int]]:
        """Each request in the batch, with the tokens that it has computed before."""
        for new in batch.scheduled_new_reqs:
            flight = self.flights[new.req_id]
            if (served := flight.served).scheduled is None:
                served.scheduled, served.cached_tokens = now, new.num_computed_tokens
                served.before |= {k: v for k, v in self._since(flight).items() if k != _PREFILL}
        cached = batch.scheduled_cached_reqs
        return [
            *zip(cached.req_ids, cached.num_computed_tokens, strict=True),
            *((new.req_id, new.num_computed_tokens) for new in batch.scheduled_new_reqs),
        ]

    def _sample(self, flight: _Flight, drafts: int) -> list[int]:
        """So much of a draft is accepted that the request keeps its recorded rate."""
        accepted = min(self._acceptable(flight), drafts) if drafts else 0
        flight.decode_steps, flight.accepted = flight.decode_steps + 1, flight.accepted + accepted
        return [flight.arrival.answer_source] * (1 + accepted)

    def _acceptable(self, flight: _Flight) -> int:
        return round(flight.arrival.accepted * flight.decode_steps) - flight.accepted

    def _propose(self, answer: dict[str, list[int]]) -> None:
        drafts, most = {}, self._settings["num_speculative_tokens"]
        for request_id, tokens in answer.items():
            if tokens and (flight := self.flights.get(request_id)):
                rate, steps = flight.arrival.drafted, flight.decode_steps
                due = round(rate * steps) - round(rate * (steps - 1))
                drafts[request_id] = tokens[:1] * min(max(due, self._acceptable(flight)), most)
        self._scheduler.update_draft_token_ids(DraftTokenIds(list(drafts), list(drafts.values())))

    def _coast(self, flight: _Flight, position: int, step: int) -> None:
        """From the next step on. The step of its last token is left to the scheduler."""
        arrival, request = flight.arrival, flight.request
        room = -(position + 1) % self._settings["block_size"]
        steps = min(room, arrival.prompt_tokens + arrival.output_tokens - 3 - position)
        if steps > 1:
            request.num_computed_tokens += 1
            request.next_decode_eligible_step = _NEVER  # Newer releases then skip it sooner.
            flight.coasted.append(range(step + 1, step + 1 + steps))
            flight.slope = self._attended(position + 2) - self._attended(position + 1)
            flight.offset = self._attended(position + 1) - flight.slope * step
            self._coasting[flight] = None
            self._due[step + 1 + steps].append(flight)
            self._offsets += flight.offset
            self._slopes += flight.slope
            self._counted_coasters += arrival.is_counted

    def _wake(self, flight: _Flight, step: int) -> None:
        if flight not in self._coasting:
            return
        del self._coasting[flight]
        self._offsets -= flight.offset
        self._slopes -= flight.slope
        self._counted_coasters -= flight.arrival.is_counted
        request, steps = flight.request, range(flight.coasted.pop().start, step)
        request.next_decode_eligible_step = 0
        if request.num_computed_tokens:
            request.num_computed_tokens += len(steps) - 1
        if steps:
            request.append_output_token_ids([flight.arrival.answer_source] * len(steps))
            flight.decode_steps += len(steps)
            flight.coasted.append(steps)

    def _deliver(self, flight: _Flight, step: int, now: float) -> None:
        served, (ends, lengths, token_gaps) = flight.served, self._history
        while flight.coasted and (steps := flight.coasted[0]).stop <= step:
            flight.coasted.popleft()
            served.longest_gap = max(served.longest_gap, *lengths[steps.start : steps.stop])
            flight.last_token = ends[steps.stop - 1]
        if served.first_token is None:
            served.first_token = now
            tokens = flight.arrival.prompt_tokens - served.cached_tokens
            attention = tokens * self._attended(served.cached_tokens + tokens / 2)
            alone = Work(1, tokens, attention, 0, True)
            ran, own = now - (served.scheduled or 0.0), self._curve.seconds(alone)
            prefill = self._since(flight)[_PREFILL] - own
            served.before |= _split(ran, "own_prefill", own, prefill)
        else:
            gap = now - flight.last_token
            served.longest_gap = max(served.longest_gap, gap)
            token_gaps[round(gap, 4)] += flight.arrival.is_counted
            if flight.request.num_preemptions > served.preemptions:
                served.after["queue_kv_cache"] = served.after.get("queue_kv_cache", 0.0) + gap
        flight.last_token, served.preemptions = now, flight.request.num_preemptions

    def _since(self, flight: _Flight) -> dict[str, float]:
        """What the totals grew by in the phase that ends now."""
        before, flight.totals = flight.totals, dict(self._totals)
        return {name: total - before.get(name, 0.0) for name, total in flight.totals.items()}

    def _close_the_ledger(self, flight: _Flight, now: float) -> None:
        served, arrival = flight.served, flight.arrival
        served.end = now
        context = self._attended(arrival.prompt_tokens + arrival.output_tokens / 2)
        alone = Work(1, 1, 0.0, context, False)
        ran = now - (served.first_token or 0.0) - sum(served.after.values())
        own = (flight.decode_steps - 1) * self._curve.seconds(alone)
        served.after |= _split(ran, "own_decode", own, self._since(flight)[_PREFILL])

    def _finish(self, request_id: str) -> None:
        flight = self.flights.pop(request_id)
        flight.served.output_tokens = flight.request.num_output_tokens
        flight.served.preemptions = flight.request.num_preemptions
        self._on_end(flight.arrival, flight.served)


def _split(seconds: float, own_cause: str, own: float, prefill: float) -> dict[str, float]:
    """Time in steps is its own work, then what others' prompts added, then their decoding."""
    own = min(own, seconds)
    prefill = min(max(prefill, 0.0), seconds - own)
    return {own_cause: own, _PREFILL: prefill, "others_decode": seconds - own - prefill}
