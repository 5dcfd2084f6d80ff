"""Metrics in OTLP, through the official classes: this runs too rarely for speed to matter."""

import json
from base64 import b64decode
from typing import Any

from google.protobuf.json_format import MessageToJson
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from vllm_tracing import __version__
from vllm_tracing.daemon.export.otlp.encoding import plain
from vllm_tracing.daemon.export.otlp.instruments import OVERFLOW, Labels, Series, Totals
from vllm_tracing.daemon.export.otlp.model import Attributes
from vllm_tracing.daemon.export.otlp.resource import SCOPE_NAME
from vllm_tracing.schema.names import Metric

_DELTA, _CUMULATIVE = 1, 2
_VALUE_FIELDS = {str: "string_value", bool: "bool_value", int: "int_value", float: "double_value"}


def build(resource: Attributes, totals: Totals) -> Any:
    request = ExportMetricsServiceRequest()
    group = request.resource_metrics.add(resource={"attributes": _pairs(resource)})
    scope = group.scope_metrics.add(scope={"name": SCOPE_NAME, "version": __version__})
    for metric, table in totals.tables.items():
        message = scope.metrics.add(name=metric.name, description=metric.meaning, unit=metric.unit)
        data = getattr(message, "sum" if metric.kind == "counter" else metric.kind)
        if metric.kind != "gauge":
            data.aggregation_temporality = _DELTA if totals.is_delta else _CUMULATIVE
        if metric.kind == "counter":
            data.is_monotonic = True
        for labels, series in table.items():
            points = {totals.end_ns: series}
            # Prometheus' rate() cannot see the value that a series is born with, which would
            # hide the first error of each kind. So a new series begins with a zero.
            if series.is_new and metric.kind != "gauge" and not totals.is_delta:
                points = {totals.delivered_ns: Series([0] * len(series.buckets))} | points
            for time_ns, each in points.items():
                times = {"start_time_unix_nano": totals.start_ns, "time_unix_nano": time_ns}
                _fill(data.data_points.add(**times), metric, labels, each)
    return request


def to_json(request: Any) -> bytes:
    def ids_to_hex(fields: dict[str, Any]) -> dict[str, Any]:
        ids = {key: b64decode(fields[key]).hex() for key in ("traceId", "spanId") if key in fields}
        return fields | ids

    text = MessageToJson(request, indent=None, use_integers_for_enums=True)
    return json.dumps(json.loads(text, object_hook=ids_to_hex), separators=(",", ":")).encode()


def _fill(point: Any, metric: Metric, labels: Labels, series: Series) -> None:
    named: Attributes = dict(zip(metric.labels, labels, strict=False))
    for pair in _pairs({"otel.metric.overflow": True} if labels == OVERFLOW else named):
        point.attributes.add(**pair)
    if metric.kind != "histogram":
        # By unit and not by value, so that a series never changes its type.
        if metric.unit.startswith("{"):
            point.as_int = min(round(series.total), 2**63 - 1)
        else:
            point.as_double = series.total
        return
    point.count, point.sum = sum(series.buckets), series.total
    point.explicit_bounds.extend(metric.bounds)
    point.bucket_counts.extend(series.buckets)
    if point.count:
        point.min, point.max = series.lowest, series.highest
    for (trace_id, span_id, at_ns), value in series.exemplars.values():
        ids = {"trace_id": bytes.fromhex(trace_id), "span_id": bytes.fromhex(span_id)}
        point.exemplars.add(**ids, time_unix_nano=at_ns, as_double=value)


def _pairs(attributes: Attributes) -> list[dict[str, Any]]:
    known = [(key, value) for key, value in attributes.items() if value is not None]
    return [{"key": plain(key), "value": _any_value(plain(value))} for key, value in known]


def _any_value(value: Any) -> dict[str, Any]:
    if isinstance(value, list):
        return {"array_value": {"values": list(map(_any_value, value))}}
    return {_VALUE_FIELDS[type(value)]: value}
