"""One run of the demo: start the server, play every scene, stop it, and save what was seen."""

import importlib.util
import json
import re
import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

from vllm_tracing.analysis.model import Request, Traces
from vllm_tracing.demo import output
from vllm_tracing.demo.client import Call, DemoError
from vllm_tracing.demo.server import Server
from vllm_tracing.demo.traffic import ATTEMPTS, SCENES, Scene, Traffic
from vllm_tracing.schema import settings

_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")


class Display(Protocol):
    """Shows the user how far the demo has come."""

    def starting(self, stage: str) -> None: ...

    def ready(self, port: int) -> None: ...

    def note(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...


class Played(NamedTuple):
    scene: Scene
    calls: list[Call]

    @property
    def shown(self) -> Call:
        """The call that the scene is about, from its last attempt."""
        return [call for call in self.calls if call.name.startswith(self.scene.shows)][-1]


class Signalled(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def check_set_up() -> None:
    if variable := settings.switched_off_by():
        raise DemoError(f"{variable} switches tracing off. Unset it to run the demo.")
    if importlib.util.find_spec("vllm") is None:
        raise DemoError(
            "The demo runs a real vLLM server, and vLLM is not installed. It needs no GPU:\n"
            f"  {shlex.quote(sys.executable)} -m pip install vllm"
        )


def collector_variable() -> str | None:
    """The variable with which the user has named a collector, if any."""
    return next(filter(settings.text_of, _ENDPOINT_VARIABLES), None)


def keeps_every_trace() -> bool:
    return settings.SAMPLER.get().endswith("always_on")


@contextmanager
def signals_raise() -> Iterator[None]:
    """Turns a signal into `Signalled`, so that the server is stopped on the way out."""

    def unwind(number: int, _: object) -> None:
        raise Signalled(number)

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    before = {n: signal.signal(n, unwind) for n in numbers if signal.getsignal(n) != signal.SIG_IGN}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def play(directory: Path, start_timeout: float, display: Display) -> list[Played]:
    server = Server((directory / output.TRACES).absolute(), directory / output.LOG)
    traffic, played = Traffic(server.port), []
    try:
        server.wait_until_ready(start_timeout, display.starting)
        display.ready(server.port)
        for number, scene in enumerate(SCENES, start=1):
            display.note(f"  [{number:2}/{len(SCENES)}] {scene.title}")
            earlier = len(traffic.calls)
            if not traffic.stage(scene):
                display.warn(f"That did not happen in {ATTEMPTS} tries; the traces show what did.")
            played.append(Played(scene, traffic.calls[earlier:]))
        (directory / output.METRICS).write_text(traffic.metrics(), encoding="utf-8")
        display.note("Stopping vLLM.")
    except DemoError as problem:
        raise DemoError(f"{problem}{server.log_tail()}") from None
    finally:
        server.stop()
    for warning in server.warnings:
        display.warn(warning)
    records = "".join(json.dumps(call.record()) + "\n" for call in traffic.calls)
    (directory / output.REQUESTS).write_text(records, encoding="utf-8")
    return played


def traces_by_call(traces: Traces) -> dict[str, Request]:
    # Whether a refused request gets vLLM's prefix depends on the release.
    return {re.sub("^(chat)?cmpl-", "", request.id): request for request in traces.requests}


def untraced(played: Sequence[Played], traced: dict[str, Request]) -> list[str]:
    return [call.name for each in played for call in each.calls if call.name not in traced]
