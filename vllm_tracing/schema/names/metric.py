"""How a metric is declared."""

from msgspec import Struct


class Metric(Struct, eq=False):
    """Each is declared once, so it is a key by its identity."""

    name: str
    kind: str  # histogram, counter or gauge
    unit: str
    meaning: str
    labels: tuple[str, ...] = ()
    bounds: tuple[float, ...] = ()


MODEL_LABELS = ("gen_ai.request.model",)
TENANT_LABELS = (*MODEL_LABELS, "vllm.tenant")
GEN_AI_LABELS = ("gen_ai.operation.name", "gen_ai.provider.name", *TENANT_LABELS)
