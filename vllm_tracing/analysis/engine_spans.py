"""The spans that are about a server or an engine, from OTLP's JSON form to the readers' types."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable

from vllm_tracing import timeline
from vllm_tracing.analysis.engines import (
    Batch,
    Coverage,
    Event,
    EventKind,
    Second,
    Server,
    StepModelNote,
    Timeline,
)
from vllm_tracing.analysis.model import Traces
from vllm_tracing.analysis.scanner import Json
from vllm_tracing.analysis.values import (
    attributes_of,
    interval,
    is_true,
    items,
    key_of,
    label,
    number,
    sentence,
    text,
    whole,
    word,
)
from vllm_tracing.schema import names
from vllm_tracing.schema.steps import EngineSecond

_SLOW_STEPS = ("slow_step_gc", "slow_step_cpu", "slow_step_unexplained")
_NOT_SLOW: dict[str, float] = {}


class EngineSpans:
    def __init__(self, traces: Traces) -> None:
        self._traces = traces
        self._seen: set[str] = set()
        self._seconds: defaultdict[tuple[Server, int], dict[int, Second]] = defaultdict(dict)
        self._events: dict[tuple[EventKind, str], Event] = {}
        self._stages: defaultdict[str, list[tuple[int, str, float]]] = defaultdict(list)
        self._readers: dict[object, Callable[[Json, Json, Server], None]] = {
            names.COVERAGE_SPAN: self._coverage,
            names.TIMELINE_SPAN: self._timeline,
            names.STEP_MODEL_SPAN: self._step_model,
            names.STARTUP_SPAN: self._startup,
            names.FREEZE_SPAN: self._freeze,
            names.CRASH_SPAN: self._crash,
        }

    def add(self, span: Json, server: Server) -> bool:
        """False if it is no such span. Each rotated file repeats some, and they count once."""
        is_stage = str(name := span.get("name")).startswith(names.STAGE_SPAN_PREFIX)
        read = self._stage if is_stage else self._readers.get(name)
        if read and (key := key_of(span)) not in self._seen:
            read(span, attributes_of(span), server)
            self._seen.add(key)
        return read is not None

    def finish(self) -> None:
        traces = self._traces
        traces.coverage.sort(key=lambda each: each.start_ns)
        traces.timelines = [
            Timeline(server=server, engine=engine, seconds=[seconds[at] for at in sorted(seconds)])
            for (server, engine), seconds in self._seconds.items()
        ]
        traces.events = sorted(self._events.values(), key=lambda event: event.start_ns)
        for event in traces.events:
            for _, stage, seconds in sorted(self._stages.get(event.key[:32], ())):
                event.stages[stage] = event.stages.get(stage, 0.0) + seconds

    def _coverage(self, span: Json, attributes: Json, server: Server) -> None:
        def counted(name: str) -> int:
            return whole(attributes.get(f"vllm.coverage.{name}")) or 0

        start_ns, end_ns = interval(span)
        self._traces.coverage.append(
            Coverage(
                server=server,
                start_ns=start_ns,
                end_ns=end_ns,
                ratio=number(attributes.get("vllm.coverage.ratio")),
                paused=is_true(attributes.get("vllm.coverage.paused")),
                unsampled=counted("unsampled_requests"),
                shed=counted("shed_requests"),
                dropped_records=counted("dropped_records"),
                dropped_spans=counted("dropped_spans"),
            )
        )

    def _timeline(self, span: Json, attributes: Json, server: Server) -> None:
        if "vllm.timeline.gaps" in attributes:
            attributes["vllm.timeline.gaps"] = items(attributes["vllm.timeline.gaps"])
        parts = [(at, _second(at, raw)) for at, raw in timeline.decode(*interval(span), attributes)]
        seconds = self._seconds[server, whole(attributes.get("vllm.engine.index")) or 0]
        for at, part in parts:
            seconds[at] = _joined(seconds[at], part) if at in seconds else part

    def _step_model(self, span: Json, attributes: Json, server: Server) -> None:
        if curve := sentence(attributes.get("vllm.step_model.curve")):
            server.step_models.append(
                StepModelNote(
                    engine=whole(attributes.get("vllm.engine.index")) or 0,
                    time_ns=interval(span)[1],
                    curve=curve,
                    seen=sentence(attributes.get("vllm.step_model.seen")),
                    problem=word(attributes.get("vllm.step_model.problem")),
                )
            )

    def _stage(self, span: Json, _attributes: Json, _server: Server) -> None:
        (start_ns, end_ns), stage = interval(span), span["name"][len(names.STAGE_SPAN_PREFIX) :]
        self._stages[key_of(span)[:32]].append((start_ns, stage, (end_ns - start_ns) / 1e9))

    def _startup(self, span: Json, attributes: Json, server: Server) -> None:
        event = _event("startup", span, attributes, server)
        server.version = word(attributes.get("vllm.version")) or server.version
        server.settings |= {
            key.removeprefix(names.CONFIG_PREFIX): label(value)
            for key, value in attributes.items()
            if isinstance(key, str) and key.startswith(names.CONFIG_PREFIX)
        }
        event.state = word(attributes.get("vllm.startup.failed_stage"))
        event.stacks = _exception(attributes.get("vllm.startup.stack"))
        if event.seconds or event.error_type:
            self._events["startup", event.id] = event

    def _freeze(self, span: Json, attributes: Json, server: Server) -> None:
        """A freeze has one span while it lasts, with the stacks, and another with its length."""
        event = _event("freeze", span, attributes, server)
        event.state = word(attributes.get("vllm.freeze.state")) or "ongoing"
        event.of_event_loop = attributes.get("vllm.freeze.of") == "event_loop"
        event.stacks = _texts(attributes.get("vllm.freeze.stacks"))
        event.threads = _texts(attributes.get("vllm.freeze.threads"))
        if other := self._events.get(("freeze", event.id)):
            event, last = (event, other) if event.state == "ongoing" else (other, event)
            event.end_ns, event.state = max(event.end_ns, last.end_ns), last.state
            event.stacks, event.threads = event.stacks or last.stacks, event.threads or last.threads
        self._events["freeze", event.id] = event

    def _crash(self, span: Json, attributes: Json, server: Server) -> None:
        event = _event("crash", span, attributes, server)
        event.start_ns = event.end_ns  # The span also covers the steps before the crash.
        event.state = word(attributes.get("vllm.crash.kind"))
        event.signal = word(attributes.get("vllm.crash.signal"))
        if is_true(attributes.get("vllm.crash.out_of_memory")):
            event.state = "out_of_memory"
        event.stacks = _exception(attributes.get("vllm.crash.stack"))
        self._events["crash", event.id] = event


def _texts(value: object) -> list[str]:
    return [found for item in items(value) if (found := sentence(item))]


def _exception(value: object) -> list[str]:
    """Its frames, in the form of a thread's stack."""
    return ["\n".join(["exception", *frames])] if (frames := _texts(value)) else []


