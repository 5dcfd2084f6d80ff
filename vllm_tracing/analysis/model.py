"""The schema's structs, with what only a reader knows: how the spans of a file belong together."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from vllm_tracing.analysis.table import TURNED_AWAY, Column, Table, among, table_of
from vllm_tracing.schema import core, coverage, names, request, steps
from vllm_tracing.schema.attributes import layout_of
from vllm_tracing.schema.causes import HANDOVER
from vllm_tracing.schema.core import Phase
from vllm_tracing.schema.engine import Batch, Crash, Freeze, Startup
from vllm_tracing.schema.verdict import Culprit, Verdict
from vllm_tracing.timeline import Second, seconds_of

# The fields for what a client asked for, besides the usual sampling parameters.
_SHAPE = {
    field: name.rpartition(".")[2]
    for field, name in layout_of(request.Request).by_field.items()
    if name.startswith(names.SHAPE_PREFIX) and field != "custom_id"
}

Period = tuple[int, int]  # From and until, in Unix nanoseconds.
ALWAYS = 0, 2**62


class Timed(Struct, rename={"start_ns": "start_unix_nano", "end_ns": "end_unix_nano"}):
    """For a result that has these two fields, under their names in `--json`."""


class Server:
    """One export process, so one run of a vLLM server on one host."""

    def __init__(self, resource: dict[str, str]) -> None:
        self.resource = resource
        self.name = ""  # The host's name, and more where that is not unique in these files.
        self.settings: dict[str, Any] = {}
        self.version: str | None = None  # vLLM's.
        self.step_models: list[steps.StepModelNote] = []
        # The files have its request log, so sampling changes no figure.
        self.is_logged = self.is_logged_from_the_start = False

    @property
    def host(self) -> str:
        return self.resource.get("host.name") or self.resource.get("service.name") or "server"


_NO_SERVER = Server({})


def stretch(start_ns: int, end_ns: int, name: str, wait_reason: str | None = None) -> Phase:
    """A phase that is only drawn, and so has no ids."""
    return Phase("", "", "", start_ns, end_ns, name, wait_reason)


class Core(core.Core, eq=False, gc=False):
    written_as = core.Core

    server: Server = _NO_SERVER
    phases: Sequence[Phase] = ()
    # From its last event.
    finish_status: str | None = None
    last_phase: str | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None


class Request(request.Request, eq=False, gc=True):
    """One `llm_request`, or two that are its halves, or an `llm_core` that has none in the file."""

    written_as = request.Request
    if TYPE_CHECKING:  # The reader leaves none of these unknown.
        id: str = ""
        outcome: str = ""
        verdict: Verdict = Verdict()

    server: Server = _NO_SERVER
    handover: "Handover | None" = None  # Its halves, if it was split between two nodes.
    is_derived: bool = False  # Its span had no verdict, so this one is from its phases.
    cores: Sequence[Core] = ()
    main_core: Core | None = None  # The one that `times` follows, or the last of several in turn.
    culprit: "Request | None" = None  # None if the culprit's own trace is not in the files.
    linked_trace_id: str | None = None  # That of its culprit, if it has one.
    victims: "Sequence[Request]" = ()  # The worst hit first.

    @property
    def was_turned_away(self) -> bool:
        return self.outcome in TURNED_AWAY

    @property
    def shape(self) -> dict[str, Any]:
        values = ((name, getattr(self, field)) for field, name in _SHAPE.items())
        return {name: value for name, value in values if value is not None}

    @property
    def followed_cores(self) -> Sequence[Core]:
        """A call can make engine requests in turn: beams, long audio, a tool loop."""
        followed = [core for core in self.cores if core.followed]
        return followed or ([self.main_core] if self.main_core else [])

    @property
    def blame(self) -> Culprit | None:
        """Its verdict's culprit, unless the server withheld who that was."""
        found = self.verdict.culprit
        return found if found and (found.request_id or found.span_id or found.tenant) else None

    @property
    def culprit_id(self) -> str | None:
        """None if a tenant's requests are to blame together."""
        found = self.verdict.culprit
        return found.request_id or (found.span_id and f"span {found.span_id}") if found else None

    @property
    def longest_gap(self) -> float | None:
        return max([core.longest_gap or 0.0 for core in self.cores] or [0.0]) or None

    @property
    def per_token(self) -> float | None:
        """TPOT, as the server judged it. Older files have only the core's times."""
        if self.tpot is not None or (core := self.main_core) is None:
            return self.tpot
        if (tokens := core.output_tokens or 0) < 2 or self.times.get("idle"):
            return None
        for phase in core.phases:
            if phase.name == "decode":
                return (core.end_ns - phase.start_ns) / 1e9 / (tokens - 1)
        return None

    @property
    def preemptions(self) -> int:
        return sum([core.preemptions or 0 for core in self.cores])

    @property
    def transferred_tokens(self) -> int:
        """Those that a KV connector loaded."""
        return max([core.external_cached_tokens or 0 for core in self.cores], default=0)

    def timeline(self) -> list[Phase]:
        """Its life in order, along the followed cores, clipped to the request."""
        if self.handover:
            prefill, decode = self.handover  # Where they ran side by side, it shows the first.
            both = *prefill.timeline(), stretch(0, decode.start_ns, HANDOVER), *decode.timeline()
            return _clipped((replace(p, start_ns=0) for p in both), self.start_ns, self.end_ns)
        cores = self.followed_cores
        is_whole = all(core.phases and not core.phases_omitted for core in cores)
        if not cores or not is_whole or self._lacks_rounds():
            lengths = (round(self.times.get(name, 0.0) * 1e9) for name in names.TIME_PARTS)
            ends = zip(names.TIME_PARTS, accumulate(lengths), strict=True)
            parts = (stretch(0, self.start_ns + end, name) for name, end in ends)
            return _clipped(parts, self.start_ns, self.end_ns)
        # After a stop string or a disconnect, the core runs on while the response is ending.
        respond_ns = self.end_ns - round(self.times.get("respond", 0.0) * 1e9)
        own = ((stretch(0, each.phases[0].start_ns, "preprocess"), *each.phases) for each in cores)
        timeline = _clipped(chain(*own), self.start_ns, respond_ns)
        return _clipped([*timeline, stretch(0, self.end_ns, "respond")], self.start_ns, self.end_ns)

    def _lacks_rounds(self) -> bool:
        """Earlier rounds that are unmarked or left out would be drawn as a long preprocess."""
        before = (self.followed_cores[0].start_ns - self.start_ns) / 1e9
        return len(self.cores) > 1 and before > self.times.get("preprocess", 0.0) + 0.001


