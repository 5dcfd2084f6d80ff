"""Why the scheduler left requests waiting, read from its state right after `schedule()`.

vLLM records no reason. These checks retrace its admission loop, and name only a limit that is
seen to be reached.
"""

import enum
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future
from itertools import islice
from typing import Any, NamedTuple

from vllm_tracing import guard
from vllm_tracing.probe.extractors.fields import UNREADABLE, optional, read
from vllm_tracing.probe.extractors.scheduler import LOADING, PROGRESS, status_name

_GRAMMAR_STATUSES = ("WAITING_FOR_FSM", "WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR")
# In the order in which vLLM serves them. Only `waiting` is in every release.
_QUEUES = ("kv_holding_waiting", "skipped_waiting", "waiting", "async_kv_waiting")
PEEK = "peek_request"
FOR_A_LOAD = "delay_cache_blocks"  # The keyword with which blocks are allocated for a connector.


class Check(NamedTuple):
    """A method that the admission loop calls, and the result with which it turns a request away."""

    owner: str | None  # An attribute of the scheduler, or the scheduler itself.
    method: str
    refuses: Callable[[Any], bool]
    reason: str


CHECKS = (
    # vLLM's own answer, so it holds for sliding windows, hybrid caches and cached prefixes too.
    Check("kv_cache_manager", "allocate_slots", lambda blocks: blocks is None, "kv_cache"),
    Check(None, "_try_schedule_encoder_inputs", lambda fit: fit[1] == 0, "encoder_budget"),
    Check(None, "_mamba_block_aligned_split", lambda tokens: tokens == 0, "token_budget"),
    Check(None, "_admits_inflight_kv_load", lambda admits: not admits, "kv_load_limit"),
    Check(None, "_ec_transfer_pending", bool, "remote_encoder"),
    Check("connector", "get_num_new_matched_tokens", lambda hit: hit[0] is None, "remote_kv"),
)


class Step:
    """What the hooks have seen of the step that is being planned."""

    def __init__(self) -> None:
        self.cap: int | None = None  # The pipeline's cap on its tokens.
        self.deferral: str | None = None  # Why it holds no prefill.
        self.refusal: str | None = None  # Of the last `Check` that refused, if they were watched.
        self.loads_started = 0


class Limits:
    """What is fixed for a scheduler's life."""

    def __init__(self, scheduler: Any) -> None:
        def field(path: str, kind: Any, required: bool = True) -> Any:
            return read(scheduler, "Scheduler", path, kind, required=required)

        def setting(path: str, kind: Any, required: bool = True) -> Any:
            section, _, name = path.partition(".")
            return read(field(section, object, required), section, name, kind, required=required)

        self.sequences: int | None = field("max_num_active_reqs", int, False)
        if self.sequences is None:
            self.sequences = field("max_num_running_reqs", int)
        self.tokens: int | None = field("max_num_scheduled_tokens", int)
        self.input_tokens: int | None = setting("scheduler_config.max_num_batched_tokens", int)
        drafting = "speculative_config.max_num_new_slots_for_drafting"
        config = field("vllm_config", object, False)
        self.draft_slots: int = read(config, "VllmConfig", drafting, int, required=False) or 0
        # A chunk is padded to its drafts, or ends on a boundary, so a smaller rest is of no use.
        sizes = ("num_prefill_lookahead", "prefill_chunk_alignment")
        drafts = field("num_spec_tokens", int, False) or 0
        self.least_chunk: int = max(1 + drafts, *(field(size, int, False) or 0 for size in sizes))
        self.holds_prefills = field("prefill_hold", object, False) is not None
        self.chunks_prefill = setting("scheduler_config.enable_chunked_prefill", bool) is not False
        self.loras: int | None = setting("lora_config.max_loras", int)
        self.has_connector = (
            read(scheduler, "Scheduler", "connector", object, UNREADABLE) is not None
        )
        self.loads: int | None = setting("scheduler_config.max_async_kv_loads_per_step", int, False)


def is_paused(scheduler: Any) -> bool:
    state = optional(scheduler, "Scheduler", "_pause_state", enum.Enum)
    return state is not None and state._name_ != "UNPAUSED"


