"""Every place where we attach. A new vLLM release should change only this and the extractors."""

from vllm_tracing.probe.hooks.table import api, core

HOOKS = (*api.HOOKS, *core.SCHEDULING, *core.START_AND_END, *core.STALLS)
