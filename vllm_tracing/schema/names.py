"""The names of spans, events and metrics, and the fixed lists of values, with their meanings.

Attributes are declared by the structs beside this module. All are a public contract: the reference
is generated from them, and a test fails on an exported name that is not declared.
"""

from msgspec import Struct

REQUEST_SPAN = "llm_request"
CORE_SPAN = "llm_core"
STEPS_SPAN = "scheduler_steps"
STEP_EVENT = "step.BATCH_SUMMARY"
STARTUP_SPAN = "vllm.engine.startup"
STAGE_SPAN_PREFIX = "vllm.startup."
FREEZE_SPAN = "vllm.engine.freeze"
CRASH_SPAN = "vllm.engine.crash"
TIMELINE_SPAN = "vllm.engine.timeline"
STEP_MODEL_SPAN = "vllm.engine.step_model"
COVERAGE_SPAN = "vllm.tracing.coverage"
REQUEST_LOG_SPAN = "vllm.request_log"

# The attributes that say what a client asked for begin with this.
SHAPE_PREFIX = "vllm.request."
# Set to "true" by the simulator, through OTEL_RESOURCE_ATTRIBUTES.
SIMULATED_RESOURCE = "vllm.device.simulated"

# Each is a span `vllm.<phase>` under llm_core.
CORE_PHASES = ("queue", "prefill", "decode", "preempted", "recompute", "idle")
# Each is an attribute `vllm.time.<part>` on llm_request.
TIME_PARTS = ("preprocess", *CORE_PHASES, "respond")

OUTCOMES = {
    "success": "It ran to its end.",
    "client_disconnect": "The client hung up, or the caller cancelled the call.",
    "validation_error": "vLLM refused it (HTTP 4xx).",
    "overloaded": "vLLM shed it, as a limit such as `--max-num-queued-reqs` was reached.",
    "unauthorized": "It had no valid API key (HTTP 401 or 403).",
    "engine_error": "The server failed it, or died.",
    "shutdown": "The server was stopped while it ran.",
    "abort": "It was aborted through the engine's API, or by a pause or sleep.",
}

# Each is an attribute `vllm.preprocess.<part>`.
PREPROCESS_PARTS = {
    "read": "Seconds to receive, parse and validate the body.",
    "render": "Seconds to apply the chat template, and to fetch media.",
    "tokenize": "Seconds to tokenize the prompts.",
    "media": "Seconds in the model's processor for images, audio and video.",
    "wait": "Seconds queued behind other requests for one of the renderer's threads.",
}

REQUEST_EVENTS = {
    "api.ARRIVED": "The request reached vLLM.",
    "api.HANDOFF_TO_CORE": "Its first prompt was tokenized and handed to the engine core.",
    "api.FIRST_RESPONSE_FROM_CORE": "The core's first output came back.",
    "api.DEPARTED": "The response was complete.",
    "api.ABORTED": "It ended in another way. `reason` holds the outcome.",
}

CORE_EVENTS = {
    "journey.QUEUED": "The scheduler took it in.",
    "journey.SCHEDULED": "It entered a batch.",
    "journey.FIRST_TOKEN": "Its first token was sampled. Once.",
    "journey.PREEMPTED": "It lost its place and its KV blocks.",
    "journey.FINISHED": "It left the scheduler.",
}

STARTUP_STAGES = {
    "imports": "From the start of a server's process until it reads its configuration.",
    "configure": "Reading the arguments and the model's configuration.",
    "launch": "Loading the tokenizer, and starting the core's process.",
    "workers": "Starting the workers, which includes the next two stages.",
    "init_device": "Setting up the device and the distributed groups.",
    "load_model": "Fetching and loading the weights.",
    "prepare_model": "All from the memory profile to the warm-up.",
    "profile_memory": "A trial run that finds the memory left for the KV cache.",
    "compile": "torch.compile.",
    "allocate_kv_cache": "Allocating the KV cache.",
    "warm_up": "Warm-up runs.",
    "capture_graphs": "Capturing CUDA graphs.",
    "<mark>": "Any other stage that vLLM marks, such as `load_weights`.",
}


