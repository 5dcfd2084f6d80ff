"""Any value that the schema allows, for property tests."""

import msgspec
from hypothesis import strategies as st
from msgspec import inspect

from vllm_tracing.schema import core, coverage, engine, steps
from vllm_tracing.schema.request import Request

STRUCTS = (
    *(Request, core.Core, core.Phase, core.Milestone, coverage.CoverageNote),
    *(engine.Startup, engine.Freeze, engine.Crash),
    *(steps.EngineSecond, steps.StepModelNote, steps.StepEvent),
)
_TEXT = st.text(st.characters(exclude_categories=("Cs", "Cc")), min_size=1, max_size=12)
_KEYS = st.from_regex(r"x[a-z_]{1,8}", fullmatch=True)


def any_of(kind, **fields):
    """`fields` are strategies that take the place of the general ones."""
    return _struct(inspect.type_info(kind), fields)


def _struct(info, given):
    return st.builds(info.cls, **{f.name: _value(f.type) for f in info.fields} | given)


def _value(info):
    match info:
        case inspect.Metadata():
            return _value(info.type)
        case inspect.UnionType():
            return st.one_of(*map(_value, info.types))
        case inspect.StructType():
            # A group with no attribute leaves nothing on the span.
            return _struct(info, {}).filter(msgspec.to_builtins)
        case inspect.DictType():
            keys = _KEYS if isinstance(info.key_type, inspect.StrType) else st.integers(0, 600)
            return st.dictionaries(keys, _value(info.value_type), max_size=3)
        case inspect.ListType():
            return st.lists(_value(info.item_type), min_size=1, max_size=3)
        case inspect.IntType():
            return st.integers(-(2**63) if info.ge is None else info.ge, 2**63 - 1)
        case inspect.FloatType():
            return st.floats(-1e9 if info.ge is None else info.ge, 1e9)
        case inspect.BoolType():
            return st.booleans()
        case inspect.NoneType():
            return st.none()
    return _TEXT
