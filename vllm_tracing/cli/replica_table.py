"""The replicas in the terminal: those that stand out in sentences, and a row for a few."""

from vllm_tracing.analysis.figures import percentiles
from vllm_tracing.analysis.replicas import Replica, finding_of
from vllm_tracing.analysis.speed import Factor
from vllm_tracing.analysis.wording import count, duration
from vllm_tracing.cli.terminal import Terminal

_MOST_NAMED = 10


def _times(factor: Factor | None) -> str:
    return f"x{factor.value:.2f}" if factor else "-"


def replica_lines(replicas: list[Replica], terminal: Terminal, top: int) -> list[str]:
    if not replicas:
        return []
    named = [replica for replica in replicas if replica.is_slow or replica.more_load]
    shown = replicas[: max(top, min(len(named), _MOST_NAMED))]
    lines = terminal.wrap(map(finding_of, named[: len(shown)]), "red")
    if untold := sum(replica.speed is None for replica in replicas):
        lines += terminal.wrap(
            f"The speed of {count(untold, 'replica')} is unknown: it takes ten busy seconds of "
            "timeline, from 0.3.0 or later, and all of an engine's requests.",
            "dim",
        )
    elif not named:
        lines += terminal.wrap(f"None of the {len(replicas):,} is clearly slower or busier.")
    rows = []
    for replica in shown:
        columns = replica.table.served
        ttft, tpot = (percentiles(columns[name]) for name in ("first_token", "per_token"))
        rows.append(
            [terminal.text(replica.server.name, max(terminal.width - 56, 18))]
            + [f"{replica.table.size:,}", _times(replica.requests), _times(replica.speed)]
            + [duration(ttft and ttft.p90), duration(tpot and tpot.p50)]
        )
    header = ("Replica", "Requests", "Load", "Step time", "TTFT p90", "TPOT p50")
    return (
        lines + terminal.table(header, rows, "<>>>>>") + terminal.more(len(replicas) - len(shown))
    )