class Metric(Struct, eq=False):
    """Each is declared once, so it is a key by its identity."""

    name: str
    unit: str
    meaning: str
    labels: tuple[str, ...] = ()
    bounds: tuple[float, ...] = ()  # Of a histogram.
    is_gauge: bool = False

    @property
    def kind(self) -> str:
        return "histogram" if self.bounds else "gauge" if self.is_gauge else "counter"


_BY_MODEL = ("gen_ai.request.model",)
_BY_TENANT = (*_BY_MODEL, "vllm.tenant")
_BY_CAUSE = (*_BY_TENANT, "vllm.cause.name")
_BY_FREEZE = (*_BY_MODEL, "vllm.freeze.of")
_BY_BATCH = (*_BY_MODEL, "vllm.engine.index", "vllm.equal_work.batch")
_GEN_AI = ("gen_ai.operation.name", "gen_ai.provider.name", *_BY_TENANT)

# Each set of bounds holds the GenAI conventions' own, with finer and larger ones added.
REQUEST_DURATION = Metric(
    "gen_ai.server.request.duration",
    "s",
    "The length of `llm_request`. `error.type` is set unless it was a success: it is the outcome.",
    (*_GEN_AI, "error.type"),
    tuple(0.01 * 2**power for power in range(17)),
)
TIME_TO_FIRST_TOKEN = Metric(
    "gen_ai.server.time_to_first_token",
    "s",
    "From arrival to the first token, for successful generations.",
    _GEN_AI,
    (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.25, 0.5, 0.75, 1.0, 1.5, 2.5)
    + (5.0, 7.5, 10.0, 20.0, 40.0, 80.0, 160.0),
)
TIME_PER_OUTPUT_TOKEN = Metric(
    "gen_ai.server.time_per_output_token",
    "s",
    "A successful request's mean time for each token after the first.",
    _GEN_AI,
    (0.0005, 0.001, 0.002, 0.003, 0.004, 0.005, 0.006, 0.008, 0.01, 0.015, 0.02, 0.025, 0.035)
    + (0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5),
)
TIME_TO_FIRST_CHUNK = Metric(
    "vllm.stream.time_to_first_chunk",
    "s",
    "From arrival to the first chunk with content, as sent, for successful streams.",
    _BY_MODEL,
    TIME_TO_FIRST_TOKEN.bounds,
)
LONGEST_GAP = Metric(
    "vllm.stream.longest_gap",
    "s",
    "Each stream's longest gap between two chunks, less any wait for its client to read.",
    _BY_MODEL,
    (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0),
)
HELD_STREAMS = Metric(
    "vllm.stream.holds",
    "{request}",
    "Streams whose tokens were kept from the wire for 0.1 s or more.",
    (*_BY_MODEL, "vllm.stream.held.by"),
)
REQUESTS = Metric(
    "vllm.requests",
    "{request}",
    "Ended requests.",
    ("gen_ai.operation.name", *_BY_MODEL, "vllm.outcome"),
)
SLO_REQUESTS = Metric(
    "vllm.slo.requests",
    "{request}",
    "Requests judged by `TRACE_VLLM_SLO`: all but `validation_error`, `unauthorized` and halves of "
    "split requests. Those that met it have no `vllm.slo.missed`; commas join several limits.",
    (*_BY_TENANT, "vllm.slo.missed"),
)
INPUT_TOKENS = Metric("vllm.tokens.input", "{token}", "Prompt tokens.", _BY_TENANT)
OUTPUT_TOKENS = Metric("vllm.tokens.output", "{token}", "Generated tokens.", _BY_TENANT)
CACHED_TOKENS = Metric("vllm.tokens.cached", "{token}", "Cached prompt tokens.", _BY_TENANT)

# Of engine requests.
PHASE_TIME = Metric("vllm.phase.time", "s", "The sum of `vllm.time.*`.", (*_BY_MODEL, "vllm.phase"))
WAIT_TIME = Metric(
    "vllm.wait.time",
    "s",
    "Time that engine requests spent queued or preempted.",
    (*_BY_MODEL, "vllm.wait.reason"),
)
RECOMPUTED_TOKENS = Metric("vllm.tokens.recomputed", "{token}", "Tokens computed twice.", _BY_MODEL)
PREEMPTIONS = Metric("vllm.preemptions", "{preemption}", "Preemptions.", _BY_MODEL)
ENGINE_LONGEST_GAP = Metric(
    "vllm.stall.longest_gap",
    "s",
    "Each engine request's longest gap between two tokens, preemption included.",
    _BY_MODEL,
    LONGEST_GAP.bounds,
)

