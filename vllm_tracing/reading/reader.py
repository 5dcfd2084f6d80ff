"""Joins the spans of one or more files into requests, in one pass and whatever their order."""

import gc
from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from vllm_tracing import names
from vllm_tracing.reading import formats, otlp, source
from vllm_tracing.reading.model import Core, Phase, Request, Traces, pack_times
from vllm_tracing.reading.source import UnreadableFile
from vllm_tracing.reading.wording import count

# Told the share of the input that is read (None for a pipe), and the spans so far.
OnProgress = Callable[[float | None, int], None]


def read_traces(paths: Sequence[str], on_progress: OnProgress | None = None) -> Traces:
    """Raises UnreadableFile for a file of the wrong kind, or if no file holds a request."""
    joiner = _Joiner(Traces([source.name_of(path) for path in paths]))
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
    def __init__(self, traces: Traces) -> None:
        self.traces = traces
        self._requests: dict[str, Request] = {}
        self._cores: dict[str, Core] = {}
        self._phases: defaultdict[str, dict[str, Phase]] = defaultdict(dict)
        self._malformed = 0
        self._foreign_requests = 0

    def read(self, path: str, on_bytes: Callable[[int], None]) -> None:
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

    def _add_batch(self, batch: Any) -> None:
        known = len(self._requests) + len(self._cores)
        try:
            resource, spans = formats.unpack(batch)
            for span in spans:
                self.traces.spans += 1
                try:
                    self._add_span(span)
                except otlp.MALFORMED:
                    self._malformed += 1
            if not self.traces.simulated and len(self._requests) + len(self._cores) > known:
                resource = otlp.attributes_of(resource)
                self.traces.simulated = otlp.is_true(resource.get(names.SIMULATED_RESOURCE))
        except otlp.MALFORMED:
            self._malformed += 1

    def _add_span(self, span: otlp.Json) -> None:
        name = span.get("name")
        if name in otlp.PHASE_SPANS:
            phase, span_id = otlp.phase_from(span), otlp.key_of(span)[32:]
            kept = self._phases[otlp.key_of(span, "parentSpanId")].setdefault(span_id, phase)
            self.traces.duplicate_spans += kept is not phase
        elif name == names.CORE_SPAN:
            core = otlp.core_from(span)
            self.traces.duplicate_spans += self._cores.setdefault(core.key, core) is not core
        elif name == names.REQUEST_SPAN and (request := otlp.request_from(span)):
            first = self._requests.setdefault(request.key, request)
            self.traces.duplicate_spans += first is not request
        else:
            self._foreign_requests += name == names.REQUEST_SPAN
            self.traces.other_spans += 1

    def finish(self) -> Traces:
        traces, requests = self.traces, self._requests
        families: defaultdict[str, list[Core]] = defaultdict(list)
        for core in self._cores.values():
            phases = self._phases.pop(core.key, {}).values()
            core.phases = tuple(sorted(phases, key=lambda phase: phase[:3]))
            families[core.parent_key].append(core)
        while families:
            parent_key, cores = families.popitem()
            if parent := requests.get(parent_key):
                parent.cores = tuple(sorted(cores, key=lambda core: (core.start_ns, core.key)))
            else:
                requests.update((core.key, _request_for(core)) for core in cores)
        if not requests:
            raise UnreadableFile(" ".join([self._why_empty(), *traces.warnings]))
        if strays := sum(map(len, self._phases.values())):
            traces.warnings.append(
                f"Left out {count(strays, 'phase span')} whose llm_core is missing. "
                "If the file was rotated, name its neighbours too."
            )
        # Two passes, since a tuple for each request would raise the peak.
        traces.requests = sorted(requests.values(), key=attrgetter("key"))
        traces.requests.sort(key=attrgetter("start_ns"))
        _link_culprits(traces.requests, requests)
        return traces

    def _why_empty(self) -> str:
        files = self.traces.files
        subject = f"{files[0]} holds" if len(files) == 1 else "These files hold"
        if self._foreign_requests:
            return (
                f"{subject} llm_request spans of another tracer, such as vLLM's built-in one, "
                "and those have no phases. Start the server with vllm-tracing-run."
            )
        if self.traces.spans:
            return f"{subject} {count(self.traces.spans, 'span')}, but no vLLM request."
        return f"{subject} no spans. A request is written a moment after it ends."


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
        core.key,
        core.id or core.key[32:],
        core.start_ns,
        core.end_ns,
        outcome,
        pack_times(times),
        error_type=core.error_type,
        partial=core.partial,
        core_only=True,
        input_tokens=core.prompt_tokens,
        output_tokens=core.output_tokens,
        cores=(core,),
    )


def _link_culprits(requests: list[Request], by_key: dict[str, Request]) -> None:
    blamed = [(r, core) for r in requests if (core := r.stalled_core) and core.culprit_id]
    wanted = {core.culprit_id for _, core in blamed if core.culprit_key not in by_key}
    # Clients can repeat an id, so it stands in for a link only where it is unique.
    by_id: dict[str | None, Request | None] = {}
    for request in requests:
        if request.id in wanted:
            by_id[request.id] = None if request.id in by_id else request
    victims: defaultdict[Request, list[Request]] = defaultdict(list)
    for victim, core in blamed:
        culprit = by_key.get(core.culprit_key or "")
        if culprit is None and (namesake := by_id.get(core.culprit_id)):
            overlaps = namesake.start_ns < victim.end_ns and victim.start_ns < namesake.end_ns
            if overlaps and (core.culprit_key is None or namesake.core_only):
                culprit = namesake
        if culprit is not None and culprit is not victim:
            victim.culprit = culprit
            victims[culprit].append(victim)
    for culprit, its_victims in victims.items():
        culprit.victims = sorted(its_victims, key=lambda victim: -victim.stall_time)
