"""The resource that every span and metric of this export process carries."""

import os
import socket
import uuid

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.daemon.export.otlp.addresses import read_pairs
from vllm_tracing.daemon.export.otlp.model import Attributes
from vllm_tracing.schema import settings
from vllm_tracing.schema.coverage import FORMAT, FORMAT_ATTRIBUTE
from vllm_tracing.schema.slo import SLO_ATTRIBUTE


def detect() -> Attributes:
    given = given_attributes()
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


def given_attributes() -> dict[str, str]:
    given = read_pairs(otel.RESOURCE_ATTRIBUTES.variable, "(?s).+", "(?s).*")
    if settings.text_of(otel.SERVICE_NAME.variable) or not given.get("service.name"):
        given["service.name"] = otel.SERVICE_NAME.get()
    return given
