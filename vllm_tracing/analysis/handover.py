"""Makes one request of the halves that a proxy sent to a prefill node and to a decode node."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from operator import attrgetter

from msgspec.structs import replace

from vllm_tracing.analysis.model import Handover, Request
from vllm_tracing.analysis.wording import count, duration
from vllm_tracing.schema.causes import HANDOVER, NO_LOSS, threshold
from vllm_tracing.schema.verdict import Verdict

# Clients can repeat an id, so halves must also be this near in time.
_NEAR_NS = 60 * 10**9
_LINKED_NEAR_NS = 10 * _NEAR_NS
_MOST_NAMESAKES = 64  # More under one key cannot be told apart, and would take quadratic time.
# Where a decode node that got the request early spends the prefill node's time.
_WAITS_FOR_PREFILL = ("preprocess", "queue_remote_kv", "queue")


def join_halves(requests: list[Request]) -> list[Request]:
    """In order of their start. A half whose other half is not among them stays as it is."""
    if len({request.server for request in requests}) < 2:
        return requests
    prefills = [r for r in requests if r.split_role == "prefill" or r.output_tokens == 1]
    left, wholes = dict.fromkeys(requests), []
    # Some connectors pass no id. Their proxies give both nodes one request id, or one trace.
    for key, fits in (("split_id", _are_linked), ("id", _look_split), ("trace_id", _look_split)):
        for halves in _pairs([r for r in prefills if r in left], left, attrgetter(key), fits):
            wholes.append(_whole(halves))
            del left[halves.prefill], left[halves.decode]
    return sorted([*left, *wholes], key=attrgetter("start_ns")) if wholes else requests


def _pairs(
    prefills: Sequence[Request],
    requests: Iterable[Request],
    key: Callable[[Request], Hashable],
    fits: Callable[[Handover], bool],
) -> list[Handover]:
    """Those in which each half is the other's only match, or the nearest with the same link."""
    by_key: defaultdict[Hashable, list[Request]] = defaultdict(list)
    for prefill in prefills:
        by_key[key(prefill)].append(prefill)
    by_key.pop(None, None)
    found = [
        halves
        for decode in (requests if by_key else ())
        if len(candidates := by_key.get(key(decode), ())) <= _MOST_NAMESAKES
        for prefill in candidates
        if prefill.server is not decode.server and fits(halves := Handover(prefill, decode))
    ]
    if fits is not _are_linked:
        uses = Counter(half for halves in found for half in halves)
        return [halves for halves in found if uses[halves.prefill] == uses[halves.decode] == 1]
    # A proxy can try a second decode node with the same KV cache. The client got the last answer.
    taken: set[Request] = set()
    pairs = []
    for halves in sorted(found, key=lambda h: (h.decode.outcome != "success", abs(h.between))):
        if taken.isdisjoint(halves):
            taken.update(halves)
            pairs.append(halves)
    return pairs


def _are_linked(halves: Handover) -> bool:
    roles = halves.prefill.split_role, halves.decode.split_role
    return roles == ("prefill", "decode") and abs(halves.between) * 1e9 <= _LINKED_NEAR_NS


def _look_split(halves: Handover) -> bool:
    prefill, decode = halves
    if (prefill.split_id and decode.split_id and prefill.id != decode.id) or (
        prefill.split_role == "decode" or decode.split_role == "prefill"
    ):
        return False
    same_prompt = prefill.input_tokens == (decode.input_tokens or prefill.input_tokens)
    if not same_prompt or abs(halves.between) * 1e9 > _NEAR_NS:
        return False
    if halves.transferred_tokens or halves.kv_load:
        return True
    # A transfer that failed shows no tokens. A shared trace alone could be any two calls.
    return prefill.id == decode.id and (decode.output_tokens or 0) > 1


