"""Tables that compare: two sets of requests in columns, or a row for each group."""

from vllm_tracing.analysis.comparison import SPEED, ComparedRow, Comparison
from vllm_tracing.analysis.figures import Figures
from vllm_tracing.analysis.table import Groups
from vllm_tracing.analysis.wording import duration, label, percent, share_met
from vllm_tracing.cli.terminal import Terminal
from vllm_tracing.schema.causes import NO_LOSS, cause_named

_SECTIONS = {
    "slo": "SLO",
    "load": "Load",
    "tenants": "Tenants' share of the requests",
    "latency": "Latency",
    "causes": "Time by cause, for each request",
    "engine": "Each engine",
}
_MOST_ROWS = {"tenants": 5, "causes": 8}


def _value(row: ComparedRow, value: float | None) -> str:
    if value is None:
        return "-"
    if row.unit == "number":
        return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.1f}"
    if row.key == "attainment":
        return share_met(value)
    return duration(value) if row.unit == "seconds" else percent(value)


def _change(row: ComparedRow, terminal: Terminal) -> str:
    if row.key == "requests" or row.before is None or row.after is None:
        return ""
    if row.unit == "share":
        points = round(100 * (row.after - row.before))
        return f"{points:+} points" if abs(points) > 1 else ""
    if row.section == "causes":
        change = row.after - row.before
        return ("+" if change > 0 else "-") + duration(abs(change)) if abs(change) > 5e-6 else ""
    text = "" if row.ratio is None else _factor(row.ratio)
    is_marked = row.beyond_noise and row.section == "latency"
    return terminal.paint(text, "red" if row.has_risen else "green") if is_marked else text


def _factor(ratio: float) -> str:
    if 0 < ratio < 0.01:
        return f"x{ratio:.1g}"
    return f"x{ratio:,.1f}" if ratio >= 2 else f"{round(100 * (ratio - 1)):+}%"


def _noise(row: ComparedRow) -> str:
    return "" if row.margin is None else "beyond noise" if row.beyond_noise else "within noise"


def verdict_lines(comparison: Comparison, terminal: Terminal) -> list[str]:
    checked, worse = comparison.checked, comparison.regressions
    if worse:
        changes = [f"{r.label} {_value(r, r.before)} to {_value(r, r.after)}" for r in worse[:4]]
        lines = terminal.wrap(f"A regression beyond noise: {'; '.join(changes)}.", "red")
    elif limits := [r for r in checked if r.key == SPEED or r.key.endswith("p50")]:
        shown = ", ".join(f"{_factor(row.margin or 1)} in {row.label}" for row in limits)
        lines = terminal.wrap(f"No regression beyond noise. It would take {shown}.")
    else:
        lines = terminal.wrap("Too little traffic to tell a regression from noise.", "yellow")
    if comparison.has_more_work:
        what = "Latency and the SLO do" if comparison.after.attainment else "Latency does"
        lines += terminal.wrap(f"{what} not count, as each server had more work afterwards.")
    elif checked and not any("." in row.key for row in checked):
        lines += terminal.wrap("Latency does not count: a side must outlast three long requests.")
    return lines


def comparison_sections(
    comparison: Comparison, terminal: Terminal, *, period: bool = False
) -> dict[str, list[str]]:
    """With `period`, the two sides are a period of one file and the rest of it."""
    titles = ("The rest", "The period") if period else ("Before", "After")
    sections = {"Settings that differ": _settings(comparison, titles, terminal, period)}
    mean = sum(row.after or 0 for row in comparison.rows if row.section == "causes")
    tables = {}
    for section, heading in _SECTIONS.items():
        rows = [row for row in comparison.rows if row.section == section]
        if section == "causes":
            rows = [row for row in rows if max(row.before or 0, row.after or 0) >= mean / 200]
        elif section == "tenants":
            rows.sort(key=lambda row: -abs((row.after or 0) - (row.before or 0)))
            rows = rows if rows and _change(rows[0], terminal) else []
        elif section == "latency":
            rows = [row for row in rows if not _repeats_the_engine(row, comparison)]
        elif section == "slo" and (judged := comparison.before.attainment):
            heading += f": {judged.slo.in_words()}"
        tables[heading] = [
            [terminal.text(row.label, 32), _value(row, row.before), _value(row, row.after)]
            + [_change(row, terminal), _noise(row)]
            for row in rows[: _MOST_ROWS.get(section)]
        ]
    # One table for all, so that the sections' columns line up.
    header, *lines = terminal.table(("", *titles, "Change", ""), sum(tables.values(), []), "<>>><")
    for heading, cells in tables.items():
        if cells:
            sections[heading] = [header, *lines[: len(cells)]]
        del lines[: len(cells)]
    return sections


def _repeats_the_engine(row: ComparedRow, comparison: Comparison) -> bool:
    measure = row.key.partition(".")[0]
    sides = comparison.before, comparison.after
    return measure != SPEED and not any(side.figures.shows(measure) for side in sides)


def _settings(
    comparison: Comparison, titles: tuple[str, str], terminal: Terminal, period: bool
) -> list[str]:
    if comparison.settings:
        rows = [
            [terminal.text("-" if cell is None else label(cell), 36) for cell in each]
            for each in comparison.settings
        ]
        return terminal.table(("", *titles), rows, "<>>")
    if period:
        return []
    if comparison.settings is None:
        return ["  Unknown: not both files record their server's settings."]
    return ["  None."]


def _p99(figures: Figures, measure: str) -> str:
    return duration(each.p99) if (each := figures.latency.get(measure)) else "-"


def group_tables(
    key: str, groups: Groups[Figures], whole: Figures, terminal: Terminal
) -> tuple[list[str], list[str]]:
    """What each group met with, and what it used, lost and cost the others."""
    device, cost = whole.device_time or 0.0, whole.delayed_others or 0.0
    has_gaps = any("token_gap" in each.latency for each in groups.first.values())

    def part(seconds: float | None, whole: float) -> str:
        return f"{duration(seconds)} {percent(seconds / whole):>4}" if seconds else "-"

    latency, time = [], []
    for value, figures in groups.first.items():
        name = terminal.group(value)
        ttft = figures.latency.get("first_token")
        # Behind the Rust frontend, a request that met a stop string has no known outcome.
        failed = sum(n for how, n in figures.outcomes.items() if how not in ("success", "unknown"))
        latency.append(
            [name, f"{figures.requests:,}", f"{failed:,}" if failed else ""]
            + [duration(ttft and ttft.p50), _p99(figures, "first_token")]
            + [_p99(figures, m) for m in ("token_gap" if has_gaps else "per_token", "duration")]
        )
        worst = next((total.cause for total in figures.causes if total.cause not in NO_LOSS), "")
        time.append(
            [name, part(figures.device_time, device), part(figures.delayed_others, cost)]
            + [duration(figures.time_lost), terminal.text(cause_named(worst).label, 24)]
        )
    title = terminal.text(key, 18)
    more = terminal.more(groups.omitted)
    measures = ("TTFT p50", "TTFT p99", "ITL p99" if has_gaps else "TPOT p99", "E2E p99")
    return (
        terminal.table((title, "Requests", "Not OK", *measures), latency, "<>>>>>>") + more,
        terminal.table((title, "Device time", "Cost others", "Lost", "Most to"), time, "<>>><")
        + more,
    )
