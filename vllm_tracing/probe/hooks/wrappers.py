"""The shape of every wrapper: guarded work, one unguarded call to vLLM, guarded work.

A method is wrapped as its class holds it, so its instance is the first of `args`.
"""

from collections.abc import Callable
from operator import itemgetter
from types import MethodType
from typing import Any, NamedTuple

from vllm_tracing import guard

# What wrapt calls in a function's place, with (wrapped, instance, args, kwargs).
Wrapper = Callable[[Any, Any, Any, Any], Any]


class Site(NamedTuple):
    name: str
    is_method: bool
    is_coroutine: bool
    places: list[tuple[int, str]]  # Each wanted argument's position in this release, and name.

    def picker(self) -> Callable[[Any, Any], Any]:
        """It takes the hook's arguments from `args` and `kwargs`. One that is not given is None."""
        places, last = self.places, max([at for at, _ in self.places], default=0)
        by_position = itemgetter(*[at for at, _ in places]) if len(places) > 1 else None

        def pick(args: Any, kwargs: Any) -> Any:
            if by_position and len(args) > last:
                return by_position(args)
            picked = []
            for at, name in places:
                picked.append(args[at] if at < len(args) else kwargs.get(name))
            return picked

        return pick


class Observing(NamedTuple):
    """Calls `before(instance, *arguments)`, then `after(instance, noted, result)` or
    `on_error(instance, noted, error_type)`. Around a coroutine, these go with its start and end.

    `noted` is what `before` returned, or with no `before` the hook's arguments. The exception
    itself is never handed out, so that nobody keeps it. A function's instance is None.
    With `state`, they get the instance's state of that class in the instance's place.
    """

    before: Callable[..., Any] | None = None
    after: Callable[..., None] | None = None
    on_error: Callable[..., None] | None = None
    state: Callable[[Any], Any] | None = None

    def wrapper(self, site: Site) -> Wrapper:
        (before, after, on_error, state), (name, is_method, is_coroutine, places) = self, site
        # The hooks of every step and request want no argument or one, and are spared `pick`.
        at, parameter = places[0] if len(places) == 1 else (0, "")
        pick = site.picker()

        def interrupted(instance: Any, noted: Any, error: BaseException) -> None:
            if on_error:
                with guard.guarded(name):
                    on_error(instance, noted, type(error))

        def around_function(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
            instance: Any = args[0] if is_method and args else None
            try:
                if state:
                    try:
                        instance = instance._vllm_tracing
                    except AttributeError:
                        instance = state(instance)
                if parameter:
                    argument = args[at] if at < len(args) else kwargs.get(parameter)
                    noted = before(instance, argument) if before else (argument,)
                elif not places:
                    noted = before(instance) if before else ()
                else:
                    picked = pick(args, kwargs)
                    noted = before(instance, *picked) if before else picked
            except Exception as error:
                noted = None
                guard.failed(name, error)
            try:
                result = wrapped(*args, **kwargs) if kwargs else wrapped(*args)
            except BaseException as error:
                interrupted(instance, noted, error)
                raise
            if after:
                try:
                    after(instance, noted, result)
                except Exception as error:
                    guard.failed(name, error)
            return result

        async def around_coroutine(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
            instance = args[0] if is_method and args else None
            try:
                if places:
                    picked = pick(args, kwargs)
                    noted = before(instance, *picked) if before else picked
                else:
                    noted = before(instance) if before else ()
            except Exception as error:
                noted = None
                guard.failed(name, error)
            try:
                result = await (wrapped(*args, **kwargs) if kwargs else wrapped(*args))
            except BaseException as error:
                interrupted(instance, noted, error)
                raise
            if after:
                try:
                    after(instance, noted, result)
                except Exception as error:
                    guard.failed(name, error)
            return result

        return around_coroutine if is_coroutine and (after or on_error) else around_function


class Deciding(NamedTuple):
    """For the few hooks that stand between caller and method.

    `choose(instance, *arguments)` runs guarded. It returns None, or a function that is called as
    `(wrapped, args, kwargs)` in place of the plain call and guards its own work. That one gets
    a bound method. The wrapper is never a coroutine, so a wrong call fails at once.
    """

    choose: Callable[..., Any]

    def wrapper(self, site: Site) -> Wrapper:
        (choose,), is_method, pick = self, site.is_method, site.picker()

        def decide(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
            instance = args[0] if is_method and args else None
            try:
                chosen = choose(instance, *pick(args, kwargs))
            except Exception as error:
                chosen = None
                guard.failed(site.name, error)
            if chosen is None:
                return wrapped(*args, **kwargs)
            if instance is None:
                return chosen(wrapped, args, kwargs)
            return chosen(MethodType(wrapped, instance), args[1:], kwargs)

        return decide
