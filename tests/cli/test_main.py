import sys

import pytest

import vllm_tracing
from tests.cli.support import TOOL, run
from vllm_tracing.cli.main import COMMANDS


@pytest.mark.parametrize("tool", [[TOOL], [sys.executable, "-m", "vllm_tracing"]])
def test_version_and_exit_code(tool):
    assert run(*tool, "--version").stdout == f"vllm-tracing {vllm_tracing.__version__}\n"
    assert run(*tool, "explain", "/no/such/file").returncode == 1


def test_help_lists_every_command_and_imports_none():
    done = run(TOOL, "--help", PYTHONVERBOSE="1")
    assert "examples:" in done.stdout and "import 'vllm_tracing.cli.main'" in done.stderr
    for name in COMMANDS:
        assert f"    {name} " in done.stdout
        assert f"import 'vllm_tracing.cli.{name}'" not in done.stderr


def test_the_demo_starts_without_the_readers():
    assert "import 'numpy'" not in run(TOOL, "demo", "--help", PYTHONVERBOSE="1").stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help_of_its_own(name):
    done = run(TOOL, name, "--help")
    assert done.returncode == 0 and done.stdout.startswith(f"usage: vllm-tracing {name} ")
    assert "--" in done.stdout.replace("--help", "")


@pytest.mark.parametrize(
    "words, hint",
    [
        ([], "examples:"),
        (["expalin"], "explain"),
        (["vllm", "serve", "model"], "use vllm-tracing-run"),
        (["--info"], "use vllm-tracing-run"),
        (["demo", "--start-timeout", "soon"], "--start-timeout"),
    ],
)
def test_misuse_gets_a_hint(words, hint):
    done = run(TOOL, *words)
    assert done.returncode == 2 and hint in done.stderr and not done.stdout
