"""suitespec.yml covers the repository, and the test command follows it."""

import subprocess
import sys

import pytest
import yaml

from scripts import suitespec
from scripts.environments import Venv
from scripts.suitespec import matches
from scripts.tools import ROOT, SetupError

SPEC = suitespec.load()
PATTERNS = {pattern for suite in SPEC.suites.values() for pattern in SPEC.patterns(suite)}


def command(*args, root=ROOT):
    script = root / "scripts" / "test.py"
    env = Venv(root).variables()
    return subprocess.run([sys.executable, script, *args], env=env, capture_output=True, text=True)


def listed(*args, root=ROOT):
    done = command("--list", *args, root=root)
    assert done.returncode == 0, done.stderr
    return [tuple(line.split()) for line in done.stdout.splitlines()]


def test_every_file_is_claimed():
    assert [name for name in suitespec.files() if not matches(name, PATTERNS)] == []


def test_every_test_file_is_run_by_a_suite():
    paths = [path for suite in SPEC.suites.values() for path in suite.tests]
    tests = [name for name in suitespec.files() if matches(name, ["tests/*test_*.py"])]
    assert [name for name in tests if not matches(name, paths)] == []


def test_no_pattern_or_component_is_dead():
    files = suitespec.files()
    assert [p for p in PATTERNS if not any(matches(name, [p]) for name in files)] == []
    assert {name for s in SPEC.suites.values() for name in s.components} == set(SPEC.components)


def test_the_oldest_release_is_the_one_that_the_package_declares():
    assert f'"vllm>={next(iter(SPEC.releases))}"' in (ROOT / "pyproject.toml").read_text()


def test_the_default_runs_the_newest_release_and_one_before_0_20():
    jobs = listed()
    newest, older = (name for suite, name in jobs if suite in ("journeys", "older-release"))
    assert newest == f"vllm-{list(SPEC.releases)[-1]}"
    assert int(older.split(".")[1]) < 20
    assert {("unit", "py3.10-lowest"), ("unit", "py3.13")} <= set(jobs)
    assert {suite for suite, _ in jobs} == {s.name for s in SPEC.suites.values() if s.default}


def test_all_runs_every_suite_and_every_release():
    jobs = listed("--all")
    assert {suite for suite, _ in jobs} == set(SPEC.suites)
    releases = [name.removeprefix("vllm-") for suite, name in jobs if suite == "journeys"]
    assert releases == list(SPEC.releases)


def test_any_release_can_be_named():
    assert listed("demo", "--vllm", "0.23.0") == [("demo", "vllm-0.23.0")]
    assert ("journeys", "vllm-0.99.1") in listed("--vllm", "v0.99.1")
    assert SPEC.vllm("0.11.2").requirements == SPEC.vllm("0.10.2").requirements != ()


def test_changed_selects_the_suites_of_the_touched_component(clone):
    new = clone / "vllm_tracing" / "probe" / "new.py"
    new.touch()
    try:
        suites = {line[0] for line in listed("--changed", root=clone)}
    finally:
        new.unlink()
    assert {"content", "journeys"} <= suites
    assert suites & {"export", "dashboards"} == set()


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["journey"], "No suite 'journey'"),
        (["--python", "2.7"], "No Python '2.7'"),
        (["--vllm", "../x"], "not a vLLM release"),
        (["--vllm", "0.9.2"], "older than"),
        (["--changed", "no-such-revision"], "no-such-revision"),
    ],
)
def test_a_wrong_argument_is_named(args, cause):
    done = command("--list", *args)
    assert done.returncode == 1
    assert cause in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"components": ["typo"]}, "typo"), ({"defualt": False}, "defualt"), ({"vllm": []}, "either")],
)
def test_a_mistake_in_the_file_is_named(tmp_path, change, cause):
    data = yaml.safe_load((ROOT / "suitespec.yml").read_text())
    data["suites"]["journeys"].update(change)
    (tmp_path / "spec.yml").write_text(yaml.safe_dump(data))
    with pytest.raises(SetupError, match=cause):
        suitespec.load(tmp_path / "spec.yml")
