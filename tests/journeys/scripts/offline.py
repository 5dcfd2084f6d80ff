"""Uses `LLM` with its defaults, and exits right after the last call, with no flush."""

import multiprocessing
import sys
import time

import pytest

import vllm_tracing
from tests.journeys.scripts.common import ENGINE, describe, held_state, ids, own_span
from tests.support.report import report
from tests.support.waiting import eventually
from vllm_tracing.daemon.journeys.journey import FRONTEND_GRACE

LONG_PROMPT = "The quick brown fox jumps over the lazy dog. " * 6
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Count."}]


def added_long_before_its_first_step(engine, params):
    engine.add_request("early", "Hello", params)
    if multiprocessing.active_children():  # A core of its own finishes it meanwhile.
        time.sleep(FRONTEND_GRACE / 1e9 + 1)
    while engine.has_unfinished_requests():
        engine.step()


def use_llm():
    from vllm import LLM, SamplingParams

    llm = LLM(**ENGINE)
    report(
        cores=[type(child).__name__ for child in multiprocessing.active_children()],
        stats=llm.llm_engine.log_stats
        if hasattr(llm.llm_engine, "log_stats")
        else llm.llm_engine.collect_stats,
    )

    def call(name, method, prompts, **sampling):
        with own_span() as span:
            outputs = method(prompts, SamplingParams(**sampling), use_tqdm=False)
        report(**{name: {"caller": ids(span), "outputs": list(map(describe, outputs))}})

    call("two_prompts", llm.generate, ["Hello", LONG_PROMPT], max_tokens=5)
    call("cache_hit", llm.generate, LONG_PROMPT, max_tokens=20)
    call("three_choices", llm.generate, "Hello", max_tokens=4, n=3)
    call("stop_string", llm.generate, "Count:", max_tokens=500, stop=["five"])
    call("chat", llm.chat, CHAT, max_tokens=3)
    with own_span() as span, pytest.raises(Exception, match="maximum"):
        llm.generate(["Hello", LONG_PROMPT * 30], SamplingParams(max_tokens=900), use_tqdm=False)
    report(refused={"caller": ids(span)})
    llm.generate("Finish what old releases leave behind", use_tqdm=False)
    with pytest.raises(Exception, match="maximum"):
        llm.llm_engine.add_request("too-long", LONG_PROMPT * 30, SamplingParams(max_tokens=900))
    added_long_before_its_first_step(llm.llm_engine, SamplingParams(max_tokens=3))
    eventually(lambda: held_state() == (0, {0}), lambda: f"state to go: {held_state()}")
    (last,) = llm.generate("Goodbye", SamplingParams(max_tokens=7), use_tqdm=False)
    report(last=describe(last))
    return llm


if __name__ == "__main__":
    if "patch" in sys.argv:
        vllm_tracing.patch()
    llm = use_llm()
