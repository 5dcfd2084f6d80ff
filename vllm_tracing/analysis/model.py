"""What the tools keep of a trace file. Slots and no raw attributes: a million spans must fit.

Times are Unix nanoseconds, lengths are seconds, and None means that the trace does not say.
"""

import struct
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from sys import intern
from typing import NamedTuple

from vllm_tracing.analysis.engines import Coverage, Event, Server, Timeline

_DOUBLE = struct.Struct("d")


class Seconds:
    """Lengths by name. A dict of floats would be the largest part of a request."""

    __slots__ = ("_names", "_packed")

    def __init__(self, names: tuple[str, ...], values: Iterable[float]) -> None:
        self._names, self._packed = names, array("d", values).tobytes()

    @classmethod
    def of(cls, lengths: Mapping[str, float]) -> "Seconds":
        return cls(tuple(map(intern, lengths)), lengths.values())

    def unpack(self) -> dict[str, float]:
        return dict(zip(self._names, array("d", self._packed), strict=False))

    def get(self, name: str) -> float | None:
        if name not in self._names:
            return None
        seconds: float = _DOUBLE.unpack_from(self._packed, 8 * self._names.index(name))[0]
        return seconds


class Phase(NamedTuple):
    start_ns: int
    end_ns: int
    name: str
    wait_reason: str | None = None

    @property
    def seconds(self) -> float:
        return (self.end_ns - self.start_ns) / 1e9


@dataclass(slots=True, eq=False)
class Core:
    """One `llm_core`. A key is a trace id followed by a span id."""

    key: str
    parent_key: str
    start_ns: int
    end_ns: int
    server: Server
    id: str | None = None
    engine: int | None = None
    finish_status: str | None = None
    last_phase: str | None = None
    abort_reason: str | None = None
    abort_unconfirmed: bool = False
    error_type: str | None = None
    partial: bool = False
    followed: bool = False  # Among several, it is one of those that `vllm.time.*` follows.
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    local_cached_tokens: int | None = None
    external_cached_tokens: int | None = None
    miss_reason: str | None = None
    missed_tokens: int | None = None
    miss_age: float | None = None
    drafted_tokens: int | None = None
    accepted_tokens: int | None = None
    preemptions: int = 0
    recomputed_tokens: int | None = None
    longest_gap: float | None = None
    stall_time: float | None = None
    # These are `vllm.stall.culprit.*`, which is about decode only. See also `Request.blame`.
    culprit_id: str | None = None
    culprit_tokens: int | None = None
    culprit_key: str | None = None
    culprit: "Request | None" = None
    phases: Sequence[Phase] = ()
    phases_omitted: int = 0
    labels: Mapping[str, str] | None = None  # The attributes that the reader was asked to keep.


class Verdict(NamedTuple):
    """What the tracer decided when it wrote the span: `vllm.cause.*` and what it cost others."""

    ledger: Seconds
    cause: str | None
    text: str | None
    advice: str | None
    unusual: bool
    shared_by: int | None
    unpriced: str | None
    delayed_others: float | None
    device_time: float | None


class Held(NamedTuple):
    """Tokens that the engine had made, and that the client was sent late."""

    by: str
    at: str | None
    seconds: float


class CrashRole(NamedTuple):
    id: str
    role: str | None
    just_joined: bool


class ApiNotes(NamedTuple):
    """What only a few requests have to say about the API server."""

    custom_id: str | None = None
    held: Held | None = None
    blocked_time: float | None = None
    blocked_by: str | None = None
    blocking_time: float | None = None
    media_fetch_time: float | None = None
    refusal_kind: str | None = None
    refusal_parameter: str | None = None


@dataclass(slots=True, eq=False)
class Blame:
    """A request's culprit, which is a request, a tenant or both, and the culprit's own share."""

    request_id: str | None
    tenant: str | None
    seconds: float
    cause: str | None
    key: str | None
    request: "Request | None" = None  # None if the culprit's own trace is not in the files.


