"""Made-up servers with steady traffic, as promtool input. Series names are spelled out here."""

from math import log2

MINUTES = 32
# The seconds of a step, by the tokens of its standard batch.
BATCHES = {8: 0.012, 16: 0.016, 32: 0.024, 64: 0.04}
# The seconds of each tenant's requests in one minute. They last 10 s and lose 45% of that to
# others' prefill, most of it to one tenant's: this is an ordinary busy server.
CAUSES = ("own_decode", "own_prefill", "others_prefill", "queue_max_num_seqs", "slow_step_cpu")
TIMES = {"web": (400, 4, 372, 16, 8), "docs": (200, 20, 168, 8, 4)}
TIME = "vllm_cause_time_seconds_total"
SLO = "vllm_slo_requests_total"
DELAYED = "vllm_delayed_others_time_seconds_total"

# What one minute adds. A key is a series, then the values of its own labels.
CALM = {
    ("vllm_requests_total", "success"): 114,
    ("vllm_requests_total", "client_disconnect"): 4.5,
    ("vllm_requests_total", "validation_error"): 1.5,
    **{
        (TIME, tenant, cause): seconds
        for tenant, times in TIMES.items()
        for cause, seconds in zip(CAUSES, times, strict=True)
    },
    ("vllm_cause_requests_total", "web", "others_prefill"): 78,
    ("vllm_cause_requests_total", "docs", "others_prefill"): 36,
    ("vllm_cause_requests_total", "docs", "own_prefill"): 6,
    ("vllm_cause_unusual_requests_total", "web", "others_prefill"): 6,
    (SLO, "web", ""): 79.5,
    (SLO, "web", "ttft"): 0.5,
    (SLO, "docs", ""): 39.9,
    (SLO, "docs", "ttft,tpot"): 0.1,
    (DELAYED, "web"): 141,
    (DELAYED, "docs"): 423,
    ("vllm_device_time_seconds_total", "web"): 18,
    ("vllm_device_time_seconds_total", "docs"): 42,
    ("vllm_slow_step_time_seconds_total", "slow_step_cpu"): 0.6,
    ("vllm_wait_time_seconds_total", "max_num_seqs"): 24,
    # Tool calls are buffered, and a garbage collection holds every stream for a moment.
    ("vllm_stream_holds_total", "buffering"): 30,
    ("vllm_stream_holds_total", "api_busy"): 20,
    ("vllm_tokens_input_total",): 24000,
    ("vllm_tokens_cached_total",): 6000,
    ("vllm_cache_miss_tokens_total", "new"): 15600,
    ("vllm_cache_miss_tokens_total", "evicted"): 2400,
    ("vllm_tokens_output_total",): 12000,
    ("vllm_tokens_recomputed_total",): 720,
    ("vllm_preemptions_total",): 3,
    ("vllm_engine_frozen_seconds", "step"): 0,
    ("vllm_engine_freezes_total", "step"): 0,
    ("vllm_engine_crashes_total",): 0,
    ("vllm_tracing_spans_sent_total", "otlp"): 600,
    ("vllm_tracing_spans_dropped_total", "otlp", "queue_full"): 0,
    ("vllm_tracing_traces_over_limit_total", "aborted"): 6,
    ("vllm_tracing_records_dropped_total",): 0,
    ("vllm_tracing_guard_failures_total",): 0,
}
NO_SLO = {key: None for key in CALM if key[0] == SLO}
_TENANT_AND_CAUSE = ("vllm_tenant", "vllm_cause_name")
OWN_LABELS = {
    "vllm_requests_total": ("vllm_outcome",),
    TIME: _TENANT_AND_CAUSE,
    "vllm_cause_requests_total": _TENANT_AND_CAUSE,
    "vllm_cause_unusual_requests_total": _TENANT_AND_CAUSE,
    SLO: ("vllm_tenant", "vllm_slo_missed"),
    DELAYED: ("vllm_tenant",),
    "vllm_device_time_seconds_total": ("vllm_tenant",),
    "vllm_slow_step_time_seconds_total": ("vllm_cause_name",),
    "vllm_wait_time_seconds_total": ("vllm_wait_reason",),
    "vllm_stream_holds_total": ("vllm_stream_held_by",),
    "vllm_cache_miss_tokens_total": ("vllm_cache_miss_reason",),
    "vllm_engine_frozen_seconds": ("vllm_freeze_of",),
    "vllm_engine_freezes_total": ("vllm_freeze_of",),
    "vllm_tracing_spans_sent_total": ("vllm_tracing_sink",),
    "vllm_tracing_spans_dropped_total": ("vllm_tracing_sink", "vllm_tracing_drop_reason"),
    "vllm_tracing_traces_over_limit_total": ("vllm_kept_for",),
}


