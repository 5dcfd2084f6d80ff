"""What the keep rate leaves out reaches the back end. The records are made up."""

from tests.faults.rig import running_rig
from tests.support.receiver import Receiver
from tests.support.waiting import eventually
from vllm_tracing.schema import names
from vllm_tracing.schema import records as r


def test_traces_over_the_keep_rate_are_counted_by_reason():
    """A rate of 0.01 a second allows one at once."""
    with (
        Receiver() as receiver,
        running_rig(
            OTEL_EXPORTER_OTLP_ENDPOINT=receiver.grpc_endpoint,
            OTEL_METRIC_EXPORT_INTERVAL=200,
            TRACE_VLLM_KEEP_RATE=0.01,
        ) as rig,
    ):
        rig.serve(20, decision=r.OUTSIDE_RATIO, ending="client_disconnect")
        rig.serve(1, decision=r.OUTSIDE_RATIO, ending="error")

        def over_limit():
            points = receiver.latest(names.TRACES_OVER_LIMIT.name)
            return {point.attributes["vllm.kept_for"]: point.value for point in points}

        eventually(lambda: over_limit() == {"aborted": 19, "error": 0}, "the counts")
