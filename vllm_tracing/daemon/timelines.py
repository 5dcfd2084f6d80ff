"""Writes each engine's timeline and step model, and logs a lasting change of its speed."""

import json
from collections import defaultdict, deque
from collections.abc import Iterator

from vllm_tracing import guard, timeline
from vllm_tracing.daemon.causes.step_curve import Observation, Work
from vllm_tracing.daemon.causes.step_timing import StepTiming
from vllm_tracing.daemon.engine_traces import VLLM_VERSION, wall_offset
from vllm_tracing.daemon.export.otlp.model import Span
from vllm_tracing.daemon.export.spans.values import new_trace, span_of
from vllm_tracing.daemon.journeys.engine import EngineLog, StepSummary
from vllm_tracing.daemon.journeys.journey import SECOND
from vllm_tracing.daemon.part import Hub, Part
from vllm_tracing.schema import names, settings
from vllm_tracing.schema.attributes import name_of
from vllm_tracing.schema.engine import EngineSpan
from vllm_tracing.schema.request import Request
from vllm_tracing.schema.steps import EngineSecond, StepModelNote

_WRITE_EVERY, _MODEL_EVERY = 10 * SECOND, 60 * SECOND
_LONGEST_SPAN = 30  # Seconds.
# A core sends its records four times a second, so the present is not known yet.
_UNKNOWN_YET = 2 * SECOND
_LEAST_CLOCK_STEP = SECOND // 10
_HOLDER, _TENANT = name_of(EngineSecond, "holder"), name_of(Request, "tenant")


