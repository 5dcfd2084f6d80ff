"""Each tenant's use of the server in the last minutes, for `status`."""

from collections import defaultdict, deque
from operator import add
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, astuple

from vllm_tracing.daemon.export.metrics.tenant_labels import OTHER_TENANTS, label_of
from vllm_tracing.daemon.journeys.journey import SECOND
from vllm_tracing.daemon.journeys.summary import Summary
from vllm_tracing.daemon.part import Hub, Part
from vllm_tracing.schema import settings
from vllm_tracing.schema.advice import slot_limit

WINDOW, _SLOT = 300 * SECOND, 15 * SECOND
# A tenant is often the client's own claim, so their number must not be the client's to choose.
_MAX_IN_A_SLOT, _MAX_LISTED = 500, 50


class _TenantUse(Struct):
    requests: int = 0
    running: int = 0  # The slots that it holds now.
    device_time: float = 0.0
    lost: float = 0.0
    delayed_others: float = 0.0

    def __add__(self, other: "_TenantUse") -> "_TenantUse":
        return _TenantUse(*map(add, astuple(self), astuple(other)))


_Uses = defaultdict[str | None, _TenantUse]


class Tenants(Part):
    """A request in flight counts with its use so far. Those with no tenant are under None."""

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._slots: deque[tuple[int, _Uses]] = deque(maxlen=WINDOW // _SLOT)
        self.has_source = bool(settings.TENANT.get())

    def add(self, summary: Summary) -> None:
        request = summary.request
        # One that was turned away, as for a wrong key, used nothing.
        if request is None or (verdict := request.verdict) is None or not summary.answers:
            return
        now, tenant = self.intake.clock, request.tenant and label_of(request.tenant)
        if not self._slots or now - self._slots[-1][0] >= _SLOT:
            self._slots.append((now, _Uses(_TenantUse)))
        uses = self._slots[-1][1]
        if tenant not in uses and len(uses) >= _MAX_IN_A_SLOT:
            _keep_heaviest(uses, _MAX_IN_A_SLOT // 2)
        device_time, delayed_others = verdict.device_time or 0.0, verdict.delayed_others or 0.0
        uses[tenant] += _TenantUse(1, 0, device_time, verdict.lost, delayed_others)

    def status(self) -> dict[str, Any]:
        totals = self._in_flight()
        for began, uses in self._slots:
            for tenant, use in uses.items() if self.intake.clock - began < WINDOW else ():
                totals[tenant] += use
        if not any(totals):
            return {"tenants": []}
        engines = [engine.history.settings for engine in self.table.engines]
        slots = sum([settings.get(slot_limit(settings), 0) for settings in engines])
        _keep_heaviest(totals, _MAX_LISTED, slots)
        listed = _heaviest_first(totals, slots)
        return {"tenants": [{"tenant": tenant, **asdict(totals[tenant])} for tenant in listed]}

    def _in_flight(self) -> _Uses:
        for engine in self.table.engines:
            engine.history.flush(self.intake.clock - SECOND)
        totals = _Uses(_TenantUse)
        for journey in self.table.open.unpacked():
            for number, (engine, usage) in enumerate(journey.usages):
                costs = engine.history.costs_of(usage)
                use = _TenantUse(
                    int(number == 0), usage.running, costs.device, 0.0, costs.delayed_others
                )
                totals[usage.tenant and label_of(usage.tenant)] += use
        return totals


def _heaviest_first(uses: _Uses, slots: int) -> list[str | None]:
    """By device time. But one that holds most of the `slots` comes first, however new it is."""

    def weight(tenant: str | None) -> tuple[bool, float]:
        return 0 < slots < 2 * uses[tenant].running, uses[tenant].device_time

    return sorted(uses, key=weight, reverse=True)


def _keep_heaviest(uses: _Uses, count: int, slots: int = 0) -> None:
    for tenant in _heaviest_first(uses, slots)[count:]:
        if tenant != OTHER_TENANTS:
            uses[OTHER_TENANTS] += uses.pop(tenant)
