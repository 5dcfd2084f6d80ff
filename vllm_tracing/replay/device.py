"""The simulated device on a virtual clock: a step takes what the recorded step model says."""

from collections import Counter
from collections.abc import Mapping
from concurrent.futures import Future
from types import SimpleNamespace
from typing import Any

from vllm.v1.executor.uniproc_executor import UniProcExecutor

from vllm_tracing.daemon.causes.step_curve import StepCurve, Work, attention_of
from vllm_tracing.simulator.clock import DeviceClock
from vllm_tracing.simulator.model import BatchResult
from vllm_tracing.simulator.worker import SimulatedWorker


class VirtualDevice:
    """It keeps the clock, which moves only when the core waits for a step or for a request."""

    def __init__(self, curve: StepCurve, requests: Mapping[str, Any]) -> None:
        """`requests` is the scheduler's own table."""
        self.now = 0.0
        self.answer_tokens: dict[str, int] = {}  # Each request repeats one token.
        self.scheduled_at: dict[str, float] = {}
        self.steps: Counter[Work] = Counter()
        self._curve, self._requests = curve, requests
        self._free_at = 0.0

    def run(self, batch: Any) -> tuple[BatchResult, float]:
        """Returns the batch's tokens, and the time at which they are ready."""
        cached = batch.scheduled_cached_reqs
        answer = BatchResult(list(cached.req_ids), list(cached.num_computed_tokens))
        for new in batch.scheduled_new_reqs:
            answer.ids.append(new.req_id)
            answer.computed.append(new.num_computed_tokens)
            self.scheduled_at.setdefault(new.req_id, self.now)
        if not answer.ids:
            return answer, self.now
        scheduled, attention, context = batch.num_scheduled_tokens, 0.0, 0
        for request_id, position in zip(answer.ids, answer.computed, strict=True):
            if (tokens := scheduled[request_id]) > 1:
                attention += attention_of(position, tokens)
            else:
                context += position + 1
            is_whole = position + tokens >= self._requests[request_id].num_tokens
            answer.tokens.append([self.answer_tokens[request_id]] if is_whole else [])
        size = len(answer.ids), batch.total_num_scheduled_tokens
        self.steps[Work(*size, _rounded(attention), _rounded(context), attention > 0)] += 1
        seconds = self._curve.seconds(Work(*size, attention, context, attention > 0))
        self._free_at = max(self.now, self._free_at) + seconds
        return answer, self._free_at


def _rounded(amount: float) -> float:
    return float(f"{amount:.2g}")


class _Step(Future[Any]):
    def __init__(self, device: VirtualDevice, output: Any, ready_at: float) -> None:
        super().__init__()
        self._device, self._output, self._ready_at = device, output, ready_at

    def done(self) -> bool:
        return self._device.now >= self._ready_at

    def result(self, timeout: float | None = None) -> Any:
        self._device.now = max(self._device.now, self._ready_at)
        return self._output


class ReplayExecutor(UniProcExecutor):
    device: VirtualDevice

    def execute_model(self, scheduler_output: Any, non_block: bool = False) -> Any:
        answer, ready_at = self.device.run(scheduler_output)
        self._step = _Step(self.device, self.driver_worker.worker.output_of(answer), ready_at)
        return self._step if non_block else self._step.result()

    def sample_tokens(self, grammar_output: Any, non_block: bool = False) -> Any:
        return self._step if non_block else self._step.result()


class ReplayWorker(SimulatedWorker):
    """It answers vLLM's questions at start-up, with no tokenizer. The executor runs the steps."""

    def init_device(self) -> None:
        self._clock = DeviceClock(0, stages=1, keeps_log=False)
        self._model: Any = SimpleNamespace(pooling=False, logprobs=lambda answer: None)

    def determine_available_memory(self) -> int:
        return 1 << 40  # The number of blocks is always given.

    def output_of(self, answer: BatchResult) -> Any:
        return self._output(answer)

    def _finished_loads(self) -> None:
        return None
