"""What the owner of a sampled fleet gets from the Collector's files and from Prometheus."""

import contextlib
import json
import math
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from pytest import approx

from tests.backends import programs
from tests.backends.fleet import REPLICAS, SERVICE, Seen, replica_server, send_traffic
from tests.backends.network import Network, eventually
from tests.backends.stores import MetricStore
from tests.dashboards import shipped
from tests.support.receiver import Receiver
from tests.support.server import free_port

SECONDS = 40
# The request log is written every 10 s, and an idle engine's step model as often.
UNTIL_FILED = 15


class Period(NamedTuple):
    file: Path
    seen: list[Seen]


class Run(NamedTuple):
    periods: dict[str, Period]
    stored: list  # The spans in the trace store.
    prometheus: MetricStore
    began: float
    ended: float

    @property
    def seen(self):
        return [each for period in self.periods.values() for each in period.seen]


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    return Network(tmp_path_factory.mktemp("fleet"))


@pytest.fixture(scope="module")
def prometheus(host):
    address = f"127.0.0.1:{free_port()}"
    command = [
        programs.prometheus(),
        f"--config.file={shipped.DIRECTORY / 'compose/prometheus.yaml'}",
        f"--storage.tsdb.path={host.directory / 'prometheus'}",
        f"--web.listen-address={address}",
        "--web.enable-remote-write-receiver",
    ]
    with host.serve("prometheus", *command, ready=f"http://{address}/api/v1/rules"):
        yield MetricStore(host, f"http://{address}")


@pytest.fixture(scope="module")
def metrics_url(host, prometheus):
    """Debian builds Prometheus without its OTLP receiver, so vmagent translates for it."""
    address = f"127.0.0.1:{free_port()}"
    command = [
        programs.vmagent(),
        f"-httpListenAddr={address}",
        "-opentelemetry.usePrometheusNaming",
        f"-remoteWrite.url={prometheus.url}/api/v1/write",
        f"-remoteWrite.relabelConfig={Path(__file__).with_name('prometheus_names.yaml')}",
        f"-remoteWrite.tmpDataPath={host.directory / 'vmagent'}",
        *("-remoteWrite.forcePromProto", "-remoteWrite.queues=1"),
    ]
    with host.serve("vmagent", *command, ready=f"http://{address}/health"):
        yield f"http://{address}/opentelemetry"


@pytest.fixture(scope="module")
def run(host, prometheus, metrics_url):
    directory = host.directory
    # The shipped ports are fixed, so it gets a loopback address of its own.
    address = f"127.{random.randint(1, 250)}.{random.randint(1, 250)}.1"
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(Receiver())
        command = [programs.collector(), f"--config={shipped.DIRECTORY / 'collector.yaml'}"]
        environment = {"LISTEN_ON": address, "TRACES_DIR": str(directory)}
        environment |= {"TRACES_URL": store.http_endpoint, "METRICS_URL": metrics_url}
        stack.enter_context(
            host.serve("collector", *command, ready=f"{address}:4318", environment=environment)
        )
        began, periods = time.time(), {}
        servers = {
            name: stack.enter_context(
                replica_server(directory, name, f"http://{address}:4317", store)
            )
            for name in REPLICAS
        }
        for server in servers.values():
            server.wait_until_ready()
        filed = stack.enter_context((directory / "traces.jsonl").open("a+b"))
        filed.seek(0)
        for seed, ratio in enumerate(("5%", "0%")):
            for server in servers.values():
                server.tool("set", f"OTEL_TRACES_SAMPLER_ARG={ratio}")
            seen = send_traffic(servers, SECONDS, seed)
            time.sleep(UNTIL_FILED)
            # As a rotation would: the second part holds nothing of the servers' start.
            periods[ratio] = Period(directory / f"traces-{seed}.jsonl", seen)
            periods[ratio].file.write_bytes(filed.read())
            (directory / f"clients-{seed}.json").write_text(json.dumps([s._asdict() for s in seen]))
        ended = time.time()
        servers["busy"].stop()
        for pid in servers["slow"].family():
            os.kill(pid, signal.SIGSTOP)
        for pid in servers["slow"].family():
            os.kill(pid, signal.SIGKILL)
        yield Run(periods, store.spans, prometheus, began, ended)


@pytest.fixture(params=["5%", "0%"])
def period(request, run):
    return run.periods[request.param]


