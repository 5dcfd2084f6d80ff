"""Say what went wrong in a trace file and where the time went, or why one request was slow."""

import argparse
import sys

from vllm_tracing.analysis.as_json import session_json, summary_json
from vllm_tracing.analysis.cost import costs_of, parse_price
from vllm_tracing.analysis.investigation import investigate
from vllm_tracing.analysis.model import Request, Traces
from vllm_tracing.analysis.notes import notes_on_request
from vllm_tracing.analysis.request_json import brief_json, request_json
from vllm_tracing.analysis.search import find_requests
from vllm_tracing.analysis.session import find_session, is_named, session_of
from vllm_tracing.analysis.wording import count
from vllm_tracing.cli.overview import candidates, overview
from vllm_tracing.cli.slo import add_slo_argument, chosen_slo
from vllm_tracing.cli.terminal import Terminal, error, warn
from vllm_tracing.cli.trace_files import (
    add_input_arguments,
    is_about_nodes,
    load,
    load_for,
    positive,
    select,
    sources,
    typed,
)
from vllm_tracing.cli.turns import session_lines
from vllm_tracing.cli.waterfall import waterfall
from vllm_tracing.replay.suggestion import KV_ROOM_FLAG, whatif_command

_MOST_CANDIDATES, _MOST_TURNS = 20, 50
_TOP, _TOP_GROUPS, _TOP_IN_JSON = 5, 20, 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    view = parser.add_mutually_exclusive_group()
    view.add_argument(
        "-r",
        "--request",
        metavar="ID",
        help="show one request: its id or a part of it, a trace id, a span id or a traceparent",
    )
    view.add_argument(
        "--session",
        metavar="ID",
        help="show a conversation's turns: its gen_ai.conversation.id, session.id or trace id",
    )
    view.add_argument(
        "--by", metavar="KEY", help="a row for each tenant, model, server, engine or any attribute"
    )
    add_slo_argument(parser)
    parser.add_argument(
        "--price",
        type=typed(parse_price),
        metavar="MONEY",
        help="what a GPU costs for an hour, such as 2.50: shows the cost by tenant, or by --by",
    )
    parser.add_argument(
        "--top",
        type=positive,
        metavar="N",
        help=f"how many rows each list has (default: {_TOP}, and {_TOP_GROUPS} for --by; with "
        f"--json, {_TOP_IN_JSON} tenants or groups)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def run(args: argparse.Namespace) -> int:
    if args.request is not None or args.session is not None:
        return _explain_by_id(args)
    top, terminal = args.top or _TOP, Terminal()
    most_groups = args.top or (_TOP_IN_JSON if args.json else _TOP_GROUPS if args.by else top)
    asked = select(load_for(sources(args), args.where, args.by), args)
    traces, slo = asked.traces, chosen_slo(args.slo, asked.chosen)
    answer = investigate(asked, by=args.by, top=top, most_groups=most_groups, slo=slo)
    if args.price:
        most_bills = args.top or max(most_groups, _TOP_GROUPS)
        answer.cost = costs_of(asked, args.price, args.by, most_bills)
        if answer.cost is None:
            warn("No cost can be told: none of these requests has a device time.")
    whatif = None
    if answer.traces.table.size and len(answer.traces.servers) == 1 and not (args.live or args.by):
        whatif = whatif_command(answer.causes_to_act_on, traces.servers[0], traces.files)
    if args.json:
        terminal.print_json(summary_json(answer) | {"whatif": whatif})
    else:
        terminal.print(*overview(answer, terminal, top=top), *_whatif_lines(whatif, terminal))
    return 0


def _whatif_lines(command: str | None, terminal: Terminal) -> list[str]:
    if command is None:
        return []
    # No replay has a card whose memory could be divided anew.
    unit = " (a replay counts the KV cache's room in blocks)" if KV_ROOM_FLAG in command else ""
    return ["", f"To see what a change would bring{unit}:", f"  {terminal.text(command)}"]


def _explain_by_id(args: argparse.Namespace) -> int:
    if args.slo or args.price:
        args.usage_error("--slo and --price do not go with --request or --session")
    traces = load(sources(args), by_node=is_about_nodes(args.where))
    requests = select(traces, args).chosen.requests
    query = args.request if args.session is None else args.session
    found = find_requests(requests, query)
    if args.session is None and len(found) == 1:
        return _explain_request(found[0], traces, args)
    session_id, turns = find_session(requests, query)
    # A piece of a request's id that fits several is no question about their session.
    if not turns or (args.session is None and not is_named(session_id, query)):
        return _refuse(query, found, traces, args)
    session, terminal = session_of(session_id, turns, traces), Terminal()
    if args.json:
        terminal.print_json(session_json(session))
    else:
        terminal.print(*session_lines(session, terminal, args.top or _MOST_TURNS))
    return 0


def _explain_request(request: Request, traces: Traces, args: argparse.Namespace) -> int:
    terminal, whatif = Terminal(), None
    if request.verdict.advice and not args.live and not request.handover:
        subject = request.verdict.advice_for or request.verdict.cause
        whatif = whatif_command([subject], request.server, traces.files)
    if args.json:
        terminal.print_json(request_json(request, traces) | {"whatif": whatif})
        return 0
    lines = waterfall(request, terminal) + _whatif_lines(whatif, terminal)
    for note in notes_on_request(request, traces):
        lines += ["", *terminal.wrap(note, "dim")]
    terminal.print(*lines)
    return 0


def _refuse(query: str, found: list[Request], traces: Traces, args: argparse.Namespace) -> int:
    if found:
        problem = f"'{query}' matches {len(found):,} requests. Give more of the id, or a span id."
    elif args.where or args.since or args.until:
        problem = f"'{query}' matches none of the requests that --where, --since and --until leave."
    else:
        problem = (
            f"'{query}' matches none of the {count(len(traces.requests), 'trace')} read. It may "
            "be in flight still (see vllm-tracing status), in a rotated file, or not sampled."
        )
    if args.session is not None and not found:
        problem += " A session is known by vLLM's session_id, the baggage session.id or a trace id."
    error(problem)
    if args.json:
        matches = [brief_json(request) for request in found]
        Terminal().print_json({"error": problem, "matches": matches})
    elif found:
        errors = Terminal(sys.stderr)
        errors.print(*candidates(found[:_MOST_CANDIDATES], errors))
        if len(found) > _MOST_CANDIDATES:
            errors.print(f"  and {len(found) - _MOST_CANDIDATES:,} more")
    return 1
