"""Shows our hooks and extractors a vLLM that has changed, while vLLM itself stays as it is.

They are imported with every attribute read sent through `Lens.attribute`. It records the reads
of vLLM's objects, which is the list of fields to test, and can spoil one field.
"""

import ast
import builtins
import enum
import functools
import importlib.machinery
import sys
from collections.abc import Mapping

_WATCHED = ("vllm_tracing.probe.hooks.", "vllm_tracing.probe.extractors.")
_FOREIGN = ("vllm.", "torch", "fastapi.", "starlette.", "argparse")
_NO_DEFAULT = object()
FIELD_FAULTS = ("removed", "retyped", "raises")


class Opaque:
    """A class that is new to us."""


def retyped(value):
    """As a release might do it: the same meaning, in a type that we do not expect."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, int | float):
        return str(value)
    if isinstance(value, str):
        return value.encode()
    return list(value.items()) if isinstance(value, Mapping) else Opaque()


def _is_foreign(value):
    return type(value).__module__.startswith(_FOREIGN) and not isinstance(value, enum.Enum)


class Lens:
    def __init__(self):
        self.spoiled = {}  # "Class.field" to one of FIELD_FAULTS.
        self.asked, self.found, self.bitten = set(), set(), set()

    def reset(self, spoiled):
        self.spoiled, self.asked, self.found, self.bitten = spoiled, set(), set(), set()

    def _show(self, field, value):
        self.found.add(field)
        fault = self.spoiled.get(field)
        if fault is None or (fault == "retyped" and value is None):
            return value
        self.bitten.add(field)
        if fault == "retyped":
            return retyped(value)
        raise (AttributeError if fault == "removed" else RuntimeError)(field)

    def attribute(self, source, name, default=_NO_DEFAULT):
        try:
            if name.startswith(("_vllm_tracing", "__")) or not _is_foreign(source):
                return getattr(source, name)
            field = f"{type(source).__name__}.{name}"
            self.asked.add(field)
            return self._show(field, getattr(source, name))
        except AttributeError:
            if default is _NO_DEFAULT:
                raise
            return default

    def has(self, source, name):
        return self.attribute(source, name, self) is not self

    @staticmethod
    @functools.cache
    def compile(source, path, mode):
        """For modules, and for the readers and wrappers that they generate."""
        return compile(ast.fix_missing_locations(_Rewrite().visit(ast.parse(source))), path, mode)

    def item(self, source, key):
        """The handlers leave objects in the ASGI scope."""
        value = self.attribute(source, "get")(key)
        if not _is_foreign(value) or self.spoiled.get(f"scope.{key}") == "raises":
            return value  # A dict cannot raise.
        try:
            return self._show(f"scope.{key}", value)
        except AttributeError:
            return None


lens = Lens()


def _call(method, *arguments):
    function = ast.Attribute(ast.Name("__lens__", ast.Load()), method, ast.Load())
    return ast.Call(function, list(arguments), [])


class _Rewrite(ast.NodeTransformer):
    FUNCTIONS = {"getattr": "attribute", "hasattr": "has", "compile": "compile"}

    def visit_Attribute(self, node):
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load):
            return node
        return ast.copy_location(_call("attribute", node.value, ast.Constant(node.attr)), node)

    def visit_Call(self, node):
        if getattr(node.func, "attr", None) == "get" and len(node.args) == 1:
            if isinstance(node.args[0], ast.Constant):
                source = self.visit(node.func.value)
                return ast.copy_location(_call("item", source, node.args[0]), node)
        self.generic_visit(node)
        if method := self.FUNCTIONS.get(getattr(node.func, "id", None)):
            return ast.copy_location(_call(method, *node.args), node)
        return node


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        """Never through the bytecode cache, which other processes read."""
        exec(lens.compile(self.get_source(self.name), self.path, "exec"), vars(module))


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if not name.startswith(_WATCHED):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        spec.loader = _Loader(name, spec.origin)
        return spec


def install():
    assert not [name for name in sys.modules if name.startswith(_WATCHED)], "imported too early"
    builtins.__lens__ = lens
    sys.meta_path.insert(0, _Finder)
