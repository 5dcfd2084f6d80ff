"""Runs large offline batches. Each argument is one, such as `queued=5000`.

plain    one `generate`, in which the core runs prompts while others are still being added
queued   the scheduler is paused until it holds every prompt
ctrl_c   the same, and then the test interrupts it

vLLM's own count of each request's tokens goes to `batch-N.json`.
"""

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
BESIDE = "TEST_RUNS_BESIDE"  # The directory of another such script.


def cpu_seconds(pid):
    """Another process's CPU clock, as clock_getcpuclockid(3) names it on Linux."""
    return time.clock_gettime((~pid << 3) | 2)


def status():
    (server,) = running_servers(timeout=60)
    return server


def wait_for_the_others(number):
    """Two engines that run a batch at the same time meet the same noise."""
    if other := os.environ.get(BESIDE):
        Path(f"ready-{number}").touch()
        eventually(Path(other, f"ready-{number}").exists, "the other engine", PATIENCE)


def run_batch(llm, name, kind, count):
    from vllm import SamplingParams

    (core,) = multiprocessing.active_children()
    prompts = [{"prompt_token_ids": [100 + n % 1000, 101, 102]} for n in range(count)]
    choices = [SamplingParams(max_tokens=n + 1, detokenize=False) for n in range(MOST_TOKENS)]
    sampling = [choices[n % MOST_TOKENS] for n in range(count)]
    if kind == "ctrl_c":  # However late the interrupt comes, these are still there.
        long = SamplingParams(max_tokens=1000, ignore_eos=True, detokenize=False)
        sampling[count // 2 :] = [long] * (count - count // 2)
    facts, cpu, began = {"count": count}, cpu_seconds(core.pid), time.monotonic()
    if kind == "plain":
        outputs = llm.generate(prompts, sampling, use_tqdm=False)
    else:
        llm.sleep(level=0)
        llm.enqueue(prompts, sampling, use_tqdm=False)
        llm.llm_engine.is_sleeping()  # The core answers after it has taken all that came before.
        if os.environ.get("TRACE_VLLM_ENABLED"):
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


def main(batches):
    from vllm import LLM

    llm = LLM(**ENGINE)
    for number, batch in enumerate(batches):
        kind, count = batch.split("=")
        wait_for_the_others(number)
        run_batch(llm, f"batch-{number}", kind, int(count))
    began = time.monotonic()
    delivered = vllm_tracing.flush(PATIENCE)
    report(flush={"delivered": delivered, "seconds": time.monotonic() - began})


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except KeyboardInterrupt:
        report(interrupted=True)