def _event(kind: EventKind, span: Json, attributes: Json, server: Server) -> Event:
    get, key, (start_ns, end_ns) = attributes.get, key_of(span), interval(span)
    batch = Batch(
        size=whole(get("vllm.batch.size")),
        joined=whole(get("vllm.batch.joined")),
        prefill_tokens=whole(get("vllm.batch.prefill_tokens")),
        decode_tokens=whole(get("vllm.batch.decode_tokens")),
        request_ids=_texts(get("vllm.batch.request_ids")),
        joined_ids=_texts(get("vllm.batch.joined_request_ids")),
        running=whole(get("vllm.queue.running")),
        waiting=whole(get("vllm.queue.waiting")),
    )
    return Event(
        kind=kind,
        id=text(get(f"vllm.{kind}.id")) or key,
        key=key,
        server=server,
        start_ns=start_ns,
        end_ns=end_ns,
        engine=whole(get("vllm.engine.index")),
        error_type=word(get("error.type")),
        batch=batch,
    )


def _second(at: int, raw: EngineSecond) -> Second:
    slow = {cause: seconds for cause in _SLOW_STEPS if (seconds := number(getattr(raw, cause)))}
    # The last bucket that fits is a gap of days.
    if not all(0 <= bucket < 700 and gaps > 0 for bucket, gaps in raw.gaps.items()):
        raise ValueError("not a histogram")
    return Second(
        start_ns=at * 10**9,
        running=number(raw.running) or 0.0,
        waiting=number(raw.waiting) or 0.0,
        kv_usage=number(raw.kv_usage),
        prefill_tokens=whole(raw.prefill_tokens) or 0,
        decode_tokens=whole(raw.decode_tokens) or 0,
        slow_steps=slow or _NOT_SLOW,
        gap_lengths=array("d", map(timeline.seconds_of, raw.gaps)),
        gap_counts=array("q", raw.gaps.values()),
        steps=whole(raw.steps) or 0,
        busy=number(raw.busy) or 0.0,
        prefill=number(raw.prefill) or 0.0,
    )


def _joined(first: Second, second: Second) -> Second:
    """A second can come in parts, as when a step is found to be slow only later."""
    slow = Counter(first.slow_steps)
    slow.update(second.slow_steps)
    return Second(
        start_ns=first.start_ns,
        running=first.running + second.running,
        waiting=first.waiting + second.waiting,
        kv_usage=max(first.kv_usage or 0.0, second.kv_usage or 0.0),
        prefill_tokens=first.prefill_tokens + second.prefill_tokens,
        decode_tokens=first.decode_tokens + second.decode_tokens,
        slow_steps=dict(slow),
        gap_lengths=[*first.gap_lengths, *second.gap_lengths],
        gap_counts=[*first.gap_counts, *second.gap_counts],
        steps=first.steps + second.steps,
        busy=first.busy + second.busy,
        prefill=first.prefill + second.prefill,
    )
