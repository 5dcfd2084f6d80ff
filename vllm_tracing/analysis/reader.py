"""Joins the spans of one or more files into requests, in one pass and whatever their order."""

import gc
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from operator import attrgetter
from typing import Any

from vllm_tracing.analysis import formats, otlp, source, values
from vllm_tracing.analysis.blame import link_culprits
from vllm_tracing.analysis.engine_spans import EngineSpans
from vllm_tracing.analysis.engines import Server, name_servers
from vllm_tracing.analysis.model import Core, Phase, Request, Seconds, Traces
from vllm_tracing.analysis.scanner import Json
from vllm_tracing.analysis.source import Source, UnreadableFile
from vllm_tracing.analysis.wording import count
from vllm_tracing.schema import names

# Called with the share of the input that is read (None for a pipe), and the spans so far.
OnProgress = Callable[[float | None, int], None]


def read_traces(
    paths: Sequence[Source], on_progress: OnProgress | None = None, keep: Collection[str] = ()
) -> Traces:
    """`keep` names the attributes to hold in `labels`.

    Raises UnreadableFile for a file of the wrong kind, or if no file holds a request.
    """
    joiner = _Joiner(Traces([source.name_of(path) for path in paths]), keep)
    sizes = [source.size_of(path) for path in paths]
    total = 0 if None in sizes else sum(filter(None, sizes))
    done = 0

    def on_bytes(size: int) -> None:
        nonlocal done
        done += size
        if on_progress:
            on_progress(min(done / total, 1.0) if total else None, joiner.traces.spans)

    # Nothing here is cyclic garbage, and the collector would walk all that is kept, many times.
    collecting = gc.isenabled()
    gc.disable()
    try:
        for path in paths:
            joiner.read(path, on_bytes)
        return joiner.finish()
    finally:
        if collecting:
            gc.enable()


class _Joiner:
    def __init__(self, traces: Traces, keep: Collection[str]) -> None:
        self.traces, self._keep = traces, keep
        self._requests: dict[str, Request] = {}
        self._cores: dict[str, Core] = {}
        self._phases: defaultdict[str, dict[str, Phase]] = defaultdict(dict)
        self._servers: dict[tuple[str | None, ...], Server] = {}
        self._last_resource: tuple[Json, Server] | None = None
        self._engine_spans = EngineSpans(traces)
        self._malformed = 0
        self._foreign_requests = 0

    def read(self, path: Source, on_bytes: Callable[[int], None]) -> None:
        name = source.name_of(path)
        try:
            for document in source.documents(path, on_bytes, self.traces.warnings.append):
                for batch in formats.batches_of(document):
                    self._add_batch(batch)
        except MemoryError:
            raise UnreadableFile(f"{name} needs more memory than this process may use.") from None
        if self._malformed:
            self.traces.warnings.append(
                f"{name}: skipped {count(self._malformed, 'malformed span')}."
            )
            self._malformed = 0

    def _server(self, resource: Json) -> Server:
        if self._last_resource is None or self._last_resource[0] != resource:
            try:
                found = values.attributes_of(resource).items()
            except values.MALFORMED:
                found = {}.items()
            labels = {str(key): values.label(value) for key, value in found}
            identity = tuple(map(labels.get, ("service.instance.id", "host.name", "service.name")))
            self._last_resource = resource, self._servers.setdefault(identity, Server(labels))
        return self._last_resource[1]

    def _add_batch(self, batch: Any) -> None:
        try:
            resource, spans = formats.unpack(batch)
            server = self._server(resource)
            for span in spans:
                self.traces.spans += 1
                try:
                    self._add_span(span, server)
                except values.MALFORMED:
                    self._malformed += 1
        except values.MALFORMED:
            self._malformed += 1

    def _add_span(self, span: Json, server: Server) -> None:
        name = span.get("name")
        if name in otlp.PHASE_SPANS:
            phase, span_id = otlp.phase_from(span), span["spanId"]
            parent_key = span["traceId"] + span["parentSpanId"]
            # These ids are only compared, so ones of the usual form need no closer check.
            if len(parent_key) != 48 or len(span_id) != 16 or not (parent_key + span_id).islower():
                span_id, parent_key = values.key_of(span)[32:], values.key_of(span, "parentSpanId")
            kept = self._phases[parent_key].setdefault(span_id, phase)
            self.traces.duplicate_spans += kept is not phase
        elif name == names.CORE_SPAN:
            attributes = values.attributes_of(span)
            core = otlp.core_from(span, attributes, server)
            core.labels = self._labels(attributes)
            self.traces.duplicate_spans += self._cores.setdefault(core.key, core) is not core
        elif name == names.REQUEST_SPAN:
            attributes = values.attributes_of(span)
            if request := otlp.request_from(span, attributes, server):
                request.labels = self._labels(attributes)
                first = self._requests.setdefault(request.key, request)
                self.traces.duplicate_spans += first is not request
            else:
                self._foreign_requests += 1
                self.traces.other_spans += 1
        elif not self._engine_spans.add(span, server):
            self.traces.other_spans += 1

    def _labels(self, attributes: Json) -> dict[str, str] | None:
        if not self._keep:
            return None
        self.traces.attribute_names.update(attributes)
        return {k: values.label(attributes[k]) for k in self._keep if k in attributes} or None

    def finish(self) -> Traces:
        traces, requests = self.traces, self._requests
        families: defaultdict[str, list[Core]] = defaultdict(list)
        for core in self._cores.values():
            core.phases = tuple(sorted(self._phases.pop(core.key, {}).values(), key=_PHASE_ORDER))
            families[core.parent_key].append(core)
        while families:
            parent_key, cores = families.popitem()
            if parent := requests.get(parent_key):
                parent.cores = tuple(sorted(cores, key=_ORDER) if len(cores) > 1 else cores)
                parent.main_core = cores[0] if len(cores) == 1 else _main_core(parent)
            else:
                requests.update((core.key, _request_for(core)) for core in cores)
        self._engine_spans.finish()
        if not requests and not traces.events:
            raise UnreadableFile(" ".join([self._why_empty(), *traces.warnings]))
        if strays := sum(map(len, self._phases.values())):
            traces.warnings.append(
                f"Left out {count(strays, 'phase span')} whose llm_core is missing. "
                "If the file was rotated, name its neighbours too."
            )
        # Two passes, since a tuple for each request would raise the peak.
        traces.requests = sorted(requests.values(), key=attrgetter("key"))
        traces.requests.sort(key=attrgetter("start_ns"))
        link_culprits(traces.requests, requests)
        # Other services' resources are in `_servers` too, and are no vLLM servers.
        spans = (*traces.requests, *self._cores.values(), *traces.timelines, *traces.events)
        traces.servers = list(dict.fromkeys(map(attrgetter("server"), spans)))
        name_servers(traces.servers)
        traces.simulated = any(
            server.resource.get(names.SIMULATED_RESOURCE) == "true" for server in traces.servers
        )
        return traces

    def _why_empty(self) -> str:
        files = self.traces.files
        subject = f"{files[0]} holds" if len(files) == 1 else "These files hold"
        if self._foreign_requests:
            return (
                f"{subject} llm_request spans of another tracer, such as vLLM's built-in one, "
                "and those have no phases. Start the server with vllm-tracing-run."
            )
        if unsampled := sum(each.unsampled for each in self.traces.coverage):
            return f"{subject} no request: sampling left out all {unsampled:,}."
        if self.traces.other_spans or self._phases:
            return f"{subject} {count(self.traces.spans, 'span')}, but no vLLM request."
        return f"{subject} no spans. A request is written a moment after it ends."


