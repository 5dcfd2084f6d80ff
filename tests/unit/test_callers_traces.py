"""A back end may route a trace to the caller who began it, so it holds no other tenant."""

import re
from unittest import mock

import pytest
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.unit.busy import Busy
from tests.unit.scenario import MS, Script
from vllm_tracing.daemon.export.plugins.kinds import ProcessorPlugin
from vllm_tracing.daemon.export.plugins.sdk_spans import Converter, with_edits
from vllm_tracing.daemon.recorder import Recorder
from vllm_tracing.daemon.request_log import RequestLog
from vllm_tracing.schema import records as r
from vllm_tracing.schema.records import Parent

CALLER = Parent("c" * 16, "", is_remote=True, has_random_trace_id=False)


@pytest.fixture(autouse=True)
def _tenants(monkeypatch):
    monkeypatch.setenv("TRACE_VLLM_TENANT", "header:x-tenant")


def stalled(victim="mine", culprit="theirs", parent=CALLER):
    """The victim's `llm_request`, and the culprit."""
    busy = Busy()
    stream = busy.arrive(20, 40, tenant=victim, parent=parent)
    for _ in range(20):
        busy.step()
    long = busy.arrive(12_000, 1, tenant=culprit)
    busy.verdicts()
    return busy.world.request_of(stream), long


@pytest.mark.parametrize("tenants", [("mine", "theirs"), (None, "theirs"), (None, None)])
def test_a_back_end_gets_nothing_of_another_tenant(tenants):
    span, long = stalled(*tenants)
    sent = span.for_back_ends()
    everything = str((sent.attributes, sent.links, sent.events))
    for secret in (long.name, "theirs", "12,000", "12000", long.join_key[r.TRACE_ID]):
        assert secret not in everything
    assert sent.attributes["vllm.culprit.span_id"] == long.join_key[r.REQUEST_SPAN_ID]
    assert sent.attributes["vllm.culprit.cause"] == "others_prefill"
    assert sent.attributes["vllm.culprit.time"] > 0.3
    assert "One other request caused" in sent.attributes["vllm.cause.text"]
    # The trace file and the recorder get this one.
    assert span.attributes["vllm.culprit.request_id"] == long.name and span.links
    assert "12,000 prompt tokens" in span.attributes["vllm.cause.text"]


@pytest.mark.parametrize(
    ("variables", "options"),
    [
        ({}, {"culprit": "mine"}),
        ({}, {"parent": None}),
        ({"TRACE_VLLM_TENANT": ""}, {"victim": None, "culprit": None}),
        ({"TRACE_VLLM_NAME_CULPRITS": "true"}, {}),
    ],
    ids=["its own tenant", "no caller", "no tenants", "asked for"],
)
def test_otherwise_it_gets_the_culprit(monkeypatch, variables, options):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    span, long = stalled(**options)
    sent = span.for_back_ends()
    assert sent.attributes["vllm.culprit.request_id"] == long.name and sent.links
    assert long.name in sent.attributes["vllm.cause.text"]


def test_with_culprits_off_not_even_the_file_has_their_size(monkeypatch):
    monkeypatch.setenv("TRACE_VLLM_NAME_CULPRITS", "false")
    span, _ = stalled()
    assert "12,000" not in str(span) and "12000" not in str(span)
    assert "vllm.culprit.span_id" not in span.attributes


def test_on_a_busy_server_no_span_of_a_caller_names_another_tenant():
    busy, tenants = Busy(slots=8), {}
    for turn in range(60):
        tenant = ("red", "green", "blue")[turn % 3]
        for _ in range(10 if turn % 20 == 6 else 1):
            prompt = 9000 if turn % 14 == 13 else 200
            request = busy.arrive(prompt, 30, tenant=f"tenant-{tenant}", parent=CALLER)
            tenants[request] = f"tenant-{tenant}"
        for _ in range(8):
            if busy.running or busy.waiting:
                busy.step()
    verdicts = busy.verdicts().values()
    kinds = {"vllm.culprit.request_id" in verdict for verdict in verdicts if verdict.culprit}
    assert kinds == {True, False}, "both a request and a whole tenant are culprits"
    spans = busy.world.spans
    for request, tenant in tenants.items():
        own = [
            span.for_back_ends() for span in spans if span.trace_id == request.join_key[r.TRACE_ID]
        ]
        words = set(re.findall(r"[\w-]+", str([(s.attributes, s.links, s.events) for s in own])))
        for other, its_tenant in tenants.items():
            if its_tenant != tenant:
                assert words.isdisjoint({its_tenant, other.name, other.join_key[r.TRACE_ID]})


