"""The SDK's OTLP metric exporter, for a credential provider that only it understands."""

import dataclasses
from typing import Any

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.sdk import metrics as sdk_metrics
from opentelemetry.sdk.metrics import export as sdk
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from vllm_tracing.daemon.export.otlp.destinations import METRICS
from vllm_tracing.daemon.export.plugins.exporter import ExporterPlugin, check_credential_provider
from vllm_tracing.daemon.export.plugins.loading import PluginError, find

GROUP = "opentelemetry_metrics_exporter"


class MetricExporterPlugin(ExporterPlugin):
    """Takes the same protobuf request as the built-in client."""

    def __init__(self, name: str) -> None:
        super().__init__("metric exporter", name, "No metrics are sent until it works")

    def create(self) -> Any:
        check_credential_provider(METRICS)
        return find(self.name, GROUP)()

    def export(self, exporter: Any, payload: bytes) -> None:
        groups = ExportMetricsServiceRequest.FromString(payload).resource_metrics
        data = sdk.MetricsData([_resource_metrics(group) for group in groups])
        if exporter.export(data) is sdk.MetricExportResult.FAILURE:
            raise PluginError("it reported a failure")


def _resource_metrics(group: Any) -> sdk.ResourceMetrics:
    scopes = [
        sdk.ScopeMetrics(
            InstrumentationScope(scope.scope.name, scope.scope.version),
            [sdk.Metric(m.name, m.description, m.unit, _data(m)) for m in scope.metrics],
            "",
        )
        for scope in group.scope_metrics
    ]
    return sdk.ResourceMetrics(Resource(_attributes(group.resource)), scopes, "")


def _data(metric: Any) -> Any:
    kind = metric.WhichOneof("data")
    data = getattr(metric, kind)
    if kind == "gauge":
        return sdk.Gauge([_number(point) for point in data.data_points])
    temporality = sdk.AggregationTemporality(data.aggregation_temporality)
    if kind == "sum":
        return sdk.Sum([_number(p) for p in data.data_points], temporality, data.is_monotonic)
    return sdk.Histogram([_histogram(point) for point in data.data_points], temporality)


def _number(point: Any) -> sdk.NumberDataPoint:
    value = getattr(point, point.WhichOneof("value"))
    return sdk.NumberDataPoint(
        _attributes(point), point.start_time_unix_nano, point.time_unix_nano, value
    )


def _histogram(point: Any) -> sdk.HistogramDataPoint:
    result = sdk.HistogramDataPoint(
        attributes=_attributes(point),
        start_time_unix_nano=point.start_time_unix_nano,
        time_unix_nano=point.time_unix_nano,
        count=point.count,
        sum=point.sum,
        bucket_counts=list(point.bucket_counts),
        explicit_bounds=list(point.explicit_bounds),
        min=point.min if point.count else None,
        max=point.max if point.count else None,
    )
    # Every SDK that has credential providers has exemplars too.
    exemplars = [
        sdk_metrics.Exemplar(
            filtered_attributes={},
            value=exemplar.as_double,
            time_unix_nano=exemplar.time_unix_nano,
            span_id=int.from_bytes(exemplar.span_id, "big"),
            trace_id=int.from_bytes(exemplar.trace_id, "big"),
        )
        for exemplar in point.exemplars
    ]
    return dataclasses.replace(result, exemplars=exemplars)


def _attributes(message: Any) -> dict[str, Any]:
    return {pair.key: _value(pair.value) for pair in message.attributes}


def _value(any_value: Any) -> Any:
    if any_value.HasField("array_value"):
        return [_value(item) for item in any_value.array_value.values]
    return getattr(any_value, any_value.WhichOneof("value"))
