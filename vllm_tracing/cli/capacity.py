"""Find the highest load at which the recorded servers meet an SLO, and the replicas that you need.

The traffic of a trace file is replayed faster and faster through the installed vLLM's scheduler,
with the step times that the tracer learned. It needs no GPU and no model.

  vllm-tracing capacity traces.jsonl --slo ttft=1s,tpot=50ms
  vllm-tracing capacity traces.jsonl --slo ttft=1s,tpot=50ms --attainment 0.99 --load 5
  vllm-tracing capacity traces.jsonl --slo ttft=1s,tpot=50ms --tune
"""

import argparse
from collections.abc import Iterator
from typing import Any

from vllm_tracing.analysis.wording import count, duration, share_met
from vllm_tracing.cli import whatif_table
from vllm_tracing.cli.replaying import add_replay_arguments, experimenting, factor
from vllm_tracing.cli.terminal import Terminal
from vllm_tracing.cli.trace_files import typed
from vllm_tracing.cli.whatif_table import flags, outcome_json
from vllm_tracing.replay.capacity import Capacity
from vllm_tracing.replay.experiment import REPLICAS
from vllm_tracing.replay.goals import NAMES
from vllm_tracing.replay.outcomes import Outcome
from vllm_tracing.replay.search import LEAST_LOAD, Limit
from vllm_tracing.schema.causes import advice_for, cause_named
from vllm_tracing.schema.slo import LIMITS

