import math
from functools import partial

import pytest

from tests.export.samples import trace
from vllm_tracing.daemon.export.otlp.instruments import MAX_SERIES
from vllm_tracing.schema import names

LABELS = ("chat", "vllm", "model", None)
EXEMPLAR = ("ab" * 16, "cd" * 8, 5)
OFTEN = {"OTEL_METRIC_EXPORT_INTERVAL": 30}
DELTA = {"OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE": "Delta"}


@pytest.fixture
def start(start):
    return partial(start, OTEL_METRICS_EXPORTER="otlp")


def points(receiver, metric):
    return [point for point in receiver.metrics if point.name == metric.name]


def values(receiver, metric):
    return [point.value for point in points(receiver, metric)]


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf", "http/json"])
def test_each_kind_arrives_at_shutdown(start, receiver, protocol):
    exporter = start(protocol)
    for seconds, exemplar in [(0.01, None), (0.015, EXEMPLAR), (1e6, None), (math.nan, None)]:
        exporter.metrics.add_all([(names.REQUEST_DURATION, LABELS, seconds)], exemplar)
    for value in (3, 4, -1, math.inf):
        exporter.metrics.add(names.INPUT_TOKENS, ("m\ud800",), value)
    exporter.metrics.add(names.DELAYED_OTHERS_TIME, ("m", None), 0.25)
    for value in (9, 2):
        exporter.metrics.set(names.OPEN_JOURNEYS, (), value)
    exporter.shutdown(20)

    [duration] = receiver.latest(names.REQUEST_DURATION.name)
    assert (duration.kind, duration.unit, duration.delta) == ("histogram", "s", False)
    assert (duration.count, duration.value) == (3, pytest.approx(1e6 + 0.025, abs=1e-6))
    assert duration.bounds == list(names.REQUEST_DURATION.bounds)
    assert duration.bucket_counts == [1, 1, *[0] * 15, 1]  # An upper bound is inside its bucket.
    assert duration.exemplars == [("ab" * 16, "cd" * 8, 0.015)]
    assert duration.attributes == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "vllm",
        "gen_ai.request.model": "model",
    }
    assert duration.resource["service.instance.id"]
    [tokens] = receiver.latest(names.INPUT_TOKENS.name)
    assert (tokens.kind, tokens.value, *tokens.attributes.values()) == ("counter", 7, "m?")
    assert values(receiver, names.DELAYED_OTHERS_TIME)[-1] == 0.25
    assert [(p.kind, p.value) for p in points(receiver, names.OPEN_JOURNEYS)] == [("gauge", 2)]


@pytest.mark.parametrize("protocol", ["grpc", "http/json"])
def test_a_detectors_values_keep_their_types(start, receiver, protocol, monkeypatch):
    found = {
        "int": 2**62,
        "float": 0.5,
        "huge": math.inf,
        "bool": True,
        "list": ["é"],
        "count": "1",
    }
    monkeypatch.setattr("vllm_tracing.daemon.export.otlp.resource.detect", lambda: found)
    start(protocol).shutdown(20)
    assert repr(receiver.metrics[0].resource) == repr(found)


