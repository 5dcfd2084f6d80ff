"""Attaches and removes wrapt's wrappers. Each hook succeeds or fails alone."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import wrapt

from vllm_tracing import guard
from vllm_tracing.probe.hooks.wrappers import Deciding, Observing, Site, picker

# Their hooks run for every request and step, and wrapt's own class costs a third less than ours.
_NEVER_PICKLED = ("Scheduler", "OutputProcessor", "KVConnectorBase_V1", "LRUCacheWorkerLoRAManager")


class CannotAttach(Exception):
    pass


class NoSuchClass(CannotAttach):
    pass


class HookReport(NamedTuple):
    name: str
    attaches: bool
    needed: bool
    detail: str


class Hook(NamedTuple):
    """`gives` says what a trace lacks without it. Not `needed`: only some releases have it."""

    module: str
    owner: str  # A class, or "" for a function of the module.
    method: str
    parameters: tuple[str, ...]
    action: Observing | Deciding
    gives: str
    needed: bool = True
    overridable: bool = False  # A subclass may replace the method without calling ours.
    only_some_take: tuple[str, ...] = ()  # Further parameters, passed on after `parameters`.

    @property
    def name(self) -> str:
        return f"{self.owner}.{self.method}" if self.owner else self.method

    def owner_in(self, module: Any) -> Any:
        if not self.owner:
            return module
        owner = getattr(module, self.owner, None)
        if not isinstance(owner, type):
            raise NoSuchClass(f"{self.module} has no class {self.owner}")
        if not self.needed and owner.__module__ != self.module:
            raise CannotAttach(f"{self.module}.{self.owner} is only an alias")
        return owner

    def site_in(self, owner: Any) -> Site:
        function = inspect.getattr_static(owner, self.method, None)
        if not inspect.isfunction(function):
            raise CannotAttach("this vLLM has no such method")
        parameters = inspect.signature(function).parameters
        if missing := [name for name in self.parameters if name not in parameters]:
            raise CannotAttach(f"it takes no {missing[0]!r} in this vLLM")
        after_self = list(parameters.values())[1 if self.owner else 0 :]
        pick = picker(after_self, (*self.parameters, *self.only_some_take))
        return Site(self.name, inspect.iscoroutinefunction(function), pick)

    def survey(self) -> HookReport:
        try:
            self.site_in(self.owner_in(importlib.import_module(self.module)))
        except Exception as error:
            return HookReport(self.name, False, self.needed, f"{error}; it gives {self.gives}")
        return HookReport(self.name, True, self.needed, self.gives)


def _lacks_module(name: str) -> bool:
    """Looks on disk, since importing it here would slow every process and upset import order."""
    top, *parts = name.split(".")
    if top != "vllm" or name in sys.modules:
        return False
    spec = importlib.util.find_spec(top)
    paths = [
        os.path.join(root, *parts) for root in (spec and spec.submodule_search_locations) or ()
    ]
    return bool(paths) and not any(os.path.isdir(p) or os.path.exists(p + ".py") for p in paths)


class _Function(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    def __reduce_ex__(self, protocol: Any) -> Any:
        """By name, as a function is pickled. wrapt's own proxy refuses to be."""
        return self.__qualname__


class _Method(_Function):
    """Like a function, it is the same object whenever it is fetched from its class.

    Ray pickles the methods of an actor's class. One that is not found again under its name is
    copied without its wrapper, and the actor would run it unobserved.
    """

    # The default. Left unsaid, it costs wrapt an AttributeError each time that it binds.
    __bound_function_wrapper__ = wrapt.BoundFunctionWrapper

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _bind(self, instance, owner)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """A call through the class, with the instance first."""
        if not args or args[0] is None:
            return self.__wrapped__(*args, **kwargs)
        return _bind(self, args[0], type(args[0]))(*args[1:], **kwargs)


_bind: Any = wrapt.FunctionWrapper.__get__


class Patcher:
    def __init__(self) -> None:
        self._hooks: Sequence[Hook] = ()
        self._switch: list[bool] = []  # Non-empty while on. wrapt tests it at each call.
        self._awaited: set[str] = set()
        # (class, method) to our wrapper and what the class itself held there before.
        self._attached: dict[tuple[type, str], tuple[Any, Any]] = {}

    def install(self, hooks: Sequence[Hook]) -> None:
        if self._switch:
            return
        self._hooks = hooks
        self._switch.append(True)
        for module in dict.fromkeys(hook.module for hook in self._hooks):
            with guard.guarded(module):
                if _lacks_module(module):
                    if any(hook.needed for hook in self._hooks if hook.module == module):
                        guard.failed(module, "this vLLM has no such module")
                elif module not in self._awaited:
                    self._awaited.add(module)
                    imported = functools.partial(self._on_import, module)
                    wrapt.register_post_import_hook(imported, module)

    def remove(self) -> None:
        self._switch.clear()
        for (owner, method), (ours, original) in list(self._attached.items()):
            # If someone else has wrapped ours since, ours must stay. It is switched off.
            if vars(owner).get(method) is ours:
                del self._attached[owner, method]
                if original is None:
                    delattr(owner, method)
                else:
                    wrapt.apply_patch(owner, method, original)

    def _on_import(self, name: str, module: Any) -> None:
        self._awaited.discard(name)
        for hook in self._hooks:
            if hook.module == name and self._switch:
                with guard.guarded(hook.name):
                    try:
                        self._attach(hook, hook.owner_in(module))
                    except CannotAttach as reason:
                        if hook.needed:
                            # A class that is gone gets one warning for all of its hooks.
                            site = hook.owner if isinstance(reason, NoSuchClass) else hook.name
                            guard.failed(site, f"cannot attach, as {reason}")

    def _attach(self, hook: Hook, owner: type) -> None:
        if (owner, hook.method) in self._attached:
            return
        wrapper, own = hook.action.wrapper(hook.site_in(owner)), vars(owner).get(hook.method)
        proxy: Any = _Method if hook.owner else _Function
        if hook.owner in _NEVER_PICKLED:
            proxy = wrapt.FunctionWrapper
        ours = wrapt.wrap_object(owner, hook.method, proxy, (wrapper,), {"enabled": self._switch})
        self._attached[owner, hook.method] = ours, own
        guard.log.debug(f"attached to {owner.__name__}.{hook.method} in process {os.getpid()}")

    def follow_overrides(self, subclass: type) -> None:
        """Wrap the methods that `subclass` replaces: it may never call the ones we wrapped."""
        bases = {base.__name__ for base in subclass.__mro__}
        for hook in self._hooks:
            if hook.overridable and hook.owner in bases:
                owner = next((c for c in subclass.__mro__ if hook.method in vars(c)), None)
                # One that only passes *args on is covered by the wrapper on its base.
                with contextlib.suppress(CannotAttach):
                    if owner is not None:
                        self._attach(hook, owner)


patcher = Patcher()
