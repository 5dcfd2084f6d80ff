"""How `status` shows what a server says of itself."""

import json
import signal
import socket
import tempfile

import pytest

from tests.tools import processes
from tests.tools.tracefile import HOSTILE_IDS
from vllm_tracing.cli import status
from vllm_tracing.transport import address


def request(name, age, phase="decode", **more):
    progress = {"prefill_done": 40, "prefill_total": 40, "decode_done": 25, "decode_max": 100}
    return {"id": name, "age": age, "phase": phase, "wait_reason": None, **progress, **more}


def server(requests=(), engine=None, sink=None, **more):
    steps = {"index": 0, "steps": 1200, "since_last_step": 0.004, "in_step_for": None}
    load = {"running": len(requests), "waiting": 0, "kv_usage": 0.42}
    otlp = {"name": "otlp", "target": "collector:4317", "sent": 5000, "dropped": 0, "queued": 3}
    return {
        "server": "abc123",
        "model": "tiny-model",
        "uptime": 185.0,
        "open_journeys": len(requests),
        "export": {"sinks": [otlp | (sink or {})]},
        "processes": [{"pid": 7, "responsive": True, "open": 0}],
        "engines": [steps | load | (engine or {})],
        "requests": list(requests),
        **more,
    }


@pytest.fixture
def show(tool, monkeypatch):
    def run(servers, *words):
        monkeypatch.setattr(status, "running_servers", lambda: servers)
        return tool("status", *words)

    return run


@pytest.fixture
def runtime_dir(monkeypatch):
    # Not tmp_path: a socket's path must be short.
    with tempfile.TemporaryDirectory() as directory:
        monkeypatch.setenv("TRACE_VLLM_RUNTIME_DIR", directory)
        yield directory


def test_requests_are_listed_oldest_first(show):
    waiting = request("waits", 0.3, "queue", prefill_done=0, decode_done=0, wait_reason="kv_cache")
    result = show([server([waiting, request("streams", 2.5)])])
    assert result.code == 0
    assert result.out.splitlines() == [
        "tiny-model  server abc123 · up 3 min 5 s",
        "  engine 0   last step 4.0 ms ago · 2 running · 0 waiting · KV cache 42% · 1,200 steps",
        "  otlp       collector:4317 · 5,000 spans sent · 3 queued · 0 dropped",
        "  in flight  2: 1 decode, 1 queue",
        "",
        "  Request     Age  Phase   Tokens                Waits for",
        "  streams  2.50 s  decode  ██░░░░░░ 25/100 out",
        "  waits    300 ms  queue   ░░░░░░░░ 0/40 prompt  kv_cache",
    ]


@pytest.mark.parametrize(
    ("requests", "engine", "words"),
    [
        (1, {"since_last_step": 45.0, "in_step_for": 44.0}, "in one step for 44.0 s"),
        (1, {"since_last_step": 45.0}, "no step for 45.0 s, with work to do"),
        (0, {"since_last_step": 45.0}, "last step 45.0 s ago"),
        (0, {"since_last_step": None}, "no step yet"),
    ],
)
def test_a_frozen_engine_differs_from_an_idle_one(show, requests, engine, words):
    assert words in show([server([request("r", 50.0)] * requests, engine)]).out


def test_every_kind_of_trouble_is_shown(show):
    troubled = server(
        sink={"dropped": 12, "last_error": "connection refused"},
        records_dropped=3,
        guard_failures=1,
        traces_shed=2,
        processes=[{"pid": 99, "responsive": False, "open": None}],
    )
    out = show([troubled]).out
    for words in ("12 dropped", "connection refused", "3 records dropped", "1 fault caught"):
        assert words in out
    assert "2 traces shed" in out and "process 99 does not answer" in out


def test_a_long_list_is_cut_unless_asked_for(show):
    busy = [server([request(f"r{age}.", age) for age in range(100)])]
    assert "and 70 more" in show(busy).out and "r69." not in show(busy).out
    assert "r0." in show(busy, "--all").out
    assert show(busy, "--json").json == busy


