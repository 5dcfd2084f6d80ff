"""Runs a job on a virtual clock: the core's loop, and a device that the step model times."""

import heapq
import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from vllm_tracing.daemon.causes.step_curve import Work, sum_past
from vllm_tracing.replay.jobs import Arrival, CannotReplay, Job, Result, Served, head_of
from vllm_tracing.replay.rank import History, Planned, Rank
from vllm_tracing.schema.kv_groups import parse_groups
from vllm_tracing.simulator.timing import Stages

# A scheduler may plan nothing a few times in a row, as when it preempts or defers.
_MOST_EMPTY_PLANS = 64
# vLLM makes an object for each block, in each worker, and this host may be serving.
_MOST_BLOCKS = 5_000_000


def replay(job: Job, on_progress: Callable[[float], None]) -> Result:
    if (blocks := job.settings["num_gpu_blocks_override"]) > _MOST_BLOCKS:
        return Result(refusal=f"A replay holds at most {_MOST_BLOCKS:,} KV blocks.")
    groups = parse_groups(job.settings.get("kv_cache_groups", "FullAttention"))
    sizes = [
        g.block_size or job.settings["block_size"] for g in groups if g.kind == "FullAttention"
    ]
    room = (blocks - 1) * max(sizes, default=math.inf)
    longest = max((each.prompt_tokens + each.output_tokens - 1 for each in job.arrivals), default=0)
    if longest > room:
        # vLLM would preempt that request forever.
        return Result(refusal=f"The KV cache holds {room:,} tokens, and a request has {longest:,}.")
    try:
        return _DeviceRun(job).to_the_end(on_progress)
    except CannotReplay as problem:
        return Result(refusal=str(problem))


class _DeviceStep(NamedTuple):
    parts: Sequence[tuple[Rank, Planned]]
    ready_at: float
    prefill: float  # The seconds that prompts added to it.


