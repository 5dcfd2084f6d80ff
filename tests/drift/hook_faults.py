"""The ways in which a hooked method can change, as our patcher and our wrappers see it."""

import contextlib
import inspect
import types
from unittest import mock

from tests.drift.lens import Opaque

# What our patcher finds in the method's place.
_IN_ITS_PLACE = {
    "removed": None,
    "retyped": property(),
    "new parameters": lambda self, renamed: None,
}
AT_ATTACH = (*_IN_ITS_PLACE, "class renamed", "module moved")


def faults_of(hook, table):
    faults = ["removed", "retyped", "raises"]
    if hook.parameters:
        faults += ["new parameters", "arguments retyped"]
    # These take all the hooks of a class with them, so its first hook stands for them.
    if hook is next(other for other in table if other.module == hook.module):
        faults += ["class renamed"] if hook.owner else []
        faults += ["module moved"] if hook.module.startswith("vllm.") else []
    return faults


def label(hook):
    return f"{hook.module}:{hook.name}"


def _raise(arguments):
    raise RuntimeError


def _retyped(arguments):
    return [arguments[0], *(Opaque() for _ in arguments[1:])]


def _with_arguments(hook, change):
    """`change` comes between the wrapper and the first callback of its action."""
    name, first = hook.action._fields[0], hook.action[0] or (lambda _, *arguments: arguments)
    action = hook.action._replace(**{name: lambda *arguments: first(*change(arguments))})
    return hook._replace(action=action)


def _recording(hook, called):
    return _with_arguments(hook, lambda arguments: called.add(label(hook)) or arguments)


def _changed(hook, target, fault):
    if fault == "class renamed" and (hook.module, hook.owner) == (target.module, target.owner):
        return hook._replace(owner=hook.owner + "Renamed")
    if fault == "module moved" and hook.module == target.module:
        return hook._replace(module=hook.module + "_moved")
    if fault == "raises" and hook is target:
        return _with_arguments(hook, _raise)
    if fault == "arguments retyped" and hook is target:
        return _with_arguments(hook, _retyped)
    return hook


@contextlib.contextmanager
def installed(target=None, fault=None):
    """Installs the table with one hook at fault. Yields the labels of the hooks that get called."""
    from vllm_tracing.probe import hooks
    from vllm_tracing.probe.hooks import patching

    def look_up(owner, name, *default):
        if target and fault in _IN_ITS_PLACE and name == target.method:
            if owner.__name__ in (target.owner, target.module):
                return _IN_ITS_PLACE[fault]
        return inspect.getattr_static(owner, name, *default)

    called = set()
    table = [_recording(_changed(hook, target, fault), called) for hook in hooks.HOOKS]
    as_seen = types.SimpleNamespace(**{**vars(inspect), "getattr_static": look_up})
    with mock.patch.object(hooks, "HOOKS", table), mock.patch.object(patching, "inspect", as_seen):
        hooks.remove()
        hooks.install()
        yield called
    hooks.remove()
