"""Hooks on the OutputProcessor, where the API side meets each engine request."""

import sys
from asyncio import CancelledError
from collections.abc import Iterator, Mapping
from itertools import islice
from time import monotonic, monotonic_ns
from typing import Any

from vllm_tracing import guard
from vllm_tracing.probe.extractors import frontend as extract
from vllm_tracing.probe.extractors import refusals
from vllm_tracing.probe.extractors.fields import UNREADABLE
from vllm_tracing.probe.hooks.handoffs import FrontendRequest, Handoffs, current_add
from vllm_tracing.probe.hooks.loop_watch import loop_watch
from vllm_tracing.probe.hooks.owned import ATTRIBUTE, Owned
from vllm_tracing.schema.endings import Ending
from vllm_tracing.schema.records import JOIN_HEADER, ApiEnd, ApiInfo
from vllm_tracing.transport.sender import sender
from vllm_tracing.transport.trackers import MAX_SNAPSHOT_ROWS

_note = sender.note
_read_request, _read_finished = extract.REQUEST.of, extract.FINISHED.of
_read_processor = extract.PROCESSOR.of
# While the server is being stopped, these are all its doing.
_ENDINGS_OF_A_STOP = (Ending.CORE_ABORT, Ending.CLIENT_DISCONNECT, Ending.ENGINE_ERROR)


