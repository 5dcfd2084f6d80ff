"""Gives every order to one engine with two pipeline stages and a hybrid cache."""

import gc
import time

from tests.support.report import report
from vllm_tracing import simulator

TEXT = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'


def main():
    from vllm import LLM, SamplingParams

    llm = LLM(
        simulator.MODEL,
        enforce_eager=True,
        block_size=16,
        max_model_len=4096,
        max_num_batched_tokens=512,
        pipeline_parallel_size=2,
    )
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    managers = scheduler.kv_cache_manager.coordinator.single_type_managers
    report(managers=sorted(type(manager).__name__ for manager in managers))

    def generate(lengths, max_tokens, **orders):
        prompts = [{"prompt_token_ids": [1000 + length] * length} for length in lengths]
        sampling = SamplingParams(max_tokens=max_tokens, extra_args=orders)
        return [output.outputs[0] for output in llm.generate(prompts, sampling, use_tqdm=False)]

    report(lengths=[len(answer.token_ids) for answer in generate([3000, 700, 40, 41], 20)])
    (answer,) = generate([10], 100, sim_text=TEXT)
    report(text=answer.text, finish_reason=answer.finish_reason)

    collections = []
    gc.callbacks.append(lambda phase, info: collections.append(time.time()))
    generate([11], 5, sim_gc_after=2, sim_gc_seconds=0.3)
    gc.callbacks.pop()
    report(collections=list(zip(collections[::2], collections[1::2], strict=True)))

    generate([12], 5, sim_freeze_after=2, sim_freeze_seconds=0.2)
    generate([13], 8, sim_slow_after=3, sim_slow_factor=2)
    try:
        generate([14], 5, sim_crash_after=2)
    except Exception as error:
        report(error=str(error))


if __name__ == "__main__":
    main()
