"""Trace files of an engine whose steps take 40 ms, and 0.5 ms more for each token past 100."""

import contextlib
import json

from tests.tools import tracefile
from vllm_tracing.daemon.causes.step_curve import StepCurve
from vllm_tracing.replay import process
from vllm_tracing.schema import names

CURVE = StepCurve(constant=0.04, knees=((100, 0.0005),))
SETTINGS = {
    "max_num_batched_tokens": 2048,
    "max_num_seqs": 16,
    "long_prefill_token_threshold": 0,
    "max_model_len": 4096,
    "block_size": 16,
    "num_gpu_blocks": 4000,
    "enable_prefix_caching": True,
    "enable_chunked_prefill": True,
    "async_scheduling": False,
}
SEEN = {"sequences": [1, 16], "tokens": [1, 2048], "attention": [0, 1e7], "context": [0, 1e5]}


def engine(index=0, *, problem=None, curve=CURVE, launch=None, balance=None, **settings):
    config = {f"vllm.config.{name}": value for name, value in (SETTINGS | settings).items()}
    model = {
        "vllm.step_model.curve": json.dumps(curve.as_dict()),
        "vllm.step_model.launch": launch and json.dumps(launch),
        "vllm.step_model.balance": balance,
        "vllm.step_model.seen": json.dumps(SEEN),
        "vllm.step_model.problem": problem,
    }
    own = {"vllm.engine.index": index}
    return [
        tracefile.engine_span(names.STARTUP_SPAN, -60, -30, config | own),
        tracefile.engine_span(names.STEP_MODEL_SPAN, 500, 500, model | own),
    ]


def coverage(start, end, **values):
    values = {f"vllm.coverage.{name}": value for name, value in values.items()}
    return tracefile.engine_span(names.COVERAGE_SPAN, start, end, values)


def request(start, prompt=100, output=11, *, parts=None, cached=0, engine=0, slower=1, **options):
    """One that had the engine to itself. 5 ms pass in the API server at each end."""
    prefill = 0.04 + 0.0005 * max(prompt - cached - 100, 0)
    phases = [("prefill", prefill * slower), ("decode", 0.04 * (output - 1) * slower)]
    core = {"vllm.cache.local_tokens": cached, "vllm.engine.index": engine}
    core |= options.pop("core", {})
    if parts:
        core |= {"vllm.cache.prefix.parts": parts, "vllm.cache.prefix.stride": 256}
    return tracefile.journey(
        f"r{start}", start, phases, tokens=(prompt, output), core_values=core, **options
    )


def as_served(arrival, served):
    """The trace of a request that a replay has served."""
    phases = [
        ("queue", served.scheduled - arrival.time, "running_step"),
        ("prefill", served.first_token - served.scheduled),
        ("decode", served.end - served.first_token),
    ]
    tokens = arrival.prompt_tokens, served.output_tokens
    return tracefile.journey(f"r{arrival.answer_source}", arrival.time, phases, tokens=tokens)


def replace_the_replay(monkeypatch, serve):
    """`serve` makes a job's result. Returns the list of the jobs that it is given."""
    asked = []

    def run_jobs(jobs, on_progress):
        asked.extend(jobs)
        on_progress(1.0)
        return [serve(job) for job in jobs]

    monkeypatch.setattr(process, "replayer", lambda: contextlib.nullcontext(run_jobs))
    monkeypatch.setattr(process, "installed_release", lambda: "0.35.0")
    return asked


def tenant(name):
    return {"values": {"vllm.tenant": name}}
