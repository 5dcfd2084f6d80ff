"""The page's requests, as arrays in the order that assets/data.js unpacks.

Times are whole microseconds, and text that requests share is an index into one list of words.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from vllm_tracing.analysis.diagnosis import diagnose
from vllm_tracing.analysis.facts import facts_of
from vllm_tracing.analysis.model import Request
from vllm_tracing.analysis.request_log import requests_from
from vllm_tracing.analysis.table import Table, among
from vllm_tracing.analysis.wording import escape
from vllm_tracing.schema.core import Phase

_MOST_CORES = 16
# Of more requests than this, the page gets so many, drawn at random.
MOST_TRAFFIC = 50_000


def microseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1e6)


class Rows:
    def __init__(self, requests: list[Request], origin_ns: int) -> None:
        self.origin_ns = origin_ns
        self.words: dict[str, int] = {}
        self.causes: set[str] = set()  # Those that the rows so far have named.
        self._index = {request: index for index, request in enumerate(requests)}

    def time(self, time_ns: int) -> int:
        return (time_ns - self.origin_ns) // 1000

    def _word(self, text: str | None) -> int:
        return self.words.setdefault(escape(text or ""), len(self.words))

    def _cause(self, cause: str | None) -> int:
        if cause:
            self.causes.add(cause)
        return self._word(cause)

    def _phases(self, phases: Iterable[Phase], origin_ns: int) -> list[int]:
        return [
            field
            for phase in phases
            for field in (
                self._word(phase.name),
                (phase.start_ns - origin_ns) // 1000,
                (phase.end_ns - origin_ns) // 1000,
                self._word(phase.wait_reason),
            )
        ]

    def _blame(self, request: Request) -> list[Any] | None:
        if (blame := request.blame) is None:
            return None
        return [
            self._index[request.culprit] if request.culprit else -1,
            self._word(request.culprit_id),
            self._word(blame.tenant),
            self._cause(blame.cause),
            microseconds(blame.seconds),
            blame.span_id,
        ]

    def _other_ids(self, request: Request) -> list[str]:
        """For the search. A NUL stands for the request's own id, with which most of them begin."""
        ids = [request.custom_id, *(core.id for core in request.cores)]
        return [
            "\0" + escape(other[len(request.id) :])
            if other.startswith(request.id)
            else escape(other)
            for other in ids
            if other and other != request.id
        ]

    def traffic(self, table: Table) -> list[Any] | None:
        """What the figures are from: for each row, its trace's index or else its own figures."""
        if table.size > MOST_TRAFFIC and not among(table.columns["trace"], self._index).all():
            drawn = np.random.default_rng(0).choice(table.size, MOST_TRAFFIC, replace=False)
            table = table.rows(np.sort(drawn))
        indexes = list(map(self._index.get, table.columns["trace"]))
        if len(indexes) == len(self._index) and None not in indexes:
            return None
        rest = table.rows(np.array([index is None for index in indexes], bool))
        own = rest.columns["per_token"].tolist(), rest.columns["preemptions"].tolist()
        figures = (
            self._figures(request, tpot if tpot >= 0 else None, int(preempted > 0))
            for request, tpot, preempted in zip(requests_from(rest), *own, strict=True)
        )
        return [next(figures) if index is None else index for index in indexes]

    def _figures(self, request: Request, tpot: float | None, preemptions: int) -> list[Any]:
        ledger, verdict = request.verdict.ledger, request.verdict
        return [
            self.time(request.start_ns),
            (request.end_ns - request.start_ns) // 1000,
            self._word(request.outcome),
            int(request.was_turned_away),
            self._word(request.tenant),
            self._word(request.model),
            self._word(request.server.name),
            microseconds(request.first_token),
            microseconds(tpot),
            microseconds(verdict.device_time),
            microseconds(verdict.delayed_others),
            preemptions,
            self._cause(request.verdict.cause),
            [x for cause, s in ledger.items() if s for x in (self._cause(cause), microseconds(s))],
            self._blame(request),
        ]

    def row(self, request: Request) -> list[Any]:
        diagnosis, cores = diagnose(request), request.cores if len(request.cores) > 1 else ()
        return [
            self._figures(request, request.per_token, request.preemptions),
            escape(request.id),
            self._other_ids(request),
            request.trace_id + request.span_id,
            self._phases(request.timeline(), request.start_ns),
            [self._phases(core.phases, request.start_ns) for core in cores[:_MOST_CORES]],
            len(request.cores) + request.cores_omitted,
            escape(diagnosis.sentence),
            [self._word(text) for advice in diagnosis.advice for text in advice],
            [self._word(text) for fact in facts_of(request) for text in fact],
        ]
