"""Every place where we attach. A new vLLM release should change only this and the extractors."""

from vllm_tracing.probe.hooks.table import api, core, engine, worker

HOOKS = (*api.HOOKS, *core.HOOKS, *engine.HOOKS, *worker.HOOKS)
