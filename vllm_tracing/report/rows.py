"""The page's requests that have a trace: what their lanes and the panel show.

Times are whole microseconds, and text that requests share is an index into one list of words.
"""

from collections.abc import Iterable
from typing import Any

from vllm_tracing.analysis.diagnosis import diagnose
from vllm_tracing.analysis.facts import facts_of
from vllm_tracing.analysis.model import Request
from vllm_tracing.analysis.search import ids_of
from vllm_tracing.schema.causes import HANDOVER, NO_LOSS, threshold
from vllm_tracing.schema.core import Phase

_MOST_CORES = 16


def microseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1e6)


class Rows:
    def __init__(self, requests: list[Request], origin_ns: int) -> None:
        self.origin_ns = origin_ns
        self.words: dict[str, int] = {}
        self._index = {request: index for index, request in enumerate(requests)}

    def time(self, time_ns: int) -> int:
        return (time_ns - self.origin_ns) // 1000

    def word(self, text: str | None) -> int:
        return self.words.setdefault(text or "", len(self.words))

    def _phases(self, phases: Iterable[Phase], origin_ns: int) -> list[int]:
        flat: list[int] = []
        for phase in phases:
            start, end = (phase.start_ns - origin_ns) // 1000, (phase.end_ns - origin_ns) // 1000
            flat += self.word(phase.name), start, end, self.word(phase.wait_reason)
        return flat

    def of(self, request: Request, row: int) -> dict[str, Any]:
        """`row` is that of its figures in the traffic."""
        diagnosis, cores = diagnose(request), request.cores if len(request.cores) > 1 else ()
        parts = [(f"core {n}", core.phases) for n, core in enumerate(cores[:_MOST_CORES], 1)]
        facts = facts_of(request)
        if halves := request.handover:
            parts = [("prefill node", halves[0].timeline()), ("decode node", halves[1].timeline())]
            facts += [(f"{role} node", half.server.name) for role, half in halves._asdict().items()]
        return {
            "row": row,
            "id": request.id,
            "ids": sorted({name for each in halves or (request,) for name in ids_of(each)}),
            "key": request.trace_id + request.span_id,
            "culpritIndex": self._index.get(request.culprit) if request.culprit else None,
            "flatPhases": self._phases(request.timeline(), request.start_ns),
            "parts": [[name, self._phases(phases, request.start_ns)] for name, phases in parts],
            "coreCount": 0 if halves else len(request.cores) + request.cores_omitted,
            "sentence": diagnosis.sentence,
            "losses": list(map(self.word, sorted(_losses(request)))),
            "advice": [self.word(text) for advice in diagnosis.advice for text in advice],
            "facts": [self.word(text) for fact in facts for text in fact],
        }


def _losses(request: Request) -> set[str]:
    """Those that its sentence can tell of. One that says that nothing stood out has none."""
    if request.handover:
        own = {HANDOVER} if request.verdict.cause == HANDOVER else set()
        return own.union(*map(_losses, request.handover))
    verdict, least = request.verdict, threshold(request.seconds)
    told = {verdict.cause or "unknown"}
    if verdict.text:
        told |= {cause for cause, seconds in verdict.ledger.items() if seconds >= least}
    if culprit := verdict.culprit:
        # A culprit's share can be spread over several small losses.
        is_spread = culprit.seconds > verdict.ledger.get(culprit.cause or "", 0.0)
        least = min(culprit.seconds / 5, 0.001) if is_spread else culprit.seconds / 5
        told |= {c for c, s in verdict.ledger.items() if s >= least and c != "others_decode"}
        told.add(culprit.cause or "unknown")
    return told - NO_LOSS
