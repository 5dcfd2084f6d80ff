"""A bad period in sentences, for the terminal and the page. They can hold client text."""

from vllm_tracing.analysis.periods import BadPeriod
from vllm_tracing.analysis.symptoms import Symptom
from vllm_tracing.analysis.wording import count, duration, percent
from vllm_tracing.schema.causes import cause_named


def _symptom(kind: str, all_of_kind: list[Symptom]) -> str:
    worst = max(all_of_kind, key=lambda symptom: symptom.value)
    total = sum(symptom.value for symptom in all_of_kind)
    level = f"{duration(worst.value)} (usually {duration(worst.usual)})"
    return {
        "first_token": f"TTFT p90 was {level}",
        "per_token": f"a token took {level}",
        "slow_steps": f"slow steps added {duration(total)}",
        "held": f"the API server held streams for {duration(worst.value)}",
        "failures": f"{count(int(total), 'request')} failed",
        "shed": f"{count(int(total), 'request')} were shed",
        "freeze": f"it stood still for {duration(total)}",
        "crash": "the engine crashed",
    }[kind]


def what_happened(period: BadPeriod) -> str:
    kinds = dict.fromkeys(symptom.kind for symptom in period.symptoms)
    text = "; ".join(_symptom(k, [s for s in period.symptoms if s.kind == k]) for k in kinds)
    return f"{text[0].upper()}{text[1:]}."


def title_of(period: BadPeriod) -> str:
    """Its main cause; or what it was, if that says more or the ledgers give no cause."""
    kinds = {symptom.kind for symptom in period.symptoms}
    if kinds & {"crash", "freeze"} or not period.causes or period.causes[0].cause == "unknown":
        names = {"crash": "crash", "freeze": "freeze", "failures": "failures", "shed": "overload"}
        return next((name for kind, name in names.items() if kind in kinds), "cause unknown")
    return cause_named(period.causes[0].cause).label


def why(period: BadPeriod) -> str:
    if not period.causes:
        return ""
    lost = period.causes[0].seconds / period.causes[0].share
    shares = ", ".join(
        f"{percent(e.share)} to {cause_named(e.cause).label}" for e in period.causes[:3]
    )
    text = (
        f"Its {count(len(period.requests), 'request')} lost {duration(lost)} more than usual: "
        f"{shares}."
    )
    tenant = f"tenant {period.culprit_tenant}" if period.culprit_tenant else None
    if names := " of ".join(filter(None, (period.culprit_id, tenant))):
        text += f" Culprit: {names}."
    return text
