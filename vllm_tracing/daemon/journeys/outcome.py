"""How a journey ended, from what the HTTP layer, the API side and the core each saw."""

from functools import lru_cache

from msgspec import Struct

from vllm_tracing.daemon.journeys.journey import DIED, EngineRequest, Journey
from vllm_tracing.schema.endings import Ending

# When the parts of a request end in different ways, the first of these names the whole.
_GRAVEST_FIRST = (
    Ending.SHUTDOWN,
    Ending.UNAUTHORIZED,
    Ending.VALIDATION_ERROR,
    Ending.ENGINE_ERROR,
    Ending.OVERLOADED,
    Ending.CLIENT_DISCONNECT,
    Ending.ABORT,
    None,
)


class Conclusion(Struct, frozen=True, gc=False):
    """`ending` is None if unknown, and never ERROR or CORE_ABORT, which only one side can see."""

    ending: Ending | None
    error_type: str | None = None
    outcome: str | None = None  # The value of `vllm.outcome`.
    succeeded: bool = False
    failed: bool = False


@lru_cache
def _concluded(ending: Ending | None, error_type: str | None = None) -> Conclusion:
    if ending is None:
        return Conclusion(None)
    error_type = error_type if ending.is_failure else None
    return Conclusion(ending, error_type, ending.outcome, ending.is_natural, ending.is_failure)


def judge_child(child: EngineRequest, stopped: bool) -> Conclusion:
    """`stopped` says that the server was being stopped on purpose."""
    ending = child.ending
    if ending is None or ending.is_natural:
        return _concluded(ending)
    crash = child.core.end.error_type if child.core and child.core.end else None
    # Stopping kills the core, or has it abort everything, before the API side knows why.
    cut_off = crash == DIED or (not crash and ending in (Ending.CORE_ABORT, Ending.ENGINE_ERROR))
    if stopped and cut_off:
        return _concluded(Ending.SHUTDOWN)
    if ending.is_failure or (ending is Ending.SHUTDOWN and crash and not stopped):
        error_type = crash or (child.api_end and child.api_end.error_type) or "error"
        return _concluded(Ending.ENGINE_ERROR, error_type)
    return _concluded(Ending.ABORT if ending is Ending.CORE_ABORT else ending)


def judge(journey: Journey, results: list[Conclusion]) -> Conclusion:
    """`results` are those of its children."""
    if (call := journey.call_end) is not None and call.outcome is not None:
        if call.outcome is Ending.ENGINE_ERROR and journey.stopped:
            if not any(result.failed for result in results):
                return _concluded(Ending.SHUTDOWN)
        # Older releases give any failure of a stream the code 400, even the engine's death.
        elif call.outcome is not Ending.VALIDATION_ERROR or not any(
            child.ending is Ending.ENGINE_ERROR for child in journey.children.values()
        ):
            results = [*results, _concluded(call.outcome, call.error_type)]
    if journey.has_stand_in and results == [_concluded(Ending.ABORT)]:
        if any(api_end.first_output for api_end in journey.api_ends):
            return _concluded(None)  # To the core alone, a stop string looks like this too.
    if not (cut_short := [result for result in results if not result.succeeded]):
        return results[-1] if results else _concluded(Ending.STOP)
    gravest = min(cut_short, key=lambda result: _GRAVEST_FIRST.index(result.ending))
    if gravest.ending is Ending.CLIENT_DISCONNECT and journey.runs_in_background:
        return _concluded(Ending.ABORT)  # It had no client; someone cancelled it.
    return gravest
