"""The shape of every wrapper: guarded work, one unguarded call to vLLM, guarded work."""

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from vllm_tracing import guard

# What wrapt calls in a function's place, with (wrapped, instance, args, kwargs).
Wrapper = Callable[[Any, Any, Any, Any], Any]
_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Site(NamedTuple):
    name: str
    is_coroutine: bool
    pick: Callable[[Any, Any], Sequence[Any]]  # From (args, kwargs) to the hook's arguments.


def picker(parameters: Sequence[inspect.Parameter], wanted: Sequence[str]) -> Any:
    """Finds arguments by name, whatever their position in this release. One not given is None."""
    positions = {each.name: at for at, each in enumerate(parameters) if each.kind in _BY_POSITION}
    places = [(positions.get(name, sys.maxsize), name) for name in wanted]
    # The hooks of every step and request want no argument or one, and are spared the loop.
    if not places:
        return lambda args, kwargs: ()
    if len(places) == 1:
        [(at, name)] = places
        return lambda args, kwargs: (args[at] if at < len(args) else kwargs.get(name),)
    return lambda args, kwargs: [
        args[at] if at < len(args) else kwargs.get(name) for at, name in places
    ]


class Observing(NamedTuple):
    """Calls `before(instance, *arguments)`, then `after(instance, noted, result)` or
    `on_error(instance, noted, error_type)`. Around a coroutine, these go with its start and end.

    `noted` is what `before` returned, or with no `before` the hook's arguments. The exception
    itself is never handed out, so that nobody keeps it. A function's instance is None.
    """

    before: Callable[..., Any] | None = None
    after: Callable[..., None] | None = None
    on_error: Callable[..., None] | None = None

    def wrapper(self, site: Site) -> Wrapper:
        (before, after, on_error), (name, is_coroutine, pick) = self, site

        def around_function(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
            try:
                noted = before(instance, *pick(args, kwargs)) if before else pick(args, kwargs)
            except Exception as error:
                noted = None
                guard.failed(name, error)
            try:
                result = wrapped(*args, **kwargs)
            except BaseException as error:
                if on_error:
                    with guard.guarded(name):
                        on_error(instance, noted, type(error))
                raise
            if after:
                try:
                    after(instance, noted, result)
                except Exception as error:
                    guard.failed(name, error)
            return result

        async def around_coroutine(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
            try:
                noted = before(instance, *pick(args, kwargs)) if before else pick(args, kwargs)
            except Exception as error:
                noted = None
                guard.failed(name, error)
            try:
                result = await wrapped(*args, **kwargs)
            except BaseException as error:
                if on_error:
                    with guard.guarded(name):
                        on_error(instance, noted, type(error))
                raise
            if after:
                try:
                    after(instance, noted, result)
                except Exception as error:
                    guard.failed(name, error)
            return result

        return around_coroutine if is_coroutine else around_function


class Deciding(NamedTuple):
    """For the few hooks that stand between caller and method.

    `choose(instance, *arguments)` runs guarded. It returns None, or a function that is called as
    `(wrapped, args, kwargs)` in place of the plain call and guards its own work. The wrapper is
    never a coroutine, so a wrong call fails at once.
    """

    choose: Callable[..., Any]

    def wrapper(self, site: Site) -> Wrapper:
        choose, (name, _, pick) = self.choose, site

        def decide(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
            try:
                chosen = choose(instance, *pick(args, kwargs))
            except Exception as error:
                chosen = None
                guard.failed(name, error)
            return wrapped(*args, **kwargs) if chosen is None else chosen(wrapped, args, kwargs)

        return decide
