"""Made-up servers with steady traffic, as promtool input. Series names are spelled out here."""

# What one minute adds. A key is a series and the value of its own label, if it has one.
CALM = {
    ("vllm_requests_total", "success"): 114,
    ("vllm_requests_total", "client_disconnect"): 4.5,
    ("vllm_requests_total", "validation_error"): 1.5,
    ("vllm_phase_time_seconds_total", "queue"): 24,
    ("vllm_phase_time_seconds_total", "decode"): 180,
    ("vllm_phase_time_seconds_total", "preempted"): 30,
    ("vllm_phase_time_seconds_total", "recompute"): 6,
    ("vllm_wait_time_seconds_total", "max_num_seqs"): 24,
    ("vllm_wait_time_seconds_total", "kv_cache"): 30,
    ("vllm_tokens_input_total", None): 24000,
    ("vllm_tokens_cached_total", None): 6000,
    ("vllm_tokens_output_total", None): 12000,
    ("vllm_tokens_recomputed_total", None): 720,
    ("vllm_preemptions_total", None): 3,
    ("vllm_stall_time_seconds_total", None): 12,
    ("vllm_stall_requests_total", None): 30,
    ("vllm_tracing_spans_sent_total", "otlp"): 600,
    ("vllm_tracing_spans_dropped_total", "otlp"): 0,
    ("vllm_tracing_records_dropped_total", None): 0,
    ("vllm_tracing_guard_failures_total", None): 0,
}
OWN_LABEL = {
    "vllm_requests_total": "vllm_outcome",
    "vllm_phase_time_seconds_total": "vllm_phase",
    "vllm_wait_time_seconds_total": "vllm_wait_reason",
    "vllm_tracing_spans_sent_total": "vllm_tracing_sink",
    "vllm_tracing_spans_dropped_total": "vllm_tracing_sink",
}


def label_set(labels):
    return "{" + ", ".join(f'{name}="{value}"' for name, value in labels.items()) + "}"


def server(
    identity,
    changes=(),
    *,
    model="llama",
    first_token=(0.1, 0.15),
    per_token=(0.01, 0.015),
    in_flight=7,
    minutes=30,
):
    """`first_token` and `per_token` are the bounds of the bucket that every request falls in."""
    series = []

    def add(name, labels, step, start=0):
        if not name.startswith("vllm_tracing_"):
            labels = {"gen_ai_request_model": model, **labels}
        values = step if isinstance(step, str) else f"{start}+{step}x{minutes}"
        series.append({"series": name + label_set(identity | labels), "values": values})

    def histogram(name, bucket, **labels):
        for bound, step in ((bucket[0], 0), (bucket[1], 100), ("+Inf", 100)):
            add(f"gen_ai_server_{name}_seconds_bucket", {"le": bound, **labels}, step)

    for (name, value), step in (CALM | dict(changes)).items():
        add(name, {OWN_LABEL[name]: value} if value else {}, step)
    add("vllm_tracing_journeys_open", {}, 0, start=in_flight)
    histogram("time_to_first_token", first_token)
    histogram("time_per_output_token", per_token)
    histogram("request_duration", (1.28, 2.56))
    histogram("request_duration", (0.01, 0.02), error_type="validation_error")
    return series
