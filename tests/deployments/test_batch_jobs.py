"""`vllm run-batch`, and an engine whose ranks are started by an external launcher."""

import json

from tests.deployments.scripts import __path__ as scripts
from tests.support.process import BIN, START_TIMEOUT, LiveProcess
from tests.support.receiver import Receiver
from tests.support.script import Script
from tests.support.server import free_port
from tests.support.traces import check_spans, messages
from vllm_tracing import simulator


def row(custom_id, text="Hello", **fields):
    body = {"model": simulator.MODEL, "messages": [{"role": "user", "content": text}]}
    body.update(max_tokens=4, **fields)
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}


def test_each_row_of_a_batch_is_found_by_its_custom_id(tmp_path):
    rows = [
        row("served", user="ann"),
        row("too-long", "word " * 2000),
        row("other-model", model="another"),
        {**row("no-such-route"), "url": "/v1/nothing"},
    ]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(one) + "\n" for one in rows))
    command = [BIN / "vllm", "run-batch", "-i", "in.jsonl", "-o", "out.jsonl", "--enforce-eager"]
    command += ["--model", simulator.MODEL, "--block-size", "16", "--max-model-len", "1024"]
    env = {
        "TRACE_VLLM_TENANT": "user",
        "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "true",
    }
    with LiveProcess(command, tmp_path, env=env) as job:
        assert job.process.wait(START_TIMEOUT) == 0, job.log
        job.wait_until_gone()
    assert job.warnings() == []

    traces = check_spans(job.receiver.spans)
    by_id = {trace.attributes["vllm.request.custom_id"]: trace for trace in traces}
    assert len(traces) == len(by_id) == len(rows)
    results = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    for result in results:
        outcome = "validation_error" if result["error"] else "success"
        assert by_id[result["custom_id"]].attributes["vllm.outcome"] == outcome
    served, response = by_id["served"], results[0]["response"]["body"]
    assert served.usage == (response["usage"]["prompt_tokens"], 4)
    assert served.attributes["gen_ai.response.id"] == response["id"]
    assert served.attributes["vllm.tenant"] == "ann"
    assert served.phase_names() == ["queue", "prefill", "decode"]
    assert messages(served, "output") == [
        ("assistant", response["choices"][0]["message"]["content"])
    ]
    kinds = [by_id[name].attributes["vllm.refusal.kind"] for name in ("too-long", "other-model")]
    assert kinds == ["too_long", "unknown_model"]


def test_the_ranks_of_an_external_launcher_report_each_request_once(tmp_path):
    shared = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    shared["TEST_RENDEZVOUS"] = tmp_path / "rendezvous"

    def rank(number, receiver):
        env = {**shared, "RANK": number, "LOCAL_RANK": number}
        return Script(f"{scripts[0]}/rank.py", tmp_path / str(number), env=env, receiver=receiver)

    with Receiver() as receiver, rank(0, receiver) as first, rank(1, receiver) as second:
        for script in (first, second):
            assert script.process.wait(START_TIMEOUT) == 0, script.log
            script.wait_until_gone()
    assert first.results["outputs"] == second.results["outputs"]
    traces = check_spans(receiver.spans)
    assert [list(trace.usage) for trace in traces] == [o["usage"] for o in first.results["outputs"]]
    assert [len(trace.cores) for trace in traces] == [1, 1]
