"""Scenarios for an in-process core. Between them they reach every field of the core's."""

import dataclasses
import json
import threading
import time

from tests.drift.stage import no_tokenizer, on_disk, prompt, shared_llm
from vllm_tracing import simulator


def everyday(run):
    with run.offline() as engine:
        run.add("chunked", prompt(0, 70))
        run.add("behind-budget", prompt(1, 10), max_tokens=1)
        run.drain()
        run.add("cached", prompt(0, 70))
        run.drain()
        run.add("choices", "Hello there", n=2)
        run.add("stop-string", "Count:", max_tokens=30, stop=["three"])
        run.add("behind-seqs", prompt(2, 5))
        run.drain()
        run.add("aborted", prompt(3, 5), max_tokens=50)
        run.step(3)
        engine.abort_request(["aborted"])
        run.drain()


def full_cache(run):
    with run.offline():
        run.add("survivor", prompt(0, 76), max_tokens=12)
        run.step(2)
        run.add("victim", prompt(1, 76), max_tokens=12)
        run.drain()
        run.add("large", prompt(2, 120), max_tokens=6)
        run.step(3)
        run.add("behind-cache", prompt(3, 40))
        run.drain()


def _roomy():
    return {**no_tokenizer(), "max_model_len": 1024, "num_gpu_blocks_override": 80}


def long_prefix(run):
    """Only a prompt of a few hundred tokens has a fingerprint."""
    with run.offline(_roomy) as engine:
        for name in ("new", "reset"):
            run.add(name, prompt(run.number % 200, 300))
            run.drain()
            engine.reset_prefix_cache()


def paused(run):
    from vllm.v1.core.sched import interface

    with run.offline():
        run.add("paused", prompt(0, 10))
        if states := getattr(interface, "PauseState", None):
            run.core.scheduler.set_pause_state(states.PAUSED_ALL)
            time.sleep(10 * run.pause)
            run.core.scheduler.set_pause_state(states.UNPAUSED)
        run.drain()


def start(run):
    with run.new_offline():
        run.add("first", prompt(0, 10))
        run.drain()


def crash(run):
    try:
        with run.new_offline():
            run.add("crashing", prompt(0, 10), max_tokens=9, extra_args={"sim_crash_after": 2})
            run.drain()
    except RuntimeError as error:
        run.responses["error"] = repr(error)


def _features():
    from vllm import EngineArgs
    from vllm.config import KVTransferConfig

    options = {
        **no_tokenizer(),
        "enable_lora": True,
        "max_loras": 1,
        "disable_hybrid_kv_cache_manager": True,
        "kv_transfer_config": KVTransferConfig(**json.loads(simulator.CONNECTOR_ARGS[-1])),
        "speculative_config": {
            "method": "ngram",
            "num_speculative_tokens": 2,
            "prompt_lookup_max": 2,
        },
        "per_request_spec_decode_metrics": "summary",
    }
    known = {field.name for field in dataclasses.fields(EngineArgs)}
    return {name: value for name, value in options.items() if name in known}


def features(run):
    """LoRA, a KV connector and speculative decoding."""
    from vllm.lora.request import LoRARequest

    with run.offline(_features):
        for number, name in enumerate(("adapter", "behind-adapter"), 1):
            lora = LoRARequest(name, number, simulator.make_adapter(name))
            run.add(name, prompt(number, 10), max_tokens=7, lora=lora)
        run.drain()
        run.add("remote", prompt(0, 60), extra_args={"sim_remote_tokens": 32})
        run.drain()


def grammar(run):
    from vllm.sampling_params import StructuredOutputsParams

    with run.offline():
        manager, go = run.core.structured_output_manager, threading.Event()
        manager.executor._max_workers = 1  # While it is busy, the grammar waits.
        manager.executor.submit(go.wait)
        choice = StructuredOutputsParams(choice=["yes"])
        run.add("grammar", prompt(0, 10), max_tokens=5, structured_outputs=choice)
        run.step(3)
        go.set()
        manager.executor.submit(int).result()
        run.drain()


def _embedder():
    return {
        **no_tokenizer(),
        "model": on_disk(simulator.EMBEDDING_MODEL),
        "max_num_batched_tokens": 128,
        "num_gpu_blocks_override": None,
    }


def embedding(run):
    from vllm import PoolingParams

    with run.offline(_embedder):
        run.add("embedded", prompt(0, 100), PoolingParams(task="embed"))
        run.add("behind-whole-prompt", prompt(1, 100), PoolingParams(task="embed"))
        run.drain()


def chat(run):
    from vllm import SamplingParams

    llm = shared_llm()
    llm.request_counter.reset()
    llm.reset_prefix_cache()
    with run.in_span("chat"):
        messages = [{"role": "user", "content": "Hello"}]
        (output,) = llm.chat(messages, SamplingParams(max_tokens=3), use_tqdm=False)
    run.keep("chat", output)
