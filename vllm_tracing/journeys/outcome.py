"""How a journey ended, from what the HTTP layer, the API side and the core each saw."""

from typing import NamedTuple

from vllm_tracing.journeys.journey import DIED, NATURAL_ENDINGS, EngineRequest, Journey

_FROM_CORE = {
    "stopped": "stop",
    "length": "length",
    "ignored": "length",
    "aborted": "core_abort",
    "error": "error",
    "shutdown": "shutdown",
}
_OUTCOME_OF = {"error": "engine_error", "core_abort": "abort"}
_GRAVEST_FIRST = ("shutdown", "validation_error", "engine_error", "client_disconnect", "abort")


class Verdict(NamedTuple):
    outcome: str | None
    error_type: str | None = None


def ending_of(child: EngineRequest) -> str | None:
    if child.api_end is not None and child.api_end.ending is not None:
        return child.api_end.ending
    status = child.core.end.status if child.core and child.core.end else None
    # To the core alone, a stop string and a hang-up look the same.
    return None if status == "aborted" and child.api_end else _FROM_CORE.get(status or "")


def judge_child(child: EngineRequest, stopped: bool) -> Verdict:
    ending = ending_of(child)
    if ending is None:
        return Verdict(None)
    if ending in NATURAL_ENDINGS:
        return Verdict("success")
    outcome = _OUTCOME_OF.get(ending, ending)
    if outcome not in _GRAVEST_FIRST:
        return Verdict("success")  # A finish reason that is new to us.
    crash = child.core.end.error_type if child.core and child.core.end else None
    if outcome == "shutdown" and crash and not stopped:
        return Verdict("engine_error", crash)
    # Stopping kills the core, or has it abort everything, before the API side knows why.
    if stopped and crash in (None, DIED) and (crash or ending in ("core_abort", "engine_error")):
        return Verdict("shutdown")
    if outcome == "engine_error":
        return Verdict(
            outcome,
            crash or (child.api_end and child.api_end.error_type) or "error",
        )
    return Verdict(outcome)


def judge(journey: Journey, of_children: list[Verdict]) -> Verdict:
    verdicts = list(of_children)
    end = journey.call_end
    if end is not None and end.outcome == "engine_error" and journey.stopped:
        if not any(verdict.outcome == "engine_error" for verdict in verdicts):
            return Verdict("shutdown")
    elif end is not None and end.outcome is not None and not _blames_the_client(journey):
        verdicts.append(Verdict(end.outcome, end.error_type))
    if all(verdict.outcome == "success" for verdict in verdicts):
        return Verdict("success")
    for outcome in _GRAVEST_FIRST:
        for verdict in verdicts:
            if verdict.outcome == outcome:
                if outcome == "client_disconnect" and journey.runs_in_background:
                    return Verdict("abort")  # It had no client; someone cancelled it.
                return verdict if outcome == "engine_error" else Verdict(outcome)
    return Verdict(None)


def _blames_the_client(journey: Journey) -> bool:
    """Older releases give any failure of a stream the code 400, even the engine's death."""
    refused = journey.call_end is not None and journey.call_end.outcome == "validation_error"
    return refused and any(
        ending_of(child) == "engine_error" for child in journey.children.values()
    )
