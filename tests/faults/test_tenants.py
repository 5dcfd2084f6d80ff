"""More tenants than the metrics and `status` have room for."""

import itertools

from tests.faults.rig import running_rig
from tests.support.receiver import Receiver
from tests.support.waiting import eventually
from vllm_tracing.daemon.export.metrics.tenant_labels import TenantLabels
from vllm_tracing.daemon.export.otlp.instruments import Instruments
from vllm_tracing.schema import names

SECOND = 10**9


def serve(rig, tenant, tokens):
    script = rig.script
    request = rig.arrive(tenant=tenant)
    script.step(prefill={request: request.prompt}, ms=2)
    for _ in range(tokens - 1):
        script.step([request], ms=2)
    script.finish(request)
    rig.send()


def test_a_heavy_latecomer_gets_a_label_and_no_tenant_passes_for_the_rest(capfd):
    small = ["other", "(other)", *(f"small-{number}" for number in range(600))]
    with Receiver() as receiver:
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.grpc_endpoint,
            "TRACE_VLLM_TENANT": "user",
        }
        with running_rig(OTEL_METRIC_EXPORT_INTERVAL=200, **variables) as rig:
            for tenant in small:
                serve(rig, tenant, tokens=2)
            for _ in range(5):
                serve(rig, "heavy", tokens=100)
            assert rig.flush()
            first, second, *_ = rig.status()["tenants"]
            assert [first["tenant"], second["tenant"]] == ["(other)", "heavy"]

            def counted():
                totals = {}
                for point in receiver.latest(names.CAUSE_REQUESTS.name):
                    tenant = point.attributes["vllm.tenant"]
                    totals[tenant] = totals.get(tenant, 0) + point.value
                return totals if sum(totals.values()) == len(small) + 5 else None

            totals = eventually(counted, "the metrics")
            assert (totals["heavy"], totals["other"], totals["\\(other)"]) == (5, 1, 1)
            assert totals["(other)"] == len(small) - 50
    assert capfd.readouterr().err.count("over 50 tenants") == 1


def test_clients_that_make_up_names_cannot_make_up_series():
    """On a quiet server each request is a large share of the recent use."""
    tenants, names = TenantLabels(Instruments(enabled=True)), map(str, itertools.count())
    labels = {tenants.label(next(names), 1.0, at * SECOND) for at in range(0, 3600, 5)}
    assert len(labels) <= 50 + 50 + 60 + 1