# Why requests took as long as they did.
CAUSE_TIME = Metric("vllm.cause.time", "s", "The sum of `vllm.cause.time.*`.", _BY_CAUSE)
CAUSE_REQUESTS = Metric(
    "vllm.cause.requests", "{request}", "Ended requests, by `vllm.cause.name`.", _BY_CAUSE
)
UNUSUAL_REQUESTS = Metric(
    "vllm.cause.unusual_requests",
    "{request}",
    "Requests with an unusual loss, by the cause of that loss.",
    _BY_CAUSE,
)
DELAYED_OTHERS_TIME = Metric(
    "vllm.delayed_others.time", "s", "The sum of that attribute.", _BY_TENANT
)
DEVICE_TIME = Metric("vllm.device.time", "s", "The sum of that attribute.", _BY_TENANT)
SLOW_STEP_TIME = Metric(
    "vllm.slow_step.time",
    "s",
    "The time by which slow steps exceeded what was expected of them.",
    (*_BY_MODEL, "vllm.cause.name"),
)
CACHE_MISSED_TOKENS = Metric(
    "vllm.cache.miss.tokens",
    "{token}",
    "Prompt tokens that the prefix cache did not hold, by the reason.",
    (*_BY_MODEL, "vllm.cache.miss.reason"),
)

# Of an engine as a whole.
FROZEN = Metric(
    "vllm.engine.frozen",
    "s",
    "For how long a step or an API server's event loop has stood still; 0 unless it is a freeze.",
    _BY_FREEZE,
    is_gauge=True,
)
FREEZES = Metric("vllm.engine.freezes", "{freeze}", "Freezes.", _BY_FREEZE)
CRASHES = Metric("vllm.engine.crashes", "{crash}", "Engines that died.", _BY_MODEL)
EQUAL_WORK_STEPS = Metric(
    "vllm.equal_work.steps",
    "{step}",
    "Steps, by the nearest standard batch: `decode` or `prefill`, its tokens and its context.",
    _BY_BATCH,
)
EQUAL_WORK_TIME = Metric(
    "vllm.equal_work.time",
    "s",
    "What those steps would have taken with exactly that batch, without the excess of slow steps.",
    _BY_BATCH,
)

# Of the tracer itself.
SPANS_SENT = Metric(
    "vllm.tracing.spans.sent",
    "{span}",
    "Spans delivered. The sink is `otlp` or `file`.",
    ("vllm.tracing.sink",),
)
SPANS_DROPPED = Metric(
    "vllm.tracing.spans.dropped",
    "{span}",
    "Spans given up. The sink is `otlp`, `file`, or `overload` for spans shed before either. "
    "The reason is `queue_full`, `refused`, `encoding`, `closed`, `processor` or `overload`.",
    ("vllm.tracing.sink", "vllm.tracing.drop.reason"),
)
TRACES_OVER_LIMIT = Metric(
    "vllm.tracing.traces.over_limit",
    "{trace}",
    "Traces that qualified to be kept beyond the ratio, but were over `TRACE_VLLM_KEEP_RATE`.",
    ("vllm.kept_for",),
)
RECORDS_DROPPED = Metric(
    "vllm.tracing.records.dropped",
    "{record}",
    "Records that no export process took, and one for each request that a killed one held.",
)
GUARD_FAILURES = Metric(
    "vllm.tracing.guard.failures", "{failure}", "Faults that the error guard caught."
)
OPEN_JOURNEYS = Metric(
    "vllm.tracing.journeys.open", "{request}", "Requests in flight.", is_gauge=True
)
UP = Metric(
    "vllm.tracing.up",
    "{server}",
    "1 while the server runs, and 0 in its last export.",
    is_gauge=True,
)

METRICS = tuple(value for value in list(globals().values()) if isinstance(value, Metric))
