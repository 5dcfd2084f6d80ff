"""Reading fields that the next vLLM release may remove, retype or turn into a raising property.

A field that cannot be read is reported and becomes None. Its neighbours are unaffected.
"""

import enum
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from vllm_tracing import guard

_ABSENT = object()


class _Unreadable:
    """Stands for a field where None would say something, such as "it has no parent"."""

    __slots__ = ()


UNREADABLE: Any = _Unreadable()


def read(
    source: Any,
    owner: str,
    path: str,
    kind: Any = object,
    otherwise: Any = None,
    *,
    required: bool = True,
) -> Any:
    """The value at a dotted `path` if it is a `kind`, or `otherwise`. None on the way is no fault.

    `required=False` is for fields that only some releases have.
    """
    if source is UNREADABLE:
        return otherwise
    value, name = source, path
    try:
        for name in path.split("."):
            if value is None:
                return None
            value = getattr(value, name, _ABSENT)
            if value is _ABSENT:
                if required:
                    _report(owner, path, name, "this vLLM has no such field")
                return otherwise
        if value is None or type(value) is kind:
            return value
        if kind is int and isinstance(value, numbers.Integral):
            return int(value)
        if kind is float and isinstance(value, numbers.Real):
            return float(value)
        if isinstance(value, kind):
            return value
        guard.failed(f"{owner}.{path}", f"this vLLM holds a {type(value).__name__} there")
    except Exception as error:
        _report(owner, path, name, error)
    return otherwise


def _report(owner: str, path: str, name: str, cause: Exception | str) -> None:
    """Names the link that broke, so that the paths through it share one warning."""
    names = path.split(".")
    guard.failed(".".join([owner, *names[: names.index(name) + 1]]), cause)


def optional(source: Any, owner: str, name: str, kind: Any = object) -> Any:
    """`read` for one field that only some releases have, cheap enough for every request."""
    try:
        value = getattr(source, name, None)
        if value is None or kind is object or type(value) is kind:
            return value
    except Exception:
        pass
    return read(source, owner, name, kind, required=False)


class Fields:
    """Several fields of one object, read for every request or step.

    `of(source)` gives their values in order. Its code is generated in its first call: one
    flat function costs a third of a loop, and falls back to `read` on anything unusual.
    """

    def __init__(
        self,
        owner: str,
        kinds: dict[str, Any],
        none_is_an_answer: tuple[str, ...] = (),
        only_some_have: tuple[str, ...] = (),
    ) -> None:
        """The fields in `none_is_an_answer` become UNREADABLE, not None."""
        self._owner, self._kinds = owner, kinds
        self._none_is_an_answer, self._only_some_have = none_is_an_answer, only_some_have
        self._absent: set[str] | None = None

        def of(source: Any, carefully: Any = self._carefully) -> Any:
            return carefully(source)

        self.of: Callable[[Any], tuple[Any, ...]] = of

    def _generate(self, absent: set[str]) -> None:
        """Only absent fields are read with `getattr`, which costs ten plain reads."""
        kinds, self._absent = self._kinds, absent
        reads = [
            f"{name} = "
            + (f"getattr(source, {name!r}, None)" if name in absent else f"source.{name}")
            for name in kinds
        ]
        checks = [_USUAL[kind].format(name) for name, kind in kinds.items() if kind is not object]
        code = _READER.format(
            names=", ".join(kinds) + ",",
            reads="; ".join(reads),
            checks=" and ".join(checks) or True,
        )
        scope: dict[str, Any] = {}
        exec(compile(code, f"<fields of {self._owner}>", "exec"), scope)
        self.of.__code__ = scope["of"].__code__

    def _carefully(self, source: Any) -> tuple[Any, ...]:
        absent = set(self._absent or ())
        for name in self._only_some_have:
            if read(source, self._owner, name, object, _ABSENT, required=False) is _ABSENT:
                absent.add(name)
        if absent != self._absent:
            self._generate(absent)
        return tuple(
            read(
                source,
                self._owner,
                name,
                kind,
                UNREADABLE if name in self._none_is_an_answer else None,
                required=name not in self._only_some_have,
            )
            for name, kind in self._kinds.items()
        )


_READER = """
def of(source, carefully):
    try:
        {reads}
        if {checks}:
            return {names}
    except Exception:
        pass
    return carefully(source)
"""
_USUAL: dict[Any, str] = {
    **{
        kind: f"({{0}} is None or type({{0}}) is {kind.__name__})"
        for kind in (bool, int, str, list)
    },
    # A whole number is usual for a float, as in temperature=0.
    float: "({0} is None or type({0}) is float or type({0}) is int and ({0} := {0} + 0.0) >= 0)",
    Mapping: "({0} is None or type({0}) is dict)",
    enum.Enum: "type(type({0})) is enum.EnumMeta",
}
