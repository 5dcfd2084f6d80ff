"""The real back ends. Each is installed once, into the cache, unless it is already on PATH."""

import os
import shutil
import sys
import zlib
from pathlib import Path

from tests.promtool.debian import CACHE, PROGRAMS, apt, installed, keep, run
from vllm_tracing import simulator

PHOENIX = "20.26.1"
# Left to itself, the resolver pairs Phoenix with an instrumentation that fails on import.
PHOENIX_PINS = ["opentelemetry-sdk<1.46", "opentelemetry-instrumentation>=0.60b0"]


def _from_debian(name, release="trixie", package=None):
    if found := installed(name):
        return found
    with apt(release) as packages:
        files = packages.unpack(package or name).glob(f"usr/**/{name}")
        return keep(next(f for f in files if f.is_file() and os.access(f, os.X_OK)).resolve(), name)


def victoria_metrics():
    return _from_debian("victoria-metrics")


def vmagent():
    return _from_debian("vmagent", package="victoria-metrics")


def prometheus():
    return _from_debian("prometheus", release="forky")


def docker_compose():
    return _from_debian("docker-compose")


def collector():
    """Debian has the upstream Collector only as source, from Debian 14 on."""
    sources = sorted(Path(__file__).with_name("otelcol").glob("*.go"))
    name = f"otelcol-{zlib.crc32(b''.join(map(Path.read_bytes, sources))):08x}"
    if found := shutil.which("otelcol") or installed(name):
        return found
    with apt("forky") as packages:
        root = packages.unpack_with_dependencies(
            "golang-opentelemetry-collector-dev", "golang-go", only="golang*"
        )
        go = (root / "usr/lib/go").resolve()
        environment = os.environ | {
            "GOROOT": str(go),
            "GOPATH": str(root / "usr/share/gocode"),
            "GOCACHE": str(root / "cache"),
            "XDG_CONFIG_HOME": str(root / "config"),  # where Go keeps its usage counters
            "GO111MODULE": "off",
            "CGO_ENABLED": "0",
        }
        build = [go / "bin/go", "build", "-gcflags=all=-N -l", "-ldflags=-w"]  # Quick to compile.
        run(*build, "-o", root / name, *sources, env=environment)
        return keep(root / name, name)


def phoenix():
    home = PROGRAMS / f"phoenix-{PHOENIX}"
    done = home / "installed"
    if not done.exists():
        run(sys.executable, "-m", "venv", "--clear", home)
        python, wanted = home / "bin/python", [f"arize-phoenix=={PHOENIX}", *PHOENIX_PINS]
        if uv := shutil.which("uv") or shutil.which("uv", path=CACHE / "tools/bin"):
            run(uv, "pip", "install", "--python", python, *wanted)
        else:
            run(python, "-m", "pip", "install", *wanted)
        done.touch()
    return str(home / "bin/phoenix")


def fetch_tokenizer():
    """The namespace reaches no model hub, so the demo must find its model in the cache."""
    from huggingface_hub import snapshot_download

    snapshot_download(simulator.MODEL, allow_patterns=["*.json", "*.txt"], ignore_patterns="*/*")


def from_host(name):
    if found := shutil.which(name):
        return found
    raise RuntimeError(f"The backends suite needs {name} on PATH.")
