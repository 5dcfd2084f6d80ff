"""A bad period in sentences, for the terminal and the page. They can hold client text."""

from vllm_tracing.analysis.periods import BadPeriod, is_no_ones_doing
from vllm_tracing.analysis.symptoms import Symptom
from vllm_tracing.analysis.wording import count, duration, percent
from vllm_tracing.schema.causes import cause_named

_FALLS = {
    "cache_hit_rate": "prefix cache hit rate fell",
    "draft_acceptance": "draft acceptance fell",
    "device_speed": "device slowed",
}
_EVENTS = {"crash": "crash", "freeze": "freeze", "failures": "failures", "shed": "overload"}


def _symptom(kind: str, all_of_kind: list[Symptom]) -> str:
    worst = max(all_of_kind, key=lambda symptom: abs(symptom.value - (symptom.usual or 0)))
    total = sum(symptom.value for symptom in all_of_kind)
    level = f"{duration(worst.value)} (usually {duration(worst.usual)})"
    fell = f"fell from {percent(worst.usual or 0)} to {percent(worst.value)}"
    if tenants := list(dict.fromkeys(each.tenant for each in all_of_kind if each.tenant)):
        fell += f" for tenant {tenants[0]}" if len(tenants) == 1 else f" for {', '.join(tenants)}"
    return {
        "first_token": f"TTFT p90 was {level}",
        "per_token": f"a token took {level}",
        "queue": f"up to {count(round(worst.value), 'request')} waited",
        "cache": f"the share of a prompt that was cached {fell}",
        "drafts": f"the share of an answer that came from drafts {fell}",
        "speed": f"steps took up to {worst.value:.1f} times as long at equal work",
        "slow_steps": f"slow steps added {duration(total)}",
        "held": f"the API server held streams for {duration(worst.value)}",
        "failures": f"{count(int(total), 'request')} failed",
        "shed": f"{count(int(total), 'request')} were shed",
        "freeze": f"it stood still for {duration(total)}",
        "crash": "the engine crashed",
    }[kind]


def what_happened(period: BadPeriod) -> str:
    kinds = dict.fromkeys(symptom.kind for symptom in period.symptoms)
    if "first_token" in kinds and not period.unfinished:
        kinds.pop("queue", None)
    text = "; ".join(_symptom(kind, period.of_kind(kind)) for kind in kinds)
    return f"{text[0].upper()}{text[1:]}."


def _label(cause: str) -> str:
    return _FALLS.get(cause) or cause_named(cause).label


def title_of(period: BadPeriod) -> str:
    """Its main cause; or what it was, if that says more or the ledgers give no cause."""
    if (
        period.of_kind("crash", "freeze")
        or not period.causes
        or period.causes[0].cause == "unknown"
    ):
        return next(
            (name for kind, name in _EVENTS.items() if period.of_kind(kind)), "cause unknown"
        )
    return _label(period.causes[0].cause)


def why(period: BadPeriod) -> str:
    if not period.causes or not period.requests:
        return ""
    shares = ", ".join(f"{_label(e.cause)} ({percent(e.share)})" for e in period.causes[:3])
    each = duration(period.lost / max(period.requests, 1))
    lost = f"lost {each} each more than usual"
    if period.unfinished:
        lost = f"({period.unfinished:,} still in flight) have {lost} so far"
    tenant = f"tenant {period.culprit_tenant}" if period.culprit_tenant else None
    culprit = " of ".join(filter(None, (period.culprit_id, tenant)))
    no_one = "no one" if is_no_ones_doing(period.causes[0].cause) else "no one stands out"
    return (
        f"Its {count(period.requests, 'request')} {lost}: {shares}. Culprit: {culprit or no_one}."
    )
