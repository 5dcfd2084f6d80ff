"""What a file says of its engines, and what it shows that cannot be replayed."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

from vllm_tracing.analysis.model import Request, Server, Traces
from vllm_tracing.analysis.wording import count, percent
from vllm_tracing.daemon.causes.step_curve import Fit, StepCurve
from vllm_tracing.replay.jobs import CannotReplay
from vllm_tracing.replay.traffic import Engine, Traffic, cores_of
from vllm_tracing.schema.kv_groups import (
    MAMBA,
    WINDOW_FIELDS,
    KvGroup,
    parse_groups,
    text_of_groups,
)
from vllm_tracing.schema.records import MEDIA
from vllm_tracing.schema.steps import StepModelNote, ranks_in_lock_step

# The settings that the replay is given, by the names of vLLM's flags.
_NEEDED = ("max_num_batched_tokens", "max_num_seqs", "max_model_len", "block_size")
_REPLAYED = (
    *_NEEDED,
    *"""long_prefill_token_threshold long_prefill_token_threshold_adaptive enable_chunked_prefill
    enable_prefix_caching scheduling_policy async_scheduling async_scheduling_depth watermark
    scheduler_reserve_full_isl prefill_schedule_interval cache_aware_admission_window
    cache_aware_admission_threshold prefix_cache_retention_interval sliding_window windowed_share
    num_speculative_tokens max_loras pipeline_parallel_size pp_microbatch_min_tokens""".split(),
)
# vLLM fills the narrower limit in from the wider one, unless it is set.
_NARROWER = {
    "max_num_scheduled_tokens": "max_num_batched_tokens",
    "max_num_active_seqs": "max_num_seqs",
}
_FULL = "FullAttention"
_LIKE_FULL = ("Attention", "MLAAttention", "SinkFullAttention")
# What is not replayed is refused if more than this share of the requests met it.
_RARE = 0.02
_FROZEN = 0.5  # A second that lost this much holds a freeze, which is not replayed.


class RecordedEngine(NamedTuple):
    settings: dict[str, Any]
    fit: Fit
    pace: float
    seen: Mapping[str, tuple[float, float]]  # The least and most of each field of `Work`.
    problem: str | None


def recorded_engine(engine: Engine, traffic: Traffic, everything: Traces) -> RecordedEngine:
    """With the first step model that had seen all of this traffic, or else the last."""
    server, index = engine
    found, is_shared = server.settings, ranks_in_lock_step(server.settings) > 1
    if found.get("runner", "generate") != "generate":
        raise CannotReplay("This server runs a pooling model, and only generation is replayed.")
    models = [each for each in server.step_models if is_shared or (each.engine or 0) == index]
    is_known = all(isinstance(found.get(name), int) for name in (*_NEEDED, "num_gpu_blocks"))
    if not is_known or not models:
        raise CannotReplay(
            f"The file lacks the {'step model' if is_known else 'settings'} of its engine, so "
            "nothing can be predicted or recommended. It is too old or too short, or from a back "
            "end. Use the file of TRACE_VLLM_FILE or `vllm-tracing dump`, or a Collector's with "
            "TRACE_VLLM_EXPORT_TIMELINE."
        )
    settings = {name: found[name] for name in _REPLAYED if name in found}
    settings |= {"num_gpu_blocks_override": found["num_gpu_blocks"]}
    settings |= {"kv_cache_groups": text_of_groups(_kv_groups(server))}
    for narrower, wider in _NARROWER.items():
        if found.get(narrower, found[wider]) != found[wider]:
            settings[narrower] = found[narrower]
    models.sort(key=lambda each: each.end_ns)
    model = next((each for each in models if each.end_ns >= traffic.end_ns), models[-1])
    try:
        curve = StepCurve.from_dict(json.loads(model.curve or ""))
        launch = tuple((int(tokens), float(s)) for tokens, s in json.loads(model.launch or "[]"))
        seen = {k: (float(a), float(b)) for k, (a, b) in json.loads(model.seen or "{}").items()}
    except (ValueError, TypeError, AttributeError):
        raise CannotReplay("The file's step model is damaged, or from a later release.") from None
    fit = Fit(curve, launch, model.continued or 0.0)
    meanwhile = [each for each in models if traffic.start_ns <= each.end_ns <= model.end_ns]
    pace = _pace(engine, meanwhile, traffic, everything)
    return RecordedEngine(settings, fit, pace, seen, model.problem)


def _pace(
    engine: Engine, models: Sequence[StepModelNote], traffic: Traffic, everything: Traces
) -> float:
    """How many times the model's time the steps took. It leaves out what held the host up."""
    seconds = [
        second
        for timeline in everything.timelines
        if (timeline.server, timeline.engine) == engine
        for second in timeline.seconds
        if traffic.start_ns <= second.start_ns <= traffic.end_ns and second.slow_time < _FROZEN
    ]
    # What has no known cause is in the balance already.
    lost = sum(s.slow_time - s.slow_step_times.get("slow_step_unexplained", 0) for s in seconds)
    share = min(lost / (sum(second.busy for second in seconds) or 1), _FROZEN)
    return 1 / (1 - share) / median([each.balance or 1.0 for each in models] or [1.0])


