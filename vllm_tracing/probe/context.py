"""Whose child a request is, the ids of its spans, and the head-sampling decision."""

import functools
import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from vllm_tracing import guard
from vllm_tracing.schema import settings
from vllm_tracing.schema.records import (
    DECISION,
    NO_ORIGIN,
    NO_SPAN,
    OUTSIDE_RATIO,
    REFUSED_BY_CALLER,
    REQUEST_SPAN_ID,
    SAMPLED,
    TRACE_ID,
    Parent,
)

MAX_TRACESTATE = 512
MAX_HEADER = 8192
_MOST_MEMBERS, _LONG_MEMBER = 32, 128
_LONGEST_TRACESTATE = _MOST_MEMBERS * (256 + 256 + 3)
_ALL_IDS = 2**64
_SAMPLED, _RANDOM = 0x01, 0x02  # W3C trace flags.
_TRACEPARENT = re.compile(r"(?!ff)([0-9a-f]{2})-([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{2})(-.*)?")
_TRACESTATE_MEMBER = re.compile(r"[a-z0-9][a-z0-9_*/@-]{0,255}=[ -+\--<>-~]{1,256}")

# Ids come from the OS, in bulk. vLLM seeds `random`, so using it would repeat our ids and change
# the numbers that vLLM draws.
_spare_ids: list[str] = []
forget_spare_ids = _spare_ids.clear  # A fork or a restored snapshot shares them with another copy.
os.register_at_fork(after_in_child=forget_spare_ids)


class Caller(Struct, frozen=True):
    trace_id: str
    sampled: bool
    parent: Parent


def _new_ids() -> str:
    """A trace id and two span ids, as one string."""
    try:
        return _spare_ids.pop()
    except IndexError:
        ids, *more = os.urandom(32 * 256).hex(" ", 32).split()
        _spare_ids.extend(more)
        return ids


def new_span_id() -> str:
    return _new_ids()[:16]


def untraced_join_key() -> str:
    """For a request that gets no spans. The core follows it still, as it can delay others."""
    return NO_ORIGIN + REFUSED_BY_CALLER + _new_ids()[:32] + NO_SPAN + new_span_id()


def current_span(*, only_recording: bool = False) -> Caller | None:
    """The application's current OpenTelemetry span. Without that module loaded there is none."""
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None or not sys.modules["opentelemetry.context"].get_current():
        return None
    span = trace.get_current_span()
    if span is trace.INVALID_SPAN or (only_recording and not span.is_recording()):
        return None
    return _from_span(span)


def _from_span(span: Any) -> Caller | None:
    context = span.get_span_context()
    if not context.is_valid:
        return None
    state = _tracestate(context.trace_state.to_header()) if context.trace_state else ""
    is_random = bool(context.trace_flags & _RANDOM)
    parent = Parent(f"{context.span_id:016x}", state, bool(context.is_remote), is_random)
    return Caller(f"{context.trace_id:032x}", bool(context.trace_flags.sampled), parent)


def _tracestate(header: str) -> str:
    """The well-formed members that fit. W3C says to drop long ones first, then from the end."""
    if not header:
        return ""
    members = header[:_LONGEST_TRACESTATE].split(",", 64)
    if len(header) > _LONGEST_TRACESTATE or len(members) > 64:
        members.pop()  # It was cut short, or holds all the rest.
    by_key: dict[str, str] = {}
    for member in map(str.strip, members):
        if len(by_key) < _MOST_MEMBERS and _TRACESTATE_MEMBER.fullmatch(member):
            by_key.setdefault(member.partition("=")[0], member)
    kept = list(by_key.values())
    excess = len(",".join(kept)) - MAX_TRACESTATE
    if excess > 0:
        long = [member for member in kept if len(member) > _LONG_MEMBER]
        short = [member for member in kept if len(member) <= _LONG_MEMBER]
        for member in reversed(short + long):
            kept.remove(member)
            excess -= len(member) + 1
            if excess <= 0:
                break
    return ",".join(kept)


def lower_cased(headers: Mapping[str, Any]) -> dict[str, str]:
    """The `trace_headers` of a direct call can hold anything."""
    return {str(name).lower(): text for name, text in headers.items() if isinstance(text, str)}