def deferral(scheduler: Any, limits: Limits, throttled: Any) -> str | None:
    """Why the step that is about to be planned will hold only decoders, if there are any."""
    if limits.holds_prefills:
        return "prefill_hold" if read(scheduler, "Scheduler", "prefill_hold.hold", bool) else None
    if throttled and not optional(scheduler, "Scheduler", "prefill_capacity_bound", bool):
        return "prefill_interval"
    return None


def queues(scheduler: Any) -> list[Any]:
    """Those of the scheduler's queues that hold a request."""
    return [queue for name in _QUEUES if (queue := optional(scheduler, "Scheduler", name))]


def method_of(owner: Any, name: str) -> Any:
    """None if this release lacks it."""
    return read(owner, type(owner).__name__, name, Callable, required=False)


def shared_reason(
    scheduler: Any, limits: Limits, step: Step, running: int | None, batch: int, tokens: int | None
) -> str:
    """What holds every waiting request that has no obstacle of its own."""
    if running is None or tokens is None or limits.sequences is None or limits.tokens is None:
        return "unknown"
    idle_sessions = optional(scheduler, "Scheduler", "num_waiting_for_streaming_input", int) or 0
    if running + idle_sessions >= limits.sequences:
        return "max_num_seqs"
    if tokens >= limits.tokens:
        return "token_budget"
    if step.cap is not None and tokens >= step.cap:
        return "microbatch_cap"
    if limits.draft_slots and limits.input_tokens is not None:
        if tokens + (batch + 1) * limits.draft_slots >= limits.input_tokens:
            return "draft_slots"
    if step.deferral and batch:
        return step.deferral
    if step.refusal is not None:
        return step.refusal
    if limits.loads and step.loads_started >= limits.loads:
        return "kv_load_limit"
    head = _head_of_the_queue(scheduler)
    whole_prompt = 0 if head is None or limits.chunks_prefill else PROGRESS.of(head)[1] or 0
    if limits.tokens - tokens < max(limits.least_chunk, whole_prompt):
        return "token_budget"
    if optional(head, "Request", "num_stale_output_tokens", int):
        return "running_step"  # It was preempted, and a step that holds it is still under way.
    return "prefix_in_flight" if _defers_hits(scheduler) else "unknown"


def _head_of_the_queue(scheduler: Any) -> Any:
    with guard.guarded(f"RequestQueue.{PEEK}"):
        for queue in queues(scheduler)[:1]:
            return queue.peek_request()
    return None


def _defers_hits(scheduler: Any) -> bool:
    """Whether this step writes blocks that a request with the same prefix may read only later.

    Such a wait lasts one step, and would be over before `defers_hit` could be watched.
    """
    path = "kv_cache_manager.coordinator.single_type_managers"
    managers = read(scheduler, "Scheduler", path, Collection, required=False) or ()
    return any(optional(one, "KVCacheManager", "cached_block_ids_this_step") for one in managers)


def front_of_queues(scheduler: Any, most: int) -> list[str]:
    """The ids at the front of each queue."""
    ids = []
    with guard.guarded("RequestQueue"):
        for queue in queues(scheduler):
            # Iterating a priority queue would copy all of it. Before 0.12 its heap holds tuples.
            entries = queue if isinstance(queue, deque) else getattr(queue, "_heap", ())
            for entry in islice(entries, most):
                ids.append((entry[-1] if type(entry) is tuple else entry).request_id)
    return ids


def lora_of(request: Any) -> int | None:
    return read(request, "Request", "lora_request.lora_int_id", int)


def own_reason(scheduler: Any, request: Any, full_slots: Collection[int]) -> str | None:
    """`full_slots` are the adapters in use, if they leave no slot free.

    A status outlives its cause while the scheduler has no room to look, so check the cause.
    """
    status = status_name(request)
    if status in _GRAMMAR_STATUSES:
        # The public `grammar` property can wait, raise and change state.
        grammar = read(request, "Request", "structured_output_request._grammar")
        if isinstance(grammar, Future) and not grammar.done():
            return "grammar"
    elif status == LOADING:
        loaded = read(scheduler, "Scheduler", "finished_recving_kv_req_ids", Collection) or ()
        if request.request_id not in loaded:
            return "remote_kv"
    if full_slots and (lora := lora_of(request)) and lora not in full_slots:
        return "lora_slots"
    return None
