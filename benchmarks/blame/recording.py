"""What a run is made with, and what it leaves in its directory."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import serving
from benchmarks.blame.tee import ARRIVALS
from vllm_tracing.simulator.timing import DeviceSettings

RUN, RECORDS = "run.json", "records.bin"
DEVICE_LOG, SPANS = serving.DEVICE_LOG, serving.TRACES
BLOCK_SIZE = 16


@dataclasses.dataclass(frozen=True)
class Setup:
    curve: str | dict[str, Any]
    rate: float  # Arrivals a second. Each keeps 40 to 70 requests running.
    priorities: bool = True
    overlapped: bool = True  # Async scheduling.
    sliding_window: int = 0
    stages: int = 1
    ranks: int = 1  # In lock step. The limits are each rank's.
    scale: float = 1.0
    # For a batch past the largest CUDA graph.
    eager_ms: float = 40.0
    launch_ms: float = 30.0
    slots: int = 160
    token_budget: int = 2048
    kv_tokens: int = 160_000
    drafts: int = 0  # Speculative tokens in a step.

    def device(self, seed: int) -> DeviceSettings:
        return DeviceSettings(
            self.curve,
            scale=self.scale,
            noise=0.03,
            seed=seed,
            sliding_window=self.sliding_window,
            eager_ms=self.eager_ms,
            launch_ms=self.launch_ms,
        )

    def slower(self, factor: float) -> "Setup":
        """The same load on a slower device, which takes that much less of the host."""
        times = {name: factor * getattr(self, name) for name in ("scale", "eager_ms", "launch_ms")}
        return dataclasses.replace(self, rate=self.rate / factor, **times)

    def cached_tokens(self, length: int) -> int:
        """How much of `kv_tokens` a running request of this length holds."""
        return length + min(length, self.sliding_window)


SETUPS = {
    "fitted": Setup("fitted", rate=9.0),
    "stairs": Setup("stairs", rate=9.0),
    "roofline": Setup("roofline", rate=12.0, kv_tokens=190_000),
    "hybrid": Setup("stairs", rate=7.5, overlapped=False, sliding_window=512, kv_tokens=230_000),
    # Real stages have processes of their own, so a launch does not hold the core up.
    "pipeline": Setup("stairs", rate=9.0, priorities=False, stages=2, launch_ms=0),
    # Slower, so that two cores and their client fit a small host.
    "lock-step": Setup("stairs", rate=4.0, priorities=False, ranks=2, scale=2, eager_ms=80),
}


@dataclasses.dataclass
class Sent:
    """A request, as the client saw it. Times are seconds since the epoch."""

    name: str
    tenant: str
    prompt_tokens: int
    output_tokens: int
    priority: int
    sent: float
    ended: float = 0.0


@dataclasses.dataclass
class Period:
    """Ordinary traffic, or an incident with the requests that staged it."""

    kind: str
    start: float
    end: float = 0.0
    requests: list[str] = dataclasses.field(default_factory=list)
    stopped: tuple[float, float] | None = None  # When the core's process was stopped.


@dataclasses.dataclass
class Recording:
    directory: Path
    setup: Setup
    seed: int
    vllm: str
    requests: dict[str, Sent]
    periods: list[Period]

    def save(self) -> None:
        fields = dataclasses.asdict(self)
        del fields["directory"]
        (self.directory / RUN).write_text(json.dumps(fields))

    @classmethod
    def load(cls, directory: Path) -> "Recording":
        fields = json.loads((directory / RUN).read_text())
        return cls(
            directory,
            setup=Setup(**fields["setup"]),
            seed=fields["seed"],
            vllm=fields["vllm"],
            requests={name: Sent(**sent) for name, sent in fields["requests"].items()},
            periods=[Period(**period) for period in fields["periods"]],
        )

    def arrivals(self) -> dict[str, float]:
        """When each of the engine's requests reached the core, by its id."""
        path = self.directory / ARRIVALS
        lines = path.read_text().splitlines() if path.exists() else []
        return {id_: float(time) for id_, time in map(str.split, lines)}

    def steps(self) -> list[dict[str, Any]]:
        with (self.directory / DEVICE_LOG).open() as file:
            return [json.loads(line) for line in file]


def name_in(request_id: str) -> str:
    """vLLM puts the client's X-Request-Id between a prefix and, in the engine, some suffixes."""
    return request_id.split("-")[1]


def request_spans(path: Path) -> Iterator[dict[str, Any]]:
    """The attributes of each `llm_request` in a trace file, read without the product's readers."""
    with path.open() as file:
        for line in file:
            for resource in json.loads(line).get("resourceSpans", ()):
                for scope in resource["scopeSpans"]:
                    for span in scope["spans"]:
                        if span["name"] == "llm_request":
                            yield {a["key"]: _value(a["value"]) for a in span["attributes"]}


def _value(value: dict[str, Any]) -> Any:
    ((kind, content),) = value.items()
    return int(content) if kind == "intValue" else content
