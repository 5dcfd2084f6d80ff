"""Joins the spans of one or more files into requests, in one pass and whatever their order."""

import gc
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import cast

from vllm_tracing.analysis import joining, otlp, source
from vllm_tracing.analysis.engine_spans import EngineSpans
from vllm_tracing.analysis.errors import UnreadableFile
from vllm_tracing.analysis.handover import join_halves
from vllm_tracing.analysis.model import Core, Request, Server, Traces
from vllm_tracing.analysis.rebuilding import with_every_request
from vllm_tracing.analysis.request_log import LogReader
from vllm_tracing.analysis.skimming import Skimmer
from vllm_tracing.analysis.source import Source
from vllm_tracing.analysis.table import TableBuilder
from vllm_tracing.analysis.upgrade import Upgrade
from vllm_tracing.analysis.wording import count, label
from vllm_tracing.schema import names
from vllm_tracing.schema.attributes import from_attributes, name_of
from vllm_tracing.schema.core import Milestone, Phase
from vllm_tracing.schema.coverage import FORMAT, FORMAT_ATTRIBUTE
from vllm_tracing.schema.verdict import Verdict

_PHASE_SPANS = {f"vllm.{phase}": phase for phase in names.CORE_PHASES}
_OF_A_REQUEST = {names.REQUEST_SPAN, names.CORE_SPAN, *_PHASE_SPANS}
_WAITS = ("queue", "preempted")
_WAIT_REASON = name_of(Phase, "wait_reason")
_ORDER = attrgetter("start_ns", "span_id")

# Called with the share of the input that is read (None for a pipe), and the spans so far.
OnProgress = Callable[[float | None, int], None]


def read_traces(
    paths: Sequence[Source],
    on_progress: OnProgress | None = None,
    *,
    by_node: bool = False,
    for_replay: bool = False,
    keep: int | None = None,
) -> Traces:
    """Raises UnreadableFile for a file of the wrong kind, or if no file holds a request.

    With `by_node`, the halves of a split request stay two requests, each on its own server. With
    `for_replay`, `requests` has one for each row of the log, whether or not it has a trace. With
    `keep`, only so many of the ordinary traces are decoded, which takes a fraction of the time.
    """
    sizes = [source.size_of(path) for path in paths]
    # Skimming can turn out to have missed something, so it must be possible to read again.
    keep = None if None in sizes or "-" in paths else keep
    joiner = _Joiner(Traces(list(map(source.name_of, paths))), for_replay, keep)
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
        traces = joiner.finish()
    finally:
        if collecting:
            gc.enable()
    if joiner.has_skimmed_too_much():
        return read_traces(paths, on_progress, by_node=by_node)
    traces = traces if by_node else join_halves(traces)
    return with_every_request(traces) if for_replay else traces


