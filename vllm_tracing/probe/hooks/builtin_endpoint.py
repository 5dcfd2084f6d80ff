"""vLLM's own `--otlp-traces-endpoint`, as the export process's default."""

import os

from vllm_tracing.schema import settings

_TRACES_ENDPOINT = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"


def adopt(endpoint: str | None) -> None:
    """Call it before `sender.start`: any of a server's processes may launch the export process."""
    if endpoint:
        os.environ[settings.BUILTIN_ENDPOINT] = endpoint
        # vLLM is about to overwrite the user's value.
        if os.environ.get(_TRACES_ENDPOINT, endpoint) != endpoint:
            os.environ[settings.USER_TRACES_ENDPOINT] = os.environ[_TRACES_ENDPOINT]
