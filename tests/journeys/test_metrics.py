"""The OTLP metrics agree with traffic that the test knows."""

from collections import Counter

from tests.journeys.traffic import new_tokens, wait_for_fresh_metrics
from tests.support.traces import Caller
from vllm_tracing.schema import names


def totals(server):
    """Each counter's value and each histogram's count, by metric and outcome."""
    wait_for_fresh_metrics(server)
    found = Counter()
    for metric in names.METRICS:
        for point in server.receiver.latest(metric.name):
            outcome = point.attributes.get("vllm.outcome") or point.attributes.get("error.type")
            found[metric, outcome] += point.count if point.kind == "histogram" else point.value
    return found


def test_every_request_is_counted_whether_sampled_or_not(server):
    before = totals(server)
    prompt = new_tokens(50)
    replies = [
        server.complete(prompt, max_tokens=5),
        server.complete(prompt, max_tokens=7, caller=Caller(sampled=False)),
        server.complete(new_tokens(9), max_tokens=4, n=2),
    ]
    assert server.complete("word " * 2000).status == 400
    counted = totals(server) - before

    cached = replies[1].json["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert counted[names.REQUESTS, "success"] == counted[names.REQUEST_DURATION, None] == 3
    assert counted[names.REQUESTS, "validation_error"] == 1
    assert counted[names.REQUEST_DURATION, "validation_error"] == 1
    assert counted[names.TIME_TO_FIRST_TOKEN, None] == 3
    assert counted[names.TIME_PER_OUTPUT_TOKEN, None] == 3
    assert counted[names.INPUT_TOKENS, None] == sum(reply.usage[0] for reply in replies)
    assert counted[names.OUTPUT_TOKENS, None] == sum(reply.usage[1] for reply in replies)
    assert counted[names.CACHED_TOKENS, None] == cached > 0
    assert counted[names.PREEMPTIONS, None] == 0


def test_a_hang_up_is_counted_as_one(server):
    before = totals(server)
    call = server.complete("Hello", max_tokens=1000, stream=True, wait=False)
    call.next_event()
    call.hang_up()
    counted = totals(server) - before
    assert counted[names.REQUESTS, "client_disconnect"] == 1
    assert counted[names.REQUESTS, "success"] == counted[names.TIME_TO_FIRST_TOKEN, None] == 0


def test_exemplars_lead_to_traces_that_were_exported(server):
    trace = server.trace(server.complete("Hello"))
    server.complete("Hello", caller=Caller(sampled=False))
    wait_for_fresh_metrics(server)
    exported = {(t.request.trace_id, t.request.span_id) for t in server.traces()}
    linked = {exemplar[:2] for point in server.receiver.metrics for exemplar in point.exemplars}
    assert (trace.request.trace_id, trace.request.span_id) in linked
    assert linked <= exported


def test_names_and_labels_are_the_declared_ones_and_hold_no_client_text(server):
    server.complete("Hello", model="made-up-by-a-client")
    server.trace(server.complete("Hello"))
    now = totals(server)
    declared = {metric.name: metric for metric in names.METRICS}
    for point in server.receiver.metrics:
        metric = declared[point.name]
        assert (point.kind, point.unit) == (metric.kind, metric.unit)
        assert set(point.attributes) <= set(metric.labels)
        assert point.attributes.get("gen_ai.request.model", server.model) == server.model
    assert now[names.SPANS_SENT, None] > 0
    unhealthy = (names.SPANS_DROPPED, names.RECORDS_DROPPED, names.GUARD_FAILURES)
    assert [now[metric, None] for metric in (*unhealthy, names.OPEN_JOURNEYS)] == [0] * 4
