"""How a journey ended, from what the HTTP layer, the API side and the core each saw."""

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
)


class Conclusion(Struct, frozen=True, gc=False):
    """`ending` is None if unknown, and never ERROR or CORE_ABORT, which only one side can see."""

    ending: Ending | None
    error_type: str | None = None

    @property
    def outcome(self) -> str | None:
        """The value of `vllm.outcome`."""
        return None if self.ending is None else self.ending.outcome

    @property
    def succeeded(self) -> bool:
        return self.ending is not None and self.ending.is_natural


def ending_of(child: EngineRequest) -> Ending | None:
    if child.api_end is not None and child.api_end.ending is not None:
        return child.api_end.ending
    ending = child.core.end.ending if child.core and child.core.end else None
    # To the core alone, a stop string and a hang-up look the same.
    return None if ending is Ending.CORE_ABORT and child.api_end else ending


def judge_child(child: EngineRequest, stopped: bool) -> Conclusion:
    """`stopped` says that the server was being stopped on purpose."""
    ending = ending_of(child)
    if ending is None or ending.is_natural:
        return Conclusion(ending)
    crash = child.core.end.error_type if child.core and child.core.end else None
    if ending is Ending.SHUTDOWN and crash and not stopped:
        return Conclusion(Ending.ENGINE_ERROR, crash)
    # Stopping kills the core, or has it abort everything, before the API side knows why.
    cut_off = crash == DIED or (not crash and ending in (Ending.CORE_ABORT, Ending.ENGINE_ERROR))
    if stopped and cut_off:
        return Conclusion(Ending.SHUTDOWN)
    if ending.is_failure:
        error_type = crash or (child.api_end and child.api_end.error_type) or "error"
        return Conclusion(Ending.ENGINE_ERROR, error_type)
    return Conclusion(Ending.ABORT if ending is Ending.CORE_ABORT else ending)


def judge(journey: Journey, of_children: list[Conclusion]) -> Conclusion:
    results = list(of_children)
    end = journey.call_end
    if end is not None and end.outcome is not None:
        of_call = Conclusion(end.outcome, end.error_type)
        if of_call.ending is Ending.ENGINE_ERROR and journey.stopped:
            if not any(result.ending is Ending.ENGINE_ERROR for result in results):
                return Conclusion(Ending.SHUTDOWN)
        elif not _wrongly_blames_the_client(of_call, journey):
            results.append(of_call)
    if journey.has_stand_in and results == [Conclusion(Ending.ABORT)] and _had_output(journey):
        return Conclusion(None)  # To the core alone, a stop string looks like this too.
    if all(result.succeeded for result in results):
        return results[-1] if results else Conclusion(Ending.STOP)
    for ending in _GRAVEST_FIRST:
        for result in results:
            if result.ending is ending:
                if ending is Ending.CLIENT_DISCONNECT and journey.runs_in_background:
                    return Conclusion(Ending.ABORT)  # It had no client; someone cancelled it.
                return result if ending is Ending.ENGINE_ERROR else Conclusion(ending)
    return Conclusion(None)


def _had_output(journey: Journey) -> bool:
    return any(child.api_end and child.api_end.first_output for child in journey.children.values())


def _wrongly_blames_the_client(of_call: Conclusion, journey: Journey) -> bool:
    """Older releases give any failure of a stream the code 400, even the engine's death."""
    return of_call.ending is Ending.VALIDATION_ERROR and any(
        ending_of(child) is Ending.ENGINE_ERROR for child in journey.children.values()
    )
