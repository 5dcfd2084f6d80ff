"""Where we attach in an engine core."""

import functools

from vllm_tracing.probe.hooks.patching import hook, optional_hook
from vllm_tracing.probe.hooks.scheduler import SchedulerState as State
from vllm_tracing.probe.hooks.scheduler import built, step_capped
from vllm_tracing.probe.hooks.wrappers import Observing

_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
_with_state = functools.partial(Observing, state=State)

HOOKS = (
    hook(f"{_SCHEDULER}.__init__", Observing(after=built), "an early start, and subclasses"),
    hook(
        f"{_SCHEDULER}.add_request(request)", _with_state(State.queue), "llm_core", overridable=True
    ),
    hook(
        f"{_SCHEDULER}.schedule(throttle_prefills=None)",
        _with_state(State.begin_plan, State.end_plan, State.interrupted),
        "phases and wait reasons",
        overridable=True,
    ),
    hook(
        f"{_SCHEDULER}.update_from_output(scheduler_output)",
        _with_state(State.begin_update, State.end_update, State.interrupted),
        "the first token and stalls",
        overridable=True,
    ),
    # Runs first, because vLLM resets `num_computed_tokens` here. Releases without this method
    # are covered by scanning for preempted requests.
    optional_hook(
        f"{_SCHEDULER}._preempt_request(request)",
        _with_state(State.preempt),
        "preemptions outside a step",
    ),
    # Every finish passes here.
    hook(
        f"{_SCHEDULER}._free_request(request)",
        _with_state(after=State.finish),
        "how llm_core ended",
    ),
    optional_hook(
        f"{_SCHEDULER}.set_pause_state",
        _with_state(after=State.pause_changed),
        "the wait reason `paused`",
    ),
    optional_hook(
        "vllm.v1.core.sched.pp_utils:PPMicrobatchCap.apply",
        Observing(after=step_capped),
        "the wait reason `microbatch_cap`",
    ),
    hook(
        f"{_SCHEDULER}.reset_prefix_cache",
        _with_state(after=State.cache_reset),
        "telling a reset of the prefix cache from an eviction",
    ),
    hook(
        f"{_SCHEDULER}.shutdown",
        _with_state(State.shutting_down),
        "the progress of requests in a core that stops",
    ),
)