@pytest.mark.parametrize(
    ("setting", "blocker", "parent", "in_the_file", "at_the_back_end"),
    [
        ("auto", "theirs", CALLER, "/tokenize", None),
        ("auto", None, CALLER, "/tokenize", None),
        ("auto", "mine", CALLER, "/tokenize", "/tokenize"),
        ("auto", "theirs", None, "/tokenize", "/tokenize"),
        ("true", "theirs", CALLER, "/tokenize", "/tokenize"),
        ("false", "theirs", CALLER, None, None),
    ],
)
@pytest.mark.parametrize("ms", [60, 900], ids=["too short for a sentence", "notable"])
def test_the_route_that_blocked_the_loop_is_its_tenants(
    monkeypatch, setting, blocker, parent, in_the_file, at_the_back_end, ms
):
    monkeypatch.setenv("TRACE_VLLM_NAME_CULPRITS", setting)
    script, key = Script(), "b" * 57
    request = script.arrive(10, tenant="mine", parent=parent, http=True)
    script.api(r.Blocker(key, None, blocker, "/tokenize", has_span=False))
    script.api(r.LoopBlocked(script.now, script.now + ms * MS, r.BY_REQUEST, key))
    script.step(prefill={request: 10}, ms=ms)
    script.finish(request)
    span = script.world().wait().request_of(request)
    assert span.attributes.get("vllm.api.blocked.route") == in_the_file
    sent = span.for_back_ends().attributes
    assert sent["vllm.api.blocked.by"] == "request"
    assert sent.get("vllm.api.blocked.route") == at_the_back_end
    assert at_the_back_end or "/tokenize" not in str(sent)


def after_an_eviction(first, second, parent):
    """The `llm_core` of the second of two requests with one prompt, of which nothing is cached."""
    script = Script(enable_prefix_caching=True)
    for tenant, its_parent in (first, None), (second, parent):
        request = script.arrive(1000, tenant=tenant, parent=its_parent)
        script.core(r.Prefix(request.serial, 256, [11, 22, 33]))
        script.step(prefill={request: 1000}, ms=500)
        script.finish(request)
    world = script.world().wait()
    assert world.core_of(request).attributes["vllm.cache.prefix.parts"] == "1-3"
    return world.core_of(request).attributes, world.request_of(request).attributes


@pytest.mark.parametrize(
    ("first", "second", "parent", "reason"),
    [
        ("theirs", "mine", CALLER, "new"),
        ("theirs", None, CALLER, None),
        ("mine", "mine", CALLER, "evicted"),
        ("theirs", "mine", None, "evicted"),
    ],
)
def test_a_caller_cannot_test_a_guess_at_another_tenants_prompt(first, second, parent, reason):
    core, request = after_an_eviction(first, second, parent)
    assert core.get("vllm.cache.miss.reason") == reason
    was_seen = reason == "evicted"
    assert core.get("vllm.cache.miss.tokens") == (768 if was_seen else None)
    assert ("vllm.cache.miss.age" in core) == ("vllm.cause.time.cache_miss" in request) == was_seen


def test_a_sentence_that_a_span_processor_hides_is_hidden_in_both_forms():
    span, _ = stalled()
    converter = Converter({})
    editable = converter.editable(span)
    assert "One other" in with_edits(span, editable).for_back_ends().attributes["vllm.cause.text"]
    editable.set_attribute("vllm.cause.text", "hidden")
    edited = with_edits(span, editable)
    assert edited.attributes["vllm.cause.text"] == "hidden"
    assert edited.for_back_ends().attributes["vllm.cause.text"] is None


@pytest.mark.parametrize("setting", ["auto", "false"])
def test_the_log_is_in_no_callers_trace_and_has_no_id_that_was_not_exported(monkeypatch, setting):
    monkeypatch.setenv("TRACE_VLLM_NAME_CULPRITS", setting)
    busy, exporter = Busy(), mock.Mock()
    victim = busy.arrive(20, 40, tenant="mine", parent=CALLER)
    for _ in range(20):
        busy.step()
    long = busy.arrive(12_000, 1, tenant="theirs")
    busy.verdicts()
    log = RequestLog(mock.Mock(exporter=exporter, recorder=Recorder(0)))
    [summary] = [each for each in busy.world.summaries if each.request.tenant == "mine"]
    log.add(summary, exported=False, recorded=True)
    log.write_now()
    [span], options = exporter.export.call_args.args[0], exporter.export.call_args.kwargs
    assert options["file_only"] and not span.parent_id
    for secret in (victim.join_key[r.TRACE_ID], victim.join_key[r.REQUEST_SPAN_ID], victim.name):
        assert secret not in str(span)
    assert long.name not in str(span) and ("theirs" in str(span)) == (setting == "auto")


class HidesTenantsOfRequests(SimpleSpanProcessor):
    """It goes by the span's name, and also exports what it is given."""

    exported, seen = InMemorySpanExporter(), []

    def __init__(self):
        super().__init__(self.exported)

    def on_end(self, span):
        self.seen.append(span)
        if span.name == "llm_request":
            span.set_attribute("vllm.tenant", span.attributes["vllm.tenant"][0])
        super().on_end(span)


def test_a_processor_of_requests_redacts_the_tables_and_exports_nothing_for_that():
    plugin = ProcessorPlugin((f"{__name__}:HidesTenantsOfRequests",), {})
    for tenant in ["alice", "bob"] * 50:
        assert plugin.redact({"vllm.tenant": tenant}) == {"vllm.tenant": tenant[0]}
    assert len(HidesTenantsOfRequests.seen) == 2
    assert not HidesTenantsOfRequests.exported.get_finished_spans()
    assert plugin.redact({"gen_ai.request.model": "on which it raises"}) == {}
    plugin.stopping.result(10)
