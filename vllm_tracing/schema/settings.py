"""Each setting declared once: its variable, how it is parsed, its default and its meaning."""

import math
import os
import re
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from vllm_tracing import guard
from vllm_tracing.schema.slo import Slo, parse_slo

T = TypeVar("T")

# What one process of a server hands to the next. Not for users to set.
INTERNAL_PREFIX = "TRACE_VLLM_INTERNAL_"
SERVER_ID = INTERNAL_PREFIX + "SERVER"
SERVER_PROCESS = INTERNAL_PREFIX + "SERVER_PROCESS"
ACTIVATED = INTERNAL_PREFIX + "ACTIVATED"
BUILTIN_ENDPOINT = INTERNAL_PREFIX + "BUILTIN_ENDPOINT"
USER_TRACES_ENDPOINT = INTERNAL_PREFIX + "USER_TRACES_ENDPOINT"
# The number of data-parallel ranks, which vLLM resets to 1 in the cores of a dense model.
DATA_PARALLEL_SIZE = INTERNAL_PREFIX + "DATA_PARALLEL_SIZE"

_CREDENTIAL = re.compile(
    r"(token|secret|password|passwd|cookies?|credentials?|authorization|signature|jwt)\b"
    r"|\b((api|access|auth|private)?key|o?auth[nz]?|authentication|bearer|assertion|oidc|saml"
    r"|[cx]srf|pass(phrase)?|pwd|sig|t?otp|session$)\b"
)
# Gateways name the holder of a credential so, as in `x-auth-request-user` or `x-api-key-id`.
_NO_CREDENTIAL = re.compile(
    r"\b((user|username|email|name|alias|identity|org|team|tenant|groups?)( id)?|(key|client) id"
    r"|idempotency key)$"
)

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
    """`parse` raises ValueError with what it expected, in words that follow "expected"."""

    def __init__(
        self, variable: str, parse: Callable[[str], T], default: T, meaning: str, alias: str = ""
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


def boolean(text: str) -> bool:
    if text.lower() in ("true", "1", "yes", "y", "on"):
        return True
    if text.lower() in ("false", "0", "no", "n", "off"):
        return False
    raise ValueError("true or false")


def _boolean_or_auto(text: str) -> str:
    try:
        return "auto" if text.lower() == "auto" else str(boolean(text)).lower()
    except ValueError:
        raise ValueError("auto, true or false") from None


def names_culprits() -> bool:
    """Whether anyone may learn of other requests."""
    return NAME_CULPRITS.get() != "false"


def shields_tenants() -> bool:
    """Whether a caller's trace may say less than the operator's. With no source, all are one."""
    return NAME_CULPRITS.get() == "auto" and bool(TENANT.get())


def _quantity(text: str, units: dict[str, float], expected: str, most: float = math.inf) -> float:
    match = re.fullmatch(r"(\d*\.?\d+(?:e-?\d+)?|\d+\.)\s*([a-zµ%]*)", text.lower())
    if not match or match[2] not in units:
        raise ValueError(expected)
    value = float(match[1]) * units[match[2]]
    if value > most or math.isinf(value):
        raise ValueError(expected)
    return value


def seconds(text: str) -> float:
    """A number of seconds, a time with its unit, or several of those as in `1h30m`."""
    spellings = {
        1e-6: ("us", "µs"),
        1e-3: ("ms", "msec", "millisecond", "milliseconds"),
        1.0: ("s", "sec", "secs", "second", "seconds"),
        60.0: ("m", "min", "mins", "minute", "minutes"),
        3600.0: ("h", "hr", "hrs", "hour", "hours"),
        86400.0: ("d", "day", "days"),
    }
    units = {unit: length for length, group in spellings.items() for unit in group}
    parts = re.split(r"(?<=[a-df-zµ])\s*(?=\d)", text.lower())
    if len(parts) == 1:
        units[""] = 1.0
    return sum(_quantity(part, units, "seconds, such as 2.5, 800ms or 1h") for part in parts)


def share(text: str) -> float:
    return _quantity(text, {"": 1, "%": 0.01}, "a number from 0 to 1, or a percentage", most=1)


def size(text: str) -> int:
    units: dict[str, float] = {"": 1, "b": 1}
    for power, letter in enumerate("kmgt", start=1):
        units.update({letter + ending: 1024**power for ending in ("", "b", "i", "ib")})
    expected = "a size of at least 256 bytes, such as 16KB, 100MB or 64Mi"
    value = int(_quantity(text, units, expected))
    if value < 256:
        raise ValueError(expected)
    return value


def size_or_off(text: str) -> int:
    return 0 if text.lower() in ("0", "off", "false", "no") else size(text)


def rate(text: str) -> float:
    return _quantity(text.removesuffix("/s"), {"": 1}, "a number, 0 or more")


def plugin_name(text: str) -> str:
    """An entry point's name in lower case, or `module:attribute` as it was typed."""
    if not re.fullmatch(r"[\w./-]+|[\w.]+:[\w.]+", text):
        raise ValueError("the name of an installed plug-in, or module:attribute")
    return text if ":" in text else text.lower()


def _sampler_argument(text: str) -> float:
    # Any other sampler gets the text as it is.
    return share(text) if SAMPLER.get() in STANDARD_SAMPLERS else 1.0


def names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",") if name.strip())


