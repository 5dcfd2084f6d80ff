"""`TRACE_VLLM_SLO` in the export process: the span, the metric and the keeping of misses."""

from types import SimpleNamespace
from unittest import mock

import pytest

from tests.unit.scenario import MS, START, Script
from vllm_tracing.daemon.export.metrics.measure import measure
from vllm_tracing.daemon.export.metrics.tenant_labels import MAX_TENANT_LABELS, TenantLabels
from vllm_tracing.daemon.export.otlp import resource
from vllm_tracing.daemon.export.otlp.instruments import Instruments
from vllm_tracing.daemon.request_log import _row
from vllm_tracing.daemon.sampling import Sampling, reason_to_keep
from vllm_tracing.probe.extractors import shape
from vllm_tracing.schema import names, settings
from vllm_tracing.schema.endings import Ending
from vllm_tracing.schema.records import CallEnd
from vllm_tracing.schema.slo import SLO_ATTRIBUTE, Slo, parse_slo

SLO = Slo(ttft=0.1, tpot=0.02)


def served(script, first_ms=10, token_ms=10, tokens=3, ending="length", **options):
    request = script.arrive(**options)
    script.step(prefill={request: request.prompt}, ms=first_ms)
    for _ in range(tokens - 1):
        script.step([request], ms=token_ms)
    script.core_ends(request)
    script.api_ends(request, ending)
    return request


def measured(world):
    metrics = Instruments(enabled=True)
    tenants = TenantLabels(metrics)
    for summary in world.summaries:
        measure(metrics, tenants, summary, kept=False)
    return metrics.take()


@pytest.mark.parametrize(
    ("request_", "missed"),
    [
        ({}, None),
        ({"first_ms": 150}, ["ttft"]),
        ({"token_ms": 30}, ["tpot"]),
        ({"first_ms": 150, "token_ms": 30}, ["ttft", "tpot"]),
        ({"token_ms": 30, "tokens": 1}, None),
        ({"ending": "engine_error"}, ["failed"]),
        ({"ending": "overloaded"}, ["failed"]),
        ({"first_ms": 150, "ending": "client_disconnect"}, ["ttft"]),
    ],
)
def test_the_span_and_the_metric_name_what_was_missed(request_, missed):
    script = Script()
    served(script, tenant="acme", **request_)
    world = script.world(slo=SLO).wait()
    assert world.one("llm_request").attributes.get("vllm.slo.missed") == missed
    counted = {key: series.total for key, series in measured(world)[names.SLO_REQUESTS].items()}
    assert counted == {("model", "acme", missed and ",".join(missed)): 1}


@pytest.mark.parametrize(("slo", "ending"), [(None, "length"), (SLO, "validation_error")])
def test_nothing_is_judged_without_limits_or_after_the_callers_own_mistake(slo, ending):
    script = Script()
    served(script, first_ms=150, ending=ending)
    world = script.world(slo=slo).wait()
    assert "vllm.slo.missed" not in world.one("llm_request").attributes
    assert names.SLO_REQUESTS not in measured(world)


@pytest.mark.parametrize(("role", "tokens"), [("prefill", 1), ("decode", 3)])
def test_half_of_a_split_request_is_not_counted_and_names_only_a_certain_miss(role, tokens, capsys):
    script, half = Script(), {"split_role": role}
    quick, slow = (served(script, ms, tokens=tokens, shape=half) for ms in (10, 150))
    served(script)
    world = script.world(slo=SLO).wait()
    assert "vllm.slo.missed" not in world.request_of(quick).attributes
    assert world.request_of(slow).attributes["vllm.slo.missed"] == ["ttft"]
    counted = {key: series.total for key, series in measured(world)[names.SLO_REQUESTS].items()}
    assert counted == {("model", None, None): 1}
    assert capsys.readouterr().err.count("left out of vllm.slo.requests") == 1


def test_a_half_that_is_shed_before_the_engine_is_not_counted_either():
    """Beside no half that was served, it would show an attainment of 0."""
    script = Script()
    call = script.arrive().call
    del script.notes[-2:]
    noted = shape.of_body(SimpleNamespace(kv_transfer_params={"do_remote_prefill": True}))
    script.api(CallEnd(call, script.now, 503, Ending.OVERLOADED, attributes=noted))
    world = script.world(slo=SLO).wait()
    assert world.one("llm_request").attributes["vllm.slo.missed"] == ["failed"]
    assert names.SLO_REQUESTS not in measured(world)


def test_the_span_the_histogram_and_the_log_have_the_same_tpot():
    script = Script()
    request = script.streaming(tokens=5)
    script.core_ends(request)
    script.now += 80 * MS  # The API server is late with the last token.
    script.api_ends(request)
    world = script.world().wait()
    (series,) = measured(world)[names.TIME_PER_OUTPUT_TOKEN].values()
    tpot = world.one("llm_request").attributes["vllm.time_per_output_token"]
    (summary,) = world.summaries
    assert tpot == series.total == _row(summary.request, summary).per_token
    assert tpot == pytest.approx(0.03)


def test_latencies_and_tokens_are_by_tenant_within_the_bound():
    script = Script()
    for number in range(200):
        served(script, tenant=f"tenant-{number}")
    tables = measured(script.world(slo=SLO).wait())
    for metric in (names.TIME_TO_FIRST_TOKEN, names.OUTPUT_TOKENS, names.SLO_REQUESTS):
        tenants = {labels[metric.labels.index("vllm.tenant")] for labels in tables[metric]}
        assert {"tenant-0", "(other)"} <= tenants and len(tenants) == MAX_TENANT_LABELS + 1
    assert sum(series.total for series in tables[names.OUTPUT_TOKENS].values()) == 600


def test_misses_are_kept_at_a_bounded_rate_and_crowd_out_no_error():
    script = Script()
    served(script)
    served(script, first_ms=150)
    met, missed = script.world(slo=SLO).summaries
    assert [reason_to_keep(met), reason_to_keep(missed)] == [None, "slo_miss"]
    sampling = Sampling(mock.Mock(intake=mock.Mock(clock=START)))
    assert sum(sampling.kept_for(missed) == "slo_miss" for _ in range(1000)) == 60 * 5
    assert sampling._admit("error")


def test_the_resource_carries_the_limits(monkeypatch):
    assert SLO_ATTRIBUTE not in resource.detect()
    monkeypatch.setenv("TRACE_VLLM_SLO", "ttft=100ms, tpot=0.02s")
    assert parse_slo(resource.detect()[SLO_ATTRIBUTE]) == SLO


def test_a_bad_value_gets_one_warning_with_the_right_form(monkeypatch, capsys):
    monkeypatch.setenv("TRACE_VLLM_SLO", "ttft=1")
    assert settings.SLO.get() is settings.SLO.get() is None
    (warning,) = capsys.readouterr().err.splitlines()
    assert "is ignored: expected limits such as ttft=1s,tpot=50ms" in warning
