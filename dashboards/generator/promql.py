"""PromQL over our metrics, under the names that Prometheus-style stores give to OTLP."""

from vllm_tracing.schema.names import Metric

MODEL = "gen_ai_request_model"
TENANT = "vllm_tenant"
WINDOW = "$__rate_interval"
WHOLE_RANGE = "$__range"

# Prometheus keeps the service in `job` (after its namespace), VictoriaMetrics in `service_name`.
# The empty alternatives match the label that a store lacks, so one dashboard serves both.
SERVICE_FILTER = ('job=~"(.*/)?($service)|"', 'service_name=~"$service|"')
REPLICA_FILTER = ('instance=~"$replica|"', 'service_instance_id=~"$replica|"')
SERVICE = "job, service_name"
REPLICA = f"{SERVICE}, instance, service_instance_id"


def label_name(attribute: str) -> str:
    return attribute.replace(".", "_")


def series_name(metric: Metric) -> str:
    """For a histogram, the name of its buckets."""
    unit = "_seconds" if metric.unit == "s" else ""
    suffix = {"counter": "_total", "histogram": "_bucket", "gauge": ""}[metric.kind]
    return label_name(metric.name) + unit + suffix


def select(metric: Metric, *matchers: str, peers: bool = False) -> str:
    """Its series for the chosen services, models and, unless `peers` are wanted, replicas."""
    chosen = SERVICE_FILTER if peers else (*SERVICE_FILTER, *REPLICA_FILTER)
    model = [f'{MODEL}=~"$model"'] if MODEL in map(label_name, metric.labels) else []
    return f"{series_name(metric)}{{{', '.join([*chosen, *model, *matchers])}}}"


def _sum(expression: str, by: str) -> str:
    return f"sum by ({by}) ({expression})" if by else f"sum({expression})"


def rate(metric: Metric, *matchers: str, by: str = "") -> str:
    return _sum(f"rate({select(metric, *matchers)}[{WINDOW}])", by)


def peak(metric: Metric, window: str = WINDOW) -> str:
    return f"max(max_over_time({select(metric)}[{window}]))"


def recent(metric: Metric, *matchers: str, by: str = "", window: str = WINDOW) -> str:
    """For ratios. VictoriaMetrics' rate() divides by each series' own age, which skews them."""
    return _sum(f"increase({select(metric, *matchers)}[{window}])", by)


def total(metric: Metric, *matchers: str, by: str = "") -> str:
    return recent(metric, *matchers, by=by, window=WHOLE_RANGE)


def quantile(
    share: float, metric: Metric, *matchers: str, by: str = "", window: str = WINDOW
) -> str:
    buckets = recent(metric, *matchers, by=f"{by}, le" if by else "le", window=window)
    return f"histogram_quantile({share}, {buckets})"


def ratio(part: str, whole: str) -> str:
    """Zero if the part never happened, and no point at all without traffic."""
    return f"({part} or vector(0)) / ({whole} > 0)"


def each_over(parts: str, whole: str) -> str:
    return f"{parts} / on () group_left () ({whole} > 0)"


def or_zero(rare: str, steady: str) -> str:
    """Zero where a counter that starts with its first event has no series, if `steady` has one."""
    return f"({rare} or 0 * {steady})"


def name_the_unlabelled(expression: str, label: str) -> str:
    return f'label_replace({expression}, "{label}", "(none)", "{label}", "")'


def name_the_replica(expression: str) -> str:
    """Adds the label `replica`, from whichever label the store has."""
    from_instance = f'label_replace({expression}, "replica", "$1", "instance", "(.+)")'
    return f'label_replace({from_instance}, "replica", "$1", "service_instance_id", "(.+)")'


def replicas(metric: Metric) -> str:
    """One series for each replica of the chosen services that reported the metric."""
    seen = f"last_over_time({select(metric, peers=True)}[{WHOLE_RANGE}])"
    return f"group by (replica) ({name_the_replica(seen)})"


def services(metric: Metric) -> str:
    """One series for each service that reported the metric, with its name in `service`."""
    seen = f"last_over_time({series_name(metric)}[{WHOLE_RANGE}])"
    from_job = f'label_replace({seen}, "service", "$1", "job", "(?:.*/)?(.+)")'
    from_either = f'label_replace({from_job}, "service", "$1", "service_name", "(.+)")'
    return f"group by (service) ({from_either})"