def lower_names(text: str) -> tuple[str, ...]:
    return names(text.lower())


def path(text: str) -> str:
    return os.path.abspath(os.path.expanduser(text))


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError("one of " + ", ".join(choices))
        return text.lower()

    return parse


def holds_credential(name: str) -> bool:
    """By the words of a header's or a baggage key's name."""
    words = " ".join(re.findall(r"[a-z]+", name.lower()))
    return bool(_CREDENTIAL.search(words)) and not _NO_CREDENTIAL.search(words)


def _tenant_source(text: str) -> str:
    kind, _, name = (part.strip() for part in text.partition(":"))
    kind = kind.lower()
    if kind in ("user", "api_key") and not name:
        return kind
    if kind not in ("header", "baggage") or not name:
        raise ValueError("header:NAME, baggage:KEY, user or api_key")
    if holds_credential(name):
        raise ValueError("a source that holds no credential (`api_key` gives a key's position)")
    return f"{kind}:{name.lower() if kind == 'header' else name}"


def _slo(text: str) -> Slo:
    try:
        return parse_slo(text)
    except ValueError as error:
        raise ValueError(str(error).removeprefix("expected ")) from None


def _content_mode(text: str) -> bool:
    modes = {"span_only": True, "span_and_event": True, "no_content": False}
    try:
        return modes[text.lower()] if text.lower() in modes else boolean(text)
    except ValueError:
        raise ValueError("SPAN_ONLY or NO_CONTENT (content goes on spans only)") from None