def test_a_cumulative_series_begins_with_one_zero(start, receiver):
    exporter = start(**OFTEN)
    for total in (1, 2):
        exporter.metrics.add(names.PREEMPTIONS, ("m",), 1)
        receiver.wait_for(lambda total=total: total in values(receiver, names.PREEMPTIONS))
    series = points(receiver, names.PREEMPTIONS)
    assert [point.value for point in series[:2]] == [0, 1]
    assert values(receiver, names.PREEMPTIONS).count(0) == 1
    assert len({point.start_ns for point in series}) == 1
    milliseconds = [series[0].start_ns // 10**6] + [point.time_ns // 10**6 for point in series]
    assert milliseconds == sorted(set(milliseconds))


def test_deltas_add_up_across_an_outage(start, receiver):
    receiver.fail(503)
    exporter = start(**OFTEN, **DELTA)
    exporter.metrics.add(names.PREEMPTIONS, ("m",), 1)
    receiver.wait_for(lambda: len(receiver.calls) >= 2)
    exporter.metrics.add(names.PREEMPTIONS, ("m",), 10)
    receiver.heal()
    receiver.wait_for(lambda: sum(values(receiver, names.PREEMPTIONS)) >= 11)
    exporter.metrics.add(names.PREEMPTIONS, ("m",), 100)
    exporter.shutdown(20)
    series = points(receiver, names.PREEMPTIONS)
    assert (sum(point.value for point in series), series[-1].value) == (111, 100)
    assert all(point.delta for point in series)
    assert series[-2].time_ns <= series[-1].start_ns < series[-1].time_ns


def test_the_exporter_counts_its_own_work(start, receiver, tmp_path, logged):
    receiver.reject(2)
    exporter = start(TRACE_VLLM_FILE=tmp_path / "t")
    exporter.export(trace(0), important=False)
    exporter.shed(7)
    exporter.shutdown(20)

    def by_sink(metric):
        return {p.attributes["vllm.tracing.sink"]: p.value for p in receiver.latest(metric.name)}

    assert by_sink(names.SPANS_SENT) == {"otlp": 3, "file": 5}
    assert {
        (p.attributes["vllm.tracing.sink"], p.attributes["vllm.tracing.drop.reason"]): p.value
        for p in receiver.latest(names.SPANS_DROPPED.name)
    } == {
        ("otlp", "refused"): 2,
        ("otlp", "queue_full"): 0,
        ("file", "queue_full"): 0,
        ("overload", "overload"): 7,
    }
    assert values(receiver, names.GUARD_FAILURES)[-1] == 0
    assert "7 spans dropped in all because of overload" in logged[-1]


def test_series_beyond_the_cap_share_one(start, receiver, logged):
    exporter = start()
    for number in range(MAX_SERIES + 50):
        exporter.metrics.add(names.PREEMPTIONS, (str(number),), 1)
    exporter.shutdown(30)
    series = receiver.latest(names.PREEMPTIONS.name)
    assert len(series) == MAX_SERIES + 1 and len(logged) == 1
    assert (series[-1].attributes, series[-1].value) == ({"otel.metric.overflow": True}, 50)


def test_exemplars_can_be_turned_off(start, receiver):
    exporter = start(OTEL_METRICS_EXEMPLAR_FILTER="ALWAYS_OFF")
    exporter.metrics.add_all([(names.REQUEST_DURATION, LABELS, 1.0)], EXEMPLAR)
    exporter.shutdown(20)
    [point] = receiver.latest(names.REQUEST_DURATION.name)
    assert (point.count, point.exemplars) == (1, [])


def test_none_sends_nothing(start, receiver):
    exporter = start(OTEL_METRICS_EXPORTER="none")
    exporter.metrics.add(names.PREEMPTIONS, ("m",), 1)
    exporter.shutdown(20)
    assert not exporter.metrics.enabled and receiver.calls == []


@pytest.mark.parametrize("status", [404, 405])
def test_a_back_end_for_traces_only_costs_one_notice(start, receiver, protocol, status, logged):
    receiver.fail(status, signal="metrics")
    exporter = start(protocol, OTEL_METRIC_EXPORT_INTERVAL=1)
    receiver.wait_for(lambda: receiver.calls)
    exporter.export(trace(0), important=False)
    exporter.shutdown(20)
    assert [call.signal for call in receiver.calls] == ["metrics", "traces"]
    [notice] = logged
    assert "does not take metrics" in notice


def test_a_retired_series_is_sent_once_more_and_then_no_longer(start, receiver):
    exporter = start()
    for tenant in ("gone", "stays"):
        exporter.metrics.add(names.DEVICE_TIME, ("m", tenant), 2)
    exporter.metrics.retired.append(("vllm.tenant", "gone"))
    for expected in ({"gone", "stays"}, {"stays"}):
        receiver.clear()
        exporter.flush_metrics(30)
        sent = [point for point in points(receiver, names.DEVICE_TIME) if point.value == 2]
        assert {point.attributes["vllm.tenant"] for point in sent} == expected