def _clipped(phases: Iterable[Phase], start_ns: int, end_ns: int) -> list[Phase]:
    """The part of each that lies in that time, and after those before it."""
    timeline = []
    for phase in phases:
        if (end := min(phase.end_ns, end_ns)) > (start := max(phase.start_ns, start_ns)):
            timeline.append(stretch(start, end, phase.name, phase.wait_reason))
            start_ns = end
    return timeline


class Handover(NamedTuple):
    """The two halves of a request, each as its own node reported it."""

    prefill: Request
    decode: Request

    @property
    def between(self) -> float:
        """From the prefill node's response to the arrival at the decode node, by their clocks."""
        return (self.decode.start_ns - self.prefill.end_ns) / 1e9

    @property
    def same_clock(self) -> bool:
        return self.prefill.server.host == self.decode.server.host

    @property
    def kv_load(self) -> float | None:
        """The decode node's wait for the connector."""
        return self.decode.verdict.ledger.get("queue_remote_kv")


class Coverage(coverage.CoverageNote):
    written_as = coverage.CoverageNote

    server: Server = _NO_SERVER


@dataclass(slots=True, eq=False)
class Timeline:
    """An engine's seconds, in order. Those in which it was idle may be missing."""

    server: Server
    engine: int
    seconds: list[Second] = field(default_factory=list)

    def mean_gaps(self) -> Column:
        """Between two tokens, for each second. NaN where there was none."""
        buckets, counts = _histogram(self.seconds)
        lengths = np.array(list(map(seconds_of, range(buckets.max(initial=0) + 1))))[buckets]
        owners = np.repeat(np.arange(len(self.seconds)), [len(s.gaps) // 8 for s in self.seconds])
        time, gaps = (np.bincount(owners, x, len(self.seconds)) for x in (lengths * counts, counts))
        return time / np.where(gaps, gaps, np.nan)


def _histogram(seconds: Iterable[Second]) -> tuple[Column, Column]:
    packed = b"".join([second.gaps for second in seconds])
    buckets, counts = np.frombuffer(packed, np.uint32).reshape(-1, 2).T
    return buckets, counts


def gap_counts(seconds: Iterable[Second]) -> dict[float, int]:
    """How many gaps between two tokens had each length, from the shortest on."""
    totals = np.bincount(*_histogram(seconds)).tolist()
    return {seconds_of(bucket): int(count) for bucket, count in enumerate(totals) if count}


class EngineEvent:
    """A start, a freeze or a crash, with what the three have in common under one name."""

    def __init__(self, span: Startup | Freeze | Crash, server: Server) -> None:
        self.span, self.server, self.batch = span, server, span.batch or Batch()
        self.kind = type(span).__name__.lower()
        # A crash's span also covers the steps before it.
        self.start_ns = span.end_ns if isinstance(span, Crash) else span.start_ns
        self.end_ns, self.seconds = span.end_ns, (span.end_ns - self.start_ns) / 1e9
        self.stages: dict[str, float] = {}
        self.own_time: dict[str, float] = {}  # Each stage's, without the stages inside it.
        self.of_event_loop = isinstance(span, Freeze) and span.of == "event_loop"
        # How a freeze ended, how the engine died, or the stage in which a start failed.
        self.state: str | None
        if isinstance(span, Freeze):
            self.state = span.state or "ongoing"
            self.stacks, self.threads = span.stacks or [], span.threads or []
            return
        self.stacks, self.threads = [f"exception\n{span.stack}"] if span.stack else [], []
        if isinstance(span, Crash):
            self.state = "out_of_memory" if span.out_of_memory else span.kind
        else:
            self.state = span.failed_stage

    @property
    def id(self) -> str:
        return getattr(self.span, "id", None) or self.span.trace_id + self.span.span_id

    @property
    def is_trouble(self) -> bool:
        return self.kind != "startup" or bool(self.span.error_type or self.state)


class Hole(Timed):
    """The files lack the requests that ended on a server in this time."""

    server: Server
    start_ns: int
    end_ns: int
    requests: int | None  # None if tracing was paused, so that they were not counted.


@dataclass
class Traces:
    """Everything read from one or more files. Rows and events are in order of their start."""

    files: list[str]
    rows: Table = field(default_factory=lambda: table_of(()))  # One for each request.
    holes: list[Hole] = field(default_factory=list)
    only_traced_for: str | None = None  # An attribute for which the table was cut to the traces.
    timelines: list[Timeline] = field(default_factory=list)
    events: list[EngineEvent] = field(default_factory=list)
    coverage: list[Coverage] = field(default_factory=list)
    servers: list[Server] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    spans: int = 0
    other_spans: int = 0

    @property
    def simulated(self) -> bool:
        return any(each.resource.get(names.SIMULATED_RESOURCE) == "true" for each in self.servers)

    @cached_property
    def table(self) -> Table:
        """The rows that figures come from."""
        return self.rows.rows(~self.rows["uncounted"])

    @cached_property
    def requests(self) -> list[Request]:
        """The traces that were decoded, for the detail."""
        return list(filter(None, self.rows["trace"].tolist()))

    def seconds_covered(self, server: Server, period: Period) -> float:
        """Of a period, without the holes in that server's requests."""
        (start, end), holes = period, (hole for hole in self.holes if hole.server is server)
        missing = sum(max(min(end, hole.end_ns) - max(start, hole.start_ns), 0) for hole in holes)
        return (max(end - start, 0) - missing) / 1e9

    def arrival_rate(self, chosen: Table, periods: Sequence[Period]) -> float | None:
        """The requests a second, if these rows arrived in those periods."""
        rate, weights = 0.0, chosen["weight"]
        for server, rows in chosen.groups("server").items():
            seconds = sum(self.seconds_covered(server, period) for period in periods)
            rate += weights[rows].sum() / seconds if seconds >= 1 else np.nan
        return float(rate) if rate > 0 else None

    def on_each_server(self) -> Iterator[tuple[Server, Table]]:
        """A split request is on both of its nodes."""
        served, prefilled = map(self.table.groups, ("server", "prefill_server"))
        for server in self.servers:
            own = [rows.get(server, np.arange(0)) for rows in (served, prefilled)]
            yield server, self.table.rows(np.sort(np.concatenate(own)))

    def timelines_of(self, server: Server) -> list[Timeline]:
        return [timeline for timeline in self.timelines if timeline.server is server]

    @property
    def arrivals_a_second(self) -> float | None:
        if (size := self.table.size) < 2:
            return None
        first, last = self.table["start_ns"][[0, -1]].tolist()
        return self.arrival_rate(self.table.rows(np.arange(1, size)), [(first, last)])

    @property
    def traced(self) -> int:
        """How many of its requests have a trace in the files."""
        return int(np.count_nonzero(self.rows["id"]))

    @property
    def is_beyond_the_ratio(self) -> Column:
        """Which rows are in no figure for want of the log, as sampling kept them for being bad."""
        unlogged = [server for server in self.servers if not server.is_logged]
        return self.rows.has("kept_for") & among(self.rows["server"], unlogged)

    @property
    def is_empty(self) -> bool:
        return not self.rows.size

    def extent(self) -> Period:
        """From the first arrival to the last end, with any freeze or crash."""
        events = [event for event in self.events if event.is_trouble or self.is_empty]
        times = [time for event in events for time in (event.start_ns, event.end_ns)]
        if self.rows.size:
            times += int(self.rows["start_ns"][0]), int(self.rows["end_ns"].max())
        return min(times), max(times)
