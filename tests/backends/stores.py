"""Reads back from the stores, and what a run of the demo knows without us."""

import json
import re

from vllm_tracing import simulator

PHOENIX = "http://127.0.0.1:6006"
VICTORIA = "http://127.0.0.1:8428"
COLLECTOR_GRPC = "http://127.0.0.1:4317"
COLLECTOR_HTTP = "http://127.0.0.1:4318"


class Demo:
    """`service` is also its project in Phoenix."""

    def __init__(self, service, directory, started, ended):
        self.service, self.started, self.ended = service, started, ended
        lines = (directory / "requests.jsonl").read_text().splitlines()
        self.requests = [json.loads(line) for line in lines]
        self.served = [request for request in self.requests if request["status"] == 200]
        self.completed = [request for request in self.served if not request["hung_up"]]
        self.log = (directory / "server.log").read_text()
        self._vllm_metrics = (directory / "vllm-metrics.txt").read_text()
        # Offline, vLLM's API keeps the hub's name for the model, but its engine takes the path.
        self.model_names = {simulator.MODEL, *re.findall('model_name="(.+?)"', self._vllm_metrics)}

    def named(self, prefix):
        """An incident that did not happen is staged again, under a longer name."""
        return [request for request in self.requests if request["name"].startswith(prefix)]

    def vllm_counter(self, name):
        values = re.findall(rf"^vllm:{name}\{{.*\}} (\S+)$", self._vllm_metrics, re.MULTILINE)
        assert values, f"vLLM has no metric {name}"
        return sum(map(float, values))


def cached_tokens(request):
    return (request["usage"].get("prompt_tokens_details") or {}).get("cached_tokens") or 0


class Phoenix:
    def __init__(self, network):
        self._network = network

    def spans(self, project):
        projects = self._network.get_json(f"{PHOENIX}/v1/projects")["data"]
        if project not in [known["name"] for known in projects]:
            return []
        page = self._network.get_json(f"{PHOENIX}/v1/projects/{project}/spans", limit=1000)
        assert not page["next_cursor"]
        return page["data"]

    def project_id(self, project):
        return self._network.get_json(f"{PHOENIX}/v1/projects/{project}")["data"]["id"]


class MetricStore:
    """Prometheus' HTTP API."""

    def __init__(self, network, url):
        self._network, self.url = network, url

    def ask(self, path, **parameters):
        return self._network.get_json(f"{self.url}/api/v1/{path}", nocache=1, **parameters)["data"]

    def instant(self, query, at):
        results = self.ask("query", query=query, time=at)["result"]
        return [(result["metric"], float(result["value"][1])) for result in results]

    def graph(self, query, start, end):
        results = self.ask("query_range", query=query, start=start, end=end, step="1s")["result"]
        return [float(value) for result in results for _, value in result["values"]]

    def label_values(self, selector, label):
        return self.ask(f"label/{label}/values", **{"match[]": selector})


class Victoria(MetricStore):
    def flush(self):
        self._network.get(f"{self.url}/internal/force_flush")

    def samples(self, selector):
        lines = self._network.get(f"{self.url}/api/v1/export", **{"match[]": selector})
        return [json.loads(line) for line in lines.splitlines()]
