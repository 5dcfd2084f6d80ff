"""The shape of every wrapper: guarded work, one unguarded call to vLLM, guarded work."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from vllm_tracing import guard

Wrapper = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]


class Binder:
    """Picks the values of the `wanted` parameters from one call's arguments."""

    def __init__(self, parameters: Sequence[str], wanted: Sequence[str]) -> None:
        """A wanted parameter that this release lacks is always None."""
        self._places = [
            (parameters.index(name) if name in parameters else sys.maxsize, name) for name in wanted
        ]
        in_order = list(parameters[: len(wanted)]) == list(wanted)
        # With this many positional arguments, they are simply the first ones.
        self.leading = len(wanted) if in_order else sys.maxsize

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        return [args[at] if at < len(args) else kwargs.get(name) for at, name in self._places]


Factory = Callable[[str, Binder], Wrapper]


def observing(
    before: Callable[..., Any] | None = None,
    after: Callable[..., None] | None = None,
    on_error: Callable[..., None] | None = None,
) -> Factory:
    """Calls `before(instance, *arguments)`, then `after(instance, noted, result)` or
    `on_error(instance, noted, error_type)`.

    `noted` is what `before` returned, or with no `before` the arguments. The exception itself is
    never handed out, so that nobody keeps it.
    """

    def make(site: str, bind: Binder) -> Wrapper:
        leading = bind.leading

        def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
            try:
                noted = args[:leading] if len(args) >= leading else bind(args, kwargs)
                if before is not None:
                    noted = before(instance, *noted)
            except Exception as error:
                noted = None
                guard.failed(site, error)
            try:
                result = wrapped(*args, **kwargs)
            except BaseException as error:
                if on_error is not None:
                    with guard.guarded(site):
                        on_error(instance, noted, type(error))
                raise
            if after is not None:
                try:
                    after(instance, noted, result)
                except Exception as error:
                    guard.failed(site, error)
            return result

        return wrapper

    return make


def deciding(choose: Callable[..., Any]) -> Factory:
    """For the few hooks that stand between caller and method.

    `choose(instance, *arguments)` runs guarded. It returns None, or a function that is called as
    `(wrapped, args, kwargs)` in place of the plain call and guards its own work.
    """

    def make(site: str, bind: Binder) -> Wrapper:
        def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
            call = None
            with guard.guarded(site):
                call = choose(instance, *bind(args, kwargs))
            return wrapped(*args, **kwargs) if call is None else call(wrapped, args, kwargs)

        return wrapper

    return make
