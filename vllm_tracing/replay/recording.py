"""What a file says of its engines, and every reason not to trust a replay of it."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from vllm_tracing.analysis.model import Traces
from vllm_tracing.analysis.wording import count, percent
from vllm_tracing.daemon.causes.step_curve import StepCurve
from vllm_tracing.replay.jobs import CannotReplay
from vllm_tracing.replay.pace import at_recorded_pace
from vllm_tracing.replay.traffic import Engine, Traffic
from vllm_tracing.schema.request import MEDIA

# The settings that the replay's scheduler is given, by the names of vLLM's flags.
_NEEDED = ("max_num_batched_tokens", "max_num_seqs", "max_model_len", "block_size")
_REPLAYED = (
    *_NEEDED,
    *"""long_prefill_token_threshold long_prefill_token_threshold_adaptive enable_chunked_prefill
    enable_prefix_caching scheduling_policy async_scheduling async_scheduling_depth watermark
    scheduler_reserve_full_isl prefill_schedule_interval cache_aware_admission_window
    cache_aware_admission_threshold""".split(),
)
# vLLM fills the narrower limit in from the wider one, unless it is set.
_NARROWER = {
    "max_num_scheduled_tokens": "max_num_batched_tokens",
    "max_num_active_seqs": "max_num_seqs",
}
_HOW_TO_RECORD = "Record one with TRACE_VLLM_FILE or `vllm-tracing dump`."


class RecordedEngine(NamedTuple):
    settings: dict[str, Any]
    curve: StepCurve
    seen: Mapping[str, tuple[float, float]]  # The least and most of each field of `Work`.
    problem: str | None


def engine_of(engine: Engine, traffic: Traffic, everything: Traces) -> RecordedEngine:
    """With the first step model that had seen all of this traffic, or else the last."""
    server, index = engine
    found = server.settings
    if found.get("runner", "generate") != "generate":
        raise CannotReplay("This server runs a pooling model, and only generation is replayed.")
    models = sorted(
        (m for m in server.step_models if (m.engine or 0) == index), key=lambda m: m.end_ns
    )
    is_known = all(isinstance(found.get(name), int) for name in (*_NEEDED, "num_gpu_blocks"))
    if not is_known or not models:
        raise CannotReplay(
            f"The file lacks the {'step model' if is_known else 'settings'} of its engine, so "
            "nothing can be predicted or recommended. It is too old "
            f"or too short, or from a back end. {_HOW_TO_RECORD}"
        )
    settings = {name: found[name] for name in _REPLAYED if name in found}
    settings["num_gpu_blocks_override"] = found["num_gpu_blocks"]
    for narrower, wider in _NARROWER.items():
        if found.get(narrower, found[wider]) != found[wider]:
            settings[narrower] = found[narrower]
    model = next((each for each in models if each.end_ns >= traffic.end_ns), models[-1])
    try:
        curve = StepCurve.from_dict(json.loads(model.curve or ""))
        seen = {k: (float(a), float(b)) for k, (a, b) in json.loads(model.seen or "{}").items()}
    except (ValueError, TypeError, AttributeError):
        raise CannotReplay("The file's step model is damaged, or from a later release.") from None
    seconds = [s for t in everything.timelines if (t.server, t.engine) == engine for s in t.seconds]
    curve = at_recorded_pace(curve, seconds, [each.core for each in traffic.by_engine[engine]])
    return RecordedEngine(settings, curve, seen, model.problem)


def missing_traffic(traffic: Traffic, everything: Traces) -> Iterator[str]:
    """Sentences on the requests that the engines served, and that the file lacks."""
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
        holes = [hole for hole in everything.holes if hole.server is server and hole.requests]
        if any(h.start_ns < traffic.end_ns and h.end_ns > traffic.start_ns for h in holes):
            yield "The files lack a part of this time, so requests are missing."
        is_shed = not server.is_logged and any(note.shed_requests for note in notes)
        if is_shed or any(note.dropped_records or note.dropped_spans for note in notes):
            yield "The tracer dropped data in this time, so requests are missing or partial."


def not_modelled(traffic: Traffic, everything: Traces) -> list[str]:
    """The features in use that the replay leaves out."""
    requests = {each.request for each in traffic.recorded}
    found: dict[str, object] = {
        "LoRA adapters": any(r.lora for r in requests),
        "images, audio or video": any(getattr(r, kind) for r in requests for kind in MEDIA),
        "streaming input": any(r.times.get("idle") for r in requests),
        "beam search or tool loops": any(len(r.followed_cores) > 1 for r in requests),
        "calls with more prompts than a trace holds": any(r.cores_omitted for r in requests),
        "a limit on the queue": any(
            r.outcome == "overloaded" and traffic.start_ns <= r.start_ns <= traffic.end_ns
            for r in everything.requests
            if r.server in traffic.servers
        ),
    }
    features = [name for name, is_used in found.items() if is_used]
    for get in (server.settings.get for server in traffic.servers):
        kinds = set(get("kv_cache_kinds", "FullAttentionSpec").split(","))
        found = {
            "speculative decoding": get("num_speculative_tokens") or get("speculative_method"),
            "pipeline parallelism": get("pipeline_parallel_size", 1) > 1,
            "engines that step together": get("is_moe") and get("data_parallel_size", 1) > 1,
            "a KV connector": get("kv_connector"),
            "a scheduler class of its own": get("scheduler_cls"),
            "a hybrid or windowed KV cache": len(kinds) > 1
            or any(word in kind for kind in kinds for word in ("Window", "Mamba", "Local")),
        }
        features += [name for name, is_used in found.items() if is_used]
    return list(dict.fromkeys(features))
