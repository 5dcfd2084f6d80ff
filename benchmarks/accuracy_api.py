#!/usr/bin/env python3
"""Whether traces show what the client saw, when the API server was the cause.

Stages each incident several times on stock vLLM with the simulated device, among other streams.
The truth is the client's clock. Exits with 1 if a time is more than 20 ms off, or a cause is wrong.
"""

import argparse
import importlib.metadata
import json
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    importlib.import_module("benchmarks.environment").enter()

from benchmarks import environment
from tests.journeys.staging import (
    GatewayServer,
    TimedStream,
    huge_chat,
    other_traffic,
    stream_tool_call,
)

TOLERANCE = 0.02
FIRST_CHUNK, GAP = "gen_ai.response.time_to_first_chunk", "vllm.stream.longest_gap"
HELD_BY, BLOCKED_BY = "vllm.stream.held.by", "vllm.api.blocked.by"

# Each incident returns, for each request that it affected, its key and what its span should say.


def stream_truth(stream, **causes):
    return stream.reply, {FIRST_CHUNK: stream.first_chunk, GAP: stream.longest_gap, **causes}


def nothing(server, streams):
    with other_traffic(server, streams) as others:
        time.sleep(2)
    return [stream_truth(one, **{HELD_BY: None}) for one in others]


def huge_body(server, streams):
    body = huge_chat(server, 120_000)
    with other_traffic(server, streams) as others:
        server.post("/v1/chat/completions", body)
    return [stream_truth(one, **{HELD_BY: "api_busy", BLOCKED_BY: "request"}) for one in others]


def million_prompts(server, streams):
    """vLLM refuses it, for its `temperature` if not for its size."""
    body = json.dumps({"prompt": ["A short prompt."] * 10**6, "temperature": "hot"}).encode()
    with other_traffic(server, streams) as others:
        assert server.post("/v1/completions", body).status == 400
    return [stream_truth(one) for one in others]


def garbage_collection(server, streams):
    with other_traffic(server, streams) as others:
        server.get("/staged/gc")
    return [stream_truth(one, **{HELD_BY: "api_busy", BLOCKED_BY: "gc"}) for one in others]


def arrival_during_a_block(server, streams):
    with other_traffic(server, streams):
        block = server.get("/staged/sleep", wait=False)
        time.sleep(0.2)
        late = TimedStream(server, max_tokens=20).finish(hang_up=False)
        assert block.text
    return [(late.reply, {FIRST_CHUNK: late.first_chunk, BLOCKED_BY: "unknown"})]


def frozen_step(server, streams):
    orders = {"sim_freeze_after": 10, "sim_freeze_seconds": 1.0}
    with other_traffic(server, streams) as others:
        TimedStream(server, max_tokens=20, vllm_xargs=orders).finish(hang_up=False)
    return [stream_truth(one, **{HELD_BY: None}) for one in others]


def tool_parser(server, streams):
    with other_traffic(server, streams):
        caller, first_chunk, _ = stream_tool_call(server, padding=200)
    return [(caller, {FIRST_CHUNK: first_chunk, HELD_BY: "buffering"})]


def client_that_does_not_read(server, streams):
    headers = {"x-request-id": "x" * 30_000}
    with other_traffic(server, streams) as others:
        slow = TimedStream(server, reading=False, max_tokens=400, headers=headers)
        others[0].wait_for_chunks(500)
        slow.reading.set()
        slow.finish(hang_up=False)
    return [(slow.reply, {HELD_BY: "client"})]


INCIDENTS = (
    nothing,
    huge_body,
    million_prompts,
    garbage_collection,
    arrival_during_a_block,
    frozen_step,
    tool_parser,
    client_that_does_not_read,
)


def measure(server, incident, args):
    """The errors of each time, the gaps that clients saw, and whether each cause was right."""
    errors, gaps, verdicts = defaultdict(list), [], []
    for _ in range(args.repeats):
        for key, truth in incident(server, args.streams):
            stated = server.trace(key).attributes
            for name in truth.keys() & {FIRST_CHUNK, GAP}:
                errors[name].append(abs(stated[name] - truth[name]))
            gaps += [truth[GAP]] if GAP in truth else []
            if causes := truth.keys() & {HELD_BY, BLOCKED_BY}:
                verdicts.append(all(stated.get(name) == truth[name] for name in causes))
            if args.verbose:
                print(incident.__name__, truth, {name: stated.get(name) for name in truth})
    return errors, gaps, verdicts


def median_and_most(errors):
    if not errors:
        return ""
    return f"{sorted(errors)[len(errors) // 2] * 1e3:.1f} / {max(errors) * 1e3:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, parents=[environment.OPTIONS])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--streams", type=int, default=8, help="other streams that run meanwhile")
    parser.add_argument("--verbose", action="store_true", help="print each request's figures")
    parser.add_argument("--capture", action="store_true", help="turn content capture on")
    args = parser.parse_args()
    env = {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": str(args.capture)}
    with tempfile.TemporaryDirectory() as directory:
        with GatewayServer(directory, env=env, step_ms=10) as server:
            tool_parser(server, 1)  # Both sides import and compile on their first request.
            results = {one.__name__: measure(server, one, args) for one in INCIDENTS}

    print(f"vLLM {importlib.metadata.version('vllm')}. Times in ms: median / largest.\n")
    print("| Incident | Client's longest gap | Its error | First chunk's error | Right cause |")
    print("|---|--:|--:|--:|--:|")
    missed = False
    for name, (errors, gaps, verdicts) in results.items():
        times = " | ".join(map(median_and_most, (gaps, errors[GAP], errors[FIRST_CHUNK])))
        right = f"{sum(verdicts)} of {len(verdicts)}" if verdicts else ""
        print(f"| {name.replace('_', ' ')} | {times} | {right} |")
        missed |= not all(verdicts) or max([0, *errors[FIRST_CHUNK], *errors[GAP]]) > TOLERANCE
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
