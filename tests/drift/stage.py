"""Builds real engines quickly and steps them by hand, so that every run is the same run."""

import contextlib
import functools
import hashlib
import time

from opentelemetry import trace

from vllm_tracing import simulator

SMALL = {
    "served_model_name": "small",
    "enforce_eager": True,
    "block_size": 16,
    "max_model_len": 128,
    "num_gpu_blocks_override": 11,
    "max_num_seqs": 3,
    "max_num_batched_tokens": 48,
    "async_scheduling": False,
}


@functools.cache
def on_disk(model=simulator.MODEL):
    """Given a name, each new engine would ask the hub about it."""
    from huggingface_hub import snapshot_download

    return snapshot_download(model, allow_patterns=["*.json", "*.txt"])


def no_tokenizer():
    """For scenarios that need a new engine each time, which is quick without one."""
    return {"skip_tokenizer_init": True}


@functools.cache
def _config(options):
    from vllm import AsyncEngineArgs

    return AsyncEngineArgs(**{"model": on_disk(), **SMALL, **options()}).create_engine_config()


def build(engine_class, options):
    """`options` is a function that gives what to change in SMALL."""
    from vllm.v1.executor.abstract import Executor

    config = _config(options)
    return engine_class(config, Executor.get_class(config), False)


@functools.cache
def shared_llm():
    from vllm import LLM

    return LLM(on_disk(), **SMALL)


@functools.cache
def _shared_engine(options):
    from vllm.v1.engine.llm_engine import LLMEngine

    return build(LLMEngine, options) if options else shared_llm().llm_engine


def prompt(seed, length):
    return {"prompt_token_ids": [1000 + 200 * seed + at for at in range(length)]}


class Run:
    """One scenario under one fault. `responses` is all that vLLM answered."""

    def __init__(self, number, pause=0.0):
        self.number, self.pause = number, pause
        self.responses, self.names = {}, {}
        self.engine = None

    def traceparent(self, name):
        trace_id = hashlib.sha256(f"{self.number} {name}".encode()).hexdigest()[:32]
        self.names[trace_id] = name
        return f"00-{trace_id}-{'c' * 16}-01"

    def in_span(self, name):
        """A parent that reaches us by no field of vLLM's, so that the trace is always found."""
        _, trace_id, span_id, _ = self.traceparent(name).split("-")
        context = trace.SpanContext(int(trace_id, 16), int(span_id, 16), False, trace.TraceFlags(1))
        return trace.use_span(trace.NonRecordingSpan(context))

    @contextlib.contextmanager
    def offline(self, options=None):
        """An engine that earlier runs have used; only our own state in it is new."""
        self.engine = _shared_engine(options)
        self.core = self.engine.engine_core.engine_core
        assert self.engine.reset_prefix_cache() is not False
        yield self.engine

    @contextlib.contextmanager
    def new_offline(self):
        from vllm.v1.engine.llm_engine import LLMEngine

        self.engine = build(LLMEngine, no_tokenizer)
        self.core = self.engine.engine_core.engine_core
        try:
            yield self.engine
        finally:
            self.engine.engine_core.shutdown()

    def add(self, name, text, params=None, *, lora=None, **sampling):
        from vllm import SamplingParams

        params = params or SamplingParams(**{"max_tokens": 3, "top_p": 0.9, **sampling})
        headers = {"traceparent": self.traceparent(name)}
        with self.in_span(name):
            self.engine.add_request(name, text, params, lora_request=lora, trace_headers=headers)
        # Other tracers read these in the core, so they count as part of the response.
        held = [r for key, r in self.core.scheduler.requests.items() if name in key]
        self.responses[f"{name} headers"] = [
            (request.trace_headers or {}).get("traceparent") == headers["traceparent"]
            for request in held
        ]

    def step(self, count=1):
        for _ in range(count):
            for output in self.engine.step():
                self.keep(output.request_id, output)
            time.sleep(self.pause)

    def drain(self):
        deadline = time.monotonic() + 30
        while self.engine.has_unfinished_requests():
            assert time.monotonic() < deadline, "the engine holds a request that does not end"
            self.step()
        self.step()

    def keep(self, name, output):
        if isinstance(output.outputs, list):
            answer = [(c.text, list(c.token_ids), c.finish_reason) for c in output.outputs]
        else:
            answer = output.outputs.data.tolist()
        kept = answer, getattr(output, "num_cached_tokens", None), output.finished
        self.responses.setdefault(name, []).append(kept)
