"""One request's spans as a tree, and what must hold for every such tree."""

import json
import math
import secrets
from dataclasses import dataclass, field

from vllm_tracing.schema import names
from vllm_tracing.schema.attributes import names_in
from vllm_tracing.schema.causes import CAUSES, WAIT_REASONS
from vllm_tracing.schema.core import Core, Milestone, Phase
from vllm_tracing.schema.coverage import CoverageNote
from vllm_tracing.schema.engine import Crash, EngineSpan, Freeze, Startup
from vllm_tracing.schema.request import Request
from vllm_tracing.schema.steps import EngineSecond, StepEvent, StepModelNote

PHASE_SPANS = {f"vllm.{phase}" for phase in names.CORE_PHASES}
TIME_ATTRIBUTES = {f"vllm.time.{part}" for part in names.TIME_PARTS}
FINISH_STATUSES = {"stopped", "length", "aborted", "ignored", "error"}
_MAY_BE_NEGATIVE = {
    *(f"vllm.request.{name}" for name in ("priority", "logprobs", "prompt_logprobs")),
    *(f"gen_ai.request.{name}" for name in ("seed", "frequency_penalty", "presence_penalty")),
}
_ENGINE_SPANS = {
    **{kind.span_name: names_in(kind) for kind in (Startup, Freeze, Crash, StepModelNote)},
    names.TIMELINE_SPAN: names_in(EngineSpan) + names_in(EngineSecond),
}
_ABOUT_THE_TRACER = names.COVERAGE_SPAN, names.REQUEST_LOG_SPAN
PROGRESS = set(names_in(Milestone)) - {"schedule.kind", "finish.status"}
_EVENT_ATTRIBUTES = {
    **{name: set() for name in names.REQUEST_EVENTS},
    "api.ABORTED": {"reason"},
    **dict.fromkeys(names.CORE_EVENTS, PROGRESS),
    "journey.SCHEDULED": {*PROGRESS, "schedule.kind"},
    "journey.FINISHED": {*PROGRESS, "finish.status"},
    names.STEP_EVENT: set(names_in(StepEvent)),
}


@dataclass(frozen=True)
class Caller:
    """A caller's span. The test chooses its ids, and finds its trace by them."""

    sampled: bool = True
    trace_id: str = field(default_factory=lambda: secrets.token_hex(16))
    span_id: str = field(default_factory=lambda: secrets.token_hex(8))

    @property
    def traceparent(self):
        return f"00-{self.trace_id}-{self.span_id}-0{int(self.sampled)}"


def events(span, name):
    return [event for event in span.events if event.name == name]


def event_names(span):
    return [event.name for event in span.events]


def seconds(span):
    return (span.end_ns - span.start_ns) / 1e9


def causes(request, start="vllm.cause.time."):
    """The ledger: seconds by cause."""
    return {k.removeprefix(start): v for k, v in request.attributes.items() if k.startswith(start)}


def longest_part(request):
    return max(names.TIME_PARTS, key=lambda part: request.attributes.get(f"vllm.time.{part}", 0))


def finish(core):
    """The attributes of a core's FINISHED event."""
    (event,) = events(core, "journey.FINISHED")
    return event.attributes


def messages(trace, direction):
    """The captured "input" or "output", as (role, text) pairs."""
    captured = json.loads(trace.attributes.get(f"gen_ai.{direction}.messages", "[]"))
    return [(m["role"], "".join(part.get("content", "") for part in m["parts"])) for m in captured]


class Trace:
    """An `llm_request` span (`request`), its `cores` in order of start, and their phases."""

    def __init__(self, request, spans):
        self.request, self.attributes = request, request.attributes
        self._related = [span for span in spans if span.trace_id == request.trace_id]
        self.cores = [span for span in self._children(request) if span.name == names.CORE_SPAN]

    def _children(self, parent):
        children = [span for span in self._related if span.parent_id == parent.span_id]
        return sorted(children, key=lambda span: (span.start_ns, span.end_ns))

    @property
    def core(self):
        assert len(self.cores) == 1, self
        return self.cores[0]

    @property
    def spans(self):
        phases = [phase for core in self.cores for phase in self.phases(core)]
        return [self.request, *self.cores, *phases]

    @property
    def usage(self):
        """Input and output tokens."""
        return tuple(self.attributes.get(f"gen_ai.usage.{n}_tokens") for n in ("input", "output"))

    def phases(self, core=None):
        return self._children(core or self.core)

    def phase_names(self, core=None):
        """Such as ["queue", "prefill", "decode"]."""
        return [span.name.removeprefix("vllm.") for span in self.phases(core)]

    def __repr__(self):
        return "\n".join(
            f"{span.name} +{(span.start_ns - self.request.start_ns) / 1e9:.6f} s for "
            f"{seconds(span):.6f} s {span.attributes} {event_names(span)}"
            for span in self.spans
        )

    def check(self, extra_attributes=()):
        """Assert the invariants. `extra_attributes` are allow-listed baggage keys."""
        try:
            _check_request(self.request, extra_attributes)
            for core in self.cores:
                check_core(core, self.phases(core))
                assert core.start_ns >= self.request.start_ns
            assert len({span.span_id for span in self.spans}) == len(self.spans)
        except AssertionError as error:
            raise AssertionError(f"{error}\nin this trace:\n{self}") from error
        return self


