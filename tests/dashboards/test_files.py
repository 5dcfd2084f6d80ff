"""The shipped files are current, parse, and name only what we export."""

import re
from itertools import combinations

import promql_parser
import pytest

from dashboards.generator.grafana import FILE, render
from dashboards.generator.promql import label_name, series_name
from scripts.reference import meanings_in
from tests.dashboards import shipped
from vllm_tracing.schema import names
from vllm_tracing.schema.attributes import names_in
from vllm_tracing.schema.causes import CAUSES
from vllm_tracing.schema.engine import Crash, Freeze
from vllm_tracing.schema.request import Hold, Request

STORE_LABELS = {"job", "instance", "service_name", "service_instance_id"}
LABELS = {
    series_name(metric): STORE_LABELS
    | set(map(label_name, metric.labels))
    | ({"le"} if metric.bounds else set())
    for metric in names.METRICS
}
VALUES = {
    "vllm_outcome": set(names.OUTCOMES),
    "vllm_cause_name": set(CAUSES),
    "vllm_stream_held_by": set(re.findall(r"`(\w+)`", meanings_in(Hold)["vllm.stream.held.by"])),
}
# Still exported, but the time by cause shows the same and more.
SUPERSEDED = (names.PHASE_TIME, names.WAIT_TIME)
QUERIES = {
    **{f"{title}: {legend}": query for (title, legend), query in shipped.PROMQL.items()},
    **{name: rule["expr"] for name, rule in shipped.ALERTS.items()},
    **{name: query for name, query in shipped.RECORDED.items() if "vector(" not in query},
    **{f"{variable} filter": shipped.listing(variable) for variable in ("service", "replica")},
    **{
        f"{variable} filter": "sum by ({1}) ({0})".format(*shipped.label_filter(variable))
        for variable in ("model", "tenant")
    },
}


def nodes(expression, kind):
    found = []
    promql_parser.walk(expression, lambda node: found.append(node))
    return [node for node in found if isinstance(node, kind)]


def selectors(expression):
    ranges = nodes(expression, promql_parser.MatrixSelector)
    found = nodes(expression, promql_parser.VectorSelector) + [r.vector_selector for r in ranges]
    return [selector for selector in found if selector.name not in shipped.RECORDED]


def parse(query):
    return promql_parser.parse(shipped.interpolate(query))


@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")
def test_the_dashboard_is_current():
    assert FILE.read_text(encoding="utf-8") == render(), "run: python -m dashboards.generator"


@pytest.mark.parametrize("name", QUERIES)
def test_a_query_uses_only_exported_metrics_labels_and_values(name):
    expression = parse(QUERIES[name])
    assert nodes(expression, (promql_parser.VectorSelector, promql_parser.MatrixSelector))
    for selector in selectors(expression):
        assert selector.name in LABELS
        for matcher in selector.matchers.matchers:
            assert matcher.name in LABELS[selector.name]
            if matcher.name in VALUES:
                for pattern in matcher.value.split("|"):
                    assert any(re.fullmatch(pattern, value) for value in VALUES[matcher.name])
    made_up = {"service", "replica"}
    for aggregate in nodes(expression, promql_parser.AggregateExpr):
        grouped_by = set(aggregate.modifier.labels if aggregate.modifier else ())
        for selector in selectors(aggregate):
            assert grouped_by <= LABELS[selector.name] | made_up


def test_every_alert_has_a_runbook_entry():
    manual = (shipped.DIRECTORY.parent / "docs/runbook.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^\| `(Vllm\w+)`", manual, re.MULTILINE)) == set(shipped.ALERTS)


def test_the_collector_keeps_the_tables_out_of_the_trace_store():
    dropped = shipped.load("collector.yaml")["processors"]["filter/tables"]["traces"]["span"]
    assert set(dropped) == {f'name == "{name}"' for name in shipped.TABLES}


def test_every_metric_is_on_the_dashboard():
    shown = {found.name for query in shipped.PROMQL.values() for found in selectors(parse(query))}
    assert shown == set(LABELS) - set(map(series_name, SUPERSEDED))


def test_trace_searches_use_only_exported_attributes():
    exported = {
        *names_in(Request),
        *names_in(Freeze),
        *names_in(Crash),
    }
    used = set(re.findall(r"\bspan\.([\w.]+)", " ".join(shipped.TRACEQL.values())))
    assert used and used <= exported


def test_panels_have_their_own_id_and_place():
    assert len({panel["id"] for panel in shipped.PANELS}) == len(shipped.PANELS)
    places = [panel["gridPos"] for panel in shipped.PANELS]
    assert all(place["x"] + place["w"] <= 24 for place in places)
    for a, b in combinations(places, 2):
        assert any(
            a[start] + a[size] <= b[start] or b[start] + b[size] <= a[start]
            for start, size in ("xw", "yh")
        )


def test_every_variable_is_declared():
    used = set(re.findall(r"\$\{?([a-z]\w*)", FILE.read_text(encoding="utf-8")))
    assert used == set(shipped.VARIABLES)


def test_compose_publishes_on_loopback_and_mounts_files_that_exist():
    services = shipped.load("compose.yaml")["services"].values()
    ports = [port for service in services for port in service.get("ports", ())]
    assert ports and all(port.startswith("127.0.0.1:") for port in ports)
    mounts = [volume.split(":")[0] for service in services for volume in service["volumes"]]
    mounted = {shipped.DIRECTORY / source for source in mounts if source.startswith("./")}
    assert all(file.is_file() for file in mounted)
    assert mounted >= set((shipped.DIRECTORY / "compose").iterdir())
