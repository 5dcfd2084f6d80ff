"""A conversation or an agent's run: its turns, the time between them, and the cache's reuse."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vllm_tracing.analysis.figures import Figures, figures_of
from vllm_tracing.analysis.model import Request, Traces
from vllm_tracing.analysis.notes import SIMULATED_NOTE, coverage_note
from vllm_tracing.analysis.search import find_requests
from vllm_tracing.analysis.table import among, table_of
from vllm_tracing.analysis.wording import count, label


class SessionTurn(NamedTuple):
    request: Request
    between: float | None  # Since all earlier turns ended. Negative if one still ran.
    cached_tokens: int | None
    reusable_tokens: int | None  # If its prompt goes on from the last turn that had ended.
    miss_reason: str | None
    has_moved: bool  # That turn ran on another engine.


class Session(NamedTuple):
    id: str
    turns: list[SessionTurn]
    seconds: float
    between: float  # While none of its turns was on a server.
    figures: Figures
    notes: list[str]  # On turns that may be missing, and on the device.

    @property
    def reuse(self) -> tuple[int, int]:
        """Of the tokens that earlier turns left, those that the cache held, and all."""
        pairs = [
            (min(turn.cached_tokens, turn.reusable_tokens), turn.reusable_tokens)
            for turn in self.turns
            if turn.reusable_tokens and turn.cached_tokens is not None
        ]
        return sum(held for held, _ in pairs), sum(left for _, left in pairs)


def _ids_of(request: Request) -> list[str]:
    ids = request.conversation_id, request.others.get("session.id"), request.trace_id
    return [label(each) for each in ids if each not in (None, "")]


def is_named(session_id: str, query: str) -> bool:
    """By its id, the start of that, or a traceparent; and not through one of its turns."""
    own, typed = session_id.lower(), query.strip().lower()
    return own.startswith(typed) or f"-{own}-" in typed


def find_session(requests: Sequence[Request], query: str) -> tuple[str, list[Request]]:
    """Its id and its turns. Whatever finds a turn finds the session too."""
    if turns := [request for request in requests if label(query) in _ids_of(request)]:
        return query, turns
    found = find_requests(requests, query)
    shared = [
        i for i in (_ids_of(found[0]) if found else ()) if all(i in _ids_of(r) for r in found)
    ]
    shared.sort(key=lambda each: not is_named(each, query))
    return find_session(requests, shared[0]) if shared else (query, [])


def _engine(request: Request) -> tuple[object, int | None]:
    """The one whose cache its prompt met."""
    core = (request.handover.prefill if request.handover else request).main_core
    return (core.server, core.engine) if core else (request.server, None)


def _turn(request: Request, between: float | None, last: Request | None) -> SessionTurn:
    core, cached = next(iter(request.cores), None), request.cached_tokens
    if cached is None and core and core.local_cached_tokens is not None:
        cached = core.local_cached_tokens + (core.external_cached_tokens or 0)
    reason = core.miss_reason if core else None
    if last is None or not request.input_tokens or request.was_turned_away:
        return SessionTurn(request, between, cached, None, reason, False)
    reusable = min((last.input_tokens or 0) + (last.output_tokens or 0), request.input_tokens)
    has_moved = _engine(last) != _engine(request)
    return SessionTurn(request, between, cached, reusable, reason, has_moved)


def _missing_turns(requests: list[Request], traces: Traces) -> str | None:
    tenants = {request.tenant for request in requests}
    is_untraced = ~traces.table.has("id") & among(traces.table["tenant"], tenants)
    if untraced := np.count_nonzero(is_untraced):
        whose = " of its tenant" if any(tenants) else ""
        why = f"Sampling left out the traces of {count(int(untraced), 'request')}{whose}."
    elif not (why := coverage_note(traces) or ""):
        if not any(request.kept_for for request in requests):
            return None
        why = "Sampling kept some of these only for being slow or unsuccessful."
    return f"{why} Turns may be missing, and their time would count as between turns."


def session_of(session_id: str, requests: list[Request], traces: Traces) -> Session:
    """The requests are in order of arrival."""
    turns, ended_ns = [], 0
    for number, request in enumerate(requests):
        earlier = (requests[n] for n in reversed(range(max(number - 256, 0), number)))
        # A client can send its next turn a moment before the server is done with the last.
        done = (r for r in earlier if r.end_ns - 10**7 <= request.start_ns and r.cores)
        between = (request.start_ns - ended_ns) / 1e9 if number else None
        turns.append(_turn(request, between, next(done, None)))
        ended_ns = max(ended_ns, request.end_ns)
    notes = [SIMULATED_NOTE if traces.simulated else None, _missing_turns(requests, traces)]
    return Session(
        id=session_id,
        turns=turns,
        seconds=(ended_ns - requests[0].start_ns) / 1e9,
        between=sum(max(turn.between or 0.0, 0.0) for turn in turns),
        figures=figures_of(table_of(requests)),
        notes=[note for note in notes if note],
    )