_ORDER = attrgetter("start_ns", "key")
_PHASE_ORDER = attrgetter("start_ns", "end_ns", "name")


def _main_core(request: Request) -> Core:
    """The core whose phases `vllm.time.*` gives.

    It need not be the last to end, as a core runs on for a moment after a stop string. Where none
    is marked, take the one whose phases, cut where the response began to end, fit those times best.
    """
    if marked := [core for core in request.cores if core.followed]:
        return marked[-1]
    times = request.times
    limit = request.end_ns - round(times.get("respond", 0.0) * 1e9)

    def misfit(core: Core) -> tuple[float, int]:
        own = dict.fromkeys(names.CORE_PHASES, 0.0)
        for phase in core.phases:
            own[phase.name] += max(min(phase.end_ns, limit) - phase.start_ns, 0) / 1e9
        error = sum(abs(seconds - times.get(name, 0.0)) for name, seconds in own.items())
        return round(error, 5), abs(core.end_ns - limit)

    best = min(request.cores, key=misfit)
    # If none fits, the times follow several in turn.
    return best if misfit(best)[0] < 0.05 else max(request.cores, key=attrgetter("end_ns"))


def _request_for(core: Core) -> Request:
    """A core with no `llm_request`: under the Rust frontend, on another host, or in a cut file."""
    times: dict[str, float] = {}
    for phase in core.phases:
        times[phase.name] = times.get(phase.name, 0.0) + phase.seconds
    outcomes = {"stopped": "success", "length": "success", "aborted": "abort"}
    outcome = core.abort_reason or outcomes.get(core.finish_status or "", "unknown")
    if not core.abort_reason and (core.error_type or core.finish_status == "error"):
        outcome = "engine_error"
    return Request(
        key=core.key,
        id=core.id or core.key[32:],
        start_ns=core.start_ns,
        end_ns=core.end_ns,
        server=core.server,
        outcome=outcome,
        parts=Seconds.of({part: times[part] for part in names.TIME_PARTS if part in times}),
        error_type=core.error_type,
        partial=core.partial,
        core_only=True,
        input_tokens=core.prompt_tokens,
        output_tokens=core.output_tokens,
        cores=(core,),
        main_core=core,
    )
