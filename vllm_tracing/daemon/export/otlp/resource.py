"""The resource that every span and metric of this export process carries."""

import os
import socket
import uuid
from urllib.parse import unquote

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.daemon.export.otlp.model import Attributes
from vllm_tracing.schema import settings
from vllm_tracing.schema.coverage import FORMAT, FORMAT_ATTRIBUTE
from vllm_tracing.schema.slo import SLO_ATTRIBUTE

SCOPE_NAME = "vllm_tracing"


def detect() -> Attributes:
    given = _given()
    # These two are hidden from the SDK while it detects the rest. It would keep stray quotes in
    # them, and its warning about a malformed entry would print the entry, which may be a secret.
    variables = (otel.SERVICE_NAME.variable, otel.RESOURCE_ATTRIBUTES.variable)
    hidden = {name: os.environ.pop(name) for name in variables if name in os.environ}
    found: Attributes = {"host.name": socket.gethostname()}
    try:
        with guard.guarded("resource detection"):
            from opentelemetry.sdk.resources import Resource

            found |= dict(Resource.create().attributes)  # type: ignore[arg-type,unused-ignore]
    finally:
        os.environ.update(hidden)
    if "process.pid" in found:
        found = _describing_the_server(found)
    if (slo := settings.SLO.get()) is not None:
        found[SLO_ATTRIBUTE] = str(slo)
    # Series of two export processes must differ, even if both were given the same id.
    name = given.get("service.instance.id") or given.get("host.name") or found["host.name"]
    instance = f"{name}-{uuid.uuid4().hex[:8]}"
    return {**found, **given, "service.instance.id": instance, FORMAT_ATTRIBUTE: FORMAT}


def _describing_the_server(found: Attributes) -> Attributes:
    """The SDK's detector has described this process. Arguments stay out: they can hold a key."""
    own = ("process.pid", "process.parent_pid", "process.command")
    result = {key: value for key, value in found.items() if not key.startswith(own)}
    if server := os.environ.get(settings.SERVER_PROCESS):
        pid, parent_pid, command = server.split(" ", 2)
        result |= dict(zip(own, (int(pid), int(parent_pid), command), strict=True))
    return result


def service_name() -> str:
    return _given()["service.name"]


def _given() -> dict[str, str]:
    given, variable = {}, otel.RESOURCE_ATTRIBUTES.variable
    for position, entry in enumerate((otel.RESOURCE_ATTRIBUTES.get() or "").split(","), start=1):
        key, equals, value = (part.strip(" \t\r\n'\"") for part in entry.partition("="))
        if key and equals:
            given[unquote(key)] = unquote(value)
        elif key or equals:
            guard.warn_once(
                variable, f"{variable}: entry {position} is ignored: expected key=value."
            )
    if settings.text_of(otel.SERVICE_NAME.variable) or not given.get("service.name"):
        given["service.name"] = otel.SERVICE_NAME.get()
    return given