class EngineTimeline:
    """Times are monotonic. Adding `wall` makes them Unix times."""

    def __init__(self, engine: EngineLog, wall: int) -> None:
        self._engine, self.wall = engine, wall
        self._seconds: defaultdict[int, EngineSecond] = defaultdict(EngineSecond)
        self._counted_until = 0
        self._prefill_ends: deque[int] = deque(maxlen=1024)  # Of steps that are not priced yet.
        self._clock_steps = self._clock_stepped_at = 0
        # When its step model was last written, and from how many steps that had learned.
        self._model_at = self._model_steps = 0

    def add_step(self, step: StepSummary) -> None:
        plan = step.plan
        # If some decode on, the time since the previous step was spent on them too.
        start = self._counted_until if step.decoders else step.start
        self._count(start, step.end, plan.running or 0, plan.waiting or 0, busy=True)
        second = self._second_at(step.end)
        second.steps += 1
        second.prefill_tokens += step.prefill_tokens
        second.decode_tokens += (plan.tokens or step.prefill_tokens) - step.prefill_tokens
        second.preemptions += step.preempted
        if step.decoders:
            bucket = timeline.bucket_of(step.token_gap)
            second.gaps[bucket] = second.gaps.get(bucket, 0) + step.decoders
        if step.prefill_tokens:
            self._prefill_ends.append(step.end)
        if plan.wait_reason and not second.wait_reason:
            second.wait_reason = plan.wait_reason
            if plan.wait_reason in ("max_num_seqs", "kv_cache") and settings.names_culprits():
                second.holder, second.holder_share = self._engine.history.holders.largest_tenant(
                    by_length=plan.wait_reason == "kv_cache"
                )

    def add_timing(self, step: StepTiming) -> None:
        if step.speed_change is not None:
            self._model_at = 0
        prefill = 0.0
        while self._prefill_ends and self._prefill_ends[0] <= step.end:
            self._prefill_ends.popleft()
            prefill = self._engine.history.totals.between(step.start, step.end).prefill
        if step.end <= self._clock_stepped_at:
            return  # By the new clock it would be all that its second holds.
        if step.on_device is not None:
            _add_work(self._second_at(step.end), step.on_device)
        if step.speed_change is not None:
            self._second_at(step.end).speed_change = step.speed_change
        if step.excess is not None:
            self._second_at(step.end).slow_steps += 1
        elif not prefill:
            return
        for second, length in self._parts(step.start, step.end):
            share = length * SECOND / (step.end - step.start)
            second.prefill += prefill * share
            if step.excess is not None:
                second.add(EngineSecond(slow_step_times=step.excess.scaled(share).by_cause()))

    def catch_up(self, now: int) -> None:
        """Counts time in which no step ends: a very long one, a pause, or a blocked queue."""
        engine, until = self._engine, now - _UNKNOWN_YET
        if until > self._counted_until:
            in_step_since = engine.in_step_since
            start = in_step_since or max(self._counted_until, engine.introduced_at)
            self._count(start, until, engine.running, engine.waiting, busy=bool(in_step_since))

    def take(self, now: int, wall: int, *, everything: bool) -> list[Span]:
        """The seconds that are over. Later ones go by this new reading of `wall`."""
        stepped_back = wall < self.wall - _LEAST_CLOCK_STEP
        spans = list(self._spans(now, everything=everything or stepped_back))
        self.wall = wall
        if stepped_back:
            self._clock_steps, self._clock_stepped_at = self._clock_steps + 1, self._counted_until
        return spans

    def take_model(self, now: int, *, is_last: bool) -> Span | None:
        """Its step model, if that is worth writing again."""
        steps = self._engine.history.model.steps
        is_old = now - self._model_at >= (_MODEL_EVERY if self._engine.running else _WRITE_EVERY)
        if steps > self._model_steps and (is_last or is_old or steps >= 2 * self._model_steps):
            self._model_at, self._model_steps = now, steps
            return _step_model_span(self._engine, now + self.wall)
        return None

    def _spans(self, now: int, *, everything: bool) -> Iterator[Span]:
        last = (now - _UNKNOWN_YET + self.wall) // SECOND
        due = sorted(second for second in self._seconds if everything or second < last)
        while due:
            first = due[0]
            end = 1 + max(each for each in due[:_LONGEST_SPAN] if each < first + _LONGEST_SPAN)
            due = [each for each in due if each >= end]
            seconds = [self._seconds.pop(each, EngineSecond()) for each in range(first, end)]
            for second in seconds:
                second.clock_steps = self._clock_steps
            about = EngineSpan(*new_trace(), first * SECOND, end * SECOND, self._engine.rank)
            span = span_of(about, names.TIMELINE_SPAN)
            span.attributes.update(timeline.encode(seconds))
            yield span

    def _count(self, start: int, end: int, running: int, waiting: int, *, busy: bool) -> None:
        if running or waiting or busy:
            kv_usage = self._engine.kv_usage or 0
            for second, length in self._parts(max(start, self._counted_until), end):
                second.running += running * length
                second.waiting += waiting * length
                second.busy += busy * length
                second.kv_usage = max(second.kv_usage, kv_usage)
        self._counted_until = max(self._counted_until, end)

    def _second_at(self, time: int) -> EngineSecond:
        return self._seconds[(time + self.wall) // SECOND]

    def _parts(self, start: int, end: int) -> Iterator[tuple[EngineSecond, float]]:
        """Each second that the interval touches, and how much of that second it covers."""
        start, end = start + self.wall, end + self.wall
        while start < end:
            second = start // SECOND
            until = min((second + 1) * SECOND, end)
            yield self._seconds[second], (until - start) / SECOND
            start = until


def _add_work(second: EngineSecond, step: Observation) -> None:
    second.work_steps += 1
    second.work_time += step.seconds
    second.work_prefills += step.work.has_prefill
    second.work_sequences += step.work.sequences
    second.work_tokens += step.work.tokens
    second.work_attention += round(step.work.attention)
    second.work_context += round(step.work.context)


def _step_model_span(engine: EngineLog, unix_time: int) -> Span:
    model = engine.history.model
    columns = zip(Work._fields, zip(*model.seen(), strict=True), strict=False)
    seen = {
        name: [round(min(column)), round(max(column))]
        for name, column in columns
        if name != "has_prefill"
    }
    note = StepModelNote(
        *new_trace(),
        start_ns=unix_time,
        end_ns=unix_time,
        engine=engine.rank,
        curve=json.dumps(model.curve.as_dict(), separators=(",", ":")),
        launch=json.dumps(model.fit.launch, separators=(",", ":")),
        continued=model.fit.continued,
        steps=model.steps,
        error=round(model.error, 4),
        prefill_error=round(model.prefill_error, 4),
        balance=round(model.balance, 4),
        problem=model.problem,
        seen=json.dumps(seen, separators=(",", ":")),
        version=VLLM_VERSION,
        config={"model": engine.about and engine.about.model, **engine.history.settings},
    )
    return span_of(note)


class Timelines(Part):
    period = SECOND // 2

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._file_only = not settings.EXPORT_TIMELINE.get()
        self._timelines: dict[EngineLog, EngineTimeline] = {}
        self._written_at = self.intake.clock

    def _timeline_of(self, engine: EngineLog) -> EngineTimeline:
        if engine not in self._timelines:
            self._timelines[engine] = EngineTimeline(engine, wall_offset())
        return self._timelines[engine]

    def on_step(self, engine: EngineLog, step: StepSummary) -> None:
        self._timeline_of(engine).add_step(step)

    def on_timed(self, engine: EngineLog, step: StepTiming) -> None:
        self._timeline_of(engine).add_timing(step)
        if (factor := step.speed_change) is not None:
            guard.warn(
                f"speed of engine {engine.rank}, {factor > 1}",
                f"Engine {engine.rank or 0} has changed speed: the same work now takes "
                f"{factor:.2g} times as long. From here on, that counts as its normal speed.",
            )

    def tick(self, now: int) -> None:
        self._catch_up()
        if self.intake.clock - self._written_at >= _WRITE_EVERY:
            self._written_at = self.intake.clock
            self._write(everything=False)

    def write_now(self) -> None:
        self._catch_up()
        self._write(everything=True)

    def _write(self, *, everything: bool) -> None:
        clock, wall = self.intake.clock, wall_offset()
        for engine, writer in list(self._timelines.items()):
            if is_gone := engine not in self.table.engines:
                del self._timelines[engine]
            for span in writer.take(clock, wall, everything=everything or is_gone):
                if isinstance(holders := span.attributes.get(_HOLDER), list):
                    span.attributes[_HOLDER] = [name and self._redacted(name) for name in holders]
                self.traces.publish([span], file_only=self._file_only)
            if (model := writer.take_model(clock, is_last=is_gone)) is not None:
                name = f"{names.STEP_MODEL_SPAN} {engine.rank}"
                self.traces.publish([model], file_only=self._file_only, repeat_as=name)

    def _catch_up(self) -> None:
        for engine in self.table.engines:
            self._timeline_of(engine).catch_up(self.intake.clock)

    def _redacted(self, tenant: str) -> str:
        """A span processor knows a tenant by its usual attribute, and may hide it."""
        return str(self.exporter.redact({_TENANT: tenant}).get(_TENANT) or "")
