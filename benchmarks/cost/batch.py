"""An offline engine with its core in this process, in one of the modes."""

import os

from benchmarks.cost import common, modes
from benchmarks.cost.sink import Sink
from vllm_tracing import simulator


class Batches:
    def __init__(self, mode: str, sink: Sink) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        self.tracer, self._sink, self.sent = modes.Tracer(mode, sink), sink, 0
        from vllm import LLM

        self._llm = LLM(
            simulator.MODEL,
            enforce_eager=True,
            block_size=16,
            enable_prefix_caching=False,
            disable_log_stats=False,
            **self.tracer.engine_options,
        )
        self.generate(1, modes.WARM_STEPS)
        self.generate(modes.BATCH, 4)

    def generate(self, count: int, tokens: int) -> None:
        from vllm import SamplingParams

        # As text, because ddtrace would decode a prompt of token ids again in every step.
        prompts = [" one" * modes.PROMPT] * count
        self._llm.generate(prompts, SamplingParams(max_tokens=tokens), use_tqdm=False)
        self.tracer.flush()
        self.sent += count

    def check_delivery(self) -> None:
        common.require(self.tracer.stop(), "the error guard fired")
        if self.tracer.mode in modes.TRACERS:
            self._sink.expect(self.tracer.mode, self.sent)
        if self.tracer.mode == modes.OURS:
            self._sink.expect("our cores", self.sent)
