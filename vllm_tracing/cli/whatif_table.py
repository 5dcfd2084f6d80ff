"""What `whatif` prints: its table, or the same as JSON. `capacity` prints parts of it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from vllm_tracing.analysis.wording import count, duration, moment, percent, share_met
from vllm_tracing.cli.terminal import Terminal
from vllm_tracing.replay import process
from vllm_tracing.replay.experiment import FLAGS, REPLICAS, Candidate
from vllm_tracing.replay.goals import NAMES
from vllm_tracing.replay.outcomes import Outcome
from vllm_tracing.replay.prediction import MOST_ERROR, Figure, Prediction
from vllm_tracing.schema.causes import cause_named
from vllm_tracing.schema.slo import LIMITS

_SHORT_NAMES = dict(zip(FLAGS, ("budget", "seqs", "threshold", "blocks", "caching"), strict=True))
EXTRAPOLATED = "* Outside the batches that the step model has seen, so less certain."
NOT_RECOMMENDED = "So nothing is recommended, and these predictions should not be relied on."


def flags(settings: Mapping[str, Any]) -> str:
    spelled = {"True": "--{0}", "False": "--no-{0}"}
    return " ".join(
        spelled.get(str(value), "--{0} {1}").format(name.replace("_", "-"), value)
        for name, value in settings.items()
    )


def _label(candidate: Candidate) -> str:
    spelled = {"True": "on", "False": "off"}
    words = [
        f"{_SHORT_NAMES.get(name, name)} {spelled.get(str(value), f'{value:.10g}')}"
        for name, value in candidate.changes.items()
    ]
    return ", ".join(words) or "these alone"


def latency_columns(figures: Sequence[Figure]) -> tuple[list[str], list[str]]:
    """The two lines of the header."""
    measures = [None, *(measure for measure, _ in figures)]
    titles = [NAMES[measure] * (measure != measures[n]) for n, (measure, _) in enumerate(figures)]
    return titles, [rank for _, rank in figures]


def latency_cells(outcome: Outcome | None, figures: Sequence[Figure]) -> list[str]:
    latency = outcome.latency if outcome else {}
    return [duration(getattr(latency.get(measure), rank, None)) for measure, rank in figures]


def table(found: Prediction, terminal: Terminal) -> list[str]:
    has_slo = found.experiment.slo is not None
    changed = {name for each in found.candidates for name in each.changes}
    has_hits = bool(changed & {REPLICAS, "num_gpu_blocks_override"})
    more = [("output", "tokens/s"), ("preemp-", "tions")]
    more += [("cache", "hits")] * has_hits + [("SLO", "met")] * has_slo

    def cells(outcome: Outcome | None) -> list[str]:
        if outcome is None:
            return ["-"] * (len(found.figures) + len(more))
        own = [f"{outcome.tokens_a_second:,.0f}", f"{outcome.preemptions:,}"]
        own += [percent(outcome.cache_hit_rate)] * has_hits
        own += [share_met(outcome.slo.attainment)] if outcome.slo else []
        return [*latency_cells(outcome, found.figures), *own]

    def row(label: str, candidate: Candidate) -> list[str]:
        mark = terminal.paint("meets", "green") if candidate.meets_goals else ""
        return [label + " *" * bool(candidate.extrapolation), *cells(candidate.outcome), mark]

    def error(share: float | None) -> str:
        if share is None:
            return "-"
        text = f"{round(share * 100):+}%".replace("+0%", "0%")
        return terminal.paint(text, "red" if abs(share) > MOST_ERROR else "dim")

    titles, ranks = latency_columns(found.figures)
    errors = [error(found.error(*figure)) for figure in found.figures]
    rows = [
        [terminal.paint(title, "dim") for title in ("", *ranks, *(b for _, b in more), "")],
        ["measured", *cells(found.measured), ""],
        row("replayed", found.replay),
        [terminal.paint("its error", "dim"), *errors, *[""] * len(more), ""],
        *(row(_label(candidate), candidate) for candidate in found.candidates),
    ]
    header = ["", *titles, *(title for title, _ in more), ""]
    return terminal.table(header, rows, "<" + ">" * (len(header) - 2) + "<")


def _verdict(found: Prediction) -> str | None:
    if found.doubts:
        return NOT_RECOMMENDED
    aims = list(map(str, found.goals))
    if slo := found.experiment.slo:
        aims.append(f"{slo.in_words()} for {share_met(found.attainment)} of the requests")
    if not aims:
        return None
    goal = " and ".join(aims)
    if not found.candidates:
        verb = "meet" if found.replay.meets_goals else "miss"
        return f"The recorded settings {verb} the goal of {goal}."
    met = [each for each in found.candidates if each.meets_goals]
    recorded = f"The recorded settings {'do' if found.replay.meets_goals else 'do not'}."
    if not met:
        return f"No candidate meets the goal of {goal}. {recorded}"
    ways = "; ".join(flags(each.changes) or "these requests alone" for each in met)
    return f"These meet the goal of {goal}: {ways}. {recorded}"


def paragraph(texts: Iterable[str], terminal: Terminal, *styles: str) -> list[str]:
    lines = [line for text in texts for line in terminal.wrap(text, *styles)]
    return ["", *lines] if lines else []


def heading(found: Prediction, terminal: Terminal) -> list[str]:
    traffic, recorded = found.experiment.traffic, found.experiment.recorded
    title = (
        f"{count(len(traffic.requests), 'request')} in "
        f"{duration((traffic.end_ns - traffic.start_ns) / 1e9)}, from {moment(traffic.start_ns)}"
    )
    shown = {name: recorded[name] for name in FLAGS}
    blocks = shown.pop("num_gpu_blocks_override")
    on = f" on {recorded[REPLICAS]} replicas" * (recorded[REPLICAS] > 1)
    return [
        terminal.paint(title, "bold"),
        *terminal.wrap(f"Recorded{on} with {flags(shown)}, and {blocks:,} KV blocks."),
        *paragraph(found.notes, terminal, "dim")[1:],
    ]


def _main_miss(candidate: Candidate) -> str | None:
    slo = candidate.outcome and candidate.outcome.slo
    misses = (
        [(n, limit, cause) for limit, own in slo.misses.items() for cause, n in own.items()]
        if slo
        else []
    )
    if candidate.meets_goals is not False or not misses:
        return None
    _, limit, cause = max(misses)
    return f"Most misses are of {LIMITS[limit]}, from {cause_named(cause).label}."


def _too_brief(found: Prediction, candidate: Candidate) -> str | None:
    seconds = found.experiment.traffic.seconds / candidate.load
    usual = candidate.outcome and candidate.outcome.latency.get("duration")
    if candidate.load > 1 and usual and seconds < 3 * usual.p50:
        return f"The traffic lasts only {duration(seconds)}. `capacity` holds a load for longer."
    return None


def prediction_lines(found: Prediction, terminal: Terminal) -> list[str]:
    remarks = [EXTRAPOLATED] * any(each.extrapolation for each in found.candidates)
    for each in found.candidates:
        said = each.refusal, _main_miss(each), each.extrapolation, _too_brief(found, each)
        remarks += [f"{_label(each)}: {' '.join(filter(None, said))}"] * any(said)
    return [
        *heading(found, terminal),
        "",
        *table(found, terminal),
        *paragraph(remarks, terminal),
        *paragraph(found.doubts, terminal, "yellow"),
        *paragraph(filter(None, [_verdict(found)]), terminal, "bold"),
    ]


def outcome_json(outcome: Outcome | None) -> dict[str, Any]:
    slo = outcome and outcome.slo
    return {
        "latency": outcome and {name: each._asdict() for name, each in outcome.latency.items()},
        "output_tokens_a_second": outcome and outcome.tokens_a_second,
        "preemptions": outcome and outcome.preemptions,
        "cache_hit_rate": outcome and outcome.cache_hit_rate,
        "slo": slo and {"attainment": slo.attainment, "goodput": slo.goodput, "misses": slo.misses},
    }


def _candidate_json(candidate: Candidate) -> dict[str, Any]:
    return {
        "settings": candidate.settings,
        "changes": candidate.changes,
        **outcome_json(candidate.outcome),
        "meets_goal": candidate.meets_goals,
        "extrapolated": candidate.extrapolation is not None,
        "extrapolation": candidate.extrapolation,
        "refusal": candidate.refusal,
    }


def check_json(found: Prediction) -> dict[str, Any]:
    experiment, measured = found.experiment, outcome_json(found.measured)
    errors = {
        measure: {rank: found.error(measure, rank) for rank in ("p50", "p90", "p99", "max")}
        for measure in found.measured.latency
    }
    stretches = [
        {
            "servers": [server.name for server in each.servers],
            "since": each.start_ns / 1e9,
            "until": each.requests[-1].start_ns / 1e9,
            "requests": len(each.requests),
            "weight": each.weight,
        }
        for each in experiment.stretches
    ]
    aim = experiment.slo and {"limits": experiment.slo.limits, "target": found.attainment}
    return {
        "files": experiment.everything.files,
        "simulated": experiment.everything.simulated,
        "vllm_version": process.installed_release(),
        "requests": len(experiment.traffic.requests),
        "stretches": stretches,
        "slo": aim and aim | measured["slo"],
        "measured": measured,
        "replay": _candidate_json(found.replay) | {"error": errors},
        "doubts": found.doubts,
        "notes": found.notes,
    }


def prediction_json(found: Prediction) -> dict[str, Any]:
    return check_json(found) | {
        "candidates": [_candidate_json(candidate) for candidate in found.candidates],
        "routing": found.experiment.routing,
        "goals": [goal._asdict() for goal in found.goals],
        "verdict": _verdict(found),
    }
