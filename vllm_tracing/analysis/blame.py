"""Connects each victim to its culprit, and checks the culprits of files that have no verdict.

0.1.0 named the largest prefill that a request had met, however little it had cost, so on a busy
server nearly every request named one. Such a name is kept only if the file bears it out.
"""

import bisect
import itertools
import statistics
from collections import defaultdict

from vllm_tracing.analysis.causes import matters
from vllm_tracing.analysis.engines import Server
from vllm_tracing.analysis.model import Blame, Core, Request

_ENOUGH_PREFILLS = 8
# How much slower than the median prefill, token for token, a culprit's own work may plausibly be.
_SLOWEST_PREFILL = 2


class _Prefills:
    """The prompt tokens that one engine computed, spread evenly over each prefill phase."""

    def __init__(self, cores: list[Core]) -> None:
        changes, paces = [], []
        for core in cores:
            cached = (core.local_cached_tokens or 0) + (core.external_cached_tokens or 0)
            tokens = (core.prompt_tokens or 0) - cached
            for start_ns, end_ns, name, _ in core.phases:
                if name == "prefill" and tokens > 0 and end_ns > start_ns:
                    rate = tokens / (end_ns - start_ns)
                    changes += [(start_ns, rate), (end_ns, -rate)]
                    paces.append(1e-9 / rate)
                    break
        changes.sort()
        self._times = [time for time, _ in changes]
        self._rates = list(itertools.accumulate([change for _, change in changes]))
        lengths = map(int.__sub__, self._times[1:], self._times)
        self._done = [0.0, *itertools.accumulate(map(float.__mul__, self._rates, lengths))]
        self.seconds_a_token = statistics.median(paces) if len(paces) >= _ENOUGH_PREFILLS else None

    def _until(self, time_ns: int) -> float:
        at = bisect.bisect_right(self._times, time_ns) - 1
        return self._done[at] + self._rates[at] * (time_ns - self._times[at]) if at >= 0 else 0.0

    def own_share(self, victim: Core) -> float:
        """The seconds of the victim's stall that its culprit's tokens can account for."""
        stall, tokens = victim.stall_time or 0.0, victim.culprit_tokens
        if not tokens:
            return stall
        decodes = [phase for phase in victim.phases if phase.name == "decode"]
        met = sum(self._until(phase.end_ns) - self._until(phase.start_ns) for phase in decodes)
        share = stall * tokens / max(met, tokens)
        if self.seconds_a_token is not None:
            share = min(share, _SLOWEST_PREFILL * self.seconds_a_token * tokens)
        return share


def _check_stall_culprits(requests: list[Request], stalled: list[tuple[Request, Core]]) -> None:
    cores: defaultdict[tuple[Server, int | None], list[Core]] = defaultdict(list)
    for request in requests:
        for core in request.cores:
            cores[core.server, core.engine].append(core)
    prefills = {key: _Prefills(cores[key]) for key in {(c.server, c.engine) for _, c in stalled}}
    for request, core in stalled:
        share = prefills[core.server, core.engine].own_share(core)
        if matters(share, request) and share >= (core.stall_time or 0.0) / 3:
            request.blame = Blame(
                request_id=core.culprit_id,
                tenant=None,
                seconds=share,
                cause="others_prefill",
                key=core.culprit_key,
            )
        else:
            for each in request.cores:
                each.culprit_id = each.culprit_key = each.culprit_tokens = None


def link_culprits(requests: list[Request], by_key: dict[str, Request]) -> None:
    stalled = [(r, core) for r in requests if (core := r.stalled_core) and core.culprit_id]
    if unchecked := [(request, core) for request, core in stalled if request.verdict is None]:
        _check_stall_culprits(requests, unchecked)
    blamed = [(request, request.blame) for request in requests if request.blame]
    wanted = {core.culprit_id for _, core in stalled if core.culprit_key not in by_key}
    wanted |= {blame.request_id for _, blame in blamed if blame.key not in by_key}
    # Clients can repeat an id, so it stands in for a link only where it is unique.
    by_id: dict[str | None, Request | None] = {}
    for request in requests if wanted else ():
        if request.id in wanted:
            by_id[request.id] = None if request.id in by_id else request

    def find(victim: Request, key: str | None, request_id: str | None) -> Request | None:
        culprit = by_key.get(key or "")
        if culprit is None and (namesake := by_id.get(request_id)):
            overlaps = namesake.start_ns < victim.end_ns and victim.start_ns < namesake.end_ns
            if overlaps and (key is None or namesake.core_only):
                culprit = namesake
        return None if culprit is victim else culprit

    for victim, core in stalled:
        core.culprit = find(victim, core.culprit_key, core.culprit_id)
    victims: defaultdict[Request, list[tuple[float, Request]]] = defaultdict(list)
    for victim, blame in blamed:
        if culprit := find(victim, blame.key, blame.request_id):
            blame.request = culprit
            victims[culprit].append((blame.seconds, victim))
    for culprit, its_victims in victims.items():
        culprit.victims = [victim for _, victim in sorted(its_victims, key=lambda pair: -pair[0])]
