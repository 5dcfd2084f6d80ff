"""Builds one in-process engine after another, each set up to meet some rules of the scheduler.

Stepping an engine by hand decides exactly what arrives when, on a machine of any speed.
"""

import gc
import itertools
import json
import os
import statistics
import sys
import tracemalloc

import vllm_tracing
from tests.support.report import report
from vllm_tracing import simulator
from vllm_tracing.probe.extractors import engine_settings

PACKAGE = os.path.dirname(vllm_tracing.__file__)
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
_first_tokens = itertools.count(1000)


def prompt(length):
    """Shares no prefix with any other."""
    return [next(_first_tokens)] + [7] * (length - 1)


class Engine:
    def __init__(self, **options):
        from vllm import LLM

        options = {"max_model_len": 4096, "block_size": 16, "enforce_eager": True, **options}
        self._engine = LLM(simulator.MODEL, **options).llm_engine
        self.scheduler = self._engine.engine_core.engine_core.scheduler

    def add(self, name, tokens, max_tokens, priority=0, sampling=None, **orders):
        from vllm import SamplingParams

        tokens = prompt(tokens) if isinstance(tokens, int) else tokens
        sampling = SamplingParams(
            max_tokens=max_tokens, extra_args=orders, detokenize=False, **(sampling or {})
        )
        self._engine.add_request(name, {"prompt_token_ids": tokens}, sampling, priority=priority)

    def step(self, times=1):
        for _ in range(times):
            self._engine.step()

    def finish(self):
        """Returns the tokens of the last answer."""
        answer = None
        while self._engine.has_unfinished_requests():
            for output in self._engine.step():
                answer = output.outputs[0].token_ids
        self.step(3)  # Lets the batches that are under way end.
        return answer

    def run(self, *args, **options):
        self.add(*args, **options)
        return self.finish()

    def abort(self, names):
        self._engine.abort_request(names)
        self.finish()


def hybrid_cache():
    """By its length the second prompt would fit, but a window's layers take blocks of their own."""
    os.environ.update(simulator.device({"constant": 0.005}, noise=0, sliding_window=256))
    engine = Engine(num_gpu_blocks_override=300, max_model_len=2048, async_scheduling=False)
    report(hybrid_settings=engine_settings.of_scheduler(engine.scheduler))
    engine.add("hybrid-holder", 2000, 40)
    engine.step(3)
    engine.add("hybrid-victim", 1900, 2)
    engine.step(3)
    report(
        hybrid_free_tokens=16 * engine.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
    )
    engine.finish()
    shared = prompt(1500)
    for number, name in enumerate(["window-first", "window-not-retained", "window-hit"]):
        engine.run(name, shared + [10 + number] * 40, 2)
    for number in range(2):
        engine.run(f"window-filler-{number}", 2000, 1)
    engine.run("window-evicted", shared + [20] * 40, 2)
    # As for a model whose windowed state is written and read in one launch.
    for manager in engine.scheduler.kv_cache_manager.coordinator.single_type_managers:
        manager.same_step_hits = False
    shared = prompt(600)
    engine.add("window-twin", shared, 2, sim_freeze_after=0, sim_freeze_seconds=0.3)
    engine.run("hit-deferred", shared, 2)
    del os.environ[simulator.DEVICE]


def priority():
    engine = Engine(scheduling_policy="priority", max_num_seqs=64, max_num_active_seqs=1)
    engine.run("warm-up", 8, 20)
    engine.add("first", 8, 10)
    engine.step(2)
    engine.add("passed-over", 8, 2, priority=5)
    engine.add("urgent-long", 8, 150, priority=-1)
    engine.add("urgent-short", 8, 10, priority=-1)
    engine.finish()
    engine.add("slot-holder", 8, 100)
    engine.run("behind-the-holder", 8, 2)


def prefill_interval():
    engine = Engine(prefill_schedule_interval=40)
    engine.add("decoder", 8, 60)
    engine.step(4)
    engine.run("deferred", 100, 2)


def prefill_hold():
    """Only several ranks of a mixture of experts may ask for it, so the script decides for them."""
    from vllm.v1.core.sched.scheduler import Scheduler

    class Holding(Scheduler):
        def __init__(self, vllm_config, *args, **kwargs):
            vllm_config.scheduler_config.enable_prefill_hold = True
            super().__init__(vllm_config, *args, **kwargs)

    engine = Engine(scheduler_cls=Holding, async_scheduling=False, max_num_batched_tokens=256)
    engine.add("held-beside", 8, 200)
    engine.step(20)
    engine.add("held-between-chunks", 400, 2)
    engine.step()
    for name in ("held", None):
        engine.scheduler.prefill_hold.hold = True
        engine.step(40)
        engine.scheduler.prefill_hold.hold = False
        engine.step(4)
        if name:
            engine.add(name, 100, 2)
    engine.finish()