def _kv_groups(server: Server) -> tuple[KvGroup, ...]:
    """Raises CannotReplay. Older files have only the kinds."""
    settings = server.settings
    kinds = settings.get("kv_cache_kinds", _FULL).replace("Spec", "")
    try:
        groups = parse_groups(settings.get("kv_cache_groups", kinds))
    except (ValueError, AttributeError):
        raise CannotReplay("The file's settings are damaged, or from a later release.") from None
    groups = tuple(
        each._replace(kind=_FULL) if each.kind in _LIKE_FULL else each for each in groups
    )
    for kind, block_size, window in groups:
        if not (
            kind == _FULL or (kind == MAMBA and block_size) or (kind in WINDOW_FIELDS and window)
        ):
            raise CannotReplay(f"The file does not say enough of its {kind} layers to replay them.")
    return groups


def missing_traffic(traffic: Traffic, everything: Traces) -> Iterator[str]:
    """Sentences on the requests that the engines served, and that the file lacks."""
    few = _RARE / 2 * len(traffic.requests) / len(traffic.servers)
    for server in traffic.servers:
        # A note with no length holds until the next one.
        notes = [note for note in everything.coverage if note.server is server]
        notes.sort(key=lambda note: note.start_ns)
        before = [n for n in notes if n.start_ns == n.end_ns <= traffic.start_ns]
        during = [n for n in notes if n.end_ns > traffic.start_ns and n.start_ns < traffic.end_ns]
        notes = before[-1:] + during
        ratio = min((note.ratio for note in notes if note.ratio is not None), default=1.0)
        unsampled = sum(note.unsampled_requests for note in notes)
        if (ratio < 1 or unsampled) and not server.is_logged:
            how = (
                f"at {percent(ratio)}" if ratio < 1 else f"and lacks {count(unsampled, 'request')}"
            )
            yield (
                f"The file is sampled {how}, so it is not the whole traffic. `vllm-tracing dump` "
                "saves a server's last minutes whole."
            )
        if any(note.paused for note in notes):
            yield "Tracing was paused for a part of this time, so requests are missing."
        holes = [h for h in everything.holes if h.server is server and h.end_ns > traffic.start_ns]
        if sum(hole.requests or 0 for hole in holes if hole.start_ns < traffic.end_ns) > few:
            yield "The files lack a part of this time, so requests are missing."
        shed = 0 if server.is_logged else sum(note.shed_requests for note in notes)
        if shed + sum(note.dropped_records + note.dropped_spans for note in notes) > few:
            yield "The tracer dropped data in this time, so requests are missing or partial."


def not_replayed(traffic: Traffic, everything: Traces) -> list[str]:
    """Notes on what the replay leaves out. Raises CannotReplay if that would change the answer."""
    met = Counter(
        feature
        for request in everything.requests
        if request.server in traffic.servers
        and traffic.start_ns <= request.start_ns <= traffic.end_ns
        for feature in _features_of(request)
    )
    total = len(traffic.around)
    refused = [f"{name} ({count(n, 'request')})" for name, n in met.items() if n > _RARE * total]
    for server in traffic.servers:
        ranks = {event.span.engine for event in everything.events if event.server is server}
        ranks |= {each.engine for each in server.step_models}
        uses = {
            "a scheduler class of its own": server.settings.get("scheduler_cls"),
            "ranks in lock step on several hosts": len(ranks - {None} or {0})
            < ranks_in_lock_step(server.settings),
            "speculation with no record of what was accepted": (
                server.settings.get("num_speculative_tokens")
                and all(core.accepted_tokens is None for core in cores_of(traffic.around))
            ),
        }
        refused += [name for name, is_used in uses.items() if is_used]
    if refused:
        raise CannotReplay(
            f"The server uses what cannot be replayed: {'; '.join(dict.fromkeys(refused))}. "
            "So nothing is recommended."
        )
    return [f"Not replayed: {name}, in {count(n, 'request')}." for name, n in met.items()]


def _features_of(request: Request) -> Iterator[str]:
    ledger = request.verdict.ledger
    features = {
        "images, audio or video": any(getattr(request, kind) for kind in MEDIA),
        "streaming input": request.times.get("idle"),
        "beam search or tool loops": len(request.followed_cores) > 1,
        "calls with more prompts than a trace holds": request.cores_omitted,
        "a limit on the queue": request.outcome == "overloaded",
        "a hold on prefills": ledger.get("queue_prefill_hold"),
    }
    return (name for name, is_used in features.items() if is_used)
