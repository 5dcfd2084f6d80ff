"""A simulated accelerator for stock vLLM: everything is real but the forward pass.

It takes two things to switch it on, and `environment()` supplies both: a private directory on
PYTHONPATH, which alone holds its entry point, and the variable SWITCH.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from vllm_tracing import guard
from vllm_tracing.schema import names
from vllm_tracing.schema.versions import version_of
from vllm_tracing.simulator.timing import DeviceSettings

# Only their configurations and tokenizers are downloaded.
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SERVE_ARGS = ["--host", "127.0.0.1", "--enforce-eager", "--block-size", "16"]
CONNECTOR_ARGS = [
    "--disable-hybrid-kv-cache-manager",
    "--kv-transfer-config",
    json.dumps(
        {
            "kv_connector": "SimulatedConnector",
            "kv_connector_module_path": "vllm_tracing.simulator.connector",
            "kv_role": "kv_both",
        }
    ),
]
# As `--hf-overrides`, these make MODEL a mixture of experts, whose ranks run in lock step.
EXPERTS = {"num_local_experts": 8}
ADAPTER_CONFIG = "adapter_config.json"
# Every answer is these words in a loop, one token each.
SCRIPT = " one two three four five six seven eight nine ten"

SWITCH = "TRACE_VLLM_SIMULATOR"
SWITCH_ON = "fake-the-forward-pass"
STEP_MS = SWITCH + "_STEP_MS"
TOKEN_US = SWITCH + "_TOKEN_US"
DEVICE = SWITCH + "_DEVICE"
LOG = SWITCH + "_LOG"

PLUGIN_NAME = "vllm_tracing_simulator"
PLUGIN_DIRECTORY = Path(__file__).resolve().parent / "plugin"
NOTICE = "THE FORWARD PASS IS SIMULATED: no model runs, and every answer is made up."


def environment(
    *,
    step_ms: float = 5.0,
    token_us: float = 50.0,
    log: str | None = None,
    base: Mapping[str, str] | None = None,
) -> dict[str, str]:
    """The variables to add to `base` (default: our own environment) for a simulated vLLM.

    A step takes `step_ms`, plus `token_us` for each token in its batch. `log` names a file that
    gets a JSON line for each step. Add the variables of `device()` for a step time like a GPU's.
    """
    if not (step_ms >= 0 and token_us >= 0):
        raise ValueError(f"step_ms and token_us must be 0 or more, not {step_ms} and {token_us}")
    base = os.environ if base is None else base
    added = {
        SWITCH: SWITCH_ON,
        STEP_MS: str(step_ms),
        TOKEN_US: str(token_us),
        LOG: os.path.abspath(log) if log else "",
        "PYTHONPATH": _with(base.get("PYTHONPATH", ""), str(PLUGIN_DIRECTORY), os.pathsep),
        "OTEL_RESOURCE_ATTRIBUTES": _with(
            base.get("OTEL_RESOURCE_ATTRIBUTES", ""), f"{names.SIMULATED_RESOURCE}=true", ","
        ),
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        # A GPU, if there is one, may be serving someone.
        "CUDA_VISIBLE_DEVICES": "",
        # uv compiles nothing at install; with no bytecode cache each process compiles all of torch.
        "PYTHONDONTWRITEBYTECODE": "",
        "VLLM_CACHE_ROOT": base.get("VLLM_CACHE_ROOT") or _cache_root(base),
    }
    if "VLLM_PLUGINS" in base:
        added["VLLM_PLUGINS"] = _with(base["VLLM_PLUGINS"], PLUGIN_NAME, ",")
    if base.get("VLLM_TARGET_DEVICE") == "cpu":
        added["VLLM_TARGET_DEVICE"] = "empty"  # With `cpu`, vLLM asks no platform plugin.
    return added


def device(
    curve: str | Mapping[str, Any] = "stairs", *, noise: float = 0.03, **settings: float
) -> dict[str, str]:
    """The variables to add to `environment()` for a curved, noisy step time.

    The arguments are the fields of `timing.DeviceSettings`. A bad one raises ValueError.
    """
    try:
        chosen = msgspec.convert({"curve": curve, "noise": noise, **settings}, DeviceSettings)
        chosen.load_curve()
    except msgspec.ValidationError as problem:
        raise ValueError(f"That is no simulated device. {problem}") from None
    return {DEVICE: msgspec.json.encode(chosen).decode()}


def device_settings() -> DeviceSettings:
    """Those that this process was given by `device()`, or else by `environment()`."""
    if chosen := os.environ.get(DEVICE):
        return msgspec.json.decode(chosen, type=DeviceSettings)
    step_ms, token_us = (float(os.environ.get(name) or 0) for name in (STEP_MS, TOKEN_US))
    return DeviceSettings({"constant": step_ms / 1e3, "per_token": token_us / 1e6})


def make_adapter(directory: str | os.PathLike[str]) -> str:
    """Write a LoRA adapter for MODEL that the simulated device can load; return its path."""
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": MODEL,
        "r": 8,
        "lora_alpha": 8,
        "target_modules": ["q_proj"],
    }
    Path(directory).mkdir(parents=True, exist_ok=True)
    Path(directory, ADAPTER_CONFIG).write_text(json.dumps(config))
    return os.path.abspath(directory)


def register() -> str | None:
    """vLLM's platform entry point. None leaves the choice to vLLM."""
    if os.environ.get(SWITCH) != SWITCH_ON:
        return None
    guard.warn_once("simulator", NOTICE)
    return "vllm_tracing.simulator.platform.SimulatedPlatform"


def _with(listing: str, item: str, separator: str) -> str:
    others = [entry for entry in listing.split(separator) if entry and entry != item]
    return separator.join([*others, item])


def _cache_root(base: Mapping[str, str]) -> str:
    """A cache for each release, as releases that share one evict each other's model details."""
    cache = base.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(cache, "vllm-tracing", "simulator", version_of("vllm") or "any")
