"""An offline engine with its core in this process, for any of the modes."""

import os
from collections import Counter

import vllm_tracing
from benchmarks.cost import common, modes
from benchmarks.cost.sink import Sink
from vllm_tracing import simulator


class Batches:
    def __init__(self, sink: Sink) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        modes.prepare(sink.otlp, sink.agent)
        from vllm import LLM

        self._llm = LLM(
            simulator.MODEL,
            enforce_eager=True,
            block_size=16,
            enable_prefix_caching=False,
            disable_log_stats=False,
            otlp_traces_endpoint=sink.otlp,
            **modes.ENGINE,
        )
        self._switch = modes.Switch(self._llm.llm_engine.output_processor)
        self._sink, self._sent, self._mode = sink, Counter[str](), modes.OFF

    def switch_to(self, mode: str) -> None:
        self._mode = mode
        self._switch.to(mode)
        self.generate(16, 4)  # Switching modes empties Python's method caches.

    def generate(self, count: int, tokens: int) -> None:
        from vllm import SamplingParams

        # As text, because ddtrace would decode a prompt of token ids again in every step.
        prompts = [" one" * modes.PROMPT] * count
        self._llm.generate(prompts, SamplingParams(max_tokens=tokens), use_tqdm=False)
        self._switch.flush()
        self._sent[self._mode] += count

    def check_delivery(self) -> None:
        vllm_tracing.flush(60)
        for mode in modes.TRACERS:
            self._sink.expect(mode, self._sent[mode])
        self._sink.expect("our cores", self._sent[modes.OURS])
        common.require(not vllm_tracing.guard.failures, "the error guard fired")
        print(f"Every span arrived: {dict(self._sink.counts())}")
        vllm_tracing.unpatch()
