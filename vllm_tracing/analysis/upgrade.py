"""Makes today's spans of those of formats 1 and 2. No other reader knows of versions.

Neither format says which it is, but only format 2 has verdicts. Format 1 has the time that others'
prefill took of a core's decode. It also names the largest prefill that the core had met, however
little that had cost, so such a name is kept only if the file bears it out.
"""

import functools
from collections.abc import Sequence

import numpy as np

from vllm_tracing.analysis.model import Core, Request, Server
from vllm_tracing.analysis.otlp import Json, Span
from vllm_tracing.schema.attributes import from_attributes
from vllm_tracing.schema.causes import NO_LOSS, threshold
from vllm_tracing.schema.coverage import FORMAT_ATTRIBUTE
from vllm_tracing.schema.verdict import Culprit

_ENOUGH_PREFILLS = 8
# How much slower than the median prefill, token for token, a culprit's own work may plausibly be.
_SLOWEST_PREFILL = 2
_LATER_SETTINGS = frozenset(
    "kv_cache_groups kv_cache_kinds sliding_window windowed_share prefix_cache_retention_interval "
    "max_cudagraph_capture_size prefill_context_parallel_size prefill_hold_ttft_weight "
    "renderer_num_workers".split()
)


def unrecorded_settings(server: Server) -> frozenset[str]:
    """Those whose absence from its files does not mean that they were off."""
    return frozenset() if FORMAT_ATTRIBUTE in server.resource else _LATER_SETTINGS


class Upgrade:
    def __init__(self) -> None:
        self.stalls: dict[Core | None, float] = {}  # What others' prefill took of its decode.
        self._suspects: dict[Core, tuple[Culprit, str | None]] = {}  # With the trace id.

    def note(self, core: Core, span: Span, attributes: Json) -> None:
        if isinstance(stall := attributes.get("vllm.stall.time"), float | int) and stall > 0:
            self.stalls[core] = stall
            if "vllm.stall.culprit.request_id" in attributes:
                renamed = {key.replace(".stall.", "."): value for key, value in attributes.items()}
                suspect, link = from_attributes(Culprit, renamed), span.first_link()
                suspect.cause, suspect.span_id = "others_prefill", link.span_id if link else None
                self._suspects[core] = suspect, link.trace_id if link else None

    def finish(self, requests: Sequence[Request]) -> None:
        """Call it when the requests have their cores."""
        old = [request for request in requests if FORMAT_ATTRIBUTE not in request.server.resource]

        @functools.cache
        def prefills_of(*engine: object) -> _Prefills:
            cores = (core for request in requests for core in request.cores)
            return _Prefills([core for core in cores if (core.server, core.engine) == engine])

        for request in old:
            verdict = request.verdict
            # A new dictionary, as an emptied one keeps its room.
            request.others = {k: v for k, v in request.others.items() if k != "vllm.bottleneck"}
            if verdict.advice and not verdict.advice_for:
                verdict.advice_for = _subject_of_advice(request)
            if not verdict.ledger and (named := [c for c in request.cores if c in self._suspects]):
                core = max(named, key=self.stalls.__getitem__)
                (suspect, trace_id), stall = self._suspects[core], self.stalls[core]
                suspect.seconds = prefills_of(core.server, core.engine).share(core, stall, suspect)
                if suspect.seconds >= max(threshold(request.seconds), stall / 3):
                    verdict.culprit, request.linked_trace_id = suspect, trace_id


def _subject_of_advice(request: Request) -> str | None:
    verdict = request.verdict
    cause = verdict.culprit.cause if verdict.culprit else verdict.cause
    if cause in NO_LOSS:
        return "api_blocked" if request.held else None
    if cause == "cache_miss" and request.main_core:
        return request.main_core.miss_reason
    return "preempted" if cause == "queue_kv_cache" and request.preemptions else cause


class _Prefills:
    """The prompt tokens that one engine computed, spread evenly over each prefill phase."""

    def __init__(self, cores: list[Core]) -> None:
        self._origin_ns, rows = cores[0].start_ns, []
        for core in cores:
            cached = (core.local_cached_tokens or 0) + (core.external_cached_tokens or 0)
            tokens = (core.prompt_tokens or 0) - cached
            first = next((p for p in core.phases if p.name == "prefill" and p.seconds), None)
            if first and tokens > 0:
                rows.append((self._at(first.start_ns), first.seconds, tokens / first.seconds))
        starts, lengths, rates = np.array(rows or [(0, 0, 0)], float).T
        order = np.argsort(times := np.concatenate([starts, starts + lengths]))
        self._times, levels = times[order], np.concatenate([rates, -rates])[order].cumsum()
        self._done = np.concatenate([[0], (levels[:-1] * np.diff(self._times)).cumsum()])
        self._pace = float(np.median(1 / rates)) if len(rows) >= _ENOUGH_PREFILLS else np.inf

    def _at(self, time_ns: int) -> float:
        return (time_ns - self._origin_ns) / 1e9

    def share(self, victim: Core, stall: float, suspect: Culprit) -> float:
        """The seconds of the victim's stall that the suspect's tokens can account for."""
        if not (tokens := suspect.prefill_tokens):
            return stall
        decodes = [phase for phase in victim.phases if phase.name == "decode"]
        edges = [self._at(edge) for phase in decodes for edge in (phase.start_ns, phase.end_ns)]
        done = np.interp(edges, self._times, self._done)
        met = float((done[1::2] - done[::2]).sum())
        return min(stall * tokens / max(met, tokens), _SLOWEST_PREFILL * self._pace * tokens)
