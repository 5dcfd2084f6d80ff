"""Builds vLLM's own EngineCore around a made-up model, and steps it through a job."""

import contextlib
import dataclasses
import heapq
import inspect
import json
import re
import tempfile
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from vllm import ModelRegistry, SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request, RequestStatus

from vllm_tracing.replay.device import ReplayExecutor, ReplayWorker, VirtualDevice
from vllm_tracing.replay.jobs import Arrival, Job, Result, Segment, Served

# The scheduler reads none of these, but vLLM checks them.
_MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
    "vocab_size": 2**30,
}
_PARAMETERS = inspect.signature(Request).parameters
# A scheduler with nothing to run takes a few empty steps to clean up after finished requests.
_MOST_EMPTY_STEPS = 16

# Otherwise vLLM imports itself again in a subprocess, to inspect the class.
ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)


def replay(job: Job, on_progress: Callable[[float], None]) -> Result:
    room = (job.settings["num_gpu_blocks_override"] - 1) * job.settings["block_size"]
    longest = max((each.prompt_tokens + each.output_tokens - 1 for each in job.arrivals), default=0)
    if longest > room:
        # vLLM would preempt that request forever.
        return Result(refusal=f"The KV cache holds {room:,} tokens, and a request has {longest:,}.")
    try:
        core = _build(job.settings)
    except ValueError as problem:
        why = _first_sentence(problem)
        if "max seq len" in why:  # It goes on with the made-up model's gigabytes.
            why = f"the KV cache holds {room:,} tokens, which is less than --max-model-len."
        return Result(refusal=f"vLLM refuses these settings: {why}")
    job = dataclasses.replace(
        job, cached_prompts=[p for p in job.cached_prompts if p[-1].end < room]
    )
    try:
        return _Run(core, job).to_the_end(on_progress)
    finally:
        # Some builds end by emptying the cache of an accelerator, and raise if there is none.
        with contextlib.suppress(RuntimeError):
            core.shutdown()


def _first_sentence(problem: ValueError) -> str:
    # pydantic puts a heading above the message, and its input after it.
    text = str(problem).partition("Value error, ")[2] or str(problem)
    return re.split(r"(?<=\.) |\s\[type=", " ".join(text.split()))[0]


def _build(settings: Mapping[str, Any]) -> Any:
    known = {field.name for field in dataclasses.fields(EngineArgs)}
    with tempfile.TemporaryDirectory() as model:
        made_up = {**_MODEL, "max_position_embeddings": settings["max_model_len"]}
        Path(model, "config.json").write_text(json.dumps(made_up))
        config = EngineArgs(
            model=model,
            dtype="float16",
            skip_tokenizer_init=True,
            enforce_eager=True,
            generation_config="vllm",
            worker_cls=f"{ReplayWorker.__module__}.{ReplayWorker.__name__}",
            **{name: value for name, value in settings.items() if name in known},
        ).create_engine_config()
        return EngineCore(config, ReplayExecutor, False)


class _Run:
    """Does what the core's busy loop does: take in what has arrived, step, send the outputs."""

    def __init__(self, core: Any, job: Job) -> None:
        self._core, self._job = core, job
        self._result = Result(served=[Served() for _ in job.arrivals])
        self._in_flight: dict[str, tuple[Any, Served, bool]] = {}
        self._hang_ups: list[tuple[float, str]] = []
        if job.settings.get("enable_prefix_caching"):
            self._plug_in_a_device()
            self._warm_the_cache()
        self._plug_in_a_device()

    def _plug_in_a_device(self) -> None:
        self._device = VirtualDevice(self._job.curve, self._core.scheduler.requests)
        self._core.model_executor.device = self._device

    def _warm_the_cache(self) -> None:
        # What is needed first goes in last, so that it is the last to be evicted.
        for index, prompt in enumerate(reversed(self._job.cached_prompts)):
            self._add(f"cached-{index}", Arrival(0.0, prompt, output_tokens=1, answer_source=0))
            while self._has_work():
                self._core.step_fn()

    def to_the_end(self, on_progress: Callable[[float], None]) -> Result:
        device, arrivals = self._device, self._job.arrivals
        coming, empty_steps = deque(enumerate(arrivals)), 0
        while coming or self._in_flight:
            while coming and coming[0][1].time <= device.now:
                self._take_in(*coming.popleft())
            while self._hang_ups and self._hang_ups[0][0] <= device.now:
                if (request_id := heapq.heappop(self._hang_ups)[1]) in self._in_flight:
                    self._core.abort_requests([request_id])
                    self._finish(request_id)
            if self._has_work() and empty_steps < _MOST_EMPTY_STEPS:
                outputs, has_run = self._core.step_fn()
                empty_steps = 0 if has_run else empty_steps + 1
                for batch in outputs.values() if outputs else ():
                    self._deliver(batch.outputs)
                on_progress(1 - (len(coming) + len(self._in_flight)) / len(arrivals))
            elif coming or self._hang_ups:
                next_times = [time for time, _ in self._hang_ups[:1]]
                next_times += [coming[0][1].time] if coming else []
                device.now, empty_steps = min(next_times), 0
            elif self._in_flight:
                return Result(refusal="With these settings, vLLM never runs some of the requests.")
        self._result.steps = device.steps
        return self._result

    def _has_work(self) -> bool:
        return bool(self._core.scheduler.has_requests() or self._core.batch_queue)

    def _take_in(self, index: int, arrival: Arrival) -> None:
        request_id = str(index)
        request = self._add(request_id, arrival)
        self._in_flight[request_id] = request, self._result.served[index], arrival.is_chosen
        if arrival.hang_up_after is not None:
            heapq.heappush(self._hang_ups, (arrival.time + arrival.hang_up_after, request_id))

    def _add(self, request_id: str, arrival: Arrival) -> Any:
        values = {
            "request_id": request_id,
            "prompt_token_ids": _token_ids(arrival.prompt),
            "sampling_params": SamplingParams(max_tokens=arrival.output_tokens, ignore_eos=True),
            "arrival_time": arrival.time,
            "priority": arrival.priority,
            "block_hasher": self._core.request_block_hasher,
        }
        required = [name for name, it in _PARAMETERS.items() if it.default is it.empty]
        request = Request(**{**dict.fromkeys(required), **values})
        self._device.answer_tokens[request_id] = arrival.answer_source
        self._core.add_request(request)
        return request

    def _deliver(self, outputs: Sequence[Any]) -> None:
        now, gaps = self._device.now, self._result.token_gaps
        is_in_period = self._job.period[0] <= now <= self._job.period[1]
        for output in outputs:
            request, served, is_chosen = self._in_flight[output.request_id]
            if output.new_token_ids:
                if served.first_token is None:
                    served.first_token = now
                else:
                    if (gap := now - served.last_token) > served.longest_gap:
                        served.longest_gap = gap
                    gaps[round(gap, 4)] += is_chosen and is_in_period
                served.last_token = now
            if output.finish_reason is not None:
                if request.status != RequestStatus.FINISHED_LENGTH_CAPPED:
                    raise RuntimeError(f"a request ended as {request.status.name}")
                served.end = now
                self._finish(output.request_id)

    def _finish(self, request_id: str) -> None:
        request, served, _ = self._in_flight.pop(request_id)
        served.scheduled = self._device.scheduled_at.pop(request_id, None)
        served.output_tokens = request.num_output_tokens
        served.preemptions = request.num_preemptions


def _token_ids(prompt: Sequence[Segment]) -> list[int]:
    tokens: list[int] = []
    for source, end in prompt:
        tokens += [source] * (end - len(tokens))
    return tokens
