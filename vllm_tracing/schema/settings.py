"""Each setting declared once: its variable, how it is parsed, its default and its meaning."""

import os
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from vllm_tracing import guard
from vllm_tracing.schema import parsers

T = TypeVar("T")
Names = tuple[str, ...]

# What one process of a server hands to the next. Not for users to set.
INTERNAL_PREFIX = "TRACE_VLLM_INTERNAL_"
SERVER_ID = INTERNAL_PREFIX + "SERVER"
SERVER_PROCESS = INTERNAL_PREFIX + "SERVER_PROCESS"
ACTIVATED = INTERNAL_PREFIX + "ACTIVATED"
BUILTIN_ENDPOINT = INTERNAL_PREFIX + "BUILTIN_ENDPOINT"
USER_TRACES_ENDPOINT = INTERNAL_PREFIX + "USER_TRACES_ENDPOINT"
# The number of data-parallel ranks, which vLLM resets to 1 in the cores of a dense model.
DATA_PARALLEL_SIZE = INTERNAL_PREFIX + "DATA_PARALLEL_SIZE"

ALL: list["Setting[Any]"] = []

_overrides: dict[str, str] = {}
_followers: list["weakref.WeakMethod[Callable[[], None]]"] = []


def follow(read: Callable[[], None]) -> None:
    """Call this bound method now, and whenever `override` changes a setting. It is held weakly."""
    _followers[:] = [*(f for f in _followers if f() is not None), weakref.WeakMethod(read)]
    read()


def override(values: dict[str, str]) -> None:
    """Put these in front of the environment, in place of the previous ones."""
    global _overrides
    _overrides = values
    for follower in list(_followers):
        if (read := follower()) is not None:
            with guard.guarded("a change of settings"):
                read()


def text_of(variable: str) -> str:
    """A variable's value without the stray spaces and quotes that people type; '' if unset."""
    text = _overrides.get(variable, os.environ.get(variable, "")).strip()
    while len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1].strip()
    return text


class Setting(Generic[T]):
    """`parse` is such as those in `parsers`.

    The docstring under a setting is its meaning in the manual. One made in a loop takes `meaning`.
    """

    def __init__(
        self,
        variable: str,
        parse: Callable[[str], T],
        default: T,
        meaning: str = "",
        alias: str = "",
    ) -> None:
        self.variable, self.default, self.meaning, self.alias = variable, default, meaning, alias
        self.parse = parse
        ALL.append(self)

    def get(self) -> T:
        variable = self.variable if text_of(self.variable) or not self.alias else self.alias
        text = text_of(variable)
        if not text:
            return self.default
        try:
            return self.parse(text)
        except ValueError as error:
            _warn_once_per_server(variable, f"{text[:80]!r} is ignored: expected {error}.")
            return self.default


def _warn_once_per_server(variable: str, problem: str) -> None:
    # The mark is inherited, which keeps the server's other processes from repeating it.
    mark = f"{INTERNAL_PREFIX}WARNED_{variable}"
    if os.environ.get(mark) != problem:
        os.environ[mark] = problem
        guard.log.warning(f"{variable}={problem}")


def is_paused() -> bool:
    """By `vllm-tracing set`."""
    return _overrides.get(ENABLED.variable) == "false"


def names_culprits() -> bool:
    """Whether anyone may learn of other requests."""
    return NAME_CULPRITS.get() != "false"


def shields_tenants() -> bool:
    """Whether a caller's trace may say less than the operator's. With no source, all are one."""
    return NAME_CULPRITS.get() == "auto" and bool(TENANT.get())


def _sampler_argument(text: str) -> float:
    # Any other sampler gets the text as it is.
    return parsers.share(text) if SAMPLER.get() in STANDARD_SAMPLERS else 1.0


