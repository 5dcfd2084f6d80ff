"""The shipped configuration, as judged by the programs that it is for."""

import json

from tests.backends import programs
from tests.dashboards.shipped import DIRECTORY
from tests.promtool.debian import run


def test_compose_and_its_collector_accept_their_settings(network):
    command = [programs.docker_compose(), "-f", DIRECTORY / "compose.yaml"]
    services = json.loads(run(*command, "config", "--format=json"))["services"]
    assert set(services) == {"collector", "tempo", "prometheus", "grafana"}
    published = [port for service in services.values() for port in service.get("ports", ())]
    assert {port["host_ip"] for port in published} == {"127.0.0.1"}
    network.run(
        *(programs.collector(), "validate", f"--config={DIRECTORY / 'collector.yaml'}"),
        environment=services["collector"]["environment"],
    )


def test_the_stores_refused_nothing_from_the_collector(through_collector, collector_log):
    log = collector_log.read_text()
    assert "Everything is ready" in log
    assert "\terror\t" not in log and "\twarn\t" not in log
