"""Where we attach in an engine core."""

from vllm_tracing.probe.hooks import scheduler
from vllm_tracing.probe.hooks.patching import hook, optional_hook
from vllm_tracing.probe.hooks.wrappers import Observing

_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"

HOOKS = (
    hook(
        f"{_SCHEDULER}.__init__",
        Observing(after=scheduler.built),
        "an early start, and scheduler subclasses",
    ),
    hook(
        f"{_SCHEDULER}.add_request(request)",
        Observing(scheduler.adding),
        "llm_core",
        overridable=True,
    ),
    hook(
        f"{_SCHEDULER}.schedule(throttle_prefills=None)",
        Observing(scheduler.planning, scheduler.planned, scheduler.interrupted),
        "phases and wait reasons",
        overridable=True,
    ),
    hook(
        f"{_SCHEDULER}.update_from_output(scheduler_output)",
        Observing(scheduler.updating, scheduler.updated, scheduler.interrupted),
        "the first token and stalls",
        overridable=True,
    ),
    # Runs first, because vLLM resets `num_computed_tokens` here. Releases without this method
    # are covered by scanning for preempted requests.
    optional_hook(
        f"{_SCHEDULER}._preempt_request(request)",
        Observing(scheduler.preempting),
        "preemptions outside a step",
    ),
    # Every finish passes here.
    hook(
        f"{_SCHEDULER}._free_request(request)",
        Observing(after=scheduler.freed),
        "how llm_core ended",
    ),
    optional_hook(
        f"{_SCHEDULER}.set_pause_state",
        Observing(after=scheduler.pause_changed),
        "the wait reason `paused`",
    ),
    optional_hook(
        "vllm.v1.core.sched.pp_utils:PPMicrobatchCap.apply",
        Observing(after=scheduler.step_capped),
        "the wait reason `microbatch_cap`",
    ),
    hook(
        f"{_SCHEDULER}.reset_prefix_cache",
        Observing(after=scheduler.cache_reset),
        "telling a reset of the prefix cache from an eviction",
    ),
    hook(
        f"{_SCHEDULER}.shutdown",
        Observing(scheduler.shutting_down),
        "the progress of requests in a core that stops",
    ),
)
