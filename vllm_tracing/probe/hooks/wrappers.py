"""The shape of every wrapper: guarded work, one unguarded call to vLLM, guarded work.

A wrapper is generated from a template, as a dataclass's methods are. One that declares the very
parameters of its original costs a third of one that takes `*args, **kwargs`.
"""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from vllm_tracing import guard

_OBSERVING = """
{async_}def wrapper({declared}):
    if not switch:
        return {await_}original({passed})
    try:
        noted = {before}({picked},)
    except Exception as error:
        noted = None
        guard.failed(site, error)
    try:
        returned = {await_}original({passed})
    except BaseException as error:
        if on_error is not None:
            with guard.guarded(site):
                on_error({instance}, noted, error.__class__)
        raise
    if after is not None:
        try:
            after({instance}, noted, returned)
        except Exception as error:
            guard.failed(site, error)
    return returned
"""
_DECIDING = """
def wrapper(*args, **kwargs):
    chosen = None
    if switch:
        try:
            chosen = choose({picked})
        except Exception as error:
            guard.failed(site, error)
    return original(*args, **kwargs) if chosen is None else chosen(original, args, kwargs)
"""
# A parameter with one of these names would hide what the template means by it.
_TAKEN = {"before", *re.findall(r"(?<![{.])\b\w+", _OBSERVING)}


class Site(NamedTuple):
    name: str
    original: Callable[..., Any]
    is_method: bool
    parameters: Sequence[str]  # All of the original's, the instance included.
    wanted: Sequence[str]  # One that this release lacks is always None.
    switch: list[bool]  # Empty while tracing is removed, as a wrapper cannot always be taken off.


class Observing(NamedTuple):
    """Calls `before(instance, *arguments)`, then `after(instance, noted, result)` or
    `on_error(instance, noted, error_type)`. Around a coroutine, these go with its start and end.

    `noted` is what `before` returned, or with no `before` the instance and the arguments. The
    exception itself is never handed out, so that nobody keeps it. A function's instance is None.
    """

    before: Callable[..., Any] | None = None
    after: Callable[..., None] | None = None
    on_error: Callable[..., None] | None = None

    def wrap(self, site: Site) -> Callable[..., Any]:
        exact = _exact_call(site)
        awaits = inspect.iscoroutinefunction(site.original)
        source = _OBSERVING.format(
            **exact or _general_call(site),
            before="before" * (self.before is not None),
            async_="async " * awaits,
            await_="await " * awaits,
        )
        wrapper = _define(source, site, self._asdict())
        if exact:
            wrapper.__defaults__ = site.original.__defaults__
            wrapper.__kwdefaults__ = site.original.__kwdefaults__
        return wrapper


class Deciding(NamedTuple):
    """For the few hooks that stand between caller and method.

    `choose(instance, *arguments)` runs guarded. It returns None, or a function that is called as
    `(wrapped, args, kwargs)` in place of the plain call and guards its own work. The instance is
    the first of `args`. The wrapper is never a coroutine, so a wrong call fails at once.
    """

    choose: Callable[..., Any]

    def wrap(self, site: Site) -> Callable[..., Any]:
        return _define(_DECIDING.format(**_general_call(site)), site, self._asdict())


def _exact_call(site: Site) -> dict[str, str] | None:
    """None for a decorated function, which may take other arguments than it shows."""
    original, names = site.original, site.parameters
    if hasattr(original, "__wrapped__") or hasattr(original, "__signature__"):
        return None
    code = original.__code__
    by_position, by_name = names[: code.co_argcount], names[code.co_argcount :]
    unusual = code.co_posonlyargcount or len(by_name) != code.co_kwonlyargcount
    if unusual or not _TAKEN.isdisjoint(names):
        return None
    instance = names[0] if site.is_method else "None"
    return {
        "declared": ", ".join([*by_position, *"*" * bool(by_name), *by_name]),
        "passed": ", ".join([*by_position, *(f"{name}={name}" for name in by_name)]),
        "instance": instance,
        "picked": ", ".join([instance, *(n if n in names else "None" for n in site.wanted)]),
    }


def _general_call(site: Site) -> dict[str, str]:
    def value(name: str) -> str:
        if name not in site.parameters:
            return "None"
        at = site.parameters.index(name)
        return f"args[{at}] if len(args) > {at} else kwargs.get({name!r})"

    instance = value(site.parameters[0]) if site.is_method else "None"
    return {
        "declared": "*args, **kwargs",
        "passed": "*args, **kwargs",
        "instance": instance,
        "picked": ", ".join([instance, *map(value, site.wanted)]),
    }


def _define(source: str, site: Site, callbacks: dict[str, Any]) -> Callable[..., Any]:
    scope: dict[str, Any] = {"__name__": __name__, "guard": guard, **callbacks}
    scope.update(site=site.name, original=site.original, switch=site.switch)
    exec(compile(source, f"{__file__} around {site.name}", "exec"), scope)
    wrapper: Callable[..., Any] = scope.pop("wrapper")
    return wrapper
