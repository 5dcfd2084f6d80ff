"""Runs large offline batches. Each argument is one engine, such as `on:plain=5000,queued=5000`.

plain    one `generate`, in which the core runs prompts while others are still being added
queued   the scheduler is paused until it holds every prompt
ctrl_c   the same, and then the test interrupts it

Engine N writes its traces to `N.jsonl`, and vLLM's own account of batch B to `N.B.json`.
"""

import gc
import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

import vllm_tracing
from tests.journeys.scripts.common import ENGINE
from tests.support.report import report
from tests.support.waiting import eventually
from vllm_tracing.transport.query import running_servers

MOST_TOKENS = 16
PATIENCE = 1800


def cpu_seconds(pid):
    """Another process's CPU clock, as clock_getcpuclockid(3) names it on Linux."""
    return time.clock_gettime((~pid << 3) | 2)


def status():
    (mine,) = [
        server
        for server in running_servers(timeout=60)
        if os.getpid() in [process["pid"] for process in server["processes"]]
    ]
    return mine


def run_batch(llm, name, kind, count, traced):
    from vllm import SamplingParams

    (core,) = multiprocessing.active_children()
    prompts = [{"prompt_token_ids": [100 + n % 1000, 101, 102]} for n in range(count)]
    choices = [SamplingParams(max_tokens=n + 1, detokenize=False) for n in range(MOST_TOKENS)]
    sampling = [choices[n % MOST_TOKENS] for n in range(count)]
    facts, cpu, began = {"count": count}, cpu_seconds(core.pid), time.monotonic()
    if kind == "plain":
        outputs = llm.generate(prompts, sampling, use_tqdm=False)
    else:
        llm.sleep(level=0)
        llm.enqueue(prompts, sampling, use_tqdm=False)
        llm.llm_engine.is_sleeping()  # The core answers after it has taken all that came before.
        if traced:
            asked, seen = time.monotonic(), status()
            facts["status"] = {
                "seconds": time.monotonic() - asked,
                "in_flight": seen["in_flight"],
                "waiting": seen["engines"][0]["waiting"],
            }
        llm.wake_up(tags=["scheduling"])
        report(**{name: facts})
        outputs = llm.wait_for_completion(use_tqdm=False)
    facts |= {"core_cpu": cpu_seconds(core.pid) - cpu, "seconds": time.monotonic() - began}
    tokens = {output.request_id: len(output.outputs[0].token_ids) for output in outputs}
    Path(f"{name}.json").write_text(json.dumps(tokens))
    report(**{name: facts})


def run_engine(number, plan):
    from vllm import LLM

    switch, batches = plan.split(":")
    os.environ["TRACE_VLLM_FILE"] = f"{number}.jsonl"
    if switch == "on":
        vllm_tracing.patch()
    llm = LLM(**ENGINE)
    for batch in batches.split(","):
        kind, count = batch.split("=")
        run_batch(llm, f"{number}.{kind}", kind, int(count), traced=switch == "on")
    if switch == "on":
        began = time.monotonic()
        flushed = vllm_tracing.flush(PATIENCE)
        report(**{f"{number}.flush": {"delivered": flushed, "seconds": time.monotonic() - began}})
    del llm
    gc.collect()
    eventually(lambda: not multiprocessing.active_children(), "the core to exit", 120)
    vllm_tracing.unpatch()


if __name__ == "__main__":
    try:
        for number, plan in enumerate(sys.argv[1:]):
            run_engine(number, plan)
    except KeyboardInterrupt:
        report(interrupted=True)
