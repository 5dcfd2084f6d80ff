"""The `--slo` option with its defaults, and attainment in the terminal."""

import argparse
import os
from collections import Counter

from vllm_tracing.analysis.attainment import Attainment, Tally
from vllm_tracing.analysis.model import Traces
from vllm_tracing.analysis.wording import clock, count, duration, percent, share_met
from vllm_tracing.cli.terminal import Terminal, warn
from vllm_tracing.cli.trace_files import typed
from vllm_tracing.schema.causes import cause_named
from vllm_tracing.schema.slo import LIMITS, SLO_ATTRIBUTE, Slo, parse_slo

_VARIABLE = "TRACE_VLLM_SLO"


def add_slo_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--slo",
        type=typed(parse_slo),
        metavar="LIMITS",
        help="what each request must meet, such as ttft=1s,tpot=50ms,duration=30s "
        f"(default: {_VARIABLE}, from here or else from the server)",
    )


def _parsed(text: str, source: str) -> Slo | None:
    try:
        return parse_slo(text) if text.strip() else None
    except ValueError as problem:
        warn(f"{source} is ignored: {problem}.")
        return None


def chosen_slo(given: Slo | None, *chosen: Traces) -> Slo | None:
    """Servers that disagree give none: a share that met different limits would mean nothing."""
    if slo := given or _parsed(os.environ.get(_VARIABLE, ""), _VARIABLE):
        return slo
    servers = set().union(*(traces.table["server"].tolist() for traces in chosen))
    texts = sorted({server.resource.get(SLO_ATTRIBUTE, "") for server in servers})
    found = list(dict.fromkeys(filter(None, (_parsed(text, "A server's SLO") for text in texts))))
    if len(found) > 1:
        listed = " and ".join(map(str, found[:3]))
        warn(f"The servers have different SLOs, such as {listed}. Choose one with --slo.")
    return found[0] if len(found) == 1 else None


def _rate(goodput: float | None) -> str:
    return "-" if goodput is None else f"{goodput:,.{1 if goodput >= 10 else 2}f}"


def _causes(causes: dict[str, int]) -> str:
    total = sum(causes.values())
    return ", ".join(
        f"{cause_named(cause).label} {percent(number / total)}"
        for cause, number in list(causes.items())[:3]
        if number >= min(0.05 * total, max(causes.values()))
    )


def _main_miss(tally: Tally) -> str:
    misses = Counter(
        {
            f"{LIMITS.get(limit, limit)}, {cause_named(cause).label}": number
            for limit, causes in tally.misses.items()
            for cause, number in causes.items()
        }
    )
    return misses.most_common(1)[0][0] if misses else ""


def _over_time(found: Attainment, terminal: Terminal, with_date: bool) -> list[str]:
    slices, length = found.over_time, found.slice_ns
    if len(slices) < 3:
        return []
    marks = "·▁▂▃▄▅▆▇█" if terminal.unicode else ".12345678"
    strip = "".join(
        marks[-(-8 * each.missed // each.requests)] if (each := slices.get(start_ns)) else " "
        for start_ns in range(min(slices), max(slices) + 1, length)
    )
    worst = max(slices, key=lambda start_ns: slices[start_ns].missed)
    first, last, at = (
        clock(time_ns, with_date=with_date)
        for time_ns in (min(slices), max(slices) + length, worst)
    )
    words = (
        f"Each mark is the share that missed in {duration(length / 1e9)}. That at {at} has the "
        f"most misses: {slices[worst].missed:,} of {slices[worst].requests:,} "
        f"({_main_miss(slices[worst])})."
    )
    return ["", f"  {first} {terminal.paint(strip, 'red')} {last}", *terminal.wrap(words, "dim")]


def _groups(found: Attainment, key: str, terminal: Terminal) -> list[str]:
    rows = [
        [terminal.group(value)]
        + [f"{each.requests:,}", f"{each.missed:,}", share_met(each.attainment)]
        + [_rate(each.goodput), terminal.text(_main_miss(each), 36)]
        for value, each in found.groups[key].first.items()
    ]
    header = (terminal.text(key, 18), "Requests", "Missed", "Met", "Goodput", "Most often")
    return ["", *terminal.table(header, rows, "<>>>><"), *terminal.more(found.groups[key].omitted)]


def headline(found: Attainment, terminal: Terminal) -> list[str]:
    """How many met it, and what each limit was missed through."""
    whole = found.whole
    goodput = "" if whole.goodput is None else f" Goodput is {_rate(whole.goodput)} a second."
    lines = terminal.wrap(
        f"{share_met(whole.attainment)} met it ({found.slo.in_words()}): {whole.missed:,} of "
        f"{count(whole.requests, 'request')} missed.{goodput}"
    )
    if found.halves:
        note = "Each node's half is judged by itself here. Clients wait for both, and miss more."
        lines += terminal.wrap(note, "yellow")
    rows = [
        [LIMITS.get(limit, limit), f"{sum(causes.values()):,}", terminal.text(_causes(causes))]
        for limit, causes in whole.misses.items()
        if causes
    ]
    return lines + terminal.table(("Missed", "Requests", "Through"), rows, "<><")


def slo_lines(found: Attainment, terminal: Terminal, by: str | None, with_date: bool) -> list[str]:
    lines, has_misses = headline(found, terminal), any(found.whole.misses.values())
    if has_misses:
        lines += _over_time(found, terminal, with_date)
    several = [key for key, own in found.groups.items() if own.size > 1]
    for key in [by] if by else several if has_misses else []:
        lines += _groups(found, key, terminal)
    return lines
