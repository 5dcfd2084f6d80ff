"""Attaches and removes wrapt's wrappers. Each hook succeeds or fails alone."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Sequence
from types import MethodType
from typing import Any, NamedTuple

import wrapt

from vllm_tracing import guard
from vllm_tracing.probe.hooks.wrappers import Deciding, Observing, Site, Wrapper

_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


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
        in_order = [name for name, each in parameters.items() if each.kind in _BY_POSITION]
        places = [
            (in_order.index(name) if name in in_order else sys.maxsize, name)
            for name in (*self.parameters, *self.only_some_take)
        ]
        return Site(self.name, bool(self.owner), inspect.iscoroutinefunction(function), places)

    def survey(self) -> HookReport:
        try:
            self.site_in(self.owner_in(importlib.import_module(self.module)))
        except Exception as error:
            return HookReport(self.name, False, self.needed, f"{error}; it gives {self.gives}")
        return HookReport(self.name, True, self.needed, self.gives)


def hook(target: str, action: Observing | Deciding, gives: str, **options: bool) -> Hook:
    """`target` is `module:Class.method(parameters)`, with only the parameters that we want.

    One that only some releases take is written `name=None`, and comes last.
    """
    module, _, call = target.partition(":")
    name, _, listed = call.removesuffix(")").partition("(")
    owner, _, method = name.rpartition(".")
    wanted = listed.split(", ") if listed else []
    parameters = tuple(each for each in wanted if "=" not in each)
    further = tuple(each.removesuffix("=None") for each in wanted if "=" in each)
    return Hook(module, owner, method, parameters, action, gives, **options, only_some_take=further)


optional_hook = functools.partial(hook, needed=False)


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


class HookedFunction(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    """Binds as a function does, which costs half as much as wrapt's new proxy for each call.

    So it is also the same object whenever it is fetched from its class. Ray pickles the methods of
    an actor's class, and one that is not found again under its name loses its wrapper.
    """

    def __init__(self, method: Any, wrapper: Wrapper, enabled: Any, owner: type) -> None:
        # Fetched as from its class, another tool's wrapper takes the instance as an argument too.
        # A module's function must not be fetched so, or that wrapper would take it for a method.
        function = method.__get__(None, owner) if isinstance(owner, type) else method
        # Given no instance of its own, wrapt would look for one in each call, and catch the error.
        base: Any = super(wrapt.FunctionWrapper, self)
        base.__init__(function, owner, wrapper, enabled, "function")

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """By name, as a function is pickled. wrapt's own proxy refuses to be."""
        return self.__qualname__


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
        # CPython tunes code to what it calls, and code that all hooks shared could suit none.
        wrapper.__code__ = wrapper.__code__.replace()
        proxy = functools.partial(HookedFunction, owner=owner)
        ours = wrapt.wrap_object(owner, hook.method, proxy, (wrapper, self._switch))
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
