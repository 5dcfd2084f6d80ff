"""Which tenants get a label of their own: the heaviest of late.

A tenant is often the client's own claim, so the number of labels must not be theirs to choose.
"""

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp.instruments import Instruments
from vllm_tracing.daemon.journeys.journey import SECOND
from vllm_tracing.schema.attributes import name_of
from vllm_tracing.schema.request import Request

MAX_TENANT_LABELS, OTHER_TENANTS = 50, "(other)"
_MAX_WEIGHED = 1000
_HALF_LIFE = 60 * SECOND
_LEAST_USE = 0.001  # Seconds. Where steps have no price, requests are weighed by their number.


def label_of(tenant: str) -> str:
    """Its name, with a backslash before one that could pass for the label of the rest."""
    return "\\" + tenant if tenant.lstrip("\\") == OTHER_TENANTS else tenant


class TenantLabels:
    def __init__(self, metrics: Instruments) -> None:
        self._metrics = metrics
        self._labelled: set[str] = set()
        self._weights: dict[str, float] = {}  # Seconds of use, halved every _HALF_LIFE.
        self._total = 0.0
        self._period = 0
        # Each change makes new series in the back end. After these, there is one a half-life.
        self._changes_left = MAX_TENANT_LABELS

    def label(self, tenant: str, use: float | None, now: int) -> str:
        """`use` is in seconds. A request that was turned away has None, and earns no label."""
        if use is not None:
            self._weigh(tenant, max(use, _LEAST_USE), now)
            if tenant not in self._labelled and self._make_room_for(tenant):
                self._labelled.add(tenant)
        return label_of(tenant) if tenant in self._labelled else OTHER_TENANTS

    def _weigh(self, tenant: str, use: float, now: int) -> None:
        if (passed := now // _HALF_LIFE - self._period) > 0:
            self._period += passed
            self._weights = {name: weight * 0.5**passed for name, weight in self._weights.items()}
            self._total *= 0.5**passed
            self._changes_left = min(self._changes_left + passed, MAX_TENANT_LABELS)
        if len(self._weights) >= _MAX_WEIGHED:
            heaviest = sorted(self._weights, key=self._weights.__getitem__)[_MAX_WEIGHED // 2 :]
            self._weights = {name: self._weights[name] for name in (*heaviest, *self._labelled)}
        self._weights[tenant] = self._weights.get(tenant, 0.0) + use
        self._total += use

    def _make_room_for(self, tenant: str) -> bool:
        if len(self._labelled) < MAX_TENANT_LABELS:
            return True
        guard.warn_once(
            "tenant labels",
            f"There are over {MAX_TENANT_LABELS} tenants. In the metrics the heaviest have their "
            f"own label, and the rest share {OTHER_TENANTS}. Traces name them all.",
        )
        weight = self._weights[tenant]
        # Fewer tenants than there are labels can have more than this share.
        if weight <= self._total / MAX_TENANT_LABELS or not self._changes_left:
            return False
        lightest = min(self._labelled, key=self._weights.__getitem__)
        if weight < 2 * self._weights[lightest]:
            return False
        self._changes_left -= 1
        self._labelled.remove(lightest)
        self._metrics.retired.append((name_of(Request, "tenant"), label_of(lightest)))
        return True