class _Joiner:
    """Spans are kept by their trace id followed by their span id."""

    def __init__(self, traces: Traces, for_replay: bool, keep: int | None) -> None:
        self.traces, self._builder = traces, TableBuilder()
        self._log = LogReader(self._builder, with_cores=for_replay)
        self._skimmer = Skimmer(self._builder, self._add, keep or 0)
        self._add_of_a_request = self._add if keep is None else self._skimmer.hold
        self._requests: dict[str, Request] = {}
        self._cores: dict[str, Core] = {}
        self._phases: defaultdict[str, list[Phase]] = defaultdict(list)  # By their core.
        self._servers: dict[tuple[str | None, ...], Server] = {}
        self._by_resource: dict[bytes, Server] = {}
        self._engine_spans, self._upgrade = EngineSpans(traces), Upgrade()
        self._foreign_spans = 0
        self._has_late_cores = False
        self._malformed: Counter[str] = Counter()  # By the file in which their server was last.
        self._file_of: dict[Server, str] = {}

    def read(self, path: Source, on_bytes: Callable[[int], None]) -> None:
        name = source.name_of(path)
        for document in source.documents(path, on_bytes, self.traces.warnings):
            self._malformed[name] += document.malformed
            for batch in document.resource_spans:
                self._add_batch(batch, name)

    def _server_of(self, resource: bytes, file: str) -> Server:
        found = otlp.attributes_of(resource)
        labels = {key: label(value) for key, value in found.items() if value is not None}
        its_format = labels.get(FORMAT_ATTRIBUTE, "")
        if its_format.isdecimal() and len(its_format) < 4 and int(its_format) > FORMAT:
            raise UnreadableFile(
                f"{file} is in format {its_format}, from a later release. This vllm-tracing "
                f"reads formats 1 to {FORMAT}: upgrade it."
            )
        identity = tuple(map(labels.get, ("service.instance.id", "host.name", "service.name")))
        return self._servers.setdefault(identity, Server(labels))

    def _add_batch(self, batch: otlp.Batch, file: str) -> None:
        if (server := self._by_resource.get(resource := bytes(batch.resource))) is None:
            server = self._by_resource[resource] = self._server_of(resource, file)
        self._file_of[server] = file
        for scope in batch.scope_spans:
            self.traces.spans += len(scope.spans)
            for span in scope.spans:
                (self._add_of_a_request if span.name in _OF_A_REQUEST else self._add)(span, server)

    def _add(self, span: otlp.Span, server: Server) -> None:
        try:
            self._add_span(span, server)
        except otlp.MALFORMED:
            self._malformed[self._file_of[server]] += 1

    def _add_span(self, span: otlp.Span, server: Server) -> None:
        if name := _PHASE_SPANS.get(span.name or ""):
            phase = Phase(*span.identity(), name)
            if name in _WAITS and (reason := span.bare_attributes().get(_WAIT_REASON)):
                phase.wait_reason = str(reason)
            self._phases[phase.trace_id + phase.parent_id].append(phase)
        elif span.name == names.CORE_SPAN:
            self._add_core(span, server)
        elif span.name == names.REQUEST_SPAN:
            self._add_request(span, server)
        elif span.name == names.REQUEST_LOG_SPAN:
            self._skimmer.on_rows(self._log.add(span, server))
        elif not self._engine_spans.add(span, server):
            self.traces.other_spans += 1

    def _add_request(self, span: otlp.Span, server: Server) -> None:
        request = from_attributes(Request, span.bare_attributes(), *span.identity())
        if not request.outcome and not request.times:
            self._foreign_spans += 1
            return
        request.server, request.verdict = server, request.verdict or Verdict()
        request.id = request.id or request.response_id or request.span_id
        request.outcome = request.outcome or "unknown"
        # No tool shows captured content, which could be most of a file.
        request.input_messages = request.output_messages = None
        if span.links and request.culprit_id and (link := span.first_link()):
            request.linked_trace_id = link.trace_id
        is_new = self._requests.setdefault(request.trace_id + request.span_id, request) is request
        if is_new and FORMAT_ATTRIBUTE not in server.resource:
            self._upgrade.request(request, span)

    def _add_core(self, span: otlp.Span, server: Server) -> None:
        attributes = span.bare_attributes()
        core = from_attributes(Core, attributes, *span.identity())
        if core.id is None and core.engine is None:
            self._foreign_spans += 1
            return
        last = from_attributes(Milestone, span.last_event(), "", 0)
        core.server, core.finish_status, core.last_phase = server, last.finish_status, last.phase
        core.prompt_tokens, core.output_tokens = last.prefill_total, last.decode_done
        if core.preemptions is None:
            core.preemptions = last.preemptions or 0
        is_new = self._cores.setdefault(core.trace_id + core.span_id, core) is core
        if is_new and FORMAT_ATTRIBUTE not in server.resource:
            self._upgrade.core(core, span, attributes)

    def _join_cores(self) -> None:
        for key, core in self._cores.items():
            phases = {phase.span_id: phase for phase in self._phases.pop(key, ())}.values()
            core.phases = tuple(sorted(phases, key=attrgetter("start_ns", "end_ns", "name")))
            if parent := self._requests.get(core.trace_id + core.parent_id):
                if not parent.cores:
                    parent.cores, parent.main_core = [], core
                cast(list[Core], parent.cores).append(core)
            elif core.parent_id not in self._skimmer.skimmed:
                self._requests[key] = joining.request_for(core)
            elif self._skimmer.skimmed[core.parent_id] not in (None, core.span_id):
                self._has_late_cores = True
        for request in self._requests.values():
            if len(request.cores) > 1:
                request.cores = sorted(request.cores, key=_ORDER)
                request.main_core = joining.main_core(request)

    def finish(self) -> Traces:
        traces = self.traces
        self._skimmer.finish()
        for name, skipped in (+self._malformed).items():
            traces.warnings.append(f"{name}: skipped {count(skipped, 'malformed span')}.")
        traces.other_spans += self._foreign_spans
        self._join_cores()
        self._engine_spans.finish()
        if not (self._requests or self._builder.size or traces.events):
            raise UnreadableFile(" ".join([self._why_empty(), *traces.warnings]))
        if strays := sum(map(len, self._phases.values())):
            traces.warnings.append(
                f"Left out {count(strays, 'phase span')} whose llm_core is missing. "
                "If the file was rotated, name its neighbours too."
            )
        # Two passes, since a tuple for each request would raise the peak.
        requests = [self._requests[key] for key in sorted(self._requests)]
        requests.sort(key=attrgetter("start_ns"))
        self._upgrade.finish(requests)
        for request in requests:
            if not request.verdict.ledger and not request.is_derived:
                joining.derive_verdict(request)
        joining.link_culprits(requests)
        self._builder.add_traces(requests)
        self._log.finish(traces)
        # Other services' resources are in `_servers` too, and are no vLLM servers.
        spans = (*self._cores.values(), *traces.timelines, *traces.events)
        servers = [*traces.rows["server"].tolist(), *map(attrgetter("server"), spans)]
        traces.servers = list(dict.fromkeys(servers))
        _name_servers(traces.servers)
        traces.simulated = any(
            server.resource.get(names.SIMULATED_RESOURCE) == "true" for server in traces.servers
        )
        return traces

    def has_skimmed_too_much(self) -> bool:
        """Several crashes are set against all other traces. A bare id could be any trace's."""
        rows, crashes = self.traces.rows, sum(each.kind == "crash" for each in self.traces.events)
        has_bare_ids = (
            rows.has("culprit_id") & (rows["culprit_id"] == rows["culprit_span_id"])
        ).any()
        return bool(self._skimmer.skimmed) and (crashes > 1 or has_bare_ids or self._has_late_cores)

    def _why_empty(self) -> str:
        files = self.traces.files
        subject = f"{files[0]} holds" if len(files) == 1 else "These files hold"
        if self._foreign_spans:
            return (
                f"{subject} spans of another tracer, such as vLLM's built-in one. They have this "
                "one's names, but no phases or causes. Start the server with vllm-tracing-run."
            )
        if unsampled := sum(each.unsampled_requests for each in self.traces.coverage):
            return f"{subject} no request: sampling left out all {unsampled:,}."
        if self.traces.other_spans or self._phases:
            return f"{subject} {count(self.traces.spans, 'span')}, but no vLLM request."
        if self.traces.warnings:
            return "No request could be read."
        return f"{subject} no spans. A request is written a moment after it ends."


def _name_servers(servers: Sequence[Server]) -> None:
    """By the host; on a shared one, also by the first label that tells it from the others."""

    def labels(server: Server) -> list[str | None]:
        instance = server.resource.get("service.instance.id", "")
        # The export process adds eight digits to the id that it was given, or to the host's name.
        given = re.fullmatch(r"(.+)-[0-9a-f]{8}", instance)
        known = map(server.resource.get, ("service.name", "k8s.pod.name"))
        return [*known, given[1] if given and given[1] != server.host else None, instance[-8:]]

    hosts = Counter(server.host for server in servers)
    uses = Counter((server.host, *pair) for server in servers for pair in enumerate(labels(server)))
    for server in servers:
        own = [x for at, x in enumerate(labels(server)) if x and uses[server.host, at, x] == 1]
        server.name = server.host + (f"/{own[0]}" if own and hosts[server.host] > 1 else "")