class FrontendState(Owned):
    """The engine requests that one OutputProcessor has open."""

    def __init__(self, processor: Any, *, is_traced: bool = True) -> None:
        """It is not traced if another process reports the same requests."""
        self.open: dict[str, FrontendRequest] = {}
        self._without_output: dict[str, FrontendRequest] = {}
        self._stranded: set[str] = set()  # Requests that are over, and that vLLM still holds.
        self.is_traced = is_traced
        self.stopping = self.failed = self._has_news = False
        self.last_failure = 0
        self._joins: bool | None = None  # Whether the join key can travel to the core.
        if is_traced:
            sender.start(self)
        self.handoffs = Handoffs()
        super().__init__(processor)

    def introduce(self, introduction: ApiInfo) -> None:
        self.introduction, self.handoffs.model = introduction, introduction.model
        _note(introduction)

    def added(self, arguments: Any, _: Any) -> None:
        request_id, headers, arrived, pooling = _read_request(request := arguments[0])
        if request_id is None or not self.is_traced:
            return
        if not self._joins or headers is UNREADABLE:
            headers = self._check_joining(request, headers)
        (states,) = _read_processor(self._owner())
        if (opened := self.open.get(request_id)) is not None:
            self._next_chunk(request_id, opened, extract.chunk_tokens(request), states)
        else:
            state = UNREADABLE if states is None else states.get(request_id, UNREADABLE)
            opened = self.handoffs.open(request, request_id, state, headers, arrived, pooling)
            if opened is None:
                return
            self.open[request_id] = self._without_output[request_id] = opened
            _note(opened.start)
        if self._joins:
            start = opened.start
            join_key = start.join_key if start.tenant is None else start.join_key + start.tenant
            # A new dict, as the choices of one prompt share the old one. Only our string goes in.
            request.trace_headers = (
                {**headers, JOIN_HEADER: join_key} if headers else {JOIN_HEADER: join_key}
            )

    def _check_joining(self, request: Any, headers: Any) -> Any:
        """Without the join key the core reports a request alone, as one on another host does."""
        if self._joins is not False:
            self._joins = headers is not UNREADABLE and extract.takes_our_header(request)
            if not self._joins:
                self.introduce(ApiInfo(self.handoffs.model, remote_cores=True))
        return None if headers is UNREADABLE else headers

    def _next_chunk(
        self, request_id: str, known: FrontendRequest, tokens: int | None, states: Any
    ) -> None:
        so_far = known.prompt_tokens
        known.prompt_tokens = None if tokens is None else so_far and so_far + tokens
        # The closing chunk of an idle streaming-input session ends it right here.
        if states is not None and request_id not in states:
            self.end(request_id, Ending.STOP)
        elif states is None and tokens == 0:
            self.end(request_id, None)

    def outputs_arriving(self, outputs: Any) -> Any:
        """Looks at outputs only while some request still awaits its first."""
        if waiting := self._without_output:
            now = monotonic_ns()
            for output in extract.outputs_for(outputs, waiting):
                first = extract.first_output(output)
                if first is not None and (request := waiting.pop(output.request_id, None)):
                    request.first_output = now
                    request.cached, request.dimensions = first
        return outputs

    def outputs_handled(self, outputs: Any, _: Any) -> None:
        loop_watch.last_progress = monotonic()
        if self.open and (states := _read_processor(self._owner())[0]) is not None:
            # Requests from a pause in tracing are in `states` only, and would hide a departure.
            if len(self.open) + len(self._stranded) != len(states):
                # An output that carries an error ends its request without the hook for finishes.
                with guard.guarded("the end of a request"):
                    for output in extract.outputs_for(outputs, self.open):
                        if output.request_id not in states:
                            self.end(output.request_id, *extract.ending_of(output))
                self._end_departed(states, None)
        if self._has_news:
            self._has_news = False
            sender.send()

    def finished(self, state: Any, finish_reason: Any) -> None:
        request_id, cached_remotely = _read_finished(state)
        if (request := self.open.get(request_id)) is not None:
            if request.first_output is not None:
                if cached_remotely is not None:
                    request.cached = cached_remotely
                elif request.cached is None:
                    request.cached = extract.cached_tokens(state)
            self.end(request_id, extract.ending(finish_reason))

    def aborting(self) -> Ending:
        """vLLM aborts while it handles a cancellation or a refusal; only that tells them apart."""
        handled, adding = sys.exc_info()[1], current_add.get()
        if isinstance(handled, CancelledError | GeneratorExit):
            return Ending.CLIENT_DISCONNECT
        if isinstance(handled, Exception) and adding is not None and adding.under_way:
            return refusals.of_type(type(handled)).ending
        return Ending.ABORT

    def aborted(self, ending: Ending | None, removed: Any) -> None:
        """Runs when vLLM raises too, as 0.10 does for a pooling request."""
        for request_id in removed if isinstance(removed, list) else ():
            self.end(request_id, ending)
            self._stranded.discard(request_id)
        if (states := _read_processor(self._owner())[0]) is not None:
            self._end_departed(states, ending)
        sender.send()

    def refused(self, request_ids: list[str], refusal: refusals.Refusal) -> None:
        (states,) = _read_processor(self._owner())
        for request_id in request_ids:
            self.end(request_id, refusal.ending, refusal.error_type)
            if states and request_id in states:  # vLLM never ends one that it could not send.
                self._stranded.add(request_id)

    def engine_failed(self, error: Any) -> None:
        self.failed = not self.stopping
        kind = type(error).__name__ if isinstance(error, BaseException) else None
        if kind is None:
            guard.failed("the engine's error", f"this vLLM uses a {type(error).__name__} for it")
        self.end_all(Ending.ENGINE_ERROR, kind)

    def end(self, request_id: str, ending: Ending | None, error_type: str | None = None) -> None:
        """The one way out, for every kind of end. Ending twice is harmless."""
        request = self.open.pop(request_id, None)
        if request is None:
            return
        if request.first_output is None:
            self._without_output.pop(request_id, None)
        # The end of its call will follow, and one write serves both.
        if request.call is None or request.call.scope is None:
            self._has_news = True
        if self.stopping and ending in _ENDINGS_OF_A_STOP:
            ending, error_type = Ending.SHUTDOWN, None
        content = None
        if request.captures:
            text = extract.output_text(request.detokenizer)
            content = request.messages, text and text[: self.handoffs.content_limit]
        end = ApiEnd(
            request.start,
            monotonic_ns(),
            ending,
            request.first_output,
            request.prompt_tokens,
            extract.output_tokens(request.detokenizer),
            request.cached,
            request.dimensions,
            error_type,
            content,
        )
        _note(end)

    def end_all(self, ending: Ending, error_type: str | None) -> None:
        self.last_failure = monotonic_ns()
        for request_id in list(self.open):
            self.end(request_id, ending, error_type)
        sender.send()

    def _end_departed(self, states: Mapping[str, Any], ending: Ending | None) -> None:
        """The last resort, for requests that left without passing a hook. It looks at them all."""
        if len(self.open) + len(self._stranded) > len(states):
            self._stranded &= states.keys()
        if len(self.open) + len(self._stranded) > len(states):
            for request_id in [known for known in self.open if known not in states]:
                self.end(request_id, ending)

    def entries(self) -> int:
        return len(self.open) + len(self._without_output)

    def rows(self) -> Iterator[tuple[str, int | None]]:
        for request in list(islice(self.open.values(), MAX_SNAPSHOT_ROWS)):
            yield request.start.join_key, extract.output_tokens(request.detokenizer)


def replace_builtin_span(processor: Any) -> Any:
    """The one call that we keep from vLLM, so that back ends count no request twice."""
    state = getattr(processor, ATTRIBUTE, None)
    return (lambda wrapped, args, kwargs: None) if state and state.is_traced else None
