"""Third-party exporters, samplers and span processors, found as installed packages are."""

import os
import random
import subprocess
import sys

import pytest
from msgspec.structs import replace
from opentelemetry.sdk.trace import ReadableSpan

from tests.export.samples import eventually, numbers, sink, trace, warnings
from tests.support import example_plugins as examples
from tests.support.example_plugins import PROMPT, REDACTOR
from tests.support.receiver import Receiver, spans_in_file
from vllm_tracing.daemon.export.otlp.model import KIND_SERVER, Event, Link, Span, Withheld
from vllm_tracing.daemon.export.plugins import kinds
from vllm_tracing.probe.activation import Instrumentor
from vllm_tracing.schema import names, settings

HTTP_PROVIDER = "OTEL_PYTHON_EXPORTER_OTLP_HTTP_CREDENTIAL_PROVIDER"
GRPC_PROVIDER = "OTEL_PYTHON_EXPORTER_OTLP_GRPC_TRACES_CREDENTIAL_PROVIDER"


@pytest.fixture(autouse=True)
def installed(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(examples.install_examples(tmp_path / "site"))
    examples.released.clear()
    yield
    examples.released.set()


def request(request_id="r", trace_id="ab" * 16, parent_id=""):
    attributes = {"gen_ai.request.id": request_id, "gen_ai.request.model": "m", "input": PROMPT}
    events = [Event("seen", 1, {"prompt": PROMPT, "count": 1})]
    return [Span(trace_id, "cd" * 8, parent_id, "llm_request", 1, 2, attributes, events)]


def awkward_trace():
    values = {"int": -(2**63), "huge": 2**70, "float": 0.1, "bool": True, "unknown": None}
    values |= {
        "text": "é😀\ud800" * 9,
        "list": ["a", "bcdefgh"],
        "gen_ai.input.messages": "[1234567]",
    }
    events = [Event(f"event {n}", 10 + n, values if n else {}) for n in range(5)]
    links = [Link(f"{n:032x}", f"{n:016x}") for n in (1, 2, 3)]
    root = Span("ab" * 16, "01" * 8, "ef" * 8, "llm_request", 10, 2**63, values, events, links)
    root = replace(
        root, kind=KIND_SERVER, failed=True, trace_state="a=1,b=2", parent_is_remote=True
    )
    return [root, Span(root.trace_id, "02" * 8, root.span_id, "llm_core", 11, 12, {})]


@pytest.mark.parametrize("limited", [False, True])
def test_our_encoder_and_the_official_one_give_the_same_otlp(start, receiver, protocol, limited):
    limits = {"ATTRIBUTE_COUNT": 4, "SPAN_EVENT_COUNT": 3, "SPAN_LINK_COUNT": 2}
    limits["ATTRIBUTE_VALUE_LENGTH"] = 5
    official = "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http"
    variables = {f"OTEL_{name}_LIMIT": value for name, value in limits.items() if limited}
    exporter = start(protocol, OTEL_TRACES_EXPORTER=f"otlp,{official}", **variables)
    exporter.export(awkward_trace(), important=False)
    assert exporter.flush(60)
    agents = sorted(call.headers["user-agent"].startswith("vllm-") for call in receiver.calls)
    assert agents == [False, True] and len(receiver.spans) == 4
    for span in receiver.spans:
        # The official encoder leaves out the W3C flags, and spells out some empty defaults.
        span.proto.flags &= ~0xFF
        for link in span.proto.links:
            link.flags = 0
        if not span.failed:
            span.proto.ClearField("status")
    one, other = receiver.spans[:2], receiver.spans[2:]
    assert one == other
    assert [span.proto for span in one] == [span.proto for span in other]


def test_the_zipkin_exporter_alone(start, receiver, logged):
    with examples.zipkin_server() as (url, received):
        exporter = start(OTEL_TRACES_EXPORTER="zipkin_json", OTEL_EXPORTER_ZIPKIN_ENDPOINT=url)
        exporter.export(request(), important=False)
        assert exporter.flush(60)
    [span] = received
    assert (span["traceId"], span["tags"]["gen_ai.request.id"]) == ("ab" * 16, "r")
    assert span["localEndpoint"]["serviceName"] == "vllm"
    assert receiver.calls == logged == []


def test_a_credential_provider_selects_http_and_gives_the_session(start, receiver, logged):
    variables = {HTTP_PROVIDER: "example", "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.http_endpoint}
    exporter = start("grpc", OTEL_METRICS_EXPORTER="otlp", **variables)
    receiver.fail(503, times=1)
    exporter.export(trace(0), important=False)
    assert exporter.flush(60, retry=True) and len(receiver.spans) == 5
    exporter.shutdown(60)
    keys = {call.signal: call.headers["x-provided-key"] for call in receiver.calls}
    assert keys == dict.fromkeys(["traces", "metrics"], "from the provider")
    assert [point.value for point in receiver.latest(names.SPANS_SENT.name)] == [5]


def test_a_provided_session_reports_an_outage_without_the_urls_secret(start, receiver):
    url = f"{receiver.http_endpoint}?key=s3cr3t"
    exporter = start("http", OTEL_EXPORTER_OTLP_ENDPOINT=url, **{HTTP_PROVIDER: "example"})
    receiver.stop()
    exporter.export(trace(0), important=False)
    assert not exporter.flush(60) and sink(exporter)["last_error"] == "Connection refused"


def test_a_credential_provider_selects_grpc_with_tls(start, pki):
    os.environ["EXAMPLE_CA"] = pki.ca
    with Receiver(certificate=pki.server[0], key=pki.server[1]) as secure:
        variables = {GRPC_PROVIDER: f"{examples.__name__}:channel_credentials"}
        variables["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"127.0.0.1:{secure.grpc_port}"
        exporter = start("http", **variables)
        exporter.export(trace(0), important=False)
        assert exporter.flush(60) and len(secure.spans) == 5
        assert secure.calls[0].headers["x-provided-key"] == "from the provider"


@pytest.mark.parametrize(
    "name, cause", [("absent", "no installed package"), ("os:getpid", "gives no Session")]
)
def test_nothing_is_sent_or_lost_without_the_providers_credentials(start, receiver, name, cause):
    exporter = start("http", **{HTTP_PROVIDER: name})
    exporter.export(trace(0), important=False)
    assert not exporter.flush(60) and cause in sink(exporter)["last_error"]
    assert (receiver.calls, sink(exporter)["queued"]) == ([], 5)


def test_the_official_exporter_gets_the_users_endpoint_and_not_vllms_flag(start, receiver):
    with Receiver() as flag:
        variables = dict.fromkeys(
            [settings.BUILTIN_ENDPOINT, "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"], flag.grpc_endpoint
        )
        exporter = start(OTEL_TRACES_EXPORTER="otlp_proto_grpc", **variables)
        exporter.export(trace(0), important=False)
        assert exporter.flush(60) and (len(receiver.spans), flag.calls) == (5, [])


def test_exporters_that_fail_or_hang_cost_only_their_own_spans(start, receiver, logged):
    exporter = start(OTEL_TRACES_EXPORTER="raising,hanging,broken,absent,recording,otlp")
    for number in range(3):
        exporter.export(trace(number), important=False)
    receiver.wait_for(lambda spans: len(spans) == 15)
    eventually(lambda: sink(exporter, "recording")["sent"] == 15)
    for name in ("raising", "broken", "absent"):
        eventually(lambda name=name: sink(exporter, name)["dropped_by"] == {"refused": 15})
    exporter.shutdown(1, longest=600)
    assert sink(exporter, "hanging")["dropped_by"] == {"closed": 15}
    recording = examples.RecordingExporter.latest
    assert all(isinstance(span, ReadableSpan) for span in recording.spans)
    eventually(lambda: recording.shutdowns == 1)
    log = "\n".join(logged)
    assert "raised SystemExit" in log and "No module named 'no_such_module'" in log
    assert "no installed package offers it" in log and PROMPT not in log


@pytest.mark.parametrize("chosen, has_room", [("slow", False), ("slow,otlp", True)])
def test_a_slow_exporter_sets_the_pace_only_when_it_is_alone(start, receiver, chosen, has_room):
    limits = {"OTEL_BSP_MAX_QUEUE_SIZE": 4000, "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": 10}
    exporter = start(OTEL_TRACES_EXPORTER=chosen, **limits)
    for number in range(390):
        exporter.export(trace(number, spans=10), important=False)
    eventually(lambda: exporter.has_room() == has_room)
    assert sink(exporter, "slow")["queued"] > 2000


def test_the_processor_comes_before_every_destination(start, receiver, tmp_path):
    path = tmp_path / "traces.jsonl"
    exporter = start(
        TRACE_VLLM_SPAN_PROCESSOR=REDACTOR,
        TRACE_VLLM_FILE=path,
        OTEL_TRACES_EXPORTER="otlp,otlp_proto_grpc",
    )
    exporter.export(request(), important=False, repeat_as="settings")
    assert exporter.flush(60)
    (tmp_path / "dump").write_bytes(exporter.encode_line(request()))
    spans = receiver.spans + spans_in_file(path) + spans_in_file(tmp_path / "dump")
    expected = {"gen_ai.request.id": "r", "gen_ai.request.model": "hidden", "team": "search"}
    assert [(s.attributes, s.events[0].attributes) for s in spans] == [(expected, {"count": 1})] * 4


def test_a_processor_that_changes_nothing_loses_nothing(start, receiver):
    exporters = start(), start(TRACE_VLLM_SPAN_PROCESSOR="opentelemetry.sdk.trace:SpanProcessor")
    one, other = (each.encode_line(awkward_trace()).split(b"scopeSpans")[1] for each in exporters)
    assert one == other


def test_a_trace_on_which_the_processor_fails_is_dropped(start, receiver, logged, monkeypatch):
    exporter = start(TRACE_VLLM_SPAN_PROCESSOR=REDACTOR)
    for request_id in ("raise", "first"):
        exporter.export(request(request_id), important=False)
    with monkeypatch.context() as patch:
        patch.setattr(kinds, "PROCESSOR_TIMEOUT", 0.05)
        exporter.export(request("hang"), important=False)
    exporter.export(request("while it is stuck"), important=False)
    assert exporter.encode_line(request()) == b""
    assert sink(exporter)["dropped_by"] == {"processor": 3}
    examples.released.set()
    eventually(lambda: exporter.encode_line(request()))
    exporter.export(request("second"), important=False)
    assert exporter.flush(60)
    assert [span.attributes["gen_ai.request.id"] for span in receiver.spans] == ["first", "second"]
    [warning] = warnings(logged)
    assert "raised ValueError" in warning and "dropped" in warning and PROMPT not in warning


@pytest.mark.parametrize("name", ["absent", "absent:Processor", "os:sep", "two words", "a:b:c"])
def test_nothing_gets_past_a_processor_that_cannot_be_loaded(start, receiver, logged, name):
    exporter = start(TRACE_VLLM_SPAN_PROCESSOR=name)
    exporter.export(trace(0), important=False)
    exporter.shutdown(10)
    assert numbers(receiver.spans) == [] and sink(exporter)["dropped"] == 5
    assert f"The span processor {name} failed" in logged[0]
    assert "5 spans dropped in all" in logged[-1] and "span processor" in logged[-1]


def test_a_sampler_gets_its_argument_and_its_attributes_are_kept(start, logged):
    os.environ.update(OTEL_TRACES_SAMPLER="example", OTEL_TRACES_SAMPLER_ARG="batch")
    exporter = start()
    assert exporter.sampler.sample(request("batch-1")) == []
    assert exporter.sampler.sample(request())[0].attributes["sampler.type"] == "example"
    exporter.shutdown(10)
    assert logged == []


@pytest.mark.parametrize("name", ["raising", "slow", "jaeger_remote"])
def test_a_failed_sampler_says_so_and_keeps_one_percent(start, name, logged):
    os.environ["OTEL_TRACES_SAMPLER"] = name
    exporter, ids = start(), random.Random(1)
    traces = [request(trace_id=f"{ids.getrandbits(128):032x}") for _ in range(2000)]
    assert 10 <= sum(bool(exporter.sampler.sample(each)) for each in traces) <= 45
    assert exporter.sampler.sample(request(parent_id="ef" * 8))
    exporter.shutdown(10)
    [warning] = logged
    assert f"The sampler {name} failed" in warning and "1% of requests" in warning
    assert exporter.health()["plugins"][0]["failures"] > 1900 and PROMPT not in warning


def test_an_editable_install_is_found_although_site_is_off(tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / "mine.py").write_text("value = 7")
    hook = f"import sys; sys.path.append({str(tmp_path / 'source')!r})"
    (tmp_path / "__editable__.mine-1.0.pth").write_text(hook)
    (tmp_path / "another_tracer.pth").write_text("import os; os._exit(3)")
    script = "from vllm_tracing.daemon.export.plugins.loading import find"
    script += "; assert find('mine:value', '') == 7"
    path = os.pathsep.join([str(tmp_path), *sys.path])
    subprocess.run([sys.executable, "-S", "-c", script], env={"PYTHONPATH": path}, check=True)


def test_what_cannot_be_honoured_gets_a_line_with_the_alternative(start, logged):
    os.environ.update(OTEL_CONFIG_FILE="otel.yaml", TRACE_VLLM_ENABLED="false")
    start()
    Instrumentor().instrument(tracer_provider=object())
    assert "OTEL_CONFIG_FILE" in logged[0] and "tracer_provider" in logged[1]
    assert all("TRACE_VLLM_SPAN_PROCESSOR" in line for line in logged)


@pytest.mark.parametrize("protocol", ["grpc", "http/json"])
def test_file_attributes_reach_files_only(start, receiver, protocol, tmp_path, capfd):
    exporter = start(
        protocol,
        OTEL_TRACES_EXPORTER="otlp,console,recording",
        TRACE_VLLM_SPAN_PROCESSOR=REDACTOR,
        TRACE_VLLM_FILE=tmp_path / "t",
    )
    root, withheld = request()[0], Withheld({"only.here": None})
    spans = [replace(root, attributes=root.attributes | {"only.here": 7}, withheld=withheld)]
    exporter.export(spans, important=False)
    assert exporter.flush(60)
    assert spans_in_file(tmp_path / "t")[0].attributes["only.here"] == 7
    assert b"only.here" in exporter.encode_line(spans)
    for span in (receiver.spans[0], examples.RecordingExporter.latest.spans[0]):
        assert "only.here" not in span.attributes
    console = capfd.readouterr().err
    assert "llm_request" in console and "only.here" not in console
