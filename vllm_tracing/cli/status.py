"""List the requests in flight on this user's running servers, even while an engine is frozen."""

import argparse
import contextlib
import json
import time
from collections import Counter
from collections.abc import Iterator

from vllm_tracing.analysis.wording import count, duration, percent
from vllm_tracing.cli.servers import period
from vllm_tracing.cli.status_rows import Status, tracer_rows
from vllm_tracing.cli.terminal import PHASE_STYLES, Terminal, spaced, width_of
from vllm_tracing.transport.query import NO_SERVER, running_servers

_MOST_REQUESTS, _MOST_TENANTS = 30, 5
_WIDTH_FOR_BARS = 100
_SHORTEST_INTERVAL = 0.1
# Far longer than a step of a healthy engine, first-time compilation aside.
_STUCK_AFTER = 10.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-w",
        "--watch",
        nargs="?",
        type=period,
        const=1.0,
        metavar="SECONDS",
        help="refresh until Ctrl-C (default: every second)",
    )
    parser.add_argument(
        "--all",
        action="store_true",
        help=f"list all that the server reports, not only the oldest {_MOST_REQUESTS}",
    )
    parser.add_argument(
        "--json", action="store_true", help="print JSON; with --watch, one line for each refresh"
    )


def run(args: argparse.Namespace) -> int:
    terminal, limit = Terminal(), None if args.all else _MOST_REQUESTS
    if args.watch is not None:
        with contextlib.suppress(KeyboardInterrupt):
            _watch(terminal, max(args.watch, _SHORTEST_INTERVAL), limit, args.json)
        return 0
    servers = running_servers()
    if args.json:
        terminal.print(json.dumps(servers, indent=2))
    else:
        terminal.print(*render(servers, terminal, limit))
    return int(any("error" in server for server in servers))


def _watch(terminal: Terminal, interval: float, limit: int | None, as_json: bool) -> None:
    def refreshes() -> Iterator[tuple[str, list[Status]]]:
        while True:
            yield f"{time.strftime('%H:%M:%S')}, every {interval:g} s", running_servers()
            time.sleep(interval)

    if as_json:
        for _, servers in refreshes():
            terminal.print(json.dumps(servers))
    elif terminal.interactive:
        with terminal.screen() as show:
            for heading, servers in refreshes():
                lines = _fitted(servers, terminal, terminal.console.height - 1)
                show([terminal.paint(heading, "dim"), *lines])
    else:
        for heading, servers in refreshes():
            terminal.print(heading, *render(servers, terminal, limit), "")


