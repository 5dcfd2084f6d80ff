"""Turns the panels into Grafana's dashboard JSON."""

from pathlib import Path
from string import ascii_uppercase
from typing import Any

from grafana_foundation_sdk.builders import (
    bargauge,
    common,
    dashboard,
    prometheus,
    stat,
    table,
    tempo,
    timeseries,
)
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.tempo import SearchTableType

from dashboards.generator import promql
from dashboards.generator.layout import COLLAPSED_ROWS, OPEN_ROWS, TRACE_SEARCHES
from dashboards.generator.panel import Panel
from vllm_tracing.schema import names

FILE = Path(__file__).parents[1] / "vllm-tracing.json"
METRICS = style.DataSourceRef("prometheus", "${metrics}")
TRACES = style.DataSourceRef("tempo", "${traces}")


def _thresholds(red_from: float | None) -> Any:
    steps = [model.Threshold(None, "blue" if red_from is None else "green")]
    if red_from is not None:
        steps.append(model.Threshold(red_from, "red"))
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps)


def _visualization(panel: Panel) -> Any:
    last = common.ReduceDataOptions().calcs(["lastNotNull"])
    if panel.look == "number":
        number = stat.Panel().height(4).graph_mode(style.BigValueGraphMode.NONE)
        return number.reduce_options(last).thresholds(_thresholds(panel.red_from))
    if panel.look == "bars":
        bars = bargauge.Panel().height(8).min(0).orientation(style.VizOrientation.HORIZONTAL)
        bars.display_mode(style.BarGaugeDisplayMode.BASIC)
        # Without a display name, Grafana leaves a single bar unnamed.
        (legend_label,) = panel.queries
        bars.display_name(f"${{__field.labels.{legend_label.strip('{}')}}}")
        return bars.reduce_options(last).thresholds(_thresholds(None))
    legend = common.VizLegendOptions().show_legend(True).display_mode(style.LegendDisplayMode.LIST)
    graph = timeseries.Panel().height(8).min(0)
    graph.legend(legend.placement(style.LegendPlacement.BOTTOM))
    graph.tooltip(common.VizTooltipOptions().mode(style.TooltipDisplayMode.MULTI))
    if panel.look == "stack":
        graph.fill_opacity(60).stacking(common.StackingConfig().mode(style.StackingMode.NORMAL))
    return graph


def _metrics_panel(panel: Panel) -> Any:
    built = _visualization(panel).title(panel.title).description(panel.help)
    built.unit(panel.unit).span(panel.width).datasource(METRICS)
    for letter, (legend, expression) in zip(ascii_uppercase, panel.queries.items(), strict=False):
        query = prometheus.Dataquery().ref_id(letter).datasource(METRICS).expr(expression)
        query.legend_format(legend)
        if panel.look in ("number", "bars"):
            query.instant()
        else:
            # Grafana makes $__rate_interval at least four of these steps, and a rate needs two
            # exports in its window. Quantiles share their exemplars, so only the first asks.
            query.range().interval("$export_interval")
            query.exemplar(panel.look == "latency" and letter == "A")
        built.with_target(query)
    return built


def _traces_panel(title: str, traceql: str) -> Any:
    query = tempo.Dataquery().ref_id("A").datasource(TRACES).query_type("traceql").query(traceql)
    query.limit(20).table_type(SearchTableType.SPANS)
    return table.Panel().title(title).datasource(TRACES).with_target(query)


def _filter(name: str, query: str) -> Any:
    variable = dashboard.QueryVariable(name).label(name.capitalize()).datasource(METRICS)
    variable.query(query).refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
    variable.multi(True).include_all(True).all_value(".*").sort(model.VariableSort.ALPHABETICAL_ASC)
    return variable.current(model.VariableOption(True, "All", "$__all"))


def _variables() -> list[Any]:
    requests = f"{promql.series_name(names.REQUESTS)}{{{', '.join(promql.SERVICE_FILTER)}}}"
    tenants = f"label_values({promql.select(names.CAUSE_REQUESTS)}, {promql.TENANT})"
    services = f"query_result({promql.services(names.OPEN_JOURNEYS)})"
    replicas = f"query_result({promql.replicas(names.OPEN_JOURNEYS)})"
    return [
        dashboard.DatasourceVariable("metrics").label("Metrics").type("prometheus"),
        dashboard.DatasourceVariable("traces").label("Traces").type("tempo"),
        _filter("service", services).regex('/service="([^"]+)"/'),
        _filter("replica", replicas).regex('/replica="([^"]+)"/'),
        _filter("model", f"label_values({requests}, {promql.MODEL})"),
        _filter("tenant", tenants).description("Applies to the panels by tenant."),
        dashboard.CustomVariable("export_interval")
        .label("Export interval")
        .description("At least the servers' OTEL_METRIC_EXPORT_INTERVAL, or the graphs are empty.")
        .values("1m,15s,5s")
        .current(model.VariableOption(True, "1m", "1m")),
    ]


def render() -> str:
    board = dashboard.Dashboard("vLLM request journeys").uid("vllm-tracing").tags(["vllm"])
    board.time("now-1h", "now").refresh("30s").tooltip(model.DashboardCursorSync.CROSSHAIR)
    board.variables(_variables())
    ids = iter(range(1, 1000))
    for question, panels in OPEN_ROWS.items():
        board.with_row(dashboard.Row(question).id(next(ids)))
        for panel in panels:
            board.with_panel(_metrics_panel(panel).id(next(ids)))
    for question, panels in COLLAPSED_ROWS.items():
        row = dashboard.Row(question).id(next(ids))
        for panel in panels:
            row.with_panel(_metrics_panel(panel).id(next(ids)))
        board.with_row(row)
    # Collapsed, so that it asks nothing of a Grafana that has no Tempo.
    traces = dashboard.Row("Which requests? (needs Tempo)").id(next(ids))
    for title, traceql in TRACE_SEARCHES.items():
        traces.with_panel(_traces_panel(title, traceql).id(next(ids)).span(12).height(10))
    board.with_row(traces)
    return str(JSONEncoder(sort_keys=True, indent=2).encode(board.build())) + "\n"
