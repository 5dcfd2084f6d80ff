"""What `whatif` prints: its table, or the same as JSON."""

from typing import Any

from vllm_tracing.analysis.model import Traces
from vllm_tracing.analysis.summary import SIMULATED_NOTE
from vllm_tracing.analysis.wording import count, duration, moment
from vllm_tracing.cli.terminal import Terminal
from vllm_tracing.replay.goals import NAMES
from vllm_tracing.replay.outcomes import Outcome
from vllm_tracing.replay.prediction import LOAD, MOST_ERROR, SHOWN, Candidate, Prediction

_SHORT_NAMES = {
    "max_num_batched_tokens": "budget",
    "max_num_seqs": "seqs",
    "long_prefill_token_threshold": "threshold",
    "num_gpu_blocks_override": "blocks",
    "enable_prefix_caching": "caching",
    LOAD: "load",
}


def _flags(settings: dict[str, Any]) -> str:
    spelled = {"True": "--{0}", "False": "--no-{0}"}
    return " ".join(
        spelled.get(str(value), "--{0} {1}").format(name.replace("_", "-"), value)
        for name, value in settings.items()
    )


def _label(candidate: Candidate) -> str:
    spelled = {"True": "on", "False": "off"}
    changes = candidate.changes.items()
    words = [f"{_SHORT_NAMES[name]} {spelled.get(str(v), f'{v:.10g}')}" for name, v in changes]
    return ", ".join(words) or "these alone"


def _cells(outcome: Outcome | None) -> list[str]:
    if outcome is None:
        return ["-"] * (len(SHOWN) + 2)
    figures = [duration(getattr(outcome.latency.get(m), rank, None)) for m, rank in SHOWN]
    return [*figures, f"{outcome.tokens_a_second:,.0f}", f"{outcome.preemptions:,}"]


def _table(found: Prediction, terminal: Terminal) -> list[str]:
    def row(label: str, candidate: Candidate) -> list[str]:
        mark = terminal.paint("meets", "green") if candidate.meets_goals else ""
        return [label + " *" * bool(candidate.extrapolation), *_cells(candidate.outcome), mark]

    def error(share: float | None) -> str:
        if share is None:
            return "-"
        text = f"{round(share * 100):+}%".replace("+0%", "0%")
        return terminal.paint(text, "red" if abs(share) > MOST_ERROR else "dim")

    titles = [NAMES[measure] if rank == "p50" else "" for measure, rank in SHOWN]
    header = ["", *titles, "output", "preemp-", ""]
    ranks = ["", *(rank for _, rank in SHOWN), "tokens/s", "tions", ""]
    errors = [error(found.error(*figure)) for figure in SHOWN]
    rows = [
        [terminal.paint(title, "dim") for title in ranks],
        ["measured", *_cells(found.measured), ""],
        row("replayed", found.replay),
        [terminal.paint("its error", "dim"), *errors, "", "", ""],
        *(row(_label(candidate), candidate) for candidate in found.candidates),
    ]
    return terminal.table(header, rows, "<" + ">" * (len(SHOWN) + 2) + "<")


def _verdict(found: Prediction) -> str | None:
    if found.doubts:
        return "So nothing is recommended, and these predictions should not be relied on."
    if not found.goals:
        return None
    goal = " and ".join(map(str, found.goals))
    met = [each for each in found.candidates if each.meets_goals]
    recorded = f"The recorded settings {'do' if found.replay.meets_goals else 'do not'}."
    if not met:
        return f"No candidate meets the goal of {goal}. {recorded}"
    ways = "; ".join(_flags(each.changes) or "these requests alone" for each in met)
    return f"These meet the goal of {goal}: {ways}. {recorded}"


def prediction_lines(found: Prediction, traces: Traces, terminal: Terminal) -> list[str]:
    traffic = found.traffic
    start_ns = traffic.requests[0].start_ns
    title = (
        f"{count(len(traffic.requests), 'request')} in "
        f"{duration((traffic.end_ns - start_ns) / 1e9)}, from {moment(start_ns)}"
    )
    recorded = {name: value for name, value in found.replay.settings.items() if name != LOAD}
    blocks = recorded.pop("num_gpu_blocks_override")
    lines = [terminal.paint(title, "bold")]
    lines += terminal.wrap(f"Recorded with {_flags(recorded)}, and {blocks:,} KV blocks.")
    notes = [SIMULATED_NOTE] * traces.simulated + found.notes
    if traffic.left_out:
        others = count(traffic.left_out, "other request")
        notes.append(f"They ran beside {others}, which the candidates leave out.")
    if cut_short := sum(request.outcome != "success" for request in traffic.requests):
        notes.append(f"The percentiles leave out {count(cut_short, 'request')} that ended early.")
    lines += [line for note in notes for line in terminal.wrap(note, "dim")]
    lines += ["", *_table(found, terminal)]
    remarks = []
    if marked := [each for each in found.candidates if each.extrapolation]:
        remarks.append("* Outside the batches that the step model has seen, so less certain.")
        remarks += [f"{_label(each)}: {each.extrapolation}" for each in marked]
    remarks += [f"{_label(each)}: {each.refusal}" for each in found.candidates if each.refusal]
    lines += [""] * bool(remarks) + [line for text in remarks for line in terminal.wrap(text)]
    if verdict := _verdict(found):
        lines += ["", *(line for doubt in found.doubts for line in terminal.wrap(doubt, "yellow"))]
        lines += terminal.wrap(verdict, "bold")
    return lines


def _outcome_json(outcome: Outcome | None) -> dict[str, Any]:
    return {
        "latency": outcome and {name: each._asdict() for name, each in outcome.latency.items()},
        "output_tokens_a_second": outcome and outcome.tokens_a_second,
        "preemptions": outcome and outcome.preemptions,
    }


def _candidate_json(candidate: Candidate) -> dict[str, Any]:
    return {
        "settings": candidate.settings,
        "changes": candidate.changes,
        **_outcome_json(candidate.outcome),
        "meets_goal": candidate.meets_goals,
        "extrapolated": candidate.extrapolation is not None,
        "extrapolation": candidate.extrapolation,
        "refusal": candidate.refusal,
    }


def prediction_json(found: Prediction, traces: Traces, release: str) -> dict[str, Any]:
    errors = {
        measure: {rank: found.error(measure, rank) for rank in ("p50", "p90", "p99", "max")}
        for measure in found.measured.latency
    }
    return {
        "files": traces.files,
        "simulated": traces.simulated,
        "vllm_version": release,
        "requests": len(found.traffic.requests),
        "measured": _outcome_json(found.measured),
        "replay": _candidate_json(found.replay) | {"error": errors},
        "candidates": [_candidate_json(candidate) for candidate in found.candidates],
        "goals": [goal._asdict() for goal in found.goals],
        "doubts": found.doubts,
        "notes": found.notes,
        "verdict": _verdict(found),
    }
