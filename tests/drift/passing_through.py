"""Has each hooked method of vLLM raise, and looks at what its caller catches."""

import asyncio
import functools
import importlib
import inspect
from unittest import mock

import wrapt

from tests.drift import hook_faults, online
from tests.drift.stage import Run

KINDS = (ValueError, asyncio.CancelledError, SystemExit, KeyboardInterrupt)
SCOPE = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": []}


def _raising(original, error):
    def method(*args, **kwargs):
        raise error

    async def coroutine(*args, **kwargs):
        raise error

    return functools.wraps(original)(coroutine if inspect.iscoroutinefunction(original) else method)


def _caught(hook, owner, instance, error):
    from vllm_tracing.probe import hooks

    hooks.remove()
    with mock.patch.object(owner, hook.method, _raising(getattr(owner, hook.method), error)):
        raising = vars(owner)[hook.method]
        hooks.install()
        assert vars(owner)[hook.method].__wrapped__ is raising
        arguments = {name: dict(SCOPE) if name == "scope" else None for name in hook.parameters}
        try:
            getattr(instance, hook.method)(**arguments).send(None)
        except BaseException as caught:
            return caught
        finally:
            hooks.remove()


def _blank(owner):
    concrete = type(owner)(owner.__name__, (owner,), {}) if inspect.isabstract(owner) else owner
    if concrete is not owner:
        concrete.__abstractmethods__ = frozenset()
    return concrete.__new__(concrete)


def attached_with_wrapt():
    """For each hook that can attach, whether wrapt's wrapper stands in its target's place."""
    from vllm_tracing.probe import hooks

    hooks.install()
    return {
        hook_faults.label(hook): isinstance(
            vars(hook.owner_in(importlib.import_module(hook.module)))[hook.method],
            wrapt.FunctionWrapper,
        )
        for hook in hooks.HOOKS
        if hook.survey().attaches
    }


def try_every_hook():
    """For each hook, the kinds of exception that came out as the very object that went in."""
    from vllm_tracing.probe import hooks

    results, run = {}, Run(0)
    with run.offline() as engine:
        live = [engine, engine.output_processor, run.core.scheduler, *online._app()]
        for hook in [hook for hook in hooks.HOOKS if hook.survey().attaches]:
            owner = hook.owner_in(importlib.import_module(hook.module))
            instance = owner
            if hook.owner:
                instance = next((x for x in live if isinstance(x, owner)), None)
                instance = instance or _blank(owner)
            results[hook_faults.label(hook)] = [
                kind.__name__
                for kind in KINDS
                if _caught(hook, owner, instance, error := kind()) is error
            ]
    return results
