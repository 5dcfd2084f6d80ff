"""An installed `Sampler`, asked once for each request after it has ended."""

import time
from collections import OrderedDict
from typing import Any, NamedTuple

from msgspec.structs import replace

from vllm_tracing.daemon.export.otlp.model import Attributes, Span
from vllm_tracing.daemon.export.plugins.loading import Plugin, PluginError, find
from vllm_tracing.daemon.export.plugins.sdk_spans import kind_of, known, parent_context
from vllm_tracing.schema import settings

GROUP = "opentelemetry_traces_sampler"
FALLBACK_RATIO = 0.01
TIMEOUT = 1.0
# The export process waits for each decision, so a sampler that is always slow is left out a while.
SLOW_SECONDS, SLOW_CALLS, PAUSE_SECONDS = 0.02, 10, 30.0
_MOST_ADDITIONS = 20_000


class _Result(NamedTuple):
    sampled: bool
    attributes: Attributes  # Only those that the sampler added.
    trace_state: str | None
    seconds: float


class SamplerPlugin(Plugin):
    def __init__(self, name: str) -> None:
        # By the id of the root span, until its trace is exported.
        self._additions: OrderedDict[str, _Result] = OrderedDict()
        self._slow_calls, self._paused_until = 0, 0.0
        fallback = (
            f"In its place, {FALLBACK_RATIO:.0%} of requests are sampled, and those whose caller is"
        )
        super().__init__("sampler", name, fallback)
        self.wait_until_loaded()

    def create(self) -> Any:
        sampler = find(self.name, GROUP)
        if isinstance(sampler, type) or not hasattr(sampler, "should_sample"):
            sampler = sampler(settings.text_of(settings.SAMPLER_ARG.variable) or None)
        if not hasattr(sampler, "should_sample"):
            raise PluginError(f"it gives {type(sampler).__name__}, not a Sampler")
        return sampler

    def keeps(self, spans: list[Span]) -> bool:
        """Whether to sample a request that its caller has not declined. Its root comes first."""
        if not spans:
            return False
        root = spans[0]
        try:
            if time.monotonic() < self._paused_until:
                raise PluginError(f"it took over {SLOW_SECONDS:g} s {SLOW_CALLS} times in a row")
            result = self.call(lambda sampler: _ask(sampler, root), TIMEOUT)
        except PluginError as error:
            self.failed(str(error))
            return bool(root.parent_id) or int(root.trace_id[16:], 16) < FALLBACK_RATIO * 2**64
        self._slow_calls = self._slow_calls + 1 if result.seconds > SLOW_SECONDS else 0
        if self._slow_calls >= SLOW_CALLS:
            self._paused_until = time.monotonic() + PAUSE_SECONDS
        if result.sampled and (result.attributes or result.trace_state is not None):
            self._additions[root.span_id] = result
            if len(self._additions) > _MOST_ADDITIONS:
                self._additions.popitem(last=False)
        return result.sampled

    def annotate(self, spans: list[Span]) -> list[Span]:
        """Add the attributes and the tracestate that the sampler gave with its decision."""
        result = self._additions.pop(spans[0].span_id, None) if spans else None
        if result is None:
            return spans
        spans = [replace(spans[0], attributes=spans[0].attributes | result.attributes), *spans[1:]]
        if result.trace_state is not None:
            spans = [replace(span, trace_state=result.trace_state) for span in spans]
        return spans


def _ask(sampler: Any, root: Span) -> _Result:
    started, given = time.monotonic(), known(root.attributes)
    result = sampler.should_sample(
        parent_context(root), int(root.trace_id, 16), root.name, kind_of(root), dict(given), []
    )
    added = {key: value for key, value in (result.attributes or {}).items() if key not in given}
    state = result.trace_state.to_header() if result.trace_state else root.trace_state
    return _Result(
        sampled=result.decision.is_sampled(),
        attributes=added,
        trace_state=None if state == root.trace_state else state,
        seconds=time.monotonic() - started,
    )