def test_a_pipe_gets_whole_ids_and_addresses(show):
    name, target = "chatcmpl-" + "f" * 100, "https://" + "collector." * 12
    out = show([server([request(name, 1.0)], sink={"target": target})]).out
    assert name in out and target in out


def test_unknown_values_and_hostile_ids(show):
    blank = dict.fromkeys(request("", 0))
    requests = [blank | {"id": hostile} for hostile in HOSTILE_IDS]
    unknown = dict.fromkeys(server()["engines"][0])
    out = show([server(requests, unknown, model=None, uptime=None)]).out
    assert out.replace("\n", "").isprintable() and "None" not in out
    assert r"bidi\u202egnp" in out and "\nforged" not in out


def test_no_server_says_where_to_look(tool, runtime_dir):
    result = tool("status")
    assert result.code == 0 and "No traced vLLM server" in result.out
    assert tool("status", "--json").json == []


def test_a_server_that_does_not_answer_fails_the_command(tool, runtime_dir):
    with socket.socket(socket.AF_UNIX) as mute:
        mute.bind(f"{runtime_dir}/mute{address.SUFFIX}")
        mute.listen()
        result = tool("status")
    assert result.code == 1 and "server mute" in result.out and "no answer" in result.out


def watch_twice(*words, each):
    with processes.OnTerminal("status", "--watch", "100ms", *words) as session:
        while session.output.count(each) < 2:
            assert session.read()
        session.process.send_signal(signal.SIGINT)
        return session.finish()


def test_watch_redraws_and_gives_the_screen_back(runtime_dir):
    code, screen = watch_twice(each=b"\x1b[H")
    assert code == 0 and "No traced vLLM server" in screen
    assert screen.startswith("\x1b[?1049h") and screen.endswith("\x1b[?25h\x1b[?1049l")


def test_watch_with_json_prints_a_line_each_time(runtime_dir):
    code, screen = watch_twice("--json", each=b"\n")
    assert code == 0 and [json.loads(row) for row in screen.splitlines()[:2]] == [[], []]


def test_a_server_that_is_behind_shows_true_counts_and_says_how_old_its_list_is(show):
    spool = {"bytes": 90 << 20, "limit": 1 << 30, "times_full": 0}
    late = server([request("old", 3.0)], open_journeys=15_388, in_flight=140_000, behind=42.0)
    out = show([late | {"spool": spool}]).out
    assert "in flight  140,000\n" in out and "15,388" not in out
    assert "42.0 s behind; 90 MB of records wait" in out and "as of 42.0 s ago" in out


def test_each_limit_that_was_hit_is_named(show):
    limited = server(
        sink={"dropped": 9, "dropped_by": {"queue_full": 9}, "traces_deleted_by_rotation": 70},
        records_dropped=3,
        traces_shed=2,
        requests_past_limit=11,
        spool={"times_full": 1},
        sampling={"ratio": 0.01, "kept": {"error": 300}, "over_limit": {"error": 5}},
    )
    out = show([limited]).out
    for setting in ("QUEUE_SIZE", "FILE_MAX_SIZE", "SPOOL_SIZE", "KEEP_RATE"):
        assert f"TRACE_VLLM_{setting}" in out
    assert "11 requests traced only in part" in out


def test_tenants_are_listed_with_their_share(show):
    use = {"requests": 1200, "running": 3, "device_time": 30.0, "lost": 2.0, "delayed_others": 45.0}
    tenants = [{"tenant": "batch", **use}, {"tenant": None, **use, "device_time": 10.0}]
    out = show([server([request("r", 1.0, tenant="chat\n")], tenants=tenants)]).out
    assert out.splitlines()[5:] == [
        "  Tenant, last 5 min  Requests  Running  Device    Lost  Cost others",
        "  batch                  1,200        3     75%  2.00 s       45.0 s",
        "  (none)                 1,200        3     25%  2.00 s       45.0 s",
        "",
        "  Request  Tenant     Age  Phase   Tokens               Waits for",
        r"  r        chat\n  1.00 s  decode  ██░░░░░░ 25/100 out",
    ]
