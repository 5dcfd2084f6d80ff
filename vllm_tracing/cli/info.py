"""`vllm-tracing-run --info`: would a server started from here be traced, and if not, why?"""

import contextlib
import difflib
import importlib.metadata
import importlib.util
import logging
import os
import platform
import re
import shutil
import socket
import sys
from collections.abc import Callable
from typing import Any

from vllm_tracing import __version__, guard, simulator
from vllm_tracing.cli import interpreter
from vllm_tracing.cli.terminal import Progress, Terminal, quiet_exits
from vllm_tracing.daemon.export.otlp import otel_settings
from vllm_tracing.schema import settings
from vllm_tracing.schema.versions import version_of
from vllm_tracing.transport import address

TEST_SPAN_TIMEOUT = 5.0

_PLUGIN_GROUP = "vllm.general_plugins"
_LIBRARIES = ("wrapt", "opentelemetry-sdk")
_SECRET_PAIR = re.compile(r"(?i)((?:key|token|secret|passw|auth|credential)[^,=]*=)[^,]*")


class _Findings:
    def __init__(self, command: list[str]) -> None:
        self.command = command
        self.terminal = Terminal()
        self.problems: list[str] = []
        self.warnings = 0

    def count_warning(self, record: logging.LogRecord) -> bool:
        self.warnings += record.levelno >= logging.WARNING
        return True

    def row(self, label: str, value: object, *styles: str) -> None:
        text = self.terminal.text
        self.terminal.print(f"  {text(label):28} {self.terminal.paint(text(value), *styles)}")

    def problem(self, label: str, value: str, cause: str) -> None:
        self.row(label, value, "red")
        self.problems.append(cause)

    def section(self, title: str, check: Callable[["_Findings"], None]) -> None:
        """A check that breaks is itself a finding, and the others still run."""
        self.terminal.print(self.terminal.paint(title, "bold"))
        try:
            check(self)
        except BrokenPipeError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            self.problem("check failed", cause, f"{title} could not be checked: {cause}")
        self.terminal.print("")


def _installation(found: _Findings) -> None:
    found.row("vllm-tracing", __version__)
    found.row("Python", f"{platform.python_version()} at {sys.executable}")
    for name in ("vllm", *_LIBRARIES):
        found.row(name, version_of(name) or "not installed")
    points = importlib.metadata.entry_points(group=_PLUGIN_GROUP)
    if any(point.value.startswith("vllm_tracing.") for point in points):
        found.row("plugin entry point", "visible", "green")
    else:
        found.problem(
            "plugin entry point",
            "not visible",
            f"vLLM cannot find the plugin: no {_PLUGIN_GROUP} entry point names it. Install "
            "vllm-tracing with pip; a directory on PYTHONPATH is not enough.",
        )
    command = found.command or ["vllm"]
    if found.command and not shutil.which(command[0]):
        found.problem(command[0], "not found", f"The command {command[0]!r} was not found.")
    cause = interpreter.why_untraced(command, dict(os.environ))
    # With no command given, the `vllm` on PATH is the likely one only if we have none ourselves.
    if cause and (found.command or not version_of("vllm")):
        found.problem(command[0], "in another environment", cause[0].upper() + cause[1:])


def _activation(found: _Findings) -> None:
    if variable := settings.switched_off_by():
        why = f"{variable}={settings.text_of(variable)}"
        found.problem("tracing", f"off: {why}", f"Tracing is switched off by {why}.")
        return
    found.row("under the launcher", "on", "green")
    allowed = os.environ.get("VLLM_PLUGINS")
    if not settings.ENABLED.get():
        found.row("without it", f"off: {settings.ENABLED.variable} is not true")
    elif allowed is not None and "vllm_tracing" not in allowed.split(","):
        found.row("without it", "off: VLLM_PLUGINS does not list vllm_tracing", "yellow")
    else:
        found.row("without it", "on", "green")
    sampler = settings.SAMPLER.get()
    if sampler.endswith("always_off"):
        found.row("sampling", f"{sampler}: few requests or none get a trace", "yellow")
    rust = settings.text_of("VLLM_USE_RUST_FRONTEND").lower()
    if rust == "auto":
        found.row("Rust frontend", "`auto` keeps to the Python frontend while tracing is on")
    elif rust not in ("", "0"):
        found.row(
            "Rust frontend",
            "selected by VLLM_USE_RUST_FRONTEND: requests are traced without their HTTP side",
            "yellow",
        )
    if os.environ.get(simulator.SWITCH) == simulator.SWITCH_ON:
        found.row("device", f"simulated, by {simulator.SWITCH}", "yellow")


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(value) or "none"
    if isinstance(value, bool):
        return str(value).lower()
    # Endpoints and headers mask themselves. Resource attributes are free text.
    return "unset" if value is None else _SECRET_PAIR.sub(r"\1***", str(value))


def _sampler_is_plugin() -> bool:
    return settings.SAMPLER.get() not in settings.STANDARD_SAMPLERS


