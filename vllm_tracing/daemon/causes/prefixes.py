"""Why a prompt's prefix was not in the cache, from the fingerprints of earlier prompts.

A fingerprint lets its reader test a guess at a prompt, so none leaves this process.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

NEW, EVICTED, RESET, IN_FLIGHT, OTHER_ENGINE = (
    "new",
    "evicted",
    "reset",
    "in_flight",
    "other_engine",
)
# For all of a server's engines. At 256 tokens each, they cover 25 million tokens.
MAX_FINGERPRINTS = 100_000


@dataclass(slots=True, eq=False)
class Use:
    """One request's use of its prefix on one engine. All its fingerprints point here."""

    engine: int
    resets: int  # How often that engine's cache had been reset by then.
    is_computed: bool = False
    released: int | None = None  # From then on, its blocks could be evicted.


class CacheMiss(NamedTuple):
    reason: str
    tokens: int = 0  # Of those that it had to compute, how many had been computed before.
    age: int | None = None  # Nanoseconds since they were last in use.


class _Entry(NamedTuple):
    serial: int
    uses: tuple[Use, ...]  # The latest on each engine.


class Prefixes:
    def __init__(self, *, by_tenant: bool) -> None:
        """With `by_tenant`, a request learns nothing from other tenants' prompts."""
        self._by_tenant = by_tenant
        self._entries: OrderedDict[int, _Entry] = OrderedDict()  # The latest used comes last.
        self._serials = itertools.count(1)

    def admit(
        self, use: Use, fingerprints: Sequence[int], tenant: str | None
    ) -> tuple[list[int], list[tuple[Use, ...]] | None]:
        """Notes the use. Returns an opaque serial number for each fingerprint, and the earlier
        uses of as many as had any; None for those if they are not this request's to know.
        """
        salt = hash(tenant) if self._by_tenant else 0
        keys = [fingerprint ^ salt for fingerprint in fingerprints]
        entries = self._entries
        known = list(itertools.takewhile(bool, map(entries.get, keys)))
        earlier = [entry.uses for entry in known if entry]
        serials = [entry.serial for entry in known if entry]
        serials += itertools.islice(self._serials, len(keys) - len(known))
        # From the end, so that a prompt's tail is forgotten before its head, as in vLLM's cache.
        only_this = (use,)
        for index in reversed(range(len(keys))):
            others = _elsewhere(earlier[index], use.engine) if index < len(earlier) else ()
            entries[keys[index]] = _Entry(serials[index], (*others, use) if others else only_this)
            entries.move_to_end(keys[index])
        while len(entries) > MAX_FINGERPRINTS:
            entries.popitem(last=False)
        return serials, None if self._by_tenant and tenant is None else earlier


def _elsewhere(uses: Iterable[Use], engine: int) -> tuple[Use, ...]:
    return tuple(use for use in uses if use.engine != engine)


def explain_miss(
    use: Use, earlier: Sequence[tuple[Use, ...]], *, stride: int, count: int, hit: int, now: int
) -> CacheMiss | None:
    """`hit` tokens were cached, of a prompt with `count` fingerprints. None if they all were."""
    first_missed = hit // stride
    if first_missed >= count:
        return None
    missed = earlier[first_missed:]
    here = [past for uses in missed for past in uses if past.engine == use.engine]
    # A request that was cut short in its prefill may never have computed them.
    here = [past for past in here if past.is_computed or past.released is None]
    if here:
        past, length = here[0], len(here)
        reason = EVICTED if past.resets == use.resets else RESET
        if not past.is_computed:
            reason = IN_FLIGHT
    else:
        elsewhere = [one for uses in missed if (one := _computed_elsewhere(uses, use.engine))]
        if not elsewhere:
            return CacheMiss(NEW)
        past, length, reason = elsewhere[0], len(elsewhere), OTHER_ENGINE
    age = None if past.released is None else max(now - past.released, 0)
    return CacheMiss(reason, (first_missed + length) * stride - hit, age)


def _computed_elsewhere(uses: Iterable[Use], engine: int) -> Use | None:
    return next((use for use in _elsewhere(uses, engine) if use.is_computed), None)
