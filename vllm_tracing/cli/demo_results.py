"""What the demo makes of its traces: the page, each scene, and who caused what."""

import re
import shlex
import shutil
import sys
import time
from pathlib import Path

from vllm_tracing.analysis.attainment import attainment_of
from vllm_tracing.analysis.crashes import describe
from vllm_tracing.analysis.errors import Refused
from vllm_tracing.analysis.facts import facts_of
from vllm_tracing.analysis.model import Request, Traces
from vllm_tracing.analysis.wording import clock, duration
from vllm_tracing.cli.output import REPORT, write
from vllm_tracing.cli.slo import chosen_slo, headline
from vllm_tracing.cli.terminal import Terminal, warn
from vllm_tracing.cli.trace_files import load
from vllm_tracing.cli.waterfall import cause_text, outcome_text, waterfall
from vllm_tracing.demo import output
from vllm_tracing.demo.traffic import SCENES, DemoTraffic, Scene
from vllm_tracing.report.page import page
from vllm_tracing.schema import settings


def show_results(traffic: DemoTraffic, directory: Path, terminal: Terminal) -> None:
    traces = load([str(directory / output.TRACES)])
    slo = chosen_slo(None, traces)
    write(str(directory / output.REPORT), REPORT, map(str.encode, page(traces, slo=slo)))
    # Whether a refused request gets vLLM's prefix depends on the release.
    traced = {re.sub("^(chat)?cmpl-", "", request.id): request for request in traces.requests}
    shown = {s: request for s in SCENES if (request := traced.get(traffic.shown_in(s).name))}
    sections = _scenes(shown, traces, terminal)
    if slo and (found := attainment_of(traces, slo)):
        sections["Was the SLO met?"] = headline(found, terminal)
    sections["What to run next"] = _next_steps(directory, traces, terminal)
    for title, lines in sections.items():
        if lines:
            terminal.print("", terminal.paint(f"== {title} ==", "bold", "cyan"), "", *lines)
    missing = [call.name for call in traffic.calls if call.name not in traced]
    if missing and settings.SAMPLER.get().endswith("always_on"):
        raise Refused(f"No trace for {', '.join(missing)}. See {directory / output.LOG}.")
    if missing:
        warn(f"{settings.SAMPLER.variable} left {len(missing)} requests without a trace.")


def _scenes(
    shown: dict[Scene, Request], traces: Traces, terminal: Terminal
) -> dict[str, list[str]]:
    everyday, incidents, culprits = [], {}, []
    for scene, request in shown.items():
        if scene.fact:
            fact = {"trace": request.trace_id, **dict(facts_of(request))}.get(scene.fact)
            outcome = outcome_text(request.outcome, terminal)
            said = terminal.text(f"{scene.fact} {fact}", 38) if fact else ""
            everyday.append([scene.title, outcome, duration(request.seconds), said])
            continue
        lines = incidents[scene.title] = waterfall(request, terminal)
        for event in traces.events:
            if event.kind == "freeze" and request.start_ns <= event.start_ns <= request.end_ns:
                text = f"The tracer reported this while it lasted. {describe(event)}"
                lines += ["", *terminal.wrap(text)]
        lost, cause = duration(request.verdict.lost), cause_text(request.verdict.cause, terminal)
        culprit = terminal.text(_culprit_of(request))
        culprits.append([terminal.text(request.id), lost, cause, culprit])
    header = ("Request", "Lost", "Main cause", "Culprit")
    return {
        "Everyday requests": terminal.table((), everyday, "<<><"),
        **incidents,
        "What went wrong, and who caused it": terminal.table(header, culprits, "<><<"),
    }


def _culprit_of(request: Request) -> str:
    if (culprit := request.verdict.culprit) is None:
        return "no one"
    names = (culprit.request_id, culprit.tenant and f"tenant {culprit.tenant}")
    return " of ".join(filter(None, names)) or "not named"


def _next_steps(directory: Path, traces: Traces, terminal: Terminal) -> list[str]:
    # The last request is the frozen one, and a freeze cannot be replayed.
    last_arrival = int(max(traces.table["start_ns"], default=time.time_ns()))
    file = shlex.quote(str(directory / output.TRACES))
    tool = "vllm-tracing"
    if not shutil.which(tool) and (beside := shutil.which(tool, path=Path(sys.executable).parent)):
        tool = shlex.quote(beside)
    rows = [
        ("See it on a page:", (directory / output.REPORT).absolute().as_uri()),
        ("Sum it up:", f"{tool} explain {file}"),
        ("Cost by tenant:", f"{tool} explain {file} --price 2.50"),
        ("Try more slots:", f"{tool} whatif {file} --until {clock(last_arrival)} --max-num-seqs 8"),
        ("Your own server:", "TRACE_VLLM_FILE=traces.jsonl vllm-tracing-run vllm serve MODEL"),
    ]
    reminder = "The forward pass was simulated, so these times are no GPU's."
    return [*terminal.table((), rows, "<<"), "", terminal.paint(reminder, "yellow")]
