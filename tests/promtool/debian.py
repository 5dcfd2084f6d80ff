"""Unpacks Debian packages into the cache. It needs no root and changes nothing on the host."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vllm-tracing"
PROGRAMS = CACHE / "programs"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
    return done.stdout


class Apt:
    """apt with a state of its own, on the host's sources or on a named Debian release."""

    def __init__(self, directory, release=None):
        self.directory = directory
        for partial in ("lists/partial", "cache/archives/partial"):
            (directory / partial).mkdir(parents=True)
        (directory / "status").touch()
        self.settings = {
            "Dir::State::lists": directory / "lists",
            "Dir::State::status": directory / "status",
            "Dir::Cache": directory / "cache",
            "Debug::NoLocking": "true",
        }
        self("update")
        if release:
            mirrors = self("indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()
            if not mirrors:
                raise RuntimeError("apt has no Debian mirror: this needs a Debian host.")
            sources = directory / "sources.list"
            sources.write_text(f"deb [signed-by={KEYRING}] {mirrors[0]} {release} main\n")
            self.settings |= {"Dir::Etc::sourcelist": sources, "Dir::Etc::sourceparts": "-"}
            self("update")

    def __call__(self, *arguments, program="apt-get"):
        settings = [f"-o{name}={value}" for name, value in self.settings.items()]
        return run(program, *settings, *arguments, cwd=self.directory)

    def has(self, package):
        return package in self("pkgnames", package, program="apt-cache").split()

    def unpack(self, *packages):
        self("download", *packages)
        return self._unpack(self.directory.glob("*.deb"))

    def unpack_with_dependencies(self, *packages, only):
        self("install", "--yes", "--download-only", "--no-install-recommends", *packages)
        return self._unpack((self.directory / "cache/archives").glob(f"{only}.deb"))

    def _unpack(self, archives):
        for archive in archives:
            run("dpkg-deb", "--extract", archive, self.directory / "root")
        return self.directory / "root"


@contextmanager
def apt(release=None):
    PROGRAMS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=PROGRAMS) as directory:
        yield Apt(Path(directory), release)


def installed(name):
    """The user's own copy of a program, or the one that an earlier run fetched."""
    return shutil.which(name) or shutil.which(name, path=PROGRAMS)


def keep(program, name):
    return str(program.replace(PROGRAMS / name))


def promtool():
    if found := installed("promtool"):
        return found
    if not shutil.which("apt-get"):
        raise RuntimeError("promtool is not on PATH, and there is no apt-get to fetch it with.")
    with apt() as packages:
        # Up to Debian 12 and Ubuntu 24.04 it is a part of the server's package.
        root = packages.unpack("promtool" if packages.has("promtool") else "prometheus")
        return keep(root / "usr/bin/promtool", "promtool")