def tool(*words):
    command = [sys.executable, "-m", "vllm_tracing", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def explained(period):
    return json.loads(tool("explain", period.file, "--json"))


def server_name(explained, replica):
    names = {s["resource"]["service.instance.id"][:-9]: s["name"] for s in explained["servers"]}
    return names[replica]


def test_counts_and_tenants_are_the_clients(period, explained):
    assert explained["requests"] == len(period.seen)
    tenants = {tenant["value"]: tenant for tenant in explained["tenants"]}
    sent = Counter(seen.tenant for seen in period.seen)
    assert {name: tenant["requests"] for name, tenant in tenants.items()} == sent
    for name, tenant in tenants.items():
        prompts = [seen.input_tokens for seen in period.seen if seen.tenant == name]
        assert tenant["mean_input_tokens"] == approx(np.mean(prompts), rel=0.01)


@pytest.mark.parametrize("measure", ["first_token", "per_token", "duration"])
def test_percentiles_are_the_clients(period, explained, measure):
    times = [getattr(seen, measure) for seen in period.seen]
    for rank in (50, 90, 99):
        expected = np.percentile(times, rank, method="inverted_cdf")
        assert explained["latency"][measure][f"p{rank}"] == approx(expected, rel=0.05), rank


def test_attainment_by_the_servers_own_limits_is_the_clients(period, explained):
    expected = np.mean([seen.met_the_slo for seen in period.seen])
    assert 0.2 < expected < 0.9
    assert explained["slo"]["attainment"] == approx(expected, abs=0.02)


def test_explain_names_the_slow_replica_and_not_the_busy_one(explained):
    (slow,) = explained["slow_servers"]
    assert slow["server"] == server_name(explained, "slow")
    assert slow["factor"] == approx(1.3, rel=0.07)


def test_every_command_takes_a_later_part_of_the_files(run, tmp_path):
    before, after = (period.file for period in run.periods.values())
    sent = [seen for seen in run.periods["0%"].seen if seen.replica == "usual"]
    tool("report", after, "-o", tmp_path / "report.html")
    assert json.loads(tool("compare", before, after, "--json"))["settings"] == []
    name = server_name(json.loads(tool("explain", after, "--json")), "usual")
    one = after, "--where", f"server={name}"
    assert len(tool("workload", *one).splitlines()) == len(sent)
    tool("whatif", *one, "--json", "--max-num-seqs", "4")
    loose = "--slo", "ttft=3s,tpot=200ms"
    assert all(seen.first_token < 3 and seen.per_token < 0.2 for seen in sent)
    assert json.loads(tool("capacity", *one, *loose, "--json"))["max_load"] > 1


def test_the_trace_store_gets_traces_and_no_tables(run):
    stored = Counter(span.name for span in run.stored)
    assert not stored.keys() & set(shipped.TABLES)
    requests = [span.attributes for span in run.stored if span.name == "llm_request"]
    assert 0 < sum("vllm.kept_for" not in request for request in requests) < 0.1 * len(run.seen)
    misses = sum(not seen.met_the_slo for seen in run.seen)
    assert sum("vllm.slo.missed" in request for request in requests) == approx(misses, rel=0.1)


def shown(run, title, legend=None):
    """A panel's figure for the whole run."""
    (key,) = [key for key in shipped.PROMQL if key[0] == title and legend in (None, key[1])]
    query = shipped.interpolate(shipped.PROMQL[key], window="1h", service=SERVICE)
    label = shipped.legend_label(key[1])
    return {
        labels[label].rpartition("-")[0] if label == "replica" else labels.get(label): value
        for labels, value in run.prometheus.instant(query, run.ended)
    }


def test_prometheus_answers_every_panel(run):
    for (title, legend), query in shipped.PROMQL.items():
        query = shipped.interpolate(query, window="30s", service=SERVICE)
        # A quantile of no requests is not a number.
        values = [v for v in run.prometheus.graph(query, run.began, run.ended) if not math.isnan(v)]
        assert all(0 <= value < math.inf for value in values), (title, legend)
        assert values or title in shipped.MAY_BE_EMPTY, (title, legend)


def test_the_dashboard_has_the_clients_attainment(run):
    assert shown(run, "Requests")[None] == approx(len(run.seen), rel=0.01)
    met = np.mean([seen.met_the_slo for seen in run.seen])
    assert shown(run, "Attainment")[None] == approx(met, abs=0.02)


def test_the_dashboard_tells_the_slow_replica_from_the_busy_one(run):
    for title, field in (("Slowest at equal work", "slowness"), ("Most load", "load")):
        expected = {name: getattr(replica, field) for name, replica in REPLICAS.items()}
        assert shown(run, title) == approx(expected, rel=0.07)


def test_the_rules_run_and_name_the_slow_replica(run):
    def pending():
        found = run.prometheus.instant('ALERTS{alertname="VllmReplicaSlow"}', time.time())
        return [labels["instance"].rpartition("-")[0] for labels, _ in found]

    assert eventually(pending, "VllmReplicaSlow") == ["slow"]
    groups = run.prometheus.ask("rules")["groups"]
    assert {rule["health"] for group in groups for rule in group["rules"]} == {"ok"}


def test_a_killed_replica_is_silent_and_a_stopped_one_is_not(run):
    time.sleep(max(run.ended + 30 - time.time(), 0))
    query = shipped.ALERTS["VllmReplicaSilent"]["expr"].replace("[3m]", "[10s]")
    silent = run.prometheus.instant(query, time.time())
    assert [labels["instance"].rpartition("-")[0] for labels, _ in silent] == ["slow"]
