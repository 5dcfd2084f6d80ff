"""Finds the requests that someone means by an id, a piece of one, or a trace id."""

import re
from collections.abc import Callable, Iterator, Sequence

from vllm_tracing.analysis.model import Request
from vllm_tracing.analysis.wording import escape

_TRACEPARENT = re.compile("[0-9a-f]{2}-([0-9a-f]{32})-([0-9a-f]{16})-[0-9a-f]{2}")
# Anything shorter would be found in many random ids.
_SHORTEST_HEX_PREFIX = 4


def ids_of(request: Request) -> Iterator[str]:
    """As a client sent them, and as the tools print them."""
    yield request.id
    yield escape(request.id)
    if request.custom_id:
        yield request.custom_id
    yield from (core.id for core in request.cores if core.id)


def find_requests(requests: Sequence[Request], query: str) -> list[Request]:
    """The closest kind of match wins, so that `req-1` is not lost among `req-10` and `req-11`."""
    folded = query.strip().lower()
    if not folded:
        return []
    header = _TRACEPARENT.fullmatch(folded)
    # The tools shorten a long id in the middle, and people paste what they see.
    head, *tail = re.split(r"…|\.\.\.", folded, maxsplit=1)
    long_enough = len(folded) >= _SHORTEST_HEX_PREFIX
    tiers: list[Callable[[Request], bool]] = [
        lambda r: query in (r.id, r.custom_id) or folded in (r.trace_id, r.span_id),
        lambda r: header is not None and (r.trace_id, r.span_id) == header.groups(),
        lambda r: header is not None and r.trace_id == header[1],
        # vLLM puts a prefix such as `chatcmpl-` before the client's X-Request-Id.
        lambda r: any(folded in (i.lower(), i.lower().partition("-")[2]) for i in ids_of(r)),
        lambda r: any(folded in i.lower() for i in ids_of(r)),
        lambda r: long_enough and (r.trace_id.startswith(folded) or r.span_id.startswith(folded)),
        lambda r: (
            bool(tail)
            and any(i.lower().startswith(head) and i.lower().endswith(tail[0]) for i in ids_of(r))
        ),
    ]
    for matches in tiers:
        if found := [r for r in requests if any(map(matches, r.handover or (r,)))]:
            return found
    return []