def without(tenant):
    """The changes that take a tenant's series away."""
    return {key: None for key in CALM if tenant in key}


def renamed(tenant, new, changes=()):
    """The same traffic under another tenant's name. The empty name is no label at all."""
    traffic = CALM | dict(changes)
    own = {key: step for key, step in traffic.items() if tenant in key}
    moved = {(name, new, *rest): step for (name, _, *rest), step in own.items()}
    return traffic | dict.fromkeys(own) | moved


def label_set(labels):
    return "{" + ", ".join(f'{name}="{value}"' for name, value in labels.items() if value) + "}"


def server(
    identity,
    changes=(),
    *,
    model="llama",
    first_token=(0.1, 0.15),
    per_token=(0.01, 0.015),
    first_chunk=(0.15, 0.25),
    wire_gap=(0.25, 0.5),
    in_flight=7,
    slowness=1.0,
    load=1.0,
    begins=0,
    minutes=MINUTES,
    is_stopped=False,
):
    """Each latency is given as the bounds of the bucket that every request falls in."""
    series = []

    def add(name, labels, step, start=0):
        if not name.startswith("vllm_tracing_"):
            labels = {"gen_ai_request_model": model, **labels}
        values = step if isinstance(step, str) else f"{'_ ' * begins}{start}+{step}x{minutes}"
        series.append({"series": name + label_set(identity | labels), "values": values})

    def histogram(name, bucket, *alert_bounds, **labels):
        for bound in sorted({*bucket, *alert_bounds}):
            add(f"{name}_seconds_bucket", {"le": bound, **labels}, 100 * (bound >= bucket[1]))
        add(f"{name}_seconds_bucket", {"le": "+Inf", **labels}, 100)

    for (name, *values), step in (CALM | dict(changes)).items():
        if step is not None:
            step = step * load if name.startswith("vllm_tokens_") else step
            add(name, dict(zip(OWN_LABELS.get(name, ()), values, strict=True)), step)
    # More load, or a slower card, moves the steps to larger batches, which take longer.
    for tokens, seconds in BATCHES.items():
        steps = 1000 * max(1 - abs(log2(tokens / (16 * load * slowness))) / 1.5, 0)
        labels = {"vllm_engine_index": "0", "vllm_equal_work_batch": f"decode/{tokens}/16384"}
        add("vllm_equal_work_steps_total", labels, steps)
        add("vllm_equal_work_time_seconds_total", labels, steps * seconds * slowness)
    add("vllm_tracing_journeys_open", {}, 0, start=in_flight)
    add("vllm_tracing_up", {}, f"1x{minutes - 1} 0" if is_stopped else 0, start=1)
    histogram("gen_ai_server_time_to_first_token", first_token, 2.5, vllm_tenant="web")
    histogram("gen_ai_server_time_per_output_token", per_token, 0.1, vllm_tenant="web")
    histogram("gen_ai_server_request_duration", (1.28, 2.56))
    histogram("gen_ai_server_request_duration", (0.01, 0.02), error_type="validation_error")
    histogram("vllm_stream_time_to_first_chunk", first_chunk)
    histogram("vllm_stream_longest_gap", wire_gap)
    histogram("vllm_stall_longest_gap", (0.1, 0.25))
    return series


def fleet(identity, size, first=(), every=()):
    """Replicas of `chat`. Past the first four, they differ by up to 3% in speed and 10% in load."""
    series = []
    for number in range(size):
        offset = (-1) ** number * max(number // 2 - 1, 0) / size * 2
        options = {"slowness": 1 + 0.03 * offset, "load": 1 + 0.1 * offset}
        options |= dict(every) | dict(() if number else first)
        series += server(identity("chat", f"pod-{number}"), **options)
    return series
