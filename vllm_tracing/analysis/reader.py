"""Reads the spans of one or more files in one pass, whatever their order."""

import gc
import re
from collections import Counter
from collections.abc import Callable, Sequence

from vllm_tracing.analysis import otlp, source
from vllm_tracing.analysis.engine_spans import EngineSpans
from vllm_tracing.analysis.errors import UnreadableFile
from vllm_tracing.analysis.handover import join_halves
from vllm_tracing.analysis.joining import Joiner
from vllm_tracing.analysis.model import Server, Traces
from vllm_tracing.analysis.rebuilding import with_every_request
from vllm_tracing.analysis.request_log import LogReader
from vllm_tracing.analysis.skimming import Skimmer
from vllm_tracing.analysis.source import Source
from vllm_tracing.analysis.table import TableBuilder
from vllm_tracing.analysis.wording import count, label
from vllm_tracing.schema import names
from vllm_tracing.schema.coverage import FORMAT, FORMAT_ATTRIBUTE


def read_traces(
    paths: Sequence[Source],
    on_progress: Callable[[float | None, int], None] = lambda share, spans: None,
    *,
    by_node: bool = False,
    for_replay: bool = False,
    keep: int | None = None,
) -> Traces:
    """Raises UnreadableFile for a file of the wrong kind, or if no file holds a request.

    With `by_node`, the halves of a split request stay two requests, each on its own server. With
    `for_replay`, `requests` has one for each row of the log, whether or not it has a trace. With
    `keep`, only so many of the ordinary traces are decoded, which takes a fraction of the time.
    `on_progress` gets the share of the input that is read (None for a pipe), and the spans so far.
    """
    sizes = [source.size_of(path) for path in paths]
    # Skimming can turn out to have missed something, so it must be possible to read again.
    keep = None if None in sizes or "-" in paths else keep
    reader = _Reader(Traces(list(map(source.name_of, paths))), for_replay, keep)
    done, total = 0, 0 if None in sizes else sum(filter(None, sizes))

    def on_bytes(size: int) -> None:
        nonlocal done
        done += size
        on_progress(min(done / total, 1.0) if total else None, reader.traces.spans)

    # Nothing here is cyclic garbage, and the collector would walk all that is kept, many times.
    gc.disable()
    try:
        for path in paths:
            reader.read(path, on_bytes)
        traces = reader.finish()
    finally:
        gc.enable()
    if reader.has_skimmed_too_much():
        return read_traces(paths, on_progress, by_node=by_node)
    traces = traces if by_node else join_halves(traces)
    return with_every_request(traces) if for_replay else traces


class _Reader:
    def __init__(self, traces: Traces, for_replay: bool, keep: int | None) -> None:
        self.traces, self._builder = traces, TableBuilder()
        self._log = LogReader(self._builder, with_cores=for_replay)
        self._joiner, self._engine_spans = Joiner(), EngineSpans(traces)
        self._skimmer = Skimmer(self._builder, self._decode, keep or 0)
        self._add = self._decode if keep is None else self._skimmer.add
        self._servers: dict[tuple[str | None, ...], Server] = {}
        self._by_resource: dict[bytes, Server] = {}
        self._malformed: Counter[str] = Counter()  # By the file in which their server was last.
        self._file_of: dict[Server, str] = {}

    def read(self, path: Source, on_bytes: Callable[[int], None]) -> None:
        file = source.name_of(path)
        for document in source.documents(path, on_bytes, self.traces.warnings):
            self._malformed[file] += document.malformed
            for batch in document.resource_spans:
                if (server := self._by_resource.get(resource := bytes(batch.resource))) is None:
                    server = self._by_resource[resource] = self._server_of(resource, file)
                self._file_of[server] = file
                for scope in batch.scope_spans:
                    self.traces.spans += len(scope.spans)
                    self._add(scope.spans, server)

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

    def _decode(self, spans: Sequence[otlp.Span], server: Server) -> None:
        for span in spans:
            try:
                if span.name == names.REQUEST_LOG_SPAN:
                    self._skimmer.on_rows(self._log.add(span, server))
                elif not (self._joiner.add(span, server) or self._engine_spans.add(span, server)):
                    self.traces.other_spans += 1
            except otlp.MALFORMED:
                self._malformed[self._file_of[server]] += 1

    def finish(self) -> Traces:
        traces = self.traces
        self._skimmer.finish()
        self._engine_spans.finish()
        for name, skipped in (+self._malformed).items():
            traces.warnings.append(f"{name}: skipped {count(skipped, 'malformed span')}.")
        self._builder.add_traces(requests := self._joiner.finish(self._skimmer.skimmed))
        if not (self._builder.size or traces.events):
            raise UnreadableFile(" ".join([self._why_empty(), *traces.warnings]))
        if strays := self._joiner.stray_phases:
            traces.warnings.append(
                f"Left out {count(strays, 'phase span')} whose llm_core is missing. "
                "If the file was rotated, name its neighbours too."
            )
        self._log.finish(traces)
        # Other services' resources are in `_servers` too, and are no vLLM servers.
        cores = [core for request in requests for core in request.cores]
        others = [each.server for each in (*cores, *traces.timelines, *traces.events)]  # type: ignore[attr-defined]
        traces.servers = list(dict.fromkeys(traces.rows["server"].tolist() + others))
        _name_servers(traces.servers)
        return traces

    def has_skimmed_too_much(self) -> bool:
        """Several crashes are set against all other traces. A bare id could be any trace's."""
        rows, marks = self.traces.rows, {r.crash.id for r in self.traces.requests if r.crash}
        crashes = max(len(marks), sum(each.kind == "crash" for each in self.traces.events))
        is_bare = rows.has("culprit_id") & (rows["culprit_id"] == rows["culprit_span_id"])
        is_lacking = crashes > 1 or is_bare.any() or self._joiner.has_late_cores
        return bool(self._skimmer.skimmed and is_lacking)

    def _why_empty(self) -> str:
        files = self.traces.files
        subject = f"{files[0]} holds" if len(files) == 1 else "These files hold"
        if self._joiner.has_met_namesakes:
            return (
                f"{subject} spans of another tracer, such as vLLM's built-in one. They have this "
                "one's names, but no phases or causes. Start the server with vllm-tracing-run."
            )
        if unsampled := sum(each.unsampled_requests for each in self.traces.coverage):
            return f"{subject} no request: sampling left out all {unsampled:,}."
        if self.traces.other_spans or self._joiner.stray_phases:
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
