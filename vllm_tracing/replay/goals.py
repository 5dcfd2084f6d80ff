"""Limits on latency, such as "p99 TTFT under 1 s"."""

import re
from typing import NamedTuple

from vllm_tracing.analysis.wording import duration

# The measures' keys in `--json`, and their usual names.
NAMES = {
    "first_token": "TTFT",
    "token_gap": "ITL",
    "per_token": "TPOT",
    "duration": "duration",
    "queue": "queue",
}
_MEASURES = {word.lower(): key for key, name in NAMES.items() for word in (key, name)}
_MEASURES["e2e"] = "duration"
RANKS = ("p50", "p90", "p99", "max")
_GOAL = re.compile(r"(.+?)\s*(?:<=?|=|:|\sunder\s)\s*(\d+\.?\d*|\.\d+)\s*(ms|s)")


class Goal(NamedTuple):
    measure: str
    rank: str
    seconds: float

    def __str__(self) -> str:
        return f"{self.rank} {NAMES[self.measure]} under {duration(self.seconds)}"


def parse_goal(text: str) -> Goal:
    """Raises ValueError."""
    if match := _GOAL.fullmatch(text.strip().lower()):
        words = re.findall(r"first_token|token_gap|per_token|[a-z0-9]+", match[1])
        ranks = [word for word in words if word in RANKS] or ["p99"]
        others = [word for word in words if word not in RANKS]
        if len(ranks) == len(others) == 1 and others[0] in _MEASURES:
            seconds = float(match[2]) / (1000 if match[3] == "ms" else 1)
            return Goal(_MEASURES[others[0]], ranks[0], seconds)
    raise ValueError(
        f"expected a goal like ttft.p99=1s or itl.p50=40ms, not {text!r}. The measures are "
        f"{', '.join(NAMES.values()).lower()}, each at {', '.join(RANKS)}"
    )