def connector():
    from vllm.config import KVTransferConfig

    transfer = json.loads(simulator.CONNECTOR_ARGS[-1])
    engine = Engine(
        kv_transfer_config=KVTransferConfig(**transfer, kv_load_failure_policy="recompute"),
        disable_hybrid_kv_cache_manager=True,
        max_num_inflight_kv_loads=1,
        num_gpu_blocks_override=700,
        max_model_len=8192,
    )
    engine.add("loading", 400, 2, sim_remote_tokens=400, sim_remote_seconds=0.5)
    engine.run("over-the-limit", 400, 2, sim_remote_tokens=400, sim_remote_seconds=0.01)
    engine.add("bystander", 30, 1000)
    engine.add("large-load", 8001, 2, sim_remote_tokens=8000, sim_remote_seconds=1.0)
    engine.step(2)
    engine.add("behind-the-load", 4000, 2)
    while engine.scheduler.requests.keys() > {engine.scheduler.running[0].request_id}:
        engine.step()
    engine.abort(["bystander"])
    engine.run("kept", 8000, 1, sim_keep_seconds=1.5)
    engine.run("behind-the-kept", 4000, 2)
    engine.add("holder-after-the-kept", 8000, 100)
    engine.run("behind-the-next-holder", 4000, 2)
    engine.run("sync-load-failed", 6000, 2, sim_remote_tokens=400, sim_remote_fails=1)
    engine.run("async-load-failed", 400, 2, sim_remote_tokens=400, sim_remote_fails=2)


def prefix_cache():
    engine = Engine(num_gpu_blocks_override=300, max_num_batched_tokens=1024)
    shared = prompt(3000)
    engine.run("cache-first", shared, 8)
    engine.run("cache-skipped", shared, 2, sampling={"prompt_logprobs": 1})
    engine.run("cache-hit", shared, 8)
    for number in range(2):
        engine.run(f"filler-{number}", 3000, 1)
    engine.run("cache-evicted", shared, 2)
    engine.run("cache-timestamped", prompt(5) + shared, 2)
    engine.run("filler-2", shared, 1)
    assert engine.scheduler.reset_prefix_cache()
    engine.run("cache-reset", shared, 2)
    question = prompt(100)
    chat = [*question, *engine.run("first-turn", question, 200), *prompt(20)]
    for number in range(2):
        engine.run(f"filler-between-turns-{number}", 3000, 1)
    engine.run("second-turn", chat, 2)

    engine = Engine(
        max_num_batched_tokens=1024, long_prefill_token_threshold=512, async_scheduling=False
    )
    shared = prompt(3000)
    engine.add("twin-ahead", shared, 2)
    engine.run("cache-in-flight", shared, 2)
    engine.add("thrashed", 20, 4000)
    engine.step(2)
    for _ in range(900):
        engine.scheduler.reset_prefix_cache(reset_running_requests=True)
        engine.step(2)
    report(
        preemptions=sum(request.num_preemptions for request in engine.scheduler.requests.values())
    )
    engine.abort(["thrashed"])


def drafts():
    Engine(speculative_config=NGRAM, async_scheduling=False).run("drafted", 8, 41)


def our_work(engine, steps):
    """The lines that our hooks run in these steps, and the memory that the dearest hook takes.

    The second sees what the first cannot: a single line that copies a table. It is a median over
    the steps, since tracemalloc also counts the sender's thread whenever that wakes in a hook.
    """
    work = {"lines": 0}
    peaks = {"begin_plan": [], "end_plan": [], "begin_update": []}

    def on_line(frame, event, _):
        work["lines"] += event == "line"
        if event == "return" and frame.f_code.co_name in peaks:
            peaks[frame.f_code.co_name].append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        return on_line

    def on_call(frame, *_):
        if (
            not frame.f_code.co_filename.startswith(PACKAGE)
            or "simulator" in frame.f_code.co_filename
        ):
            return None
        if frame.f_code.co_name in peaks:  # Not `end_update`, which sends from a shared buffer.
            tracemalloc.start()
        return on_line

    sys.settrace(on_call)
    engine.step(steps)
    sys.settrace(None)
    return {**work, "bytes": max(map(statistics.median, peaks.values()))}


def long_queue():
    engine = Engine(max_num_seqs=16, async_scheduling=True)
    for waiting in (200, 4000):
        names = [f"queued-{waiting}-{number}" for number in range(waiting)]
        for number, name in enumerate(names):
            engine.add(name, 8, 1 + number % 16)
        engine.step(10)
        report(**{f"work_behind_{waiting}": our_work(engine, 40)})
        engine.abort(names)


def pipeline():
    engine = Engine(pipeline_parallel_size=2, max_num_seqs=512, pp_microbatch_min_tokens=256)
    for running in (32, 512):
        names = [f"piped-{running}-{number}" for number in range(running)]
        for name in names:
            engine.add(name, 8, 500)
        engine.step(40)
        report(**{f"work_among_{running}": our_work(engine, 20)})
        engine.abort(names)
    engine.add("piped-stream", 8, 40, sim_freeze_after=20, sim_freeze_seconds=0.5)
    engine.add("piped-long", 4000, 2)
    engine.run("capped", 8, 2)


if __name__ == "__main__":
    for scene in sys.argv[1:]:
        globals()[scene]()
        gc.collect()
    assert vllm_tracing.flush(120)
