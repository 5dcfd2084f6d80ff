"""What `whatif` prints: its table, or the same as JSON. `capacity` prints parts of it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from vllm_tracing.analysis.wording import count, duration, moment, percent, share_met
from vllm_tracing.cli.terminal import Terminal, spaced
from vllm_tracing.replay import process
from vllm_tracing.replay.experiment import FLAGS, REPLICAS, Experiment
from vllm_tracing.replay.goals import NAMES, RANKS
from vllm_tracing.replay.outcomes import Outcome
from vllm_tracing.replay.prediction import MOST_ERROR, Figure, Prediction
from vllm_tracing.schema.causes import cause_named
from vllm_tracing.schema.slo import LIMITS

_SHORT_NAMES = dict(zip(FLAGS, ("budget", "seqs", "threshold", "blocks", "caching"), strict=True))
_EXTRAPOLATED = "* Outside the batches that the step model has seen, so less certain."


def flags(settings: Mapping[str, Any]) -> str:
    spelled = {"True": "--{0}", "False": "--no-{0}"}
    return " ".join(
        spelled.get(str(value), "--{0} {1}").format(name.replace("_", "-"), value)
        for name, value in settings.items()
    )


def _label(candidate: Outcome) -> str:
    spelled = {"True": "on", "False": "off"}
    words = [
        f"{_SHORT_NAMES.get(name, name)} {spelled.get(str(value), f'{value:.10g}')}"
        for name, value in candidate.changes.items()
    ]
    return ", ".join(words) or "these alone"


def latency_table(
    figures: Sequence[Figure],
    more: Sequence[tuple[str, str]],
    rows: Sequence[Sequence[str]],
    terminal: Terminal,
) -> list[str]:
    """Its columns are a label, the figures, `more` with two lines of title each, and a mark."""
    titles = [
        (NAMES[measure] if not n or figures[n - 1][0] != measure else "", rank)
        for n, (measure, rank) in enumerate(figures)
    ]
    header, units = zip(("", ""), *titles, *more, ("", ""), strict=True)
    rows = [[terminal.paint(unit, "dim") for unit in units], *rows]
    lines = terminal.table(header, rows, "<" + ">" * (len(header) - 2) + "<")
    is_marked = any(label.endswith("*") for label, *_ in rows)
    return lines + terminal.wrap(_EXTRAPOLATED * is_marked, "dim")


def latency_row(label: str, outcome: Outcome, figures: Sequence[Figure]) -> list[str]:
    cells = [duration(outcome.seconds(*figure)) for figure in figures]
    return [label + " *" * bool(outcome.extrapolation), *cells]


def table(found: Prediction, terminal: Terminal) -> list[str]:
    changed = {name for each in found.candidates for name in each.changes}
    has_hits = bool(changed & {REPLICAS, "num_gpu_blocks_override"})
    more = [("output", "tokens/s"), ("preemp-", "tions")]
    more += [("cache", "hits")] * has_hits + [("SLO", "met")] * bool(found.experiment.slo)

    def row(label: str, outcome: Outcome) -> list[str]:
        cells = latency_row(label, outcome, found.figures)
        if outcome.latency is None:
            return cells + ["-"] * len(more)
        cells += [f"{outcome.output_tokens_a_second:,.0f}", f"{outcome.preemptions:,}"]
        cells += [percent(outcome.cache_hit_rate or 0)] * has_hits
        cells += [share_met(outcome.slo.attainment)] if outcome.slo else []
        meets = outcome is not found.measured and found.meets_goal(outcome)
        return [*cells, terminal.paint("meets", "green") if meets else ""]

    def error(share: float | None) -> str:
        if share is None:
            return "-"
        text = f"{round(share * 100):+}%".replace("+0%", "0%")
        return terminal.paint(text, "red" if abs(share) > MOST_ERROR else "dim")

    rows = [
        row("measured", found.measured),
        row("replayed", found.replay),
        [terminal.paint("its error", "dim"), *(error(found.error(*f)) for f in found.figures)],
        *(row(_label(candidate), candidate) for candidate in found.candidates),
    ]
    return latency_table(found.figures, more, rows, terminal)


def aim(experiment: Experiment) -> str | None:
    slo, share = experiment.slo, share_met(experiment.attainment)
    return slo and f"{slo.in_words()}, for {share} of the requests"


def _verdict(found: Prediction) -> str | None:
    if found.doubts:
        return "So nothing is recommended, and these predictions should not be relied on."
    goal = " and ".join(filter(None, [*map(str, found.goals), aim(found.experiment)]))
    if not goal:
        return None
    if not found.candidates:
        verb = "meet" if found.meets_goal(found.replay) else "miss"
        return f"The recorded settings {verb} the goal of {goal}."
    met = [each for each in found.candidates if found.meets_goal(each)]
    recorded = f"The recorded settings {'do' if found.meets_goal(found.replay) else 'do not'}."
    if not met:
        return f"No candidate meets the goal of {goal}. {recorded}"
    ways = "; ".join(flags(each.changes) or "these requests alone" for each in met)
    return f"These meet the goal of {goal}: {ways}. {recorded}"


def heading(found: Prediction, terminal: Terminal) -> list[str]:
    traffic, recorded = found.experiment.traffic, found.experiment.recorded
    title = (
        f"{count(len(traffic.requests), 'request')} in "
        f"{duration((traffic.end_ns - traffic.start_ns) / 1e9)}, from {moment(traffic.start_ns)}"
    )
    shown = {name: recorded[name] for name in FLAGS}
    blocks = shown.pop("num_gpu_blocks_override")
    on = f" on {recorded[REPLICAS]} servers" * (recorded[REPLICAS] > 1)
    return [
        terminal.paint(title, "bold"),
        *terminal.wrap(f"Recorded{on} with {flags(shown)}, and {blocks:,} KV blocks."),
        *terminal.wrap(found.notes, "dim"),
    ]


def _remarks(found: Prediction, candidate: Outcome) -> Iterator[str | None]:
    yield candidate.refusal
    if found.meets_goal(candidate) is False and (shares := candidate.shares_missed):
        limit, cause = max(shares, key=shares.__getitem__)
        yield f"Most misses are of {LIMITS[limit]}, from {cause_named(cause).label}."
    yield candidate.extrapolation
    seconds = found.experiment.traffic.seconds / candidate.load
    if candidate.load > 1 and seconds < 3 * (candidate.seconds("duration", "p50") or 0):
        yield f"The traffic lasts only {duration(seconds)}. `capacity` holds a load for longer."


def prediction_lines(found: Prediction, terminal: Terminal) -> list[str]:
    remarks = [
        f"{_label(each)}: {said}"
        for each in found.candidates
        if (said := " ".join(filter(None, _remarks(found, each))))
    ]
    return spaced(
        heading(found, terminal),
        table(found, terminal),
        terminal.wrap(remarks),
        terminal.wrap(found.doubts, "yellow"),
        terminal.wrap(_verdict(found) or (), "bold"),
    )


def outcome_json(found: Prediction, outcome: Outcome) -> dict[str, Any]:
    slo = outcome.slo
    return {
        "settings": outcome.settings,
        "changes": outcome.changes,
        "latency": msgspec.to_builtins(outcome.latency),
        "output_tokens_a_second": outcome.output_tokens_a_second,
        "preemptions": outcome.preemptions,
        "cache_hit_rate": outcome.cache_hit_rate,
        "slo": slo and {"attainment": slo.attainment, "goodput": slo.goodput, "misses": slo.misses},
        "meets_goal": found.meets_goal(outcome),
        "extrapolated": outcome.extrapolation is not None,
        "extrapolation": outcome.extrapolation,
        "refusal": outcome.refusal,
    }


def check_json(found: Prediction) -> dict[str, Any]:
    experiment, measured = found.experiment, outcome_json(found, found.measured)
    errors = {
        measure: {rank: found.error(measure, rank) for rank in RANKS}
        for measure in found.measured.latency or ()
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
    aim = experiment.slo and {"limits": experiment.slo.limits, "target": experiment.attainment}
    return {
        "files": experiment.everything.files,
        "simulated": experiment.everything.simulated,
        "vllm_version": process.installed_release(),
        "requests": len(experiment.traffic.requests),
        "stretches": stretches,
        "slo": aim and aim | measured["slo"],
        "measured": measured,
        "replay": outcome_json(found, found.replay) | {"error": errors},
        "doubts": found.doubts,
        "notes": found.notes,
    }


def prediction_json(found: Prediction) -> dict[str, Any]:
    return check_json(found) | {
        "candidates": [outcome_json(found, candidate) for candidate in found.candidates],
        "routing": found.experiment.routing,
        "goals": [goal._asdict() for goal in found.goals],
        "verdict": _verdict(found),
    }