_NO_ANSWER = dict.fromkeys(("max_load", "requests_a_second", "replicas", "limited_by"))
_COSTS = [(m, rank) for m in ("first_token", "token_gap", "per_token") for rank in ("p50", "p99")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_replay_arguments(parser)
    parser.add_argument(
        "--load",
        type=typed(factor),
        default=1.0,
        metavar="FACTOR",
        help="count the replicas for this many times the recorded traffic",
    )
    parser.add_argument(
        "--tune",
        action="store_true",
        help="also search the token budget, the number of sequences and the long-prefill threshold",
    )


def run(args: argparse.Namespace) -> int:
    with experimenting(args, "Searching:", _NO_ANSWER) as experiment:
        found = Capacity(experiment, args.load, tune=args.tune)
    terminal = Terminal()
    if args.json:
        terminal.print_json(_json(found))
    else:
        terminal.print(*_lines(found, terminal, was_tuned=args.tune))
    return 0 if found.recorded else 1


def _lines(found: Capacity, terminal: Terminal, *, was_tuned: bool) -> list[str]:
    check = found.check
    lines = whatif_table.heading(check, terminal)
    checked = {"The replay against the recording": whatif_table.table(check, terminal)}
    if found.recorded is None:
        doubts = terminal.wrap([*check.doubts, "So nothing is recommended."], "yellow")
        return [*lines, *terminal.sections(checked), "", *doubts]
    aim = whatif_table.aim(found.experiment)
    sections = checked | {"Attainment against load": _curve(found, found.recorded, terminal)}
    sections[f"Capacity with {aim}"] = terminal.wrap(_sentences(found, found.recorded))
    if found.tuned:
        sections[f"With {flags(found.tuned_flags)}"] = _tuned(found, found.tuned, terminal)
    elif was_tuned:
        sections["Tuning"] = terminal.wrap("No setting that was tried carries 5% more load.")
    return [*lines, *terminal.sections(sections)]


def _curve(found: Capacity, limit: Limit, terminal: Terminal) -> list[str]:
    figures, rows, last = found.check.figures, [], 0.0
    for point in limit.points:
        # The search's last steps are too close together to be worth a row each.
        if point not in (limit.best, limit.beyond) and point.load < 1.1 * last:
            continue
        last, slo = point.load, point.slo
        colour = "green" if point.meets(found.experiment.attainment) else "red"
        met = share_met(slo.attainment) if slo else f"<{share_met(found.search.lowest_shown)}"
        rows.append(
            whatif_table.latency_row(f"load {point.load:g}x", point, figures)
            + [f"{found.requests_a_second(point.load):.3g}", met]
            + [terminal.bar(slo.attainment if slo else 0, 16, colour)]
        )
    more = [("requests", "a second"), ("SLO", "met")]
    return whatif_table.latency_table(figures, more, rows, terminal)


def _sentences(found: Capacity, limit: Limit) -> Iterator[str]:
    check, peak = found.check, limit.peak
    if limit.best is None:
        yield f"Not even {LEAST_LOAD:g}x the recorded load meets it, so more replicas do not help."
    else:
        yield (
            f"One replica takes {'' if limit.beyond else 'over '}"
            f"{found.requests_a_second(limit.max_load):.3g} requests a second: {limit.max_load:g}x "
            f"the recorded load, likely {limit.low:.3g}x to {limit.high:.3g}x."
        )
        headroom = f"The headroom is {limit.max_load - 1:.0%}"
        if limit.max_load < 1:
            headroom = f"There is no headroom: the load must fall by {1 - limit.max_load:.0%}"
        at_peak = f", and the busiest stretch takes {peak.max_load:g}x" * (peak is not limit)
        yield f"{headroom}{at_peak}."
        if limit is found.recorded and limit.max_load < 1 and check.meets_goal(check.replay):
            yield "The recording met the SLO, but the same load would not if it went on."
        if limit.best.extrapolation:
            yield f"That load is an extrapolation. {limit.best.extrapolation}"
    if limited_by := _limited_by(found, limit):
        advice = None if found.tuned else limited_by["advice"]  # The tuned flags say more.
        yield " ".join(filter(None, [limited_by["text"], advice]))
    if replicas := found.replicas(peak.max_load):
        what = "The recorded peak" if found.load == 1 else f"{found.load:g}x the recorded peak"
        safe, had = found.replicas(peak.low), found.experiment.recorded[REPLICAS]
        yield (
            f"{what} needs {count(replicas, 'replica')}"
            + f", or {safe} at the low end of the range" * (safe not in (replicas, None))
            + "."
            + " That takes an even split which keeps the prefix cache's hits." * (replicas > had)
        )


def _limited_by(found: Capacity, limit: Limit) -> dict[str, Any] | None:
    if (gives_way := limit.gives_way()) is None or limit.beyond is None:
        return None
    name, cause = gives_way
    settings = found.experiment.traffic.servers[0].settings | limit.beyond.changes
    advice = advice_for(cause, settings)
    clause = cause_named(cause).clause
    why = clause.format("too much time" if clause.startswith("lost") else "too long")
    return {
        "limit": name,
        "cause": cause,
        "text": f"The limit on {LIMITS[name]} gives way first. A typical miss {why}.",
        "advice": advice and advice.text,
    }


def _tuned(found: Capacity, tuned: Limit, terminal: Terminal) -> list[str]:
    before = found.recorded.max_load if found.recorded else 0
    gain = f"That carries {tuned.max_load / before - 1:.0%} more load. " if before else ""
    costs = "; ".join(_costs(*found.both)) or "no latency is over 10% longer"
    texts = [f"{gain}At {found.both[0].load:g}x, {costs}."]
    recorded = found.experiment.recorded
    if any(value > recorded[name] > 0 for name, value in found.tuned_flags.items()):
        texts.append("Larger batches take memory from the KV cache, which is not replayed.")
    return terminal.wrap(texts, "bold") + terminal.wrap(_sentences(found, tuned))


def _costs(recorded: Outcome, tuned: Outcome) -> Iterator[str]:
    for measure, rank in _COSTS:
        before, after = recorded.seconds(measure, rank), tuned.seconds(measure, rank)
        if before and after and after > 1.1 * before:
            yield f"{rank} {NAMES[measure]} rises from {duration(before)} to {duration(after)}"


def _limit_json(found: Capacity, limit: Limit) -> dict[str, Any]:
    peak = limit.peak
    return {
        "max_load": limit.max_load,
        "max_load_range": [limit.low, limit.high],
        "requests_a_second": found.requests_a_second(limit.max_load),
        "headroom": limit.max_load - 1,
        "peak_max_load": peak.max_load,
        "replicas": found.replicas(peak.max_load),
        "replicas_range": [found.replicas(peak.high), found.replicas(peak.low)],
        "limited_by": _limited_by(found, limit),
        "extrapolated": bool(limit.best and limit.best.extrapolation),
        "curve": [
            {"load": point.load, "requests_a_second": found.requests_a_second(point.load)}
            | outcome_json(found.check, point)
            for point in limit.points
        ],
    }


def _json(found: Capacity) -> dict[str, Any]:
    tuned = found.tuned and {
        "changes": found.tuned_flags,
        "flags": flags(found.tuned_flags),
        **_limit_json(found, found.tuned),
        "costs": list(_costs(*found.both)),
    }
    answer = _limit_json(found, found.recorded) if found.recorded else _NO_ANSWER
    return answer | {"load": found.load, "tuned": tuned} | whatif_table.check_json(found.check)
