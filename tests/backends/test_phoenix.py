"""Phoenix shows each request as exactly one LLM call, with the response's token counts."""

from tests.backends import programs
from tests.backends.stores import PHOENIX, cached_tokens
from vllm_tracing import simulator


def llm_calls(phoenix, demo):
    calls = [span for span in phoenix.spans(demo.service) if span["span_kind"] == "LLM"]
    assert {call["name"] for call in calls} == {"llm_request"}
    assert len(calls) == len(demo.requests)
    return {call["attributes"].get("gen_ai.request.id"): call for call in calls}


def test_each_request_is_one_llm_call_with_its_usage(phoenix, demo):
    calls = llm_calls(phoenix, demo)
    for request in demo.completed:
        shown, usage = calls[request["request_id"]]["attributes"], request["usage"]
        assert shown["llm.model_name"] in demo.model_names
        assert shown["llm.token_count.prompt"] == usage["prompt_tokens"]
        assert shown["llm.token_count.completion"] == usage["completion_tokens"]
        assert shown["llm.token_count.prompt_details.cache_read"] == cached_tokens(request)


def test_the_projects_totals_count_no_token_twice(network, phoenix, demo):
    fields = "traceCount tokenCountPrompt tokenCountCompletion"
    query = f'{{node(id: "{phoenix.project_id(demo.service)}") {{... on Project {{{fields}}}}}}}'
    totals = network.post_json(f"{PHOENIX}/graphql", {"query": query})["data"]["node"]
    spans = phoenix.spans(demo.service)
    engines = {s["context"]["trace_id"] for s in spans if s["name"].startswith("vllm.engine.")}
    assert totals["traceCount"] == len(demo.requests) + len(engines)
    assert totals["tokenCountPrompt"] == sum(r["usage"]["prompt_tokens"] for r in demo.served)
    received = sum(request["usage"]["completion_tokens"] for request in demo.served)
    made = demo.vllm_counter("generation_tokens_total")
    assert received <= totals["tokenCountCompletion"] <= made


def test_a_callers_trace_is_continued(phoenix, demo):
    (request,) = demo.named("with-parent")
    call = llm_calls(phoenix, demo)[request["request_id"]]
    assert call["context"]["trace_id"] == request["trace_id"]
    assert call["parent_id"] == request["parent_span_id"]


def test_content_is_absent_by_default(phoenix, through_collector):
    stored = str(phoenix.spans(through_collector.service))
    assert "chatcmpl-plain-chat" in stored
    assert "Count to ten" not in stored and "one two three" not in stored


def test_captured_content_becomes_phoenix_messages(phoenix, direct_with_content):
    calls = llm_calls(phoenix, direct_with_content)

    def messages(request_id, side, field):
        prefix = f"llm.{side}_messages."
        shown = sorted(calls[request_id]["attributes"].items())
        return [value for key, value in shown if key.startswith(prefix) and key.endswith(field)]

    assert messages("chatcmpl-cache-hit", "input", ".role") == ["system", "user"]
    assert messages("chatcmpl-plain-chat", "input", ".content") == ["Count to ten."]
    assert messages("chatcmpl-plain-chat", "output", ".content") == [simulator.SCRIPT * 2]
    assert messages("chatcmpl-four-choices", "output", ".role") == ["assistant"] * 4
    # One bad item makes Phoenix drop a whole list. Some prompts are over the limit, and cut.
    for request in direct_with_content.served:
        assert messages(request["request_id"], "input", ".role"), request["name"]
        assert messages(request["request_id"], "output", ".role"), request["name"]


def test_the_page_shows_the_journey(network, phoenix, direct_with_content, tmp_path):
    demo = direct_with_content
    request = demo.named("preempted")[-1]
    trace = llm_calls(phoenix, demo)[request["request_id"]]["context"]["trace_id"]
    page = network.run(
        programs.from_host("chromium"),
        *("--headless", "--disable-gpu", "--disable-background-networking", "--no-first-run"),
        "--no-sandbox",  # In the namespace everyone is root, and Chromium then needs it.
        "--no-proxy-server",
        f"--user-data-dir={tmp_path / 'profile'}",
        f"--screenshot={tmp_path / 'phoenix.png'}",
        *("--window-size=1600,1000", "--virtual-time-budget=30000", "--dump-dom"),
        f"{PHOENIX}/projects/{phoenix.project_id(demo.service)}/traces/{trace}",
        timeout=300,
    )
    for name in ("llm_request", "llm_core", "vllm.preempted", "vllm.recompute"):
        assert f">{name}<" in page
    assert f">{request['usage']['total_tokens']:,}<" in page
