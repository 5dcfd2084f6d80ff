"""Python environments outside the checkout.

The large part of each (vLLM, torch, the test tools) is shared by every checkout, and the project
is never installed there. A checkout gets a thin environment on top, with its own code and commands.

    with suitespec.load().vllm("newest").prepared(["ddtrace"]) as venv:
        subprocess.run([venv.bin / "vllm-tracing", "demo"], env=venv.variables())
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from scripts.tools import CACHE, ROOT, find_python, locked, run, say, uv

CHECKOUT_CACHE = CACHE / "checkouts" / hashlib.sha256(bytes(ROOT)).hexdigest()[:12]


@dataclass(frozen=True)
class Venv:
    path: Path

    @property
    def bin(self) -> Path:
        return self.path / "bin"

    @property
    def python(self) -> Path:
        return self.bin / "python"

    @property
    def site_packages(self) -> Path:
        return next(self.path.glob("lib/python*/site-packages"))

    def variables(self) -> dict[str, str]:
        """Our own environment variables, with this venv activated."""
        # Without cached bytecode, every start of vLLM compiles all of torch again.
        dropped = ("PYTHONPATH", "PYTHONHOME", "PYTHONDONTWRITEBYTECODE")
        kept = {name: value for name, value in os.environ.items() if name not in dropped}
        path = f"{self.bin}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
        return {**kept, "PATH": path, "VIRTUAL_ENV": str(self.path)}

    def create(self, python: str | Path) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        run(uv(), "venv", "--python", python, self.path)

    def install(self, *arguments: str | Path) -> None:
        """Quick, and with no network use, if there is nothing to do."""
        run(uv(), "pip", "install", "--python", self.python, *arguments)


@dataclass(frozen=True)
class Environment:
    name: str
    pythons: tuple[str, ...] = ()  # Any of these versions; if empty, the running one.
    requirements: tuple[str, ...] = ()
    lowest: bool = False  # The lowest versions of the dependencies that pyproject.toml declares.
    release: str | None = None  # Of vLLM.
    distribution: str = "vllm"  # Another name means a build of vLLM that runs models on the CPU.
    without: tuple[str, ...] = ()  # Dependencies that are left out.

    @property
    def shared(self) -> Venv:
        return Venv(CACHE / "envs" / self.name)

    def prepare(self, requirements: Sequence[str] = (), *, temporary: bool = False) -> Venv:
        """Make or update it. A temporary one keeps its downloads where `remove` frees them."""
        with locked(f"{self.name}.prepare"):
            shared = self.shared
            if not shared.python.exists():
                size = " (up to 9 GB, a few minutes)" if self.release else ""
                say(f"Setting up {shared.path}{size}")
                shared.create(find_python(self.pythons))
            declared: list[str | Path] = ["-r", ROOT / "pyproject.toml"]
            if temporary:
                declared += ["--cache-dir", shared.path / "downloads"]
            if self.lowest:
                shared.install(*declared, "--resolution", "lowest-direct")
            vllm = [f"{self.distribution}=={self.release}"] if self.release else []
            if self.distribution != "vllm":
                declared += self._cpu_build_options()
                self._describe_as_vllm()
            shared.install(*declared, "--extra", "test", *vllm, *self.requirements, *requirements)
            return self._layer_on(shared)

    def _cpu_build_options(self) -> list[str | Path]:
        """PyPI has only the CUDA build of torch, so the CPU build comes from PyTorch's index, or
        from the folder of wheels that pip has been given."""
        excluded = self.shared.path / "excluded.txt"
        _write(excluded, "\n".join(self.without).encode())
        wheels = os.environ.get("PIP_FIND_LINKS", "").split()
        source = [f"--find-links={place}" for place in wheels] or ["--torch-backend=cpu"]
        return [*source, "--excludes", excluded]

    def _describe_as_vllm(self) -> None:
        """vLLM picks its CPU platform by the version of a distribution named exactly `vllm`."""
        version = f"{self.release}+cpu"
        folder = self.shared.site_packages / f"vllm-{version}.dist-info"
        folder.mkdir(exist_ok=True)
        metadata = f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\n"
        _write(folder / "METADATA", metadata.encode())

    def in_use(self) -> contextlib.AbstractContextManager[None]:
        """Holds off `remove`, in this run and in any other."""
        return locked(f"{self.name}.use", fcntl.LOCK_SH)

    @contextlib.contextmanager
    def prepared(self, requirements: Sequence[str] = ()) -> Iterator[Venv]:
        with self.in_use():
            yield self.prepare(requirements)

    def remove(self) -> None:
        """Free its disk space, unless someone is using it."""
        with contextlib.suppress(BlockingIOError):
            with locked(f"{self.name}.use", fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(self.shared.path, ignore_errors=True)
                shutil.rmtree(CHECKOUT_CACHE / self.name, ignore_errors=True)

    def _layer_on(self, shared: Venv) -> Venv:
        own = Venv(CHECKOUT_CACHE / self.name)
        if not own.python.exists() or own.python.resolve() != shared.python.resolve():
            own.create(shared.python)
        own.install("--no-deps", "--editable", ROOT)
        # Sorts after the project's own .pth file, so this checkout comes first on sys.path.
        link = own.site_packages / "zz_shared.pth"
        _write(link, f"import site; site.addsitedir({str(shared.site_packages)!r})\n".encode())
        for program in shared.bin.iterdir():
            if program.is_file() and not program.name.startswith(("python", "vllm-tracing")):
                _adopt(program, shared, own)
        return own


def _adopt(program: Path, shared: Venv, own: Venv) -> None:
    """A script such as `vllm` must run on our interpreter to see our code. Others are linked."""
    target = own.bin / program.name
    with program.open("rb") as file:
        head = file.read(1024)
    if head.startswith(b"#!") and bytes(shared.python) in head:
        _write(target, program.read_bytes().replace(bytes(shared.python), bytes(own.python), 1))
        target.chmod(0o755)
    elif not os.path.lexists(target):
        target.symlink_to(program)


def _write(path: Path, content: bytes) -> None:
    # Another run may be reading it.
    if not path.exists() or path.read_bytes() != content:
        path.write_bytes(content)
