"""What the tools keep of a trace file. Slots and no raw attributes: a million spans must fit.

Times are Unix nanoseconds, lengths are seconds, and None means that the trace does not say.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm_tracing.names import TIME_PARTS

_TIMES = struct.Struct(f"{len(TIME_PARTS)}d")


def pack_times(times: dict[str, float]) -> bytes:
    """A dict of floats would be the largest part of a request."""
    return _TIMES.pack(*[times.get(part, -1.0) for part in TIME_PARTS])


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
    id: str | None = None
    engine: int | None = None
    finish_status: str | None = None
    last_phase: str | None = None
    abort_reason: str | None = None
    abort_unconfirmed: bool = False
    error_type: str | None = None
    partial: bool = False
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    local_cached_tokens: int | None = None
    external_cached_tokens: int | None = None
    drafted_tokens: int | None = None
    accepted_tokens: int | None = None
    preemptions: int = 0
    recomputed_tokens: int | None = None
    longest_gap: float | None = None
    stall_time: float | None = None
    culprit_id: str | None = None
    culprit_tokens: int | None = None
    culprit_key: str | None = None
    phases: Sequence[Phase] = ()


@dataclass(slots=True, eq=False)
class Request:
    """One `llm_request`, or an `llm_core` that has none in the file (`core_only`)."""

    key: str
    id: str
    start_ns: int
    end_ns: int
    outcome: str
    packed_times: bytes
    model: str | None = None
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
    cores_omitted: int = 0
    cores: Sequence[Core] = ()
    culprit: "Request | None" = None
    victims: Sequence["Request"] = ()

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
        parts = zip(TIME_PARTS, _TIMES.unpack(self.packed_times), strict=True)
        return {part: seconds for part, seconds in parts if seconds >= 0}

    @property
    def bottleneck(self) -> str | None:
        times = self.times
        return max(times, key=times.__getitem__, default=None)

    @property
    def last_core(self) -> Core | None:
        """The core that `times` follows."""
        return max(self.cores, key=lambda core: core.end_ns, default=None)

    @property
    def stalled_core(self) -> Core | None:
        """The core that lost most to other requests' prefill; one with a culprit comes first."""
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
    def culprit_id(self) -> str | None:
        """Known even when the culprit's own trace is not in the file."""
        core = self.stalled_core
        return core.culprit_id if core else None

    @property
    def longest_gap(self) -> float | None:
        return max((core.longest_gap for core in self.cores if core.longest_gap), default=None)

    @property
    def preemptions(self) -> int:
        return sum(core.preemptions for core in self.cores)

    def wait_reason(self, phase_name: str) -> str | None:
        """What held the longest `queue` or `preempted` phase of the last core."""
        core = self.last_core
        waits = [phase for phase in core.phases if phase.name == phase_name] if core else []
        return max(waits, key=lambda phase: phase.seconds).wait_reason if waits else None

    def timeline(self) -> list[Phase]:
        """Its life in order, along the last core, clipped to the request."""
        core = self.last_core
        if core is None or not core.phases:
            return self._timeline_from_times()
        # After a stop string or a disconnect, the core runs on while the response is ending.
        respond_ns = self.end_ns - round(self.times.get("respond", 0.0) * 1e9)
        timeline, cursor = [], self.start_ns
        for phase in (Phase(self.start_ns, core.phases[0].start_ns, "preprocess"), *core.phases):
            start, end = max(phase.start_ns, cursor), min(phase.end_ns, respond_ns)
            if end > start:
                timeline.append(Phase(start, end, phase.name, phase.wait_reason))
                cursor = end
        if cursor < self.end_ns:
            timeline.append(Phase(cursor, self.end_ns, "respond"))
        return timeline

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
    """Everything read from one or more files. Requests are in order of arrival."""

    files: list[str]
    requests: list[Request] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    simulated: bool = False
    spans: int = 0
    duplicate_spans: int = 0
    other_spans: int = 0
