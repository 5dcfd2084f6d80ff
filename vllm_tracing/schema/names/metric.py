"""How a metric is declared."""

from typing import NamedTuple


class Metric(NamedTuple):
    name: str
    kind: str  # histogram, counter or gauge
    unit: str
    meaning: str
    labels: tuple[str, ...] = ()
    bounds: tuple[float, ...] = ()


MODEL_LABELS = ("gen_ai.request.model",)
GEN_AI_LABELS = ("gen_ai.operation.name", "gen_ai.provider.name", *MODEL_LABELS)
