"""The shape of every wrapper: guarded work, one unguarded call to vLLM, guarded work.

A wrapper is a plain function that takes the instance first, as a method does.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from vllm_tracing import guard


class Binder:
    """Picks the instance and the values of the `wanted` parameters from one call's arguments."""

    def __init__(self, parameters: Sequence[str], wanted: Sequence[str]) -> None:
        """A wanted parameter that this release lacks is always None."""
        self._places = [(0, "self")] + [
            (parameters.index(name) + 1 if name in parameters else sys.maxsize, name)
            for name in wanted
        ]
        in_order = list(parameters[: len(wanted)]) == list(wanted)
        # With this many positional arguments, they are simply the first ones.
        self.leading = len(wanted) + 1 if in_order else sys.maxsize

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        return [args[at] if at < len(args) else kwargs.get(name) for at, name in self._places]


class Site(NamedTuple):
    name: str
    bind: Binder
    original: Callable[..., Any]  # It takes the instance first.
    switch: list[bool]  # Empty while tracing is removed, as a wrapper cannot always be taken off.


Factory = Callable[[Site], Callable[..., Any]]


def observing(
    before: Callable[..., Any] | None = None,
    after: Callable[..., None] | None = None,
    on_error: Callable[..., None] | None = None,
) -> Factory:
    """Calls `before(instance, *arguments)`, then `after(instance, noted, result)` or
    `on_error(instance, noted, error_type)`.

    `noted` is what `before` returned, or with no `before` the instance and the arguments. The
    exception itself is never handed out, so that nobody keeps it.
    """

    def make(site: Site) -> Callable[..., Any]:
        name, bind, original, switch = site
        leading = bind.leading

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not switch:
                return original(*args, **kwargs)
            try:
                noted = args[:leading] if len(args) >= leading else bind(args, kwargs)
                if before is not None:
                    noted = before(*noted)
            except Exception as error:
                noted = None
                guard.failed(name, error)
            try:
                result = original(*args, **kwargs) if kwargs else original(*args)
            except BaseException as error:
                if on_error is not None:
                    with guard.guarded(name):
                        on_error(args[0], noted, type(error))
                raise
            if after is not None:
                try:
                    after(args[0], noted, result)
                except Exception as error:
                    guard.failed(name, error)
            return result

        return wrapper

    return make


def deciding(choose: Callable[..., Any]) -> Factory:
    """For the few hooks that stand between caller and method.

    `choose(instance, *arguments)` runs guarded. It returns None, or a function that is called as
    `(wrapped, args, kwargs)` in place of the plain call and guards its own work. The instance is
    the first of `args`.
    """

    def make(site: Site) -> Callable[..., Any]:
        name, bind, original, switch = site
        leading = bind.leading

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            call = None
            if switch:
                try:
                    call = choose(*(args[:leading] if len(args) >= leading else bind(args, kwargs)))
                except Exception as error:
                    guard.failed(name, error)
            return original(*args, **kwargs) if call is None else call(original, args, kwargs)

        return wrapper

    return make
