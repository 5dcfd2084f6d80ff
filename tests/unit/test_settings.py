"""Values as people type them, and the guard's warnings."""

import gc
import weakref

import pytest

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp import otel_settings
from vllm_tracing.probe import activation
from vllm_tracing.schema import settings


@pytest.mark.parametrize(
    "setting, typed, value",
    [
        (settings.ENABLED, ' "Yes" ', True),
        (settings.ENABLED, "'OFF'", False),
        (settings.ENABLED, "", None),
        (settings.KEEP_SLOWER_THAN, "800 ms", 0.8),
        (settings.KEEP_SLOWER_THAN, ".5", 0.5),
        (settings.KEEP_SLOWER_THAN, "1h", 3600),
        (settings.KEEP_SLOWER_THAN, "1m 30s", 90),
        (settings.KEEP_SLOWER_THAN, "1e3ms", 1),
        (otel_settings.METRIC_INTERVAL, "1h", 3_600_000),
        (otel_settings.SCHEDULE_DELAY, "500ms", 500),
        (otel_settings.QUEUE_SIZE, "64Mi", 64 << 20),
        (settings.FILE_MAX_SIZE, "2Gi", 2 << 30),
        (settings.RECORDER_SIZE, "off", 0),
        (settings.SAMPLER, "Jaeger_Remote", "jaeger_remote"),
        (settings.STEP_SAMPLE_RATE, "5%", 0.05),
        (settings.FILE_MAX_SIZE, "1.5MB", 3 << 19),
        (settings.CAPTURE_CONTENT, "span_only", True),
        (settings.REQUEST_HEADERS, "X-Tenant, x-user,", ("x-tenant", "x-user")),
    ],
)
def test_a_value_is_read_as_it_was_meant(monkeypatch, capsys, setting, typed, value):
    monkeypatch.setenv(setting.variable, typed)
    assert (setting.get(), capsys.readouterr().err) == (value, "")


@pytest.mark.parametrize(
    "setting, typed",
    [
        (settings.ENABLED, "maybe"),
        (settings.KEEP_SLOWER_THAN, "-1"),
        (settings.KEEP_SLOWER_THAN, "nan"),
        (settings.KEEP_SLOWER_THAN, "1e999"),
        (settings.STEP_SAMPLE_RATE, "50"),
        (settings.CAPTURE_CONTENT, "EVENT_ONLY"),
        (settings.SAMPLER, "one in ten"),
        (settings.KEEP_SLOWER_THAN, "1h30"),
        (settings.FILE_MAX_SIZE, "64Mx"),
    ],
)
def test_nonsense_gets_one_warning_that_names_the_variable(monkeypatch, capsys, setting, typed):
    monkeypatch.setenv(setting.variable, typed)
    assert setting.get() == setting.get() == setting.default
    (line,) = capsys.readouterr().err.splitlines()
    assert f"{setting.variable}={typed!r} is ignored: expected" in line


def test_datadogs_variable_counts_only_while_ours_is_unset(monkeypatch):
    monkeypatch.setenv("DD_TRACE_VLLM_ENABLED", "false")
    assert settings.switched_off_by() == "DD_TRACE_VLLM_ENABLED"
    monkeypatch.setenv("TRACE_VLLM_ENABLED", "true")
    assert settings.switched_off_by() is None


@pytest.mark.parametrize("allowed, then", [("", "vllm_tracing"), ("a", "a,vllm_tracing")])
def test_the_launcher_adds_us_to_an_allowlist(monkeypatch, allowed, then):
    monkeypatch.setenv("VLLM_PLUGINS", allowed)
    assert activation.launcher_environment()["VLLM_PLUGINS"] == then


class EngineInfo:
    pass


@pytest.mark.guard_fires
def test_the_guard_warns_once_without_the_message_and_keeps_nothing(capsys):
    def fail(engine):
        with guard.guarded("a site"):
            raise ValueError("the prompt", engine)

    engine = EngineInfo()
    reference = weakref.ref(engine)
    gc.disable()
    try:
        fail(engine)
        fail(engine)
        del engine
        assert reference() is None
    finally:
        gc.enable()
    (line,) = capsys.readouterr().err.splitlines()
    assert "a site: ValueError" in line and "prompt" not in line
    assert guard.failures["a site"] == 2


@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt, GeneratorExit])
def test_the_guard_lets_exits_through(kind):
    with pytest.raises(kind), guard.guarded("a site"):
        raise kind