def _fitted(servers: list[Status], terminal: Terminal, height: int) -> list[str]:
    spare = height - len(render(servers, terminal, 1))
    return render(servers, terminal, 1 + max(spare // max(len(servers), 1), 0))[:height]


def render(servers: list[Status], terminal: Terminal, limit: int | None = None) -> list[str]:
    blocks = (_server(server, terminal, limit) for server in servers)
    return spaced(*blocks) or terminal.wrap(NO_SERVER, indent="")


def _server(server: Status, terminal: Terminal, limit: int | None) -> list[str]:
    name = f"server {terminal.text(server.get('server'), 40)}"
    if "error" in server:
        return [terminal.paint(name, "bold"), *terminal.wrap(str(server["error"]), "red")]
    model = terminal.paint(terminal.text(server.get("model") or "vLLM", 60), "bold")
    about = terminal.dot.join([name, f"up {duration(server.get('uptime'))}"])
    requests = sorted(server.get("requests") or (), key=lambda request: -(request.get("age") or 0))
    # The server may list fewer than it holds.
    in_flight = max(len(requests), server.get("open_journeys") or 0)
    listed_late = bool(server.get("behind"))
    if server.get("in_flight") is not None and (listed_late or in_flight > len(requests)):
        in_flight = server["in_flight"]
    rows = [_engine(engine, in_flight, terminal) for engine in server.get("engines") or ()]
    rows += tracer_rows(server, terminal)
    phases = Counter(request.get("phase") or "unknown" for request in requests)
    by_phase = ", ".join(f"{number:,} {phase}" for phase, number in phases.most_common())
    whole = phases and in_flight == len(requests) and not listed_late
    rows.append(["in flight", terminal.text(f"{in_flight:,}" + f": {by_phase}" * bool(whole))])
    lines = [f"{model}  {terminal.paint(about, 'dim')}", *terminal.fields(rows)]
    if tenants := server.get("tenants"):
        lines += ["", *_tenants(tenants, terminal, everyone=limit is None)]
    if shown := requests[:limit]:
        lines += ["", *_requests(shown, terminal)]
        if listed_late:
            lines.append(terminal.paint(f"  as of {duration(server['behind'])} ago", "dim"))
        elif in_flight > len(shown):
            lines.append(terminal.paint(f"  and {in_flight - len(shown):,} more", "dim"))
    return lines


def _engine(engine: Status, in_flight: int, terminal: Terminal) -> list[str]:
    since, inside = engine.get("since_last_step"), engine.get("in_step_for")
    has_work = in_flight and (engine.get("running") or engine.get("waiting"))
    if inside is not None and inside >= _STUCK_AFTER:
        pace = terminal.paint(f"in one step for {duration(inside)}", "red", "bold")
    elif since is None:
        pace = "no step yet" if inside is None else f"in its first step for {duration(inside)}"
    elif since >= _STUCK_AFTER and has_work and inside is None:
        pace = terminal.paint(f"no step for {duration(since)}, with work to do", "red", "bold")
    else:
        pace = f"last step {duration(since)} ago"
        if inside is not None and inside >= 1:
            pace += terminal.paint(f", in this one for {duration(inside)}", "yellow")
    parts = [pace]
    parts += [f"{engine[k]:,} {k}" for k in ("running", "waiting") if engine.get(k) is not None]
    if engine.get("kv_usage") is not None:
        parts.append(f"KV cache {percent(engine['kv_usage'])}")
    if engine.get("steps"):
        parts.append(count(engine["steps"], "step"))
    return [f"engine {terminal.text(engine.get('index') or 0)}", *parts]


def _tenants(tenants: list[Status], terminal: Terminal, *, everyone: bool) -> list[str]:
    device_time = sum(tenant["device_time"] for tenant in tenants)
    shown = tenants if everyone else tenants[:_MOST_TENANTS]
    rows = [
        [
            terminal.text(tenant["tenant"] or "(none)", 32),
            f"{tenant['requests']:,}",
            f"{tenant['running']:,}",
            percent(tenant["device_time"] / device_time) if device_time else "",
            duration(tenant["lost"]),
            duration(tenant["delayed_others"]),
        ]
        for tenant in shown
    ]
    header = ("Tenant, last 5 min", "Requests", "Running", "Device", "Lost", "Cost others")
    more = [terminal.paint(f"  and {len(tenants) - len(shown)} more", "dim")]
    return terminal.table(header, rows, "<>>>>>") + more * (len(shown) < len(tenants))


def _progress(request: Status, terminal: Terminal) -> str:
    decoding = bool(request.get("decode_done"))
    done = request.get("decode_done" if decoding else "prefill_done")
    total = request.get("decode_max" if decoding else "prefill_total")
    if done is None and total is None:
        return ""
    bar = terminal.bar((done or 0) / total if total else 0, 8, "green" if decoding else "blue")
    figures = "/".join("?" if number is None else f"{number:,}" for number in (done, total))
    words = f"{figures} {'out' if decoding else 'prompt'}"
    return f"{bar} {words}" if terminal.width >= _WIDTH_FOR_BARS else words


def _requests(requests: list[Status], terminal: Terminal) -> list[str]:
    has_tenants = any(request.get("tenant") for request in requests)

    def cells(request: Status) -> list[str]:
        phase = request.get("phase") or "unknown"
        return [
            *[terminal.text(request.get("tenant") or "", 16)] * has_tenants,
            duration(request.get("age")),
            terminal.paint(terminal.text(phase, 12), PHASE_STYLES.get(phase, "cyan")),
            _progress(request, terminal),
            terminal.text(request.get("wait_reason") or "", 14),
        ]

    header = [*["Tenant"] * has_tenants, "Age", "Phase", "Tokens", "Waits for"]
    rows, align = list(map(cells, requests)), "<" * has_tenants + "><<<"
    room = terminal.width - 2 - max(map(width_of, terminal.table(header, rows, align)))
    longest = max(room, 16) if terminal.interactive else None  # A pipe may be searched for an id.
    for request, row in zip(requests, rows, strict=True):
        row.insert(0, terminal.text(request.get("id") or request.get("trace_id"), longest))
    return terminal.table(["Request", *header], rows, "<" + align)