def traces_in(spans):
    """Every request among `spans`, in order of start."""
    by_trace = {}
    for span in spans:
        by_trace.setdefault(span.trace_id, []).append(span)
    requests = [span for span in spans if span.name == names.REQUEST_SPAN]
    requests.sort(key=lambda span: span.start_ns)
    return [Trace(request, by_trace[request.trace_id]) for request in requests]


def is_about_an_engine(span):
    return span.name.startswith(("vllm.engine.", names.STAGE_SPAN_PREFIX))


def request_spans(spans):
    """Without those that are about an engine as a whole, or about the tracer."""
    return [s for s in spans if not is_about_an_engine(s) and s.name not in _ABOUT_THE_TRACER]


def check_spans(spans, extra_attributes=()):
    """The invariants for everything that a server exported; returns its traces."""
    traces = [trace.check(extra_attributes) for trace in traces_in(spans)]
    placed = {span.span_id for trace in traces for span in trace.spans}
    assert len(placed) == sum(len(trace.spans) for trace in traces), "a span was sent twice"
    for span in spans:
        if is_about_an_engine(span):
            _check_span(span, _ENGINE_SPANS.get(span.name, {"error.type"}), {names.STEP_EVENT})
        elif span.name == names.COVERAGE_SPAN:
            _check_span(span, names_in(CoverageNote), ())
        elif span.name == names.REQUEST_LOG_SPAN:
            assert all(name.startswith("vllm.log.") for name in span.attributes)
        elif span.span_id not in placed:
            assert span.name == names.STEPS_SPAN, f"{span.name} belongs to no request"
            _check_span(span, set(span.attributes), {names.STEP_EVENT})
            assert not [name for name in span.attributes if name.startswith("gen_ai.")]
    return traces


def _check_span(span, known_attributes, known_events):
    assert 0 < span.start_ns <= span.end_ns
    unknown = set(span.attributes) - set(known_attributes)
    # A name such as `vllm.time.<part>` stands for all that begin that way.
    families = tuple(name.partition("<")[0] for name in known_attributes if "<" in name)
    assert {name for name in unknown if not name.startswith(families)} == set(), "not in the schema"
    assert set(event_names(span)) - set(known_events) == set(), "not in the schema"
    times = [span.start_ns, *(event.time_ns for event in span.events), span.end_ns]
    assert times == sorted(times), f"the events of {span.name} are out of order or outside it"
    for event in span.events:
        assert set(event.attributes) - _EVENT_ATTRIBUTES[event.name] == set(), event.name
    for holder in (span, *span.events):
        for name, value in holder.attributes.items():
            if isinstance(value, int | float) and name not in _MAY_BE_NEGATIVE:
                assert 0 <= value < math.inf, name


def _check_request(request, extra_attributes):
    attributes = request.attributes
    known = {*names_in(Request), *extra_attributes} - {"<key>"}
    _check_span(request, known, names.REQUEST_EVENTS)

    outcome = attributes["vllm.outcome"]
    assert outcome in names.OUTCOMES
    ending = "api.DEPARTED" if outcome == "success" else "api.ABORTED"
    middle = ["api.HANDOFF_TO_CORE", "api.FIRST_RESPONSE_FROM_CORE"]
    seen = event_names(request)
    assert seen == ["api.ARRIVED", *(name for name in middle if name in seen), ending]
    assert request.events[-1].attributes.get("reason", "success") == outcome
    assert request.failed == ("error.type" in attributes)
    assert not (request.failed and outcome == "success")

    parts = {part: attributes.get(f"vllm.time.{part}", 0) for part in names.TIME_PARTS}
    assert math.isclose(sum(parts.values()), seconds(request), abs_tol=1e-5)
    assert {name for name in attributes if name.startswith("vllm.time.")} <= TIME_ATTRIBUTES
    times = causes(request)
    assert set(times) <= set(CAUSES) and attributes["vllm.cause.name"] in times
    assert math.isclose(sum(times.values()), seconds(request), abs_tol=1e-5)
    early = causes(request, "vllm.cause.ttft.")
    assert all(time <= times[cause] + 1e-6 for cause, time in early.items())
    first_token = attributes.get("gen_ai.latency.time_to_first_token", 0)
    assert math.isclose(sum(early.values()), first_token, abs_tol=1e-5)


def check_core(core, phases):
    """The known names exclude a model and usage, which only `llm_request` may carry."""
    _check_span(core, names_in(Core), names.CORE_EVENTS)
    for phase in phases:
        assert phase.name in PHASE_SPANS
        _check_span(phase, names_in(Phase), ())
        assert phase.attributes.get("vllm.wait.reason", "unknown") in WAIT_REASONS
    starts = [phase.start_ns for phase in phases]
    ends = [phase.end_ns for phase in phases]
    assert [core.start_ns, *ends] == [*starts, core.end_ns], "the phases must fill llm_core"

    assert event_names(core).count("journey.FINISHED") == 1
    assert core.events[-1].name == "journey.FINISHED"
    assert finish(core)["finish.status"] in FINISH_STATUSES
    assert len(events(core, "journey.FIRST_TOKEN")) <= 1
    for name in ("prefill.done_tokens", "num_preemptions"):
        values = [event.attributes[name] for event in core.events if name in event.attributes]
        assert values == sorted(values), f"{name} fell"
