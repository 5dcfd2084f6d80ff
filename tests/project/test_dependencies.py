"""Every package that the source imports is declared, and does not just come with another."""

import ast
import sys
from importlib import metadata

from packaging.requirements import Requirement

from scripts.tools import ROOT

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # It comes with pytest.

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIRED = [Requirement(line).name for line in PROJECT["dependencies"]]
# These are absent here, and are imported under their own names.
EXTRAS = PROJECT["optional-dependencies"]
WITH_EXTRAS = {Requirement(line).name for line in (*EXTRAS["vllm"], *EXTRAS["table"])}


def imports():
    """For each imported name, the modules of which one must exist: it may be a module itself."""
    for path in (ROOT / "vllm_tracing").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((alias.name,) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((node.module, f"{node.module}.{alias.name}") for alias in node.names)


def modules_of(distribution):
    """By its files, as `opentelemetry` and `google` are each shared by several distributions."""
    files = [file for file in metadata.files(distribution) if file.suffix in (".py", ".so")]
    dotted = [".".join([*file.parent.parts, file.name.partition(".")[0]]) for file in files]
    return {name.removesuffix(".__init__") for name in dotted}


def undeclared(required):
    provided = set().union(*map(modules_of, required))
    always = {*sys.stdlib_module_names, "vllm_tracing", *WITH_EXTRAS}
    return {
        modules[0]
        for modules in imports()
        if modules[0].partition(".")[0] not in always and provided.isdisjoint(modules)
    }


def test_every_imported_package_is_declared():
    assert undeclared(REQUIRED) == set()


def test_one_that_only_comes_with_another_would_be_noticed():
    missing = undeclared(set(REQUIRED) - {"msgspec", "opentelemetry-proto"})
    assert {name.partition(".")[0] for name in missing} == {"msgspec", "opentelemetry"}
