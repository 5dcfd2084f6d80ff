"""What a trace file says about servers and their engines, as opposed to single requests."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

EventKind = Literal["startup", "freeze", "crash"]


class StepModelNote(NamedTuple):
    """What an engine had learned of its step times. `curve` and `seen` are JSON."""

    engine: int
    time_ns: int
    curve: str
    seen: str | None
    problem: str | None


@dataclass(slots=True, eq=False)
class Server:
    """One export process, so one run of a vLLM server on one host."""

    resource: dict[str, str]
    name: str = ""  # The host's name, and more where that is not unique in these files.
    settings: dict[str, str] = field(default_factory=dict)
    version: str | None = None  # vLLM's.
    step_models: list[StepModelNote] = field(default_factory=list)

    @property
    def host(self) -> str:
        return self.resource.get("host.name") or self.resource.get("service.name") or "server"


def name_servers(servers: Sequence[Server]) -> None:
    hosts = Counter(server.host for server in servers)
    services = Counter((server.host, server.resource.get("service.name")) for server in servers)
    for server in servers:
        server.name, service = server.host, server.resource.get("service.name")
        if hosts[server.host] > 1:
            instance = server.resource.get("service.instance.id", "")[-8:]
            server.name += f"/{service if services[server.host, service] == 1 else instance}"


class Second(NamedTuple):
    """One second of an engine's timeline. It covers all traffic, whatever the sampling."""

    start_ns: int
    running: float
    waiting: float
    kv_usage: float | None
    prefill_tokens: int
    decode_tokens: int
    slow_steps: Mapping[str, float]  # Seconds beyond the expected, by the ledger's cause.
    gap_lengths: Sequence[float]  # A histogram of the gaps between tokens, in seconds.
    gap_counts: Sequence[int]
    steps: int = 0
    busy: float = 0.0  # Seconds spent in steps.
    prefill: float = 0.0  # Of those, the seconds that went to prefill.

    @property
    def mean_gap(self) -> float | None:
        gaps = sum(self.gap_counts)
        return sum(map(float.__mul__, self.gap_lengths, self.gap_counts)) / gaps if gaps else None


@dataclass(slots=True, eq=False)
class Timeline:
    """An engine's seconds, in order. Those in which it was idle may be missing."""

    server: Server
    engine: int
    seconds: list[Second] = field(default_factory=list)


class Batch(NamedTuple):
    """The steps that were unfinished at a freeze or a crash. The lists of ids may be cut short."""

    size: int | None = None
    joined: int | None = None
    prefill_tokens: int | None = None
    decode_tokens: int | None = None
    request_ids: Sequence[str] = ()
    joined_ids: Sequence[str] = ()
    running: int | None = None
    waiting: int | None = None


@dataclass(slots=True, eq=False)
class Event:
    """A start, a freeze or a crash."""

    kind: EventKind
    id: str
    key: str
    server: Server
    start_ns: int
    end_ns: int
    engine: int | None = None
    of_event_loop: bool = False  # An API server froze, and no engine.
    # How a freeze ended, how the engine died in a crash, or the stage in which a start failed.
    state: str | None = None
    error_type: str | None = None
    signal: str | None = None
    batch: Batch = Batch()
    stacks: Sequence[str] = ()  # For each thread, its name and then a line for each frame.
    threads: Sequence[str] = ()
    stages: dict[str, float] = field(default_factory=dict)

    @property
    def is_trouble(self) -> bool:
        return self.kind != "startup" or bool(self.error_type or self.state)

    @property
    def seconds(self) -> float:
        return (self.end_ns - self.start_ns) / 1e9


class Coverage(NamedTuple):
    """What a file lacks of a period's traffic. One with no length marks a change of the ratio."""

    server: Server
    start_ns: int
    end_ns: int
    ratio: float | None
    paused: bool
    unsampled: int
    shed: int
    dropped_records: int
    dropped_spans: int
