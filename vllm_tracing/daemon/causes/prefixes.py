"""Why a prompt's prefix was not in the cache, from the fingerprints of earlier prompts.

A fingerprint lets its reader test a guess at a prompt, so none leaves this process.
"""

import itertools
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from vllm_tracing.schema.advice import EngineSettings
from vllm_tracing.schema.records import Prefix

NEW, EVICTED, RESET, IN_FLIGHT = "new", "evicted", "reset", "in_flight"
OTHER_ENGINE, NOT_RETAINED, SKIPPED = "other_engine", "not_retained", "skipped"
# For all of a server's engines. At 256 tokens each, they cover 25 million tokens.
MAX_FINGERPRINTS = 100_000


class Use(Struct, eq=False, gc=False):
    """One request's use of its prefix on one engine. All its fingerprints point here."""

    engine: int
    resets: int  # How often that engine's cache had been reset by then.
    is_computed: bool = False
    released: int | None = None  # From then on, its blocks could be evicted.
    length: int = 0  # Of its prompt.
    junction: int = 0  # Where its prompt left what the cache held.


class CacheMiss(NamedTuple):
    reason: str
    tokens: int = 0  # Of those that it had to compute, how many had been computed before.
    age: int | None = None  # Nanoseconds since they were last in use.


class _PrefixEntry(Struct, gc=False):
    serial: int
    uses: tuple[Use, ...]  # The latest on each engine.


class Prefixes:
    def __init__(self, *, by_tenant: bool) -> None:
        """With `by_tenant`, a request learns nothing from other tenants' prompts."""
        self._by_tenant = by_tenant
        self._entries: OrderedDict[int, _PrefixEntry] = OrderedDict()  # The latest used comes last.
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
        known = [entries[key] for key in itertools.takewhile(entries.__contains__, keys)]
        earlier, only_this = [entry.uses for entry in known], (use,)
        for entry in known:
            entry.uses = *[past for past in entry.uses if past.engine != use.engine], use
        for key in keys[len(known) :]:
            entries[key] = _PrefixEntry(next(self._serials), only_this)
        serials = [entries[key].serial for key in keys]
        # From the end, so that a prompt's tail is forgotten before its head, as in vLLM's cache.
        for key in reversed(keys):
            entries.move_to_end(key)
        while len(entries) > MAX_FINGERPRINTS:
            entries.popitem(last=False)
        return serials, None if self._by_tenant and tenant is None else earlier


def explain_miss(
    use: Use,
    earlier: Sequence[tuple[Use, ...]],
    prefix: Prefix,
    settings: EngineSettings,
    *,
    hit: int,
    now: int,
) -> CacheMiss | None:
    """`hit` tokens were cached. None if that is all that has a fingerprint."""
    stride = prefix.stride
    first_missed = hit // stride
    if first_missed >= len(prefix.fingerprints):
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
        elif reason == EVICTED and _was_not_retained(use, here, hit, stride, settings):
            reason = NOT_RETAINED
    else:
        computed = ([past for past in uses if past.is_computed] for uses in missed)
        if not (elsewhere := [uses[0] for uses in computed if uses]):
            return CacheMiss(NEW)
        past, length, reason = elsewhere[0], len(elsewhere), OTHER_ENGINE
    if prefix.hit_limit is not None and prefix.hit_limit < hit + stride:
        reason = SKIPPED
    age = None if past.released is None else max(now - past.released, 0)
    return CacheMiss(reason, (first_missed + length) * stride - hit, age)


def _was_not_retained(
    use: Use, past: Sequence[Use], hit: int, stride: int, settings: EngineSettings
) -> bool:
    """Window and Mamba layers can resume only at a checkpoint, and vLLM keeps few of those: at a
    prompt's end, at its junction with an earlier prompt, and at every interval if one is set.
    """
    interval = settings.get("prefix_cache_retention_interval")
    if interval is None:
        return False
    if use.junction > hit:  # The layers with full attention still held this much.
        shared = use.junction
    elif settings.get("windowed_share") == 1:
        shared = use.length if use.length == past[-1].length else hit + len(past) * stride
    else:
        return False
    # A checkpoint that would have served was evicted.
    block = settings.get("block_size", 1)
    ends = {end for one in past for end in ((one.length - 1) // block * block, one.junction)}
    if interval:
        ends.add(shared // interval * interval)
    return not any(hit + stride <= end <= shared for end in ends)
