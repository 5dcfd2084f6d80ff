"""Structs to a span's flat attributes, and back.

A field of an `Attributed` struct is one attribute. Its name is given by `attribute`, its unit by
its type, and its meaning by the docstring under it, from which the reference is generated. A field
that is itself `Attributed` only groups attributes. A field with no default is no attribute: it is
a part of the span or event itself, such as its id.
"""

import contextlib
import functools
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar, get_args

import msgspec
from msgspec import Meta, Struct

# The upper bounds also keep out NaN and infinity.
Seconds = Annotated[float, Meta(ge=0, le=2**63 - 1, extra={"unit": "s"})]
Tokens = Annotated[int, Meta(ge=0, le=2**63 - 1, extra={"unit": "tokens"})]
Bytes = Annotated[int, Meta(ge=0, le=2**63 - 1, extra={"unit": "bytes"})]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Signed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Amount = Annotated[float, Meta(ge=0, le=2**63 - 1)]


def attribute(name: str, default: Any = None) -> Any:
    """An attribute that has its default is left out of the span."""
    return msgspec.field(name=name, default=default)


def family(pattern: str) -> Any:
    """A dictionary with an attribute for each entry, such as `vllm.time.<part>`."""
    return msgspec.field(name=pattern, default_factory=dict)


class Attributed(Struct, omit_defaults=True, gc=False):
    # Attributes that repeat another one under a second name.
    aliases: ClassVar[Mapping[str, str]] = {}
    # Of a reader's subclass, whose own fields are no attributes: the struct that it extends.
    written_as: ClassVar[Any] = None


class Spanned(Attributed):
    """A span. Ids are lower-case hex, a root's `parent_id` is '', and times are Unix time."""

    span_name: ClassVar[str]

    trace_id: str
    span_id: str
    parent_id: str
    start_ns: int
    end_ns: int

    @property
    def seconds(self) -> float:
        return (self.end_ns - self.start_ns) / 1e9


A = TypeVar("A", bound=Attributed)


class Layout(Struct):
    """A struct's fields by their role. Names are as msgspec encodes them."""

    own: list[str]  # No attributes.
    plain: list[str]
    families: dict[str, str]  # Each pattern's prefix.
    groups: dict[str, type[Attributed]]
    by_field: dict[str, str]  # The plain ones.


@functools.cache
def layout_of(kind: type[Attributed]) -> Layout:
    layout = Layout([], [], {}, {}, {})
    for field in msgspec.structs.fields(kind.written_as or kind):
        name, types = field.encode_name, (field.type, *get_args(field.type))
        group = next((t for t in types if isinstance(t, type(kind))), None)
        if field.required:
            layout.own.append(name)
        elif group is not None:
            layout.groups[name] = group
        elif name.endswith(">"):
            layout.families[name] = name.partition("<")[0]
        else:
            layout.plain.append(name)
            layout.by_field[field.name] = name
    return layout


def name_of(kind: type[Attributed], field: str) -> str:
    """The attribute that a field is written as."""
    return kind.__struct_encode_fields__[kind.__struct_fields__.index(field)]


def names_in(kind: type[Attributed]) -> list[str]:
    """All of its attributes, each family by its pattern."""
    layout = layout_of(kind)
    grouped = [name for group in layout.groups.values() for name in names_in(group)]
    return [*layout.plain, *layout.families, *kind.aliases, *grouped]


def as_written(item: Attributed) -> Attributed:
    """Without what a reader's subclass adds."""
    kind = item.written_as or type(item)
    return kind(*msgspec.structs.astuple(item)[: len(kind.__struct_fields__)])


def to_attributes(item: Attributed) -> dict[str, Any]:
    return _flatten(msgspec.to_builtins(item), type(item))


def _flatten(values: dict[str, Any], kind: type[Attributed]) -> dict[str, Any]:
    layout = layout_of(kind)
    for name in layout.own:
        del values[name]
    for alias, name in kind.aliases.items():
        if name in values:
            values[alias] = values[name]
    for name in layout.groups:
        if name in values:
            values |= _flatten(values.pop(name), layout.groups[name])
    # Last, as a client can choose some of these keys.
    for pattern, prefix in layout.families.items():
        if pattern in values:
            for key, value in values.pop(pattern).items():
                values.setdefault(prefix + key, value)
    return values


def from_attributes(kind: type[A], attributes: Mapping[str, Any], *parts: Any, **own: Any) -> A:
    """`parts` and `own` are the fields that are no attributes, in their order or by name.

    Back ends turn numbers, booleans and arrays into text, so these are converted back. Any other
    value of the wrong type counts as unknown.
    """
    own.update(zip(kind.__struct_fields__, parts, strict=False))
    try:
        return _convert(kind, attributes, own)
    except msgspec.ValidationError:
        valid = {}
        for name, value in attributes.items():
            with contextlib.suppress(ValueError, TypeError, RecursionError, msgspec.DecodeError):
                try:
                    _convert(kind, {name: value}, own)
                except msgspec.ValidationError:
                    _convert(kind, {name: (value := msgspec.json.decode(value))}, own)
                valid[name] = value
        return _convert(kind, valid, own)


def _convert(kind: type[A], attributes: Mapping[str, Any], own: dict[str, Any]) -> A:
    tree = dict(own)
    for parents, keys, names in _plan(kind, tuple(attributes)):
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node.update(zip(keys, map(attributes.__getitem__, names), strict=False))
    return msgspec.convert(tree, kind, strict=False)


@functools.lru_cache(maxsize=4096)
def _plan(kind: type[Attributed], names: tuple[str, ...]) -> list[tuple[tuple[str, ...], ...]]:
    """For each group or family, its keys and their attributes. Spans share a few sets of names."""
    nodes: dict[tuple[str, ...], dict[str, str]] = {}
    for name in names:
        if (place := _place_of(kind, name)) is not None:
            nodes.setdefault(place[0], {})[place[1]] = name
    return [(parents, tuple(node), tuple(node.values())) for parents, node in nodes.items()]


@functools.lru_cache(maxsize=4096)
def _place_of(kind: type[Attributed], name: str) -> tuple[tuple[str, ...], str] | None:
    """The groups and the family that hold an attribute, and its key in the innermost."""
    layout = layout_of(kind)
    if name in layout.plain:
        return (), name
    if name in kind.aliases:
        return None
    for field, group in layout.groups.items():
        if place := _place_of(group, name):
            return (field, *place[0]), place[1]
    for pattern, prefix in sorted(layout.families.items(), key=lambda pair: -len(pair[1])):
        if name.startswith(prefix):
            return (pattern,), name.removeprefix(prefix)
    return None