def _from_w3c(headers: Mapping[str, str]) -> Caller | None:
    """The API's parser would be imported into every vLLM process, and keeps any length of state."""
    match = _TRACEPARENT.fullmatch(headers.get("traceparent", "").strip())
    if not match or (match[1] == "00" and match[5]):
        return None
    if not int(match[2], 16) or not int(match[3], 16):
        return None
    flags = int(match[4], 16)
    state = _tracestate(headers.get("tracestate", ""))
    parent = Parent(match[3], state, is_remote=True, has_random_trace_id=bool(flags & _RANDOM))
    return Caller(match[2], bool(flags & _SAMPLED), parent)


def response_headers(key: str, parent: Parent | None) -> list[tuple[bytes, bytes]]:
    """The two headers that lead a client to its trace. `key` is a request key or a join key."""
    flags = (key[DECISION] == SAMPLED) | (_RANDOM if parent and parent.has_random_trace_id else 0)
    value = f"00-{key[TRACE_ID]}-{key[REQUEST_SPAN_ID]}-{flags:02x}".encode()
    return [(b"traceresponse", value), (b"server-timing", b"trace;desc=" + value)]


def _from_propagator(propagator: Any, headers: Mapping[str, str]) -> Caller | None:
    from opentelemetry.trace import get_current_span

    bounded = {name: text for name, text in headers.items() if len(text) <= MAX_HEADER}
    return _from_span(get_current_span(propagator.extract(bounded)))


def _load_propagator(name: str) -> Callable[[Mapping[str, str]], Caller | None] | None:
    if name == "tracecontext":
        return _from_w3c
    from importlib.metadata import entry_points

    for point in entry_points(group="opentelemetry_propagator", name=name):
        with guard.guarded(f"the propagator {name}"):
            return functools.partial(_from_propagator, point.load()())
    guard.warn_once(
        f"propagator {name}",
        f"{settings.PROPAGATORS.variable} names {name[:80]!r}, which no installed package offers.",
    )
    return None


class Policy:
    """The propagators, read once for an engine, and the sampler, which follows its settings.

    The standard samplers are three lines; importing the SDK for them would cost every vLLM
    process far more.
    """

    def __init__(self, origin: str = NO_ORIGIN) -> None:
        self.origin = origin
        settings.follow(self._read_sampler)
        names = settings.PROPAGATORS.get()
        # As in the SDK, the last that finds a caller wins, and `none` switches all of them off.
        loaded = [_load_propagator(name) for name in names if name not in ("baggage", "none")]
        self._propagators = [] if "none" in names else [each for each in reversed(loaded) if each]
        # Another propagator may read any header.
        only_w3c = set(self._propagators) <= {_from_w3c}
        self.header_names = ("traceparent", "tracestate") if only_w3c else None

    def _read_sampler(self) -> None:
        """A plug-in sampler decides later, in the export process. Until then, every request that
        its caller has not declined counts as sampled.
        """
        name = settings.SAMPLER.get()
        if name not in settings.STANDARD_SAMPLERS:
            name = settings.SAMPLER.default
        ratio = settings.SAMPLER_ARG.get() if name.endswith("ratio") else 1.0
        # A trace is sampled if the low 64 bits of its id are below this.
        bound = round(ratio * _ALL_IDS)
        # One assignment, so that a request on another thread never sees half of a change.
        self._sampler = name.startswith("parentbased_"), name.endswith("always_off"), bound

    def caller_in(self, headers: Mapping[str, Any]) -> Caller | None:
        texts = lower_cased(headers)
        for extract in self._propagators:
            if caller := extract(texts):
                return caller
        return None

    def new_join_key(self, caller: Caller | None) -> str:
        ids, (follows_parent, is_off, bound) = _new_ids(), self._sampler
        if caller is not None:
            ids = caller.trace_id + ids[32:]
        if caller is not None and follows_parent:
            decision = SAMPLED if caller.sampled else REFUSED_BY_CALLER
        elif is_off:
            decision = REFUSED_BY_CALLER
        elif bound == _ALL_IDS or int(ids[16:32], 16) < bound:
            decision = SAMPLED
        else:
            decision = OUTSIDE_RATIO if caller is None or caller.sampled else REFUSED_BY_CALLER
        return f"{self.origin}{decision}{ids}"
