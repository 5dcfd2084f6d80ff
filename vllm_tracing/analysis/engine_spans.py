"""Gathers the spans that are about a server or an engine."""

from collections import defaultdict

from msgspec.structs import replace

from vllm_tracing import timeline
from vllm_tracing.analysis.model import Coverage, EngineEvent, Server, Timeline, Traces
from vllm_tracing.analysis.otlp import Span
from vllm_tracing.schema import names
from vllm_tracing.schema.attributes import from_attributes
from vllm_tracing.schema.engine import Crash, EngineSpan, Freeze, Startup
from vllm_tracing.schema.steps import StepModelNote

_KINDS = {kind.span_name: kind for kind in (Coverage, StepModelNote, Startup, Freeze, Crash)}


class EngineSpans:
    def __init__(self, traces: Traces) -> None:
        self._traces = traces
        self._seen: set[str] = set()
        self._seconds: defaultdict[tuple[Server, int], dict[int, timeline.Second]] = defaultdict(
            dict
        )
        self._events: dict[tuple[str, str], EngineEvent] = {}
        self._stages: defaultdict[str, list[tuple[str, EngineSpan]]] = defaultdict(list)

    def add(self, span: Span, server: Server) -> bool:
        """False if it is no such span. Each rotated file repeats some, and they count once."""
        name = span.name or ""
        is_stage = name.startswith(names.STAGE_SPAN_PREFIX)
        if not (is_stage or name in _KINDS or name == names.TIMELINE_SPAN):
            return False
        attributes = span.bare_attributes()
        item = from_attributes(_KINDS.get(name, EngineSpan), attributes, *span.identity())
        if (key := item.trace_id + item.span_id) in self._seen:
            return True
        if is_stage and isinstance(item, EngineSpan):
            stage = name.removeprefix(names.STAGE_SPAN_PREFIX)
            self._stages[item.trace_id].append((stage, item))
        elif isinstance(item, Coverage):
            item.server = server
            self._traces.coverage.append(item)
        elif isinstance(item, StepModelNote):
            server.step_models += [item] if item.curve else []
            server.version = server.version or item.version
            server.settings = item.config | server.settings
        elif isinstance(item, Startup | Freeze | Crash):
            self._add_event(item, server)
        elif isinstance(item, EngineSpan):
            seconds = self._seconds[server, item.engine or 0]
            for at, part in timeline.decode(item.start_ns, item.end_ns, attributes).items():
                if seconds.setdefault(at, part) is not part:
                    seconds[at].add(part)
                seconds[at].start_ns = at * 10**9
        self._seen.add(key)
        return True

    def _add_event(self, span: Startup | Freeze | Crash, server: Server) -> None:
        if isinstance(span, Startup):
            server.version = span.version or server.version
            server.settings |= span.config
            if not (span.seconds or span.error_type):
                return
        event = EngineEvent(span, server)
        other = self._events.get(key := (event.kind, event.id))
        if isinstance(span, Freeze) and other and isinstance(other.span, Freeze):
            # A freeze has one span while it lasts, with the stacks, and another with its length.
            first, last = (span, other.span) if event.state == "ongoing" else (other.span, span)
            whole = replace(first, end_ns=max(first.end_ns, last.end_ns), state=last.state)
            whole.stacks, whole.threads = first.stacks or last.stacks, first.threads or last.threads
            event = EngineEvent(whole, server)
        self._events[key] = event

    def finish(self) -> None:
        traces = self._traces
        traces.coverage.sort(key=lambda each: each.start_ns)
        for (server, engine), parts in self._seconds.items():
            seconds = [parts[at] for at in sorted(parts)]
            traces.timelines.append(Timeline(server, engine, seconds))
        traces.events = sorted(self._events.values(), key=lambda event: event.start_ns)
        for event in traces.events:
            _add_stages(event, self._stages.get(event.span.trace_id, []))


def _add_stages(event: EngineEvent, stages: list[tuple[str, EngineSpan]]) -> None:
    names_by_id = {span.span_id: name for name, span in stages}
    own: defaultdict[str, float] = defaultdict(float)
    for name, span in sorted(stages, key=lambda stage: (stage[1].start_ns, -stage[1].end_ns)):
        event.stages[name] = event.stages.get(name, 0.0) + span.seconds
        own[name] += span.seconds
        if outer := names_by_id.get(span.parent_id):
            own[outer] -= span.seconds
    event.own_time = dict(own)
