"""What we need from vLLM's configuration."""

import os
from contextlib import suppress
from typing import Any

from vllm_tracing.probe.extractors.fields import optional, read
from vllm_tracing.schema import settings
from vllm_tracing.schema.records import MAX_ID_LENGTH


def served_model(config: Any) -> str | None:
    name = read(config, "VllmConfig", "model_config.served_model_name", str | list)
    if isinstance(name, list):
        name = name[0] if name else None
    return name[:MAX_ID_LENGTH] if isinstance(name, str) else None


def model_of_app(app: Any) -> str | None:
    """The name that clients ask for. With the hub offline, the engine's own is a local path."""
    path = "state.openai_serving_models.base_model_paths"
    for model in read(app, "FastAPI", path, list, required=False) or ():
        if name := read(model, "BaseModelPath", "name", str):
            return str(name[:MAX_ID_LENGTH])
    return served_model(read(app, "FastAPI", "state.engine_client.vllm_config", required=False))


def api_keys(app: Any) -> list[str]:
    """The keys that the server accepts, in the operator's order."""
    given = read(app, "FastAPI", "state.args.api_key", str | list, required=False)
    if not given and settings.TENANT.get() == "api_key":
        given = _keys_of_middleware(app)
    keys = [given] if isinstance(given, str) else given or [os.environ.get("VLLM_API_KEY")]
    return [key for key in keys if key and isinstance(key, str)]


def _keys_of_middleware(app: Any) -> list[str]:
    """Releases that keep no arguments in the app's state give the keys only to their middleware."""
    with suppress(AttributeError, KeyError, TypeError):
        for middleware in app.user_middleware:
            if middleware.cls.__name__ == "AuthenticationMiddleware":
                return list(middleware.kwargs["tokens"])
    return []


def builtin_endpoint(config: Any) -> str | None:
    path = "observability_config.otlp_traces_endpoint"
    return read(config, "VllmConfig", path, str)


def builtin_endpoint_in(arguments: Any) -> str | None:
    return read(arguments, "Namespace", "otlp_traces_endpoint", str)


def data_parallel_rank(config: Any) -> int | None:
    parallel = read(config, "VllmConfig", "parallel_config")
    # Ranks of a dense model are reconfigured to be independent, and only the index tells.
    rank: int | None = optional(parallel, "ParallelConfig", "data_parallel_index", int)
    if rank is None:
        rank = read(parallel, "ParallelConfig", "data_parallel_rank", int)
    return rank


def repeats_another_rank(config: Any) -> bool:
    """Under `external_launcher`, each rank of a model replica runs the same requests through its
    own engine and scheduler. Only the replica's first rank reports them.
    """
    parallel = read(config, "VllmConfig", "parallel_config")
    if optional(parallel, "ParallelConfig", "distributed_executor_backend") != "external_launcher":
        return False
    ranks = 1
    for kind in ("tensor", "pipeline", "prefill_context"):
        ranks *= optional(parallel, "ParallelConfig", f"{kind}_parallel_size", int) or 1
    return int(os.environ.get("RANK", 0)) % ranks != 0


def cores_may_be_remote(config: Any) -> bool:
    parallel = read(config, "VllmConfig", "parallel_config")
    everywhere = read(parallel, "ParallelConfig", "data_parallel_size", int)
    here = read(parallel, "ParallelConfig", "data_parallel_size_local", int)
    backend = read(parallel, "ParallelConfig", "data_parallel_backend", str)
    return bool(backend == "ray" or (here is not None and everywhere and here < everywhere))
