"""Reads suitespec.yml, and decides which suite runs in which environment."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from scripts.environments import Environment
from scripts.tools import ROOT, SetupError, load_yaml, run


@dataclass
class Suite:
    """The keys of a suite; suitespec.yml explains them."""

    name: str
    tests: list[str]
    components: list[str]
    vllm: list[str] = field(default_factory=list)
    pythons: list[str] = field(default_factory=list)
    every_release: bool = False
    default: bool = True
    alone: bool = False
    requirements: list[str] = field(default_factory=list)
    programs: dict[str, str] = field(default_factory=dict)


class Job(NamedTuple):
    suite: Suite
    environment: Environment


def matches(path: str, patterns: Iterable[str]) -> bool:
    """A pattern is a file, a directory, or a glob whose `*` also crosses directories."""
    return any(fnmatchcase(path, p) or fnmatchcase(path, f"{p.rstrip('/')}/*") for p in patterns)


def files() -> list[str]:
    """The checkout's files, new ones included."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    return [path for path in listed.split("\0") if path and (ROOT / path).exists()]


def files_changed_since(revision: str) -> list[str]:
    changed = run("git", "diff", "-z", "--name-only", "--no-renames", revision, "--")
    new = run("git", "ls-files", "-z", "--others", "--exclude-standard")
    return [path for path in (changed + new).split("\0") if path]


def _numbers(release: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", release)[:3]]


class Spec:
    def __init__(self, data: dict[str, Any]) -> None:
        self.releases: dict[str, dict[str, Any]] = data["vllm"]["releases"]
        self.aliases = {v["alias"]: k for k, v in self.releases.items() if "alias" in v}
        self.aliases["newest"] = max(self.releases, key=_numbers)
        self._vllm_pythons = tuple(data["vllm"]["pythons"])
        self.cpu_builds = {
            name: Environment(
                f"{build['distribution']}-{build['release']}",
                self._vllm_pythons,
                requirements=tuple(build.get("pins", ())),
                release=build["release"],
                distribution=build["distribution"],
                without=tuple(build.get("without", ())),
            )
            for name, build in data["vllm"].get("cpu_builds", {}).items()
        }
        self.pythons = {
            name: Environment(name, tuple(v.get("pythons", ())), lowest=v.get("lowest", False))
            for name, v in data["pythons"].items()
        }
        self.lint: dict[str, list[str]] = data["lint"]
        self.components: dict[str, list[str]] = data["components"]
        self.suites = {name: Suite(name, **values) for name, values in data["suites"].items()}
        for suite in self.suites.values():
            unknown = set(suite.components) - set(self.components)
            unknown |= set(suite.pythons) - set(self.pythons)
            unknown |= set(suite.vllm) - {*self.releases, *self.aliases, *self.cpu_builds}
            if unknown:
                raise ValueError(f"suite {suite.name} names {sorted(unknown)}, which is undefined")
            if bool(suite.vllm) == bool(suite.pythons):
                raise ValueError(f"suite {suite.name} needs either `vllm` or `pythons`")

    def vllm(self, release: str) -> Environment:
        """Any release, an alias or a CPU build.

        A release that is not listed takes the pins of the listed one before it.
        """
        if release in self.cpu_builds:
            return self.cpu_builds[release]
        release = self.aliases.get(release, release.removeprefix("v"))
        if not re.fullmatch(r"\d+\.\d+\.\d+[\w.+]*", release):
            known = ", ".join([*self.releases, *self.aliases, *self.cpu_builds])
            raise SetupError(f"{release!r} is not a vLLM release. Those listed are: {known}")
        earlier = [listed for listed in self.releases if _numbers(listed) <= _numbers(release)]
        if not earlier:
            oldest = min(self.releases, key=_numbers)
            raise SetupError(f"vLLM {release} is older than {oldest}, the oldest supported")
        pins = tuple(self.releases[max(earlier, key=_numbers)].get("pins", ()))
        return Environment(f"vllm-{release}", self._vllm_pythons, pins, release=release)

    def patterns(self, suite: Suite) -> list[str]:
        return [*suite.tests, *(p for name in suite.components for p in self.components[name])]

    def jobs(
        self,
        names: Sequence[str] = (),
        *,
        everything: bool = False,
        releases: Sequence[str] = (),
        pythons: Sequence[str] = (),
        changed: Sequence[str] | None = None,
    ) -> list[Job]:
        for kind, asked, known in (
            ("suite", names, self.suites),
            ("Python", pythons, self.pythons),
        ):
            if unknown := [name for name in asked if name not in known]:
                raise SetupError(f"No {kind} {unknown[0]!r}. Choose from: {', '.join(known)}")
        jobs = []
        for suite in self.suites.values():
            if names:
                wanted = suite.name in names
            elif releases or pythons:
                fits = (releases and suite.every_release) or (pythons and suite.pythons)
                wanted = bool(fits) and (suite.default or everything)
            else:
                wanted = suite.default or everything
            if changed is not None:
                wanted = wanted and any(matches(path, self.patterns(suite)) for path in changed)
            if not wanted:
                continue
            if suite.vllm:
                listed = self.releases if everything and suite.every_release else suite.vllm
                environments = [self.vllm(release) for release in releases or listed]
            else:
                environments = [self.pythons[name] for name in pythons or suite.pythons]
            jobs += [Job(suite, environment) for environment in dict.fromkeys(environments)]
        return jobs


def load(path: Path = ROOT / "suitespec.yml") -> Spec:
    try:
        return Spec(load_yaml(path.read_text()))
    except KeyError as error:
        raise SetupError(f"{path.name} lacks the key {error}") from None
    except (TypeError, ValueError, SetupError) as error:
        raise SetupError(f"{path.name}: {error}") from None
