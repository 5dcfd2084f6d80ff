"""What `explain --price` prints."""

import math

from vllm_tracing.analysis.cost import Costs
from vllm_tracing.analysis.wording import count, duration, percent
from vllm_tracing.cli.terminal import Terminal


def _money(amount: float | None, whole: float | None = None) -> str:
    """With three digits of the whole, as a few seconds of traffic cost less than a cent."""
    if not amount:
        return "-" if amount is None else "0"
    return f"{amount:,.{min(max(2, 2 - math.floor(math.log10(whole or amount))), 7)}f}"


def cost_lines(costs: Costs, by: str | None, terminal: Terminal) -> list[str]:
    whole, total = costs.requests, costs.total
    parts = {"these requests": whole.cost, "idle time": costs.idle}
    if costs.other > 0.005 * total:
        parts["slow steps and other requests"] = costs.other
    shares = ", ".join(
        f"{_money(cost, total)} ({percent(cost / total if total else 0)}) for {name}"
        for name, cost in parts.items()
        if cost is not None
    )
    text = (
        f"At {_money(costs.price)} an hour, {duration(3600 * total / costs.price)} of GPU time on "
        f"{count(costs.gpus, 'GPU')} cost {_money(total)}: {shares}."
    )
    lines = terminal.wrap(text + " Idle time is unknown." * (costs.idle is None))
    bills = list(costs.groups.first.items()) if any(costs.groups.first) else []
    rows = [
        [terminal.group(value), _money(bill.cost, whole.cost)]
        + [percent(bill.cost / whole.cost if whole.cost else 0)]
        + [f"{bill.input_tokens:,}", f"{bill.output_tokens:,}"]
        + [_money(bill.per_million_tokens), _money(bill.per_million_output_tokens)]
        for value, bill in [*bills, ("(all)", whole)]
    ]
    header = ("Cost", "Share", "Tokens in", "Tokens out", "A million", "A million out")
    lines += terminal.table((terminal.text(by or "tenant", 18), *header), rows, "<>>>>>>")
    lines[-1:-1] = terminal.more(costs.groups.omitted)
    return lines + terminal.wrap(costs.notes, "yellow")
