"""Instructions that each tracer adds to a request of an offline batch."""

import functools
import time

from benchmarks.cost import callgrind, common, modes
from benchmarks.cost.batch import Batches
from benchmarks.cost.sink import Sink

_MOST = {4: 0.3, 128: 0.15}


class CountedBatches(Batches):
    def counts(self) -> dict[str, dict[int, float]]:
        """By mode, and by the length of the answers."""
        self._counter = callgrind.Counter()
        self._counter.start()
        counts = (
            self._ours() if self.tracer.mode == modes.OURS else {self.tracer.mode: self._each()}
        )
        self._counter.stop()
        return counts

    def _ours(self) -> dict[str, dict[int, float]]:
        self._counter.zero()
        time.sleep(modes.IDLE_SECONDS)
        each_step = self._counter.read() / modes.IDLE_SECONDS * modes.STEP_SECONDS
        timers = modes.Timers()
        counts = {modes.OURS: self._each(each_step)}
        traced = self.sent
        self.tracer.pause(True)
        counts[modes.PAUSED], self.sent = self._each(each_step), traced
        timers.run(True)
        return counts

    def _each(self, each_step: float = 0) -> dict[int, float]:
        def once(tokens: int) -> float:
            self._counter.zero()
            self.generate(modes.BATCH, tokens)
            return (self._counter.read() + each_step * tokens) / modes.BATCH

        # A peer's threads now and then do a chore of their own, which a short run must not pay for.
        short, long = modes.LENGTHS
        return {short: min(once(short), once(short)), long: once(long)}


def main() -> None:
    callgrind.enter()
    counts = {}
    with Sink() as sink:
        modes.prepare(sink, "vllm.entrypoints.llm")
        for mode in modes.ALL:
            with modes.forked(functools.partial(CountedBatches, mode, sink)) as batches:
                counts |= batches("counts")
                batches("check_delivery")
    for tokens, most in _MOST.items():
        common.heading(f"Offline, thousands of instructions a request, {tokens} tokens out")
        modes.compare({mode: each[tokens] for mode, each in counts.items()}, most)


if __name__ == "__main__":
    main()