ENABLED: Setting[bool | None] = Setting(
    "TRACE_VLLM_ENABLED",
    boolean,
    None,
    "`true` turns tracing on with no launcher. `false` is the kill switch: nothing is patched, "
    "even under the launcher or `patch()`. Unset: on under the launcher or `patch()`, else off.",
    alias="DD_TRACE_VLLM_ENABLED",
)
FILE: Setting[str | None] = Setting(
    "TRACE_VLLM_FILE",
    path,
    None,
    "Also write OTLP JSON Lines here; with no endpoint set, only here.",
)
FILE_MAX_SIZE = Setting(
    "TRACE_VLLM_FILE_MAX_SIZE",
    size,
    256 << 20,
    "At this size the trace file is compressed to `FILE.<time>.gz` and a new one begins. The "
    "oldest of those go when they pass three times this size.",
)
KEEP_SLOWER_THAN: Setting[float | None] = Setting(
    "TRACE_VLLM_KEEP_SLOWER_THAN",
    seconds,
    None,
    "Seconds. Under ratio sampling, keep slower requests anyway.",
)
SLO: Setting[Slo | None] = Setting(
    "TRACE_VLLM_SLO",
    _slo,
    None,
    "Limits that each request must meet, such as `ttft=1s,tpot=50ms,duration=30s`. Misses are "
    "counted, marked on the span and kept under sampling. It is the commands' default `--slo`.",
)
STEP_SAMPLE_RATE = Setting(
    "TRACE_VLLM_STEP_SAMPLE_RATE", share, 0.0, "Share of scheduler steps exported as step events."
)
EXPORT_TIMELINE = Setting(
    "TRACE_VLLM_EXPORT_TIMELINE",
    boolean,
    False,
    "`true` also sends the request log and the engines' timeline and step model to the back end. "
    "The trace file always gets them.",
)
NAME_CULPRITS = Setting(
    "TRACE_VLLM_NAME_CULPRITS",
    _boolean_or_auto,
    "auto",
    "With `auto`, what a back end gets of a trace that a caller started says nothing of another "
    "tenant. `true` names culprits there too. `false` names none, in the trace file neither.",
)
TENANT: Setting[str | None] = Setting(
    "TRACE_VLLM_TENANT",
    _tenant_source,
    None,
    "Where `vllm.tenant` comes from: `header:NAME`, `baggage:KEY`, `user` (the body's field) or "
    "`api_key` (its position in `--api-key`, as `key-1`). All but `api_key` are the client's own "
    "claim, unless a gateway sets them. Credential headers are refused.",
)
TRACERESPONSE = Setting(
    "TRACE_VLLM_TRACERESPONSE",
    boolean,
    False,
    "Add `traceresponse` and `server-timing` headers, so that a client can find its own trace.",
)
REQUEST_HEADERS: Setting[tuple[str, ...]] = Setting(
    "TRACE_VLLM_REQUEST_HEADERS",
    lower_names,
    (),
    "Comma-separated request headers to copy onto `llm_request`, as `http.request.header.NAME`. "
    "A name with a word such as `auth`, `key`, `token`, `jwt` or `cookie` is refused. Values are "
    "not examined.",
)
BAGGAGE_KEYS: Setting[tuple[str, ...]] = Setting(
    "TRACE_VLLM_BAGGAGE_KEYS",
    names,
    (),
    "Comma-separated baggage keys to copy onto `llm_request` under their own names, such as "
    "`user.id,session.id`. Names are refused as those of headers are.",
)
CAPTURE_CONTENT = Setting(
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT",
    _content_mode,
    False,
    "`SPAN_ONLY` or `true` adds `gen_ai.input.messages` and `gen_ai.output.messages`.",
)
CONTENT_MAX_SIZE = Setting(
    "TRACE_VLLM_CONTENT_MAX_SIZE",
    size,
    16 << 10,
    "The limit for each of the two content attributes, up to 1 MB. Text is cut inside valid JSON.",
)
RUNTIME_DIR: Setting[str | None] = Setting(
    "TRACE_VLLM_RUNTIME_DIR",
    path,
    None,
    "The directory for the local socket, or for a private `vllm-tracing-UID` if others can enter "
    "it. Unset: `/tmp`, or `/dev/shm` where that is read-only.",
)
SPOOL_SIZE = Setting(
    "TRACE_VLLM_SPOOL_SIZE",
    size,
    1 << 30,
    "How many bytes of records may wait for the export process in a burst: 16 MB in memory, the "
    "rest in unnamed files in the runtime directory.",
)
RECORDER_SIZE = Setting(
    "TRACE_VLLM_RECORDER_SIZE",
    size_or_off,
    16 << 20,
    "Memory for the recorder, which holds the latest requests whatever the sampling ratio. `0` "
    "turns it off.",
)
DUMP_DIR: Setting[str | None] = Setting(
    "TRACE_VLLM_DUMP_DIR",
    path,
    None,
    "Where a freeze or a crash saves the recorder. Unset: `dumps` in the runtime directory.",
)
KEEP_RATE = Setting(
    "TRACE_VLLM_KEEP_RATE",
    rate,
    5.0,
    "Traces a second that sampling may keep beyond the ratio, for each reason. A minute's worth "
    "may come at once.",
)
DEBUG = Setting(
    guard.DEBUG_VARIABLE,
    boolean,
    False,
    "Log each hook as it attaches, and the traceback of each fault. Tracebacks can echo prompts.",
)
SDK_DISABLED = Setting("OTEL_SDK_DISABLED", boolean, False, "`true` acts as the kill switch.")
DISABLED_INSTRUMENTATIONS: Setting[tuple[str, ...]] = Setting(
    "OTEL_PYTHON_DISABLED_INSTRUMENTATIONS",
    lower_names,
    (),
    "`vllm` or `*` in this list acts as the kill switch.",
)
STANDARD_SAMPLERS = tuple(
    prefix + sampler
    for prefix in ("", "parentbased_")
    for sampler in ("always_on", "always_off", "traceidratio")
)
SAMPLER = Setting(
    "OTEL_TRACES_SAMPLER",
    plugin_name,
    "parentbased_always_on",
    "`always_on`, `always_off` or `traceidratio`, each also with `parentbased_` in front; or an "
    "installed sampler.",
)
SAMPLER_ARG = Setting(
    "OTEL_TRACES_SAMPLER_ARG",
    _sampler_argument,
    1.0,
    "The ratio for `traceidratio`, or the argument of an installed sampler.",
)
# This parser never raises: to ignore a mistyped name would let traces out unredacted.
SPAN_PROCESSOR: Setting[tuple[str, ...]] = Setting(
    "TRACE_VLLM_SPAN_PROCESSOR",
    names,
    (),
    "Your own `SpanProcessor`, as `module:attribute`, or several with commas. It sees and can "
    "change each span before any destination does.",
)
RESOURCE_DETECTORS: Setting[tuple[str, ...]] = Setting(
    "OTEL_EXPERIMENTAL_RESOURCE_DETECTORS",
    names,
    (),
    "Installed resource detectors to run. `process` describes the server, without its arguments.",
)
PROPAGATORS: Setting[tuple[str, ...]] = Setting(
    "OTEL_PROPAGATORS",
    lower_names,
    ("tracecontext", "baggage"),
    "Which headers carry the caller's context. If several do, the last listed wins. Others than "
    "these two need their own package.",
)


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