ENABLED = Setting("TRACE_VLLM_ENABLED", parsers.boolean, None, alias="DD_TRACE_VLLM_ENABLED")
"""`true` turns tracing on with no launcher. `false` is the kill switch: nothing is patched, even
under the launcher or `patch()`. Unset: on under the launcher or `patch()`, else off."""
FILE = Setting("TRACE_VLLM_FILE", parsers.path, None)
"""Also write OTLP JSON Lines here; with no endpoint set, only here."""
FILE_MAX_SIZE = Setting("TRACE_VLLM_FILE_MAX_SIZE", parsers.size, 256 << 20)
"""At this size the trace file is compressed to `FILE.<time>.gz` and a new one begins. The oldest of
those go when they pass three times this size."""
KEEP_SLOWER_THAN = Setting("TRACE_VLLM_KEEP_SLOWER_THAN", parsers.seconds, None)
"""Seconds. Under ratio sampling, keep slower requests anyway."""
SLO = Setting("TRACE_VLLM_SLO", parsers.slo, None)
"""Limits that each request must meet, such as `ttft=1s,tpot=50ms,duration=30s`. Misses are counted,
marked on the span and kept under sampling. It is the commands' default `--slo`."""
STEP_SAMPLE_RATE = Setting("TRACE_VLLM_STEP_SAMPLE_RATE", parsers.share, 0.0)
"""Share of scheduler steps exported as step events."""
EXPORT_TIMELINE = Setting("TRACE_VLLM_EXPORT_TIMELINE", parsers.boolean, False)
"""`true` also sends the request log and the engines' timeline and step model to the back end. The
trace file always gets them."""
NAME_CULPRITS = Setting("TRACE_VLLM_NAME_CULPRITS", parsers.boolean_or_auto, "auto")
"""With `auto`, what a back end gets of a trace that a caller started says nothing of another
tenant. `true` names culprits there too. `false` names none, in the trace file neither."""
TENANT = Setting("TRACE_VLLM_TENANT", parsers.tenant_source, None)
"""Where `vllm.tenant` comes from: `header:NAME`, `baggage:KEY`, `user` (the body's field) or
`api_key` (its position in `--api-key`, as `key-1`). All but `api_key` are the client's own claim,
unless a gateway sets them. Credential headers are refused."""
TRACERESPONSE = Setting("TRACE_VLLM_TRACERESPONSE", parsers.boolean, False)
"""Add `traceresponse` and `server-timing` headers, so that a client can find its own trace."""
REQUEST_HEADERS = Setting[Names]("TRACE_VLLM_REQUEST_HEADERS", parsers.lower_names, ())
"""Comma-separated request headers to copy onto `llm_request`, as `http.request.header.NAME`. A name
with a word such as `auth`, `key`, `token`, `jwt` or `cookie` is refused. Values are not
examined."""
BAGGAGE_KEYS = Setting[Names]("TRACE_VLLM_BAGGAGE_KEYS", parsers.names, ())
"""Comma-separated baggage keys to copy onto `llm_request` under their own names, such as
`user.id,session.id`. Names are refused as those of headers are."""
CAPTURE_CONTENT = Setting(
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", parsers.content_mode, False
)
"""`SPAN_ONLY` or `true` adds `gen_ai.input.messages` and `gen_ai.output.messages`."""
CONTENT_MAX_SIZE = Setting("TRACE_VLLM_CONTENT_MAX_SIZE", parsers.size, 16 << 10)
"""The limit for each of the two content attributes, up to 1 MB. Text is cut inside valid JSON."""
RUNTIME_DIR = Setting("TRACE_VLLM_RUNTIME_DIR", parsers.path, None)
"""The directory for the local socket, or for a private `vllm-tracing-UID` if others can enter it.
Unset: `/tmp`, or `/dev/shm` where that is read-only."""
SPOOL_SIZE = Setting("TRACE_VLLM_SPOOL_SIZE", parsers.size, 1 << 30)
"""How many bytes of records may wait for the export process in a burst: 16 MB in memory, the rest
in unnamed files in the runtime directory."""
RECORDER_SIZE = Setting("TRACE_VLLM_RECORDER_SIZE", parsers.size_or_off, 16 << 20)
"""Memory for the recorder, which holds the latest requests whatever the sampling ratio. `0` turns
it off."""
DUMP_DIR = Setting("TRACE_VLLM_DUMP_DIR", parsers.path, None)
"""Where a freeze or a crash saves the recorder. Unset: `dumps` in the runtime directory."""
KEEP_RATE = Setting("TRACE_VLLM_KEEP_RATE", parsers.rate, 5.0)
"""Traces a second that sampling may keep beyond the ratio, for each reason. A minute's worth may
come at once."""
DEBUG = Setting(guard.DEBUG_VARIABLE, parsers.boolean, False)
"""Log each hook as it attaches, and the traceback of each fault. Tracebacks can echo prompts."""
SDK_DISABLED = Setting("OTEL_SDK_DISABLED", parsers.boolean, False)
"""`true` acts as the kill switch."""
DISABLED_INSTRUMENTATIONS = Setting[Names](
    "OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", parsers.lower_names, ()
)
"""`vllm` or `*` in this list acts as the kill switch."""
STANDARD_SAMPLERS = tuple(
    prefix + sampler
    for prefix in ("", "parentbased_")
    for sampler in ("always_on", "always_off", "traceidratio")
)
SAMPLER = Setting("OTEL_TRACES_SAMPLER", parsers.plugin_name, "parentbased_always_on")
"""`always_on`, `always_off` or `traceidratio`, each also with `parentbased_` in front; or an
installed sampler."""
SAMPLER_ARG = Setting("OTEL_TRACES_SAMPLER_ARG", _sampler_argument, 1.0)
"""The ratio for `traceidratio`, or the argument of an installed sampler."""
# This parser never raises: to ignore a mistyped name would let traces out unredacted.
SPAN_PROCESSOR = Setting[Names]("TRACE_VLLM_SPAN_PROCESSOR", parsers.names, ())
"""Your own `SpanProcessor`, as `module:attribute`, or several with commas. It sees and can change
each span before any destination does."""
RESOURCE_DETECTORS = Setting[Names]("OTEL_EXPERIMENTAL_RESOURCE_DETECTORS", parsers.names, ())
"""Installed resource detectors to run. `process` describes the server, without its arguments."""
PROPAGATORS = Setting[Names]("OTEL_PROPAGATORS", parsers.lower_names, ("tracecontext", "baggage"))
"""Which headers carry the caller's context. If several do, the last listed wins. Others than these
two need their own package."""


def switched_off_by() -> str | None:
    """The variable that forbids tracing, if one does."""
    if ENABLED.get() is False:
        return ENABLED.variable if text_of(ENABLED.variable) else ENABLED.alias
    if SDK_DISABLED.get():
        return SDK_DISABLED.variable
    if {"vllm", "*"} & set(DISABLED_INSTRUMENTATIONS.get()):
        return DISABLED_INSTRUMENTATIONS.variable
    return None


def content_limit() -> int:
    """The bytes allowed for each content attribute; 0 when content is not captured."""
    if not CAPTURE_CONTENT.get():
        return 0
    # Cut here, inside valid JSON, rather than have the general limit cut through it later.
    general = text_of("OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT") or text_of(
        "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT"
    )
    return min(CONTENT_MAX_SIZE.get(), int(general) if general.isdecimal() else 1 << 20, 1 << 20)
