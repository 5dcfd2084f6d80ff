"""Requests whose core has died and whose API side says nothing: an offline `LLM` just hangs."""

from vllm_tracing.daemon.journeys.journey import Journey


def is_orphan(journey: Journey, died_at: int) -> bool:
    """For a journey of an API process that has lost one of its cores."""
    for child in journey.children.values():
        if child.api_end is not None or child.handoff is None:
            continue
        if child.core is not None:
            if child.core.end is not None and child.core.end.error_type:
                return True
        # One that no scheduler has reported was still in the dead core's input queue.
        elif not journey.remote_cores and child.handoff.time <= died_at:
            return True
    return False
