import json
import signal
import subprocess
import sys

import pytest

import vllm_tracing
from tests.cli.support import LAUNCHER, bare_python, run, script

PRINT_ENVIRONMENT = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]


def test_the_command_takes_over_the_process():
    with subprocess.Popen([LAUNCHER, "sh", "-c", "echo $$; exit 7"], stdout=subprocess.PIPE) as job:
        assert int(job.stdout.read()) == job.pid
    assert job.returncode == 7
    assert run(LAUNCHER, "sh", "-c", "kill -TERM $$").returncode == -signal.SIGTERM


# Always behind a prefix: Python starts a name and a path in ways that differ in their signals.
@pytest.mark.parametrize("prefix", [["env"], ["nohup"]])
def test_signals_are_as_without_the_launcher(prefix):
    show = ["grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status"]
    direct = run(*prefix, *show).stdout
    assert "SigIgn" in direct and run(*prefix, LAUNCHER, *show).stdout == direct


@pytest.mark.parametrize("options", [[], ["--"], ["--debug", "--"]])
def test_the_commands_words_pass_through(options):
    done = run(LAUNCHER, *options, "printf", "%s|", "--info", "--", "a b", "", "--help")
    assert (done.stdout, done.stderr) == ("--info|--|a b||--help|", "")


def test_the_environment_is_kept_and_extended():
    done = run(LAUNCHER, "--debug", *PRINT_ENVIRONMENT, VLLM_PLUGINS="theirs", MINE="kept")
    environment = json.loads(done.stdout)
    assert environment["VLLM_PLUGINS"].split(",") == ["theirs", "vllm_tracing"]
    assert (environment["MINE"], environment["TRACE_VLLM_DEBUG"]) == ("kept", "true")
    assert "TRACE_VLLM_DEBUG" not in json.loads(run(LAUNCHER, *PRINT_ENVIRONMENT).stdout)


@pytest.mark.parametrize(
    "command, code, cause",
    [
        (["no-such-program"], 127, "'no-such-program': command not found"),
        (["status"], 127, "try: vllm-tracing status"),
        (["A=1", "true"], 127, "variables go in front"),
        (["vllm serve model"], 127, "separate words"),
        (["./orphan"], 127, "interpreter named on its first line"),
        (["./plain"], 126, "Permission denied"),
        (["./job.py"], 126, "vllm-tracing-run python ./job.py"),
        (["/"], 126, "Is a directory"),
        ([], 2, "no command given"),
        (["--"], 2, "no command given"),
        (["--port", "8000"], 2, "unknown option '--port'"),
    ],
)
def test_a_command_that_cannot_run_gets_the_shells_code_and_a_cause(tmp_path, command, code, cause):
    script(tmp_path / "orphan", "#!/no/such/python\n")
    (tmp_path / "plain").touch()
    (tmp_path / "job.py").touch()
    done = run(LAUNCHER, *command, cwd=tmp_path, PATH=tmp_path)
    assert done.returncode == code and cause in done.stderr and "Traceback" not in done.stderr


def test_the_command_runs_although_tracing_is_broken():
    broken = (
        "import sys; sys.modules['vllm_tracing.probe.activation'] = None\n"
        "from vllm_tracing.cli.launcher import main; main(['echo', 'served'])"
    )
    done = run(sys.executable, "-c", broken)
    assert (done.returncode, done.stdout) == (0, "served\n")
    (warning,) = done.stderr.splitlines()
    assert "could not prepare tracing" in warning and "vllm_tracing.probe.activation" in warning


@pytest.mark.parametrize(
    "header",
    ["#!{python}", "#!/usr/bin/env python", "#!/bin/sh\n'''exec' '{python}' \"$0\" \"$@\"\n' '''"],
)
def test_a_vllm_of_an_environment_without_us_gets_one_warning_and_runs(tmp_path, header):
    python = bare_python(tmp_path)
    script(python.with_name("vllm"), header.format(python=python) + "\nprint('served')\n")
    done = run(LAUNCHER, "vllm", PATH=python.parent)
    (warning,) = done.stderr.splitlines()
    assert done.stdout == "served\n" and f"{python}, which lacks vllm-tracing" in warning
    assert run(LAUNCHER, "vllm", PATH=python.parent, TRACE_VLLM_ENABLED="false").stderr == ""


def test_another_python_is_warned_of_until_it_has_the_package(tmp_path):
    python = bare_python(tmp_path)
    assert "nothing will be traced" in run(LAUNCHER, python, "-c", "pass").stderr
    (site,) = tmp_path.glob("lib/*/site-packages")
    (site / "vllm_tracing-1.dist-info").mkdir()
    (site / "vllm_tracing-1.dist-info" / "METADATA").write_text("Name: vllm-tracing\nVersion: 1\n")
    assert run(LAUNCHER, python, "-c", "pass").stderr == ""
    assert run(LAUNCHER, sys.executable, "-c", "pass").stderr == ""


def test_it_imports_nothing_heavy():
    lines = run(LAUNCHER, "true", PYTHONPROFILEIMPORTTIME="1").stderr.splitlines()
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}
    assert "vllm_tracing" in imported
    assert not imported & {"vllm", "torch", "opentelemetry", "grpc", "google", "wrapt", "asyncio"}


def test_help_and_version():
    assert "vllm-tracing-run vllm serve MODEL" in run(LAUNCHER, "--help").stdout
    assert run(LAUNCHER, "--version").stdout == f"vllm-tracing {vllm_tracing.__version__}\n"
