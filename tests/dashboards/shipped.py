"""The files in dashboards/, read as Grafana and Prometheus read them."""

import json
import re
from pathlib import Path

import yaml

from vllm_tracing.schema import names

DIRECTORY = Path(__file__).parents[2] / "dashboards"
DASHBOARD = json.loads((DIRECTORY / "vllm-tracing.json").read_text(encoding="utf-8"))
VARIABLES = {variable["name"]: variable for variable in DASHBOARD["templating"]["list"]}
PANELS = [panel for top in DASHBOARD["panels"] for panel in (top, *top.get("panels", ()))]
# The spans that only the commands read.
TABLES = (names.REQUEST_LOG_SPAN, names.TIMELINE_SPAN, names.STEP_MODEL_SPAN, names.COVERAGE_SPAN)
# These panels have a series only once there is something to count, which is up to the host's load
# and to sampling. The promtool suite gives them figures.
MAY_BE_EMPTY = ("Streams held", "Unusual losses", "Slow steps", "Traces over the keep rate")


def load(name):
    return yaml.safe_load((DIRECTORY / name).read_text(encoding="utf-8"))


def _queries(kind, field):
    return {
        (panel["title"], target.get("legendFormat")): target[field]
        for panel in PANELS
        for target in panel.get("targets", ())
        if target["datasource"]["type"] == kind
    }


# By panel title and legend.
PROMQL = _queries("prometheus", "expr")
TRACEQL = _queries("tempo", "query")
_RULES = [rule for group in load("alerts.yaml")["groups"] for rule in group["rules"]]
ALERTS = {rule["alert"]: rule for rule in _RULES if "alert" in rule}
RECORDED = {rule["record"]: rule["expr"] for rule in _RULES if "record" in rule}


def listing(variable):
    """The query whose series a variable offers."""
    return re.fullmatch(r"query_result\((.+)\)", VARIABLES[variable]["query"])[1]


def label_filter(variable):
    """The selector and the label from which a variable takes its values."""
    return re.fullmatch(r"label_values\((.+), (\w+)\)", VARIABLES[variable]["query"]).groups()


def interpolate(query, *, window="5m", **chosen):
    values = {"__range": window, "__rate_interval": window}
    values |= dict.fromkeys(("service", "replica", "model", "tenant"), ".*") | chosen
    return re.sub(r"\$([a-z_]+)", lambda variable: values[variable[1]], query)


def legend_label(legend):
    """The label that tells a query's series apart, or None if it draws one line."""
    found = re.search(r"{{(\w+)}}", legend)
    return found and found[1]