def _whole(halves: Handover) -> Request:
    """The client's answer is the decode node's, and its prompt was computed on the other."""
    prefill, decode = halves
    earlier = (decode.start_ns - halves.start_ns) / 1e9

    def from_start(seconds: float | None) -> float | None:
        return None if seconds is None else seconds + earlier

    whole = replace(
        decode,
        handover=halves,
        start_ns=halves.start_ns,
        end_ns=halves.end_ns,
        first_token=from_start(decode.first_token),
        first_chunk=from_start(decode.first_chunk),
        last_token=from_start(decode.last_token),
        times=_in_turn(halves, prefill.times, decode.times),
        cached_tokens=prefill.cached_tokens,
        tenant=decode.tenant or prefill.tenant,
        partial=decode.partial or prefill.partial,
        cores=(*prefill.cores, *decode.cores),
        split_role=None,
    )
    whole.verdict = _verdict(halves, whole)
    if whole.verdict.culprit is prefill.verdict.culprit:
        whole.linked_trace_id = prefill.linked_trace_id
    return whole


def _in_turn(
    halves: Handover, first: Mapping[str, float], second: Mapping[str, float]
) -> dict[str, float]:
    """Seconds by name. Time that the halves ran side by side counts once, for the prefill node."""
    total = dict(first)
    spare = (halves.end_ns - halves.start_ns) / 1e9 - halves.prefill.seconds - halves.decode.seconds
    if spare > 0:
        total[HANDOVER] = spare
    overlap = max(-spare, 0.0)
    for name in sorted(second, key=lambda name: (name not in _WAITS_FOR_PREFILL, name)):
        shared = min(overlap, second[name])
        total[name], overlap = total.get(name, 0.0) + second[name] - shared, overlap - shared
    return total


def _main_cause(
    ledger: Mapping[str, float], named: Iterable[str | None], seconds: float
) -> str | None:
    """Each node judged its own part. A loss must also matter to the whole."""
    losses = {name for name in (*named, HANDOVER) if name and name not in NO_LOSS}
    mattering = [name for name in sorted(losses) if ledger.get(name, 0.0) >= threshold(seconds)]
    own = [name for name in ledger if name in NO_LOSS]
    return max(mattering or own or ledger, key=ledger.__getitem__, default=None)


def _verdict(halves: Handover, whole: Request) -> Verdict:
    first, second = verdicts = halves.prefill.verdict, halves.decode.verdict
    ledger = _in_turn(halves, first.ledger, second.ledger)
    cause = _main_cause(ledger, (first.cause, second.cause), whole.seconds)
    early = _in_turn(halves, first.ledger, second.ttft_ledger) if second.ttft_ledger else {}
    named_early = first.cause, second.ttft_cause
    lead = max(verdicts, key=lambda each: (each.cause == cause, each.ledger.get(cause or "", 0.0)))
    culprits = [each.culprit for each in verdicts if each.culprit]
    work = sum(each.seconds / each.verdict.slowdown for each in halves if each.verdict.slowdown)
    return Verdict(
        ledger=ledger,
        cause=cause,
        slowdown=max(whole.seconds / work, 1.0) if first.slowdown and second.slowdown else None,
        ttft_ledger=early,
        ttft_cause=_main_cause(early, named_early, whole.first_token or 0.0),
        unusual=first.unusual or second.unusual,
        advice=lead.advice,
        advice_for=lead.advice_for,
        unpriced=first.unpriced or second.unpriced,
        delayed_others=_total(first.delayed_others, second.delayed_others),
        device_time=_total(first.device_time, second.device_time),
        culprit=max(culprits, key=attrgetter("seconds"), default=None),
    )


def _total(first: float | None, second: float | None) -> float | None:
    return None if first is None and second is None else (first or 0.0) + (second or 0.0)


def describe(halves: Handover) -> str:
    prefill, decode = halves
    text = f"Prefill took {duration(prefill.seconds)} on {prefill.server.name}. "
    if halves.between >= 0:
        text += f"It reached {decode.server.name} {duration(halves.between)} later"
    else:
        text += f"It had reached {decode.server.name} {duration(-halves.between)} before that ended"
    if halves.transferred_tokens:
        text += f", which loaded the KV cache of {count(halves.transferred_tokens, 'token')}"
        text += f" in {duration(halves.kv_load)}." if halves.kv_load else "."
    else:
        text += ", which loaded no KV cache from a connector."
    if not halves.same_clock:
        text += " Times across the two hosts are only as good as their clocks agree."
    return text
