"""What a trace file says about servers and their engines, as opposed to single requests."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple


@dataclass(slots=True, eq=False)
class Server:
    """One export process, so one run of a vLLM server on one host."""

    resource: dict[str, str]
    name: str = ""  # The host's name, and more where that is not unique in these files.
    settings: dict[str, str] = field(default_factory=dict)
    settings_at_ns: int = 0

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


@dataclass(slots=True, eq=False)
class Event:
    """A start, a freeze or a crash."""

    kind: Literal["startup", "freeze", "crash"]
    server: Server
    start_ns: int
    end_ns: int
    engine: int | None = None  # None for the API server.
    has_ended: bool = True  # False for a freeze whose end is not in the file.
    error_type: str | None = None
    request_ids: Sequence[str] = ()  # Those in the step that froze or failed.
    joined_ids: Sequence[str] = ()  # Those of them that were new in that step.
    details: Sequence[str] = ()  # Lines of stacks, stages or thread states.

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
    dropped: int  # Records and spans.