class _DeviceRun:
    """Ranks in lock step share each step, which is as long as the slowest one's."""

    def __init__(self, job: Job) -> None:
        self._job, self._result = job, Result(served=[Served() for _ in job.arrivals])
        self._history = History([], [], self._result.token_gaps)
        ranks = sorted({arrival.rank for arrival in job.arrivals})
        self._ranks = {rank: Rank(job, self._history, self._judge) for rank in ranks}
        self._depth = max((rank.depth for rank in self._ranks.values()), default=1)
        self._under_way: deque[_DeviceStep] = deque()
        self._stage_count: int = job.settings.get("pipeline_parallel_size", 1)
        self._stages = Stages(self._stage_count)
        self._now, self._planned, self._had_prefill = 0.0, 0, False
        self._misses = 0
        self._unfinished = sum(arrival.is_counted for arrival in job.arrivals)

    def to_the_end(self, on_progress: Callable[[float], None]) -> Result:
        """What arrives after the last counted request has ended is left out."""
        arrivals, result = self._job.arrivals, self._result
        if self._job.settings.get("enable_prefix_caching"):
            self._warm_the_cache()
        coming, empty_plans = deque(enumerate(arrivals)), 0
        hang_ups: list[tuple[float, str, int]] = []
        while self._unfinished and not result.gave_up:
            while coming and coming[0][1].time <= self._now:
                index, arrival = coming.popleft()
                self._ranks[arrival.rank].add(str(index), arrival, result.served[index], self._now)
                if arrival.hang_up_after is not None:
                    at = arrival.time + arrival.hang_up_after
                    heapq.heappush(hang_ups, (at, str(index), arrival.rank))
                on_progress(index / len(arrivals))
            while hang_ups and hang_ups[0][0] <= self._now:
                _, request_id, rank = heapq.heappop(hang_ups)
                self._ranks[rank].hang_up(request_id, self._planned)
            next_arrival = coming[0][1].time if coming else math.inf
            empty_plans = 0 if self._turn(next_arrival) else empty_plans + 1
            is_idle = not any(rank.flights for rank in self._ranks.values())
            if empty_plans > _MOST_EMPTY_PLANS or (empty_plans and is_idle and self._unfinished):
                self._now = min(next_arrival, hang_ups[0][0] if hang_ups else math.inf)
                if self._now == math.inf:
                    raise CannotReplay("With these settings, vLLM never runs some of the requests.")
        return result

    def _warm_the_cache(self) -> None:
        # What is needed first goes in last, so that it is the last to be evicted.
        for index, arrival in enumerate(reversed(self._job.arrivals)):
            if arrival.cached_before:
                head = head_of(arrival.prompt, arrival.cached_before)
                filler = Arrival(0.0, head, 1, 0, is_counted=False, adapter=arrival.adapter)
                self._ranks[arrival.rank].add(f"cached-{index}", filler, Served(), 0.0)
                while self._turn(math.inf):
                    pass
        self._now, self._stages = 0.0, Stages(self._stage_count)
        self._result.steps.clear()

    def _turn(self, next_arrival: float) -> bool:
        """Plans a step, and waits for the oldest unless another can be planned ahead.

        False if there was nothing to plan and nothing to wait for.
        """
        has_planned, under_way = self._plan(), self._under_way
        if not under_way or (has_planned and len(under_way) < self._depth):
            return has_planned
        is_pipeline = self._stage_count > 1
        if is_pipeline and len(under_way) < self._depth and next_arrival < under_way[0].ready_at:
            self._now = next_arrival  # A free lane takes a new request at once.
            return True
        step, (ends, lengths, _) = under_way.popleft(), self._history
        self._now = max(self._now, step.ready_at)
        lengths.append(self._now - ends[-1] if ends else 0.0)
        ends.append(self._now)
        for rank, planned in step.parts:
            rank.report(planned, len(ends) - 1, self._now, step.prefill)
        return True

    def _plan(self) -> bool:
        now, fit = self._now, self._job.fit
        parts = [(rank, rank.plan(self._planned, now)) for rank in self._ranks.values()]
        works = [planned.work for _, planned in parts if planned.work.tokens]
        if not works:
            for rank, planned in parts:
                rank.report(planned, self._planned, now, 0.0)
            return False
        work = max(works, key=fit.curve.seconds) if len(works) > 1 else works[0]
        seconds, prefill, pace = fit.curve.seconds(work), 0.0, self._job.pace
        if work.has_prefill:
            seconds += fit.continued * (self._had_prefill and now <= self._stages.free_at[-1])
            decoding = [fit.curve.seconds(p.decoding) for _, p in parts if p.decoding.tokens]
            prefill = (seconds - max(decoding, default=0.0)) * pace / self._stage_count
            # The core's own thread launches the batch, so the step before it is reported late.
            self._now += sum_past(fit.launch, work.tokens) if self._under_way else 0.0
        _, end = self._stages.run(now, seconds * pace)
        self._under_way.append(_DeviceStep(parts, end, prefill))
        self._planned, self._had_prefill = self._planned + 1, work.has_prefill
        sequences, tokens, attention, context, has_prefill = work
        rounded = Work(sequences, tokens, _rounded(attention), _rounded(context), has_prefill)
        self._result.steps[rounded] += 1
        return True

    def _judge(self, arrival: Arrival, served: Served) -> None:
        """Without the time in the API server, so a miss here is a miss for certain."""
        self._unfinished -= arrival.is_counted
        if arrival.is_counted and served.end is not None and served.first_token is not None:
            per_token = (served.end - served.first_token) / max(served.output_tokens - 1, 1)
            times = served.first_token - arrival.time, per_token, served.end - arrival.time
            self._misses += any(self._job.slo.exceeded(*times).values())
            self._result.gave_up = self._misses > self._job.most_misses


def _rounded(amount: float) -> int:
    """To its first five bits."""
    shift = max(int(amount).bit_length() - 5, 0)
    return int(amount) >> shift << shift