@dataclass(slots=True, eq=False)
class Request:
    """One `llm_request`, or an `llm_core` that has none in the file (`core_only`)."""

    key: str
    id: str
    start_ns: int
    end_ns: int
    server: Server
    outcome: str
    parts: Seconds
    model: str | None = None
    tenant: str | None = None
    operation: str | None = None
    route: str | None = None
    http_status: int | None = None
    error_type: str | None = None
    kept_for: str | None = None
    partial: bool = False
    core_only: bool = False
    has_caller: bool = False
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    first_token: float | None = None
    # These three are as the client was sent them, where the engine's own view can differ.
    first_chunk: float | None = None
    stream_gap: float | None = None
    client_finish: str | None = None
    preprocess_parts: Seconds | None = None
    api: ApiNotes = ApiNotes()
    shape: Sequence[tuple[str, str]] = ()  # `vllm.request.*`, without the prefix.
    labels: Mapping[str, str] | None = None  # The attributes that the reader was asked to keep.
    cores_omitted: int = 0
    cores: Sequence[Core] = ()
    main_core: Core | None = None  # The one that `times` follows, or the last of several in turn.
    verdict: Verdict | None = None  # None in the files of 0.1.0.
    crash: CrashRole | None = None
    blame: Blame | None = None
    victims: Sequence["Request"] = ()  # Those whose `blame` names it, the worst hit first.

    @property
    def trace_id(self) -> str:
        return self.key[:32]

    @property
    def span_id(self) -> str:
        return self.key[32:]

    @property
    def seconds(self) -> float:
        return (self.end_ns - self.start_ns) / 1e9

    @property
    def times(self) -> dict[str, float]:
        """`vllm.time.*`, for the parts that it reached."""
        return self.parts.unpack()

    @property
    def bottleneck(self) -> str | None:
        times = self.times
        return max(times, key=times.__getitem__, default=None)

    @property
    def was_turned_away(self) -> bool:
        return self.outcome in ("validation_error", "unauthorized", "overloaded")

    @property
    def followed_cores(self) -> Sequence[Core]:
        """A call can make engine requests in turn: beams, long audio, a tool loop."""
        followed = [core for core in self.cores if core.followed]
        return followed or ([self.main_core] if self.main_core else [])

    @property
    def culprit(self) -> "Request | None":
        return self.blame.request if self.blame else None

    @property
    def culprit_id(self) -> str | None:
        """Known even when the culprit's own trace is not in the file."""
        return self.blame.request_id if self.blame else None

    @property
    def stalled_core(self) -> Core | None:
        """The core that lost most to other requests' prefill; one with a culprit comes first."""
        if len(self.cores) == 1:
            return core if (core := self.cores[0]).stall_time or core.culprit_id else None
        return max(
            (core for core in self.cores if core.stall_time or core.culprit_id),
            key=lambda core: (core.culprit_id is not None, core.stall_time or 0),
            default=None,
        )

    @property
    def stall_time(self) -> float:
        core = self.stalled_core
        return core.stall_time or 0.0 if core else 0.0

    @property
    def longest_gap(self) -> float | None:
        return max([core.longest_gap or 0.0 for core in self.cores] or [0.0]) or None

    @property
    def per_token(self) -> float | None:
        """TPOT: the mean time for each token after the first."""
        core = self.main_core
        if core is None or (tokens := core.output_tokens or 0) < 2 or self.parts.get("idle"):
            return None
        for phase in core.phases:
            if phase.name == "decode":
                return (core.end_ns - phase.start_ns) / 1e9 / (tokens - 1)
        return None

    @property
    def preemptions(self) -> int:
        return sum([core.preemptions for core in self.cores])

    def wait_reason(self, phase_name: str) -> str | None:
        """What held the main core longest, in its longest `queue` or `preempted` phase."""
        reason, longest = None, -1
        for start_ns, end_ns, name, its_reason in self.main_core.phases if self.main_core else ():
            if name == phase_name and end_ns - start_ns > longest:
                reason, longest = its_reason, end_ns - start_ns
        return reason

    def timeline(self) -> list[Phase]:
        """Its life in order, along the followed cores, clipped to the request."""
        cores = self.followed_cores
        is_whole = all(core.phases and not core.phases_omitted for core in cores)
        if not cores or not is_whole or self._lacks_rounds():
            return self._timeline_from_times()
        # After a stop string or a disconnect, the core runs on while the response is ending.
        respond_ns = self.end_ns - round((self.parts.get("respond") or 0.0) * 1e9)
        timeline, cursor = [], self.start_ns
        for core in cores:
            for phase in (Phase(cursor, core.phases[0].start_ns, "preprocess"), *core.phases):
                start, end = max(phase.start_ns, cursor), min(phase.end_ns, respond_ns)
                if end > start:
                    timeline.append(Phase(start, end, phase.name, phase.wait_reason))
                    cursor = end
        if cursor < self.end_ns:
            timeline.append(Phase(cursor, self.end_ns, "respond"))
        return timeline

    def _lacks_rounds(self) -> bool:
        """Earlier rounds that are unmarked or left out would be drawn as a long preprocess."""
        if len(self.cores) < 2:
            return False
        preprocess = self.parts.get("preprocess") or 0.0
        return (self.followed_cores[0].start_ns - self.start_ns) / 1e9 > preprocess + 0.001

    def _timeline_from_times(self) -> list[Phase]:
        timeline, cursor = [], self.start_ns
        for name, seconds in self.times.items():
            end = min(cursor + round(seconds * 1e9), self.end_ns)
            if end > cursor:
                timeline.append(Phase(cursor, end, name))
                cursor = end
        return timeline


@dataclass(slots=True)
class Traces:
    """Everything read from one or more files. Requests and events are in order of their start."""

    files: list[str]
    requests: list[Request] = field(default_factory=list)
    timelines: list[Timeline] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    coverage: list[Coverage] = field(default_factory=list)
    servers: list[Server] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # Every attribute seen on a request, if the reader was asked to keep any.
    attribute_names: set[str] = field(default_factory=set)
    simulated: bool = False
    spans: int = 0
    duplicate_spans: int = 0
    other_spans: int = 0

    @property
    def sampling_ratios(self) -> list[float]:
        return sorted({each.ratio for each in self.coverage if each.ratio is not None})

    def extent(self) -> tuple[int, int]:
        """From the first arrival to the last end, with any freeze or crash."""
        events = [event for event in self.events if event.is_trouble or not self.requests]
        spans: list[Request | Event] = [*self.requests, *events]
        return min([span.start_ns for span in spans]), max([span.end_ns for span in spans])
