"""What goes first when journeys finish faster than their spans can be built."""

from tests.support.receiver import Receiver
from tests.unit.scenario import Script
from vllm_tracing.daemon import publisher
from vllm_tracing.otlp.exporter import Exporter


def test_whole_traces_are_shed_and_counted_and_failed_ones_are_kept(monkeypatch, capsys):
    monkeypatch.setattr(publisher, "MAX_WAITING", 5)
    script = Script()
    for _ in range(10):
        script.finish(script.streaming())
    for request in [script.streaming(), script.streaming()]:
        script.core_ends(request, "error")
        script.api_ends(request, "error")
    with Receiver() as receiver:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.grpc_endpoint)
        exporter = Exporter()
        queue = publisher.Publisher(exporter)
        for journey in script.world().journeys:
            queue.accept(journey)
        queue.publish(60)
        exporter.shutdown(20)
        failed = [span.failed for span in receiver.spans if span.name == "llm_request"]
        assert (sorted(failed), len(receiver.spans)) == ([False] * 3 + [True] * 2, 5 * 5)
    assert queue.shed == 7
    assert f"{7 * 5} spans dropped in all" in capsys.readouterr().err
