"""`llm_core` and its phases."""

from collections.abc import Sequence
from itertools import groupby

from vllm_tracing.daemon.export.otlp.model import Attributes, Event, Span, Withheld
from vllm_tracing.daemon.export.spans.values import new_id, seconds, span_of
from vllm_tracing.daemon.journeys.core import CoreRequest
from vllm_tracing.daemon.journeys.core_summary import CoreSummary
from vllm_tracing.daemon.journeys.phases import WAITING
from vllm_tracing.schema.attributes import name_of, to_attributes
from vllm_tracing.schema.core import Core, Phase
from vllm_tracing.schema.records import CORE_SPAN_ID, REQUEST_SPAN_ID, TRACE_ID

MAX_PHASE_SPANS = 1024
_WAIT_REASON = name_of(Phase, "wait_reason")
# Only a replay needs these.
_PREFIX = Withheld({name_of(Core, "prefix_parts"): None, name_of(Core, "prefix_stride"): None})


def core_of(summary: CoreSummary, wall: int, is_foreign: bool, is_followed: bool) -> Core:
    """`is_foreign` says that its `llm_request` is exported by another process."""
    child, result = summary.child, summary.result
    stand_in = child.core.queued.stand_in if child.core else None
    parent_id = "" if stand_in and is_foreign else child.join_key[REQUEST_SPAN_ID]
    core = Core(
        trace_id=child.join_key[TRACE_ID],
        span_id=child.join_key[CORE_SPAN_ID],
        parent_id=parent_id,
        start_ns=summary.start + wall,
        end_ns=summary.end + wall,
        id=child.start.engine_request_id,
        partial=summary.partial or (child.api_end is None and not is_foreign),
        followed=is_followed,
        longest_gap=seconds(summary.longest_gap),
    )
    status = summary.milestones[-1].finish_status
    if status == "error":
        core.error_type = result.error_type or "error"
    elif status == "aborted":
        core.abort_unconfirmed = result.outcome == "abort" and bool(stand_in or not child.api_end)
        core.abort_reason = None if core.abort_unconfirmed else result.outcome
    _add_work(core, summary)
    return core


def core_spans(
    core: Core, summary: CoreSummary, wall: int, trace_state: str, *, is_foreign: bool
) -> list[Span]:
    events = []
    for milestone in summary.milestones:
        milestone.max_tokens = summary.child.start.max_tokens
        name, time = f"journey.{milestone.name}", milestone.time + wall
        events.append(Event(name, time, to_attributes(milestone)))
    span = span_of(
        core,
        events=events,
        failed=core.error_type is not None,
        trace_state=trace_state,
        parent_is_remote=is_foreign and bool(core.parent_id),
        withheld=_PREFIX if core.prefix_parts else None,
    )
    spans = [span]
    for phase in summary.phases[:MAX_PHASE_SPANS]:
        attributes: Attributes = {}
        if phase.name in WAITING:
            waits = phase.waits or {"unknown": 0}
            attributes[_WAIT_REASON] = max(waits, key=waits.__getitem__)
        spans.append(
            Span(
                core.trace_id,
                new_id(),
                core.span_id,
                f"vllm.{phase.name}",
                phase.start + wall,
                phase.end + wall,
                attributes,
                trace_state=trace_state,
            )
        )
    return spans


def _add_work(core: Core, summary: CoreSummary) -> None:
    ran = summary.child.core
    if ran is None or ran.end is None:
        return
    core.engine = ran.engine.rank
    core.preemptions = ran.preemptions if ran.followed else None
    core.recomputed_tokens = ran.recomputed if summary.phases else None
    if hits := ran.end.cache_hits:
        core.local_cached_tokens, core.external_cached_tokens = hits
    if (miss := ran.miss) is not None:
        core.miss_reason, core.missed_tokens = miss.reason, miss.tokens or None
        core.miss_age = seconds(miss.age)
    if ran.prefix_serials:
        core.prefix_parts, core.prefix_stride = _as_ranges(ran.prefix_serials), ran.prefix_stride
    if drafts := ran.end.drafts or _drafts_from_steps(ran):
        core.drafted_tokens, core.accepted_tokens = drafts
    core.other_engine_had_room = summary.other_engine_had_room
    core.phases_omitted = sum([phase.merged for phase in summary.phases[MAX_PHASE_SPANS:]])
    core.events_omitted = ran.milestones_omitted


def _as_ranges(serials: Sequence[int]) -> str:
    ranges = []
    for _, run in groupby(enumerate(serials), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (serial for _, serial in run)
        ranges.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(ranges)


def _drafts_from_steps(ran: CoreRequest) -> tuple[int | None, int] | None:
    """Each step gives one token, and one more for each draft that is accepted."""
    settings = ran.engine.history.settings
    if settings.get("per_request_spec_decode_metrics", "none") != "none":
        return None  # vLLM's own count includes drafts past the output's end, so do not mix them.
    each = settings.get("num_speculative_tokens")
    tokens, output = ran.tokens, ran.end.output_tokens if ran.end else None
    if not each or tokens is None or not output or ran.preemptions:
        return None
    drafted = None if tokens.uneven_steps else each * tokens.decode_steps
    return drafted, max(output - 1 - tokens.decode_steps, 0)
