"""Servers to break, and requests of every kind to have in flight when they do."""

import os
import secrets
import select
import signal
from http.client import HTTPException
from typing import NamedTuple

from tests.support.client import Reply
from tests.support.server import Server
from tests.support.traces import finish
from tests.support.waiting import eventually

SLOTS = 3
PROMPT = list(range(100, 110))
# Most of a minute on the simulated device, so none ends before the fault does it.
ENDLESS = 8000
BACK_WITHIN = 10
NEW_PID_NAMESPACE = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]


def small_server(directory, *, start="fork", env=None, **options):
    env = {"VLLM_WORKER_MULTIPROC_METHOD": start, **(env or {})}
    return Server(directory, "--max-num-seqs", SLOTS, env=env, **options)


class InFlight(NamedTuple):
    name: str
    reply: Reply
    stream: bool
    queued: bool


def begin(server, *, stream, queued, **fields):
    """Returns once the scheduler has it, and if it runs, once it has made a few tokens."""
    name = secrets.token_hex(8)
    options = {"headers": {"x-request-id": name}, "wait": False, **fields}
    reply = server.complete(PROMPT, max_tokens=ENDLESS, stream=stream, **options)

    def is_there():
        rows = [row for row in server.status()["requests"] if name in (row["id"] or "")]
        return rows and (
            rows[0]["decode_done"] == 0 if queued else (rows[0]["decode_done"] or 0) > 5
        )

    eventually(lambda: queued or server.device_tokens(name) > 5, f"tokens for {name}")
    eventually(is_there, f"{name} to reach the scheduler")
    return InFlight(name, reply, stream, queued)


def fill(server, *, queued, count):
    return [begin(server, stream=n % 2 == 0, queued=queued) for n in range(count)]


def fill_slots_and_queue(server):
    return fill(server, queued=False, count=SLOTS) + fill(server, queued=True, count=2)


def read_to_the_end(calls):
    """The tokens that each client got. A server that exits may cut its connections."""
    received = {}
    for call in calls:
        try:
            events = call.reply.events
        except (OSError, HTTPException):
            events = []
        choices = [choice for event in events for choice in event.get("choices", ())]
        received[call.name] = sum(len(choice["text"].split()) for choice in choices)
    return received


def assert_cut_off(server, call, received, outcome):
    """Closed spans with the cause, and the progress that the client and the device saw."""
    trace = server.trace(call.reply)
    failed = outcome == "engine_error"
    assert trace.attributes["vllm.outcome"] == outcome, trace
    got_500 = trace.attributes.get("http.response.status_code") == 500
    assert (trace.request.failed, trace.core.failed) == (failed or got_500, failed), trace
    ended = finish(trace.core)
    assert ended["finish.status"] == ("error" if failed else "aborted")
    assert ended["prefill.total_tokens"] == len(PROMPT)
    made = server.device_tokens(call.name)
    if call.queued:
        assert trace.phase_names() == ["queue"], trace
        assert (made, ended["prefill.done_tokens"], ended["decode.done_tokens"]) == (0, 0, 0)
    else:
        assert trace.phase_names() == ["queue", "prefill", "decode"], trace
        assert ended["prefill.done_tokens"] == len(PROMPT)
        assert max(received[call.name], 1) <= ended["decode.done_tokens"] <= made
    return trace


def core_pid(server):
    (pid,) = {process["pid"] for process in server.status()["processes"]} - {server.pid}
    return pid


def kill_and_wait(pid):
    """On a busy host a killed process takes a while to die, and its sockets still take bytes."""
    process = os.pidfd_open(pid)
    try:
        signal.pidfd_send_signal(process, signal.SIGKILL)
        assert select.select([process], [], [], 30)[0], f"{pid} did not die"
    finally:
        os.close(process)


def kill_export_process(server):
    """Returns once another has taken over, with every sender."""
    before = server.status()
    kill_and_wait(before["export_pid"])

    def replaced():
        try:
            after = server.status()
        except AssertionError:
            return False
        is_new = after["export_pid"] != before["export_pid"]
        return is_new and len(after["processes"]) == len(before["processes"])

    eventually(replaced, "a new export process", BACK_WITHIN, 0.1)


def otlp_health(server):
    (sink,) = [sink for sink in server.status()["export"]["sinks"] if sink["name"] == "otlp"]
    return sink


def assert_nothing_left(server):
    server.wait_until_gone()
    assert {path.name for path in server.runtime_dir.iterdir()} <= {"dumps"}
