"""Limits that each request must meet, judged alike on the server and in the tools."""

import re
from typing import Any, NamedTuple

from vllm_tracing.schema.endings import Ending
from vllm_tracing.schema.formatting import duration

# The resource of a server with `TRACE_VLLM_SLO` has its limits here, as `parse_slo` reads them.
SLO_ATTRIBUTE = "vllm.slo.limits"
# Each limit's name in a sentence.
LIMITS = {"ttft": "TTFT", "tpot": "TPOT", "duration": "duration"}
# The miss of a request that the server failed or shed, however quickly.
FAILED = "failed"
FAILED_OUTCOMES = frozenset(
    ending.outcome for ending in (Ending.ENGINE_ERROR, Ending.OVERLOADED, Ending.SHUTDOWN)
)
# The server refused these for the caller's own mistake, so they neither meet nor miss.
UNCOUNTED_OUTCOMES = frozenset({Ending.VALIDATION_ERROR.outcome, Ending.UNAUTHORIZED.outcome})

_LIMIT = re.compile(r"(\w+)\s*=\s*(\d+\.?\d*|\.\d+)\s*(ms|s|min|m)", re.ASCII)
_SECONDS = {"ms": 0.001, "s": 1.0, "m": 60.0, "min": 60.0}
_FORM = "limits such as ttft=1s,tpot=50ms,duration=30s"


class Slo(NamedTuple):
    """In seconds. None is no limit."""

    ttft: float | None = None
    tpot: float | None = None
    duration: float | None = None

    @property
    def limits(self) -> dict[str, float]:
        return {name: limit for name, limit in self._asdict().items() if limit is not None}

    def __str__(self) -> str:
        """As `parse_slo` reads it."""
        return ",".join(f"{name}={limit * 1e3:.12g}ms" for name, limit in self.limits.items())

    def in_words(self) -> str:
        return ", ".join(f"{LIMITS[n]} within {duration(s)}" for n, s in self.limits.items())

    def exceeded(self, ttft: Any, tpot: Any, duration: Any) -> dict[str, Any]:
        """For each limit, whether it was passed: of one request's numbers, or of numpy columns.

        NaN is a time that the request does not have, such as the TPOT of a single token. A
        request that got no token waited for one as long as it lasted.
        """
        over = {}
        if self.ttft is not None:
            has_no_token = ttft != ttft
            over["ttft"] = (ttft > self.ttft) | (has_no_token & (duration > self.ttft))
        if self.tpot is not None:
            over["tpot"] = tpot > self.tpot
        if self.duration is not None:
            over["duration"] = duration > self.duration
        return over


def parse_slo(text: str) -> Slo:
    """Raises ValueError, with the right form."""
    limits: dict[str, float] = {}
    for part in map(str.strip, text.lower().split(",")):
        match = _LIMIT.fullmatch(part)
        if not match or match[1] not in LIMITS:
            raise ValueError(f"expected {_FORM}, not {part[:80]!r}")
        name, seconds = match[1], float(match[2]) * _SECONDS[match[3]]
        if name in limits:
            raise ValueError(f"expected {_FORM}, but {name} is given twice")
        if not 0 < seconds < float("inf"):
            raise ValueError(f"expected {_FORM}, but no request can be judged by {part[:80]!r}")
        limits[name] = seconds
    return Slo(**limits)