def _settings(found: _Findings) -> None:
    known = {name for setting in settings.ALL for name in (setting.variable, setting.alias)}
    rows = []
    for setting in settings.ALL:
        given = settings.text_of(setting.variable) or settings.text_of(setting.alias)
        if given or setting.variable.startswith("TRACE_VLLM_"):
            # People paste the key itself where its path belongs.
            pasted = "PRIVATE" in given or setting.variable.endswith("_KEY")
            value = "***" if pasted and not os.path.isfile(given) else _shown(setting.get())
            if setting is settings.SAMPLER_ARG and _sampler_is_plugin():
                value = "*** (for the sampler)"
            rows.append((setting.variable, value, "" if given else "(default)"))
    for name in sorted(os.environ.keys() - known):
        if name.startswith("OTEL_"):
            readers = otel_settings.plugin_exporters() or _sampler_is_plugin()
            rows.append((name, "***", "(left to the plug-ins)" if readers else "(not read here)"))
        elif name.startswith(("TRACE_VLLM_", "VLLM_TRACING_")) and not name.startswith(
            (settings.INTERNAL_PREFIX, simulator.SWITCH)
        ):
            found.warnings += 1
            meant = difflib.get_close_matches(name.replace("VLLM_TRACING", "TRACE_VLLM"), known, 1)
            rows.append((name, "not a setting", f"(did you mean {meant[0]}?)" if meant else ""))
    terminal = found.terminal
    cells = [
        (terminal.text(name), f"{terminal.text(value)} {terminal.paint(note, 'dim')}")
        for name, value, note in rows
    ]
    terminal.print(*terminal.table((), cells, "<<"))


def _builtin_endpoint(command: list[str]) -> str | None:
    for word, following in zip(command, [*command[1:], ""], strict=False):
        option, equals, value = word.partition("=")
        if option.replace("_", "-") == "--otlp-traces-endpoint":
            return value if equals else following
    return None


def _socket(found: _Findings) -> None:
    """The test span leaves from this process, but a server's spans pass this way."""
    try:
        directory = os.path.dirname(address.socket_path())
        path = os.path.join(directory, f"{os.getpid()}.try")
        with socket.socket(socket.AF_UNIX) as probe:
            probe.bind(path)
        os.unlink(path)
    except OSError as error:
        found.problem("local socket", "cannot be made", f"No export process can start: {error}")
    else:
        found.row("local socket", f"in {directory}")


def _show_plugins(found: _Findings, plugins: list[dict[str, Any]]) -> None:
    for plugin in plugins:
        kind, name, error = plugin["kind"], plugin["name"], plugin["last_error"]
        if error:
            cause = f"The {kind} {name} failed: {error}. {plugin['fallback']}."
            found.problem(f"{kind} plug-in", f"{name}: FAILED", cause)
        else:
            found.row(f"{kind} plug-in", f"{name}: loaded", "green")


def _delivery(found: _Findings) -> None:
    from vllm_tracing.daemon.export.otlp import diagnosis

    if endpoint := _builtin_endpoint(found.command):
        os.environ[settings.BUILTIN_ENDPOINT] = endpoint
    for label, value in diagnosis.describe():
        found.row(label, value)
    if settings.switched_off_by():
        found.row("test span", "not sent, as tracing is off")
        return
    _socket(found)
    health = diagnosis.send_test_span(TEST_SPAN_TIMEOUT)
    _show_plugins(found, health["plugins"])
    for sink in health["sinks"]:
        target, error = sink["target"], sink["last_error"]
        if sink["sent"]:
            found.row("test span", f"delivered to {target}", "green")
        elif error:
            cause = f"The test span did not reach {target}: {error}"
            found.problem("test span", f"FAILED for {target}", cause)
        else:
            found.row("test span", "not sent, as the span processor failed", "red")
    if not health["sinks"]:
        why = f"{otel_settings.TRACES_EXPORTER.variable} is none, and no trace file is set"
        found.problem("test span", "not sent", f"Spans have nowhere to go: {why}.")


def _hooks(found: _Findings) -> None:
    if importlib.util.find_spec("vllm") is None:
        found.row("not checked", "vLLM is not installed in this environment", "yellow")
        return
    from vllm_tracing.probe import hooks

    if not settings.DEBUG.get():
        os.environ["VLLM_LOGGING_LEVEL"] = "ERROR"
    with Progress("Importing vLLM", delay=0) as progress, contextlib.redirect_stdout(sys.stderr):
        progress.update()
        # If vLLM itself is broken, this gives the cause once, not once for each hook.
        envs = importlib.import_module("vllm.envs")
        reports = hooks.survey()
    if not getattr(envs, "VLLM_USE_V1", True):
        found.problem(
            "V0 engine",
            "selected by VLLM_USE_V1=0",
            "The V0 engine has none of the scheduler's hooks. Unset VLLM_USE_V1.",
        )
    terminal, rows = found.terminal, []
    for report in reports:
        state, style = ("attaches", "green") if report.attaches else ("not needed here", "dim")
        if report.needed and not report.attaches:
            state, style = f"CANNOT ATTACH: {report.detail}", "red"
            found.problems.append(f"The hook {report.name} cannot attach: {report.detail}")
        rows.append((terminal.text(report.name), terminal.paint(terminal.text(state), style)))
    terminal.print(*terminal.table((), rows, "<<"))


@quiet_exits
def run(command: list[str]) -> int:
    """`command` is what the user would run; it may be empty. Returns 1 if anything is wrong."""
    if settings.DEBUG.get():
        guard.log.setLevel(logging.DEBUG)
    found = _Findings(command)
    guard.log.addFilter(found.count_warning)
    found.section("Installation", _installation)
    found.section("Activation", _activation)
    found.section("Settings", _settings)
    found.section("Delivery", _delivery)
    found.section("Hooks", _hooks)
    if not found.problems:
        verdict, colour = "No problem found.", "green"
        if found.warnings:
            verdict, colour = "Spans can be sent, but see the warnings above.", "yellow"
        found.terminal.print(found.terminal.paint(verdict, colour, "bold"))
        return 0
    errors = Terminal(sys.stderr)
    for cause in found.problems:
        errors.print(f"{errors.paint('problem:', 'red', 'bold')} {errors.text(cause)}")
    return 1
