"""CPU added inside vLLM's process, on an instant simulated device with an in-process core."""

import gc
import itertools
import os
import signal
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Sequence

import vllm_tracing
from benchmarks.cost import common
from benchmarks.cost.modes import (
    BUILT_IN,
    DDTRACE,
    OFF,
    OFF_AGAIN,
    OURS,
    OURS_ALONE,
    TIMED_OFF,
    TIMED_OURS,
    TRACER_OF,
    Modes,
)
from benchmarks.cost.sink import Sink
from vllm_tracing.transport.query import running_servers

BATCH = 256
TIMED = (TIMED_OFF, TIMED_OURS)
COMPARED = (OFF_AGAIN, BUILT_IN, DDTRACE, OURS, OURS_ALONE)
Samples = dict[str, list[float]]


class Bench:
    def __init__(self, sink: Sink) -> None:
        self.modes = Modes(sink)
        self.sent: Counter[str] = Counter()
        self._numbers = itertools.count()
        vllm_tracing.flush()
        servers = (
            s for s in running_servers() if self.modes.sender._link.export_pid == s["export_pid"]
        )
        self._export_pid = next(servers)["export_pid"]
        self._thread = time.pthread_getcpuclockid(self.modes.sender._thread.ident)

    def _add(self, mode: str, count: int, prompt: int, tokens: int) -> list[str]:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        params = SamplingParams(max_tokens=tokens, output_kind=RequestOutputKind.FINAL_ONLY)
        names = [str(next(self._numbers)) for _ in range(count)]
        for name in names:
            self.modes.engine.add_request(name, {"prompt_token_ids": [100] * prompt}, params)
        self.sent[TRACER_OF.get(mode, mode)] += count
        return names

    def _drain(self) -> None:
        while self.modes.engine.has_unfinished_requests():
            self.modes.engine.step()

    def _wrapper_clock(self, mode: str) -> float:
        """Our wrappers, plus our thread and whatever is left for it to send."""
        began = time.thread_time()
        self.modes.flush(mode)
        self.modes.spent["send"] += int((time.thread_time() - began) * 1e9)
        thread = time.clock_gettime(self._thread) if mode == TIMED_OURS else 0
        return sum(self.modes.in_wrappers().values()) + thread

    def requests(
        self, modes: Sequence[str], prompt: int, tokens: int, rounds: int, batch: int = BATCH
    ) -> Samples:
        """Microseconds a request: the process's CPU, or in a timed mode the wrappers' own."""
        samples: Samples = defaultdict(list)
        for turn in range(rounds):
            for mode in common.rotated(modes, turn):
                with self.modes.using(mode):
                    self._add(mode, 16, 16, 4)  # Switching modes empties Python's method caches.
                    self._drain()
                    self.modes.flush(mode)
                    gc.collect()
                    exported, wrappers = self._settle(), self._wrapper_clock(mode)
                    by_method = self.modes.in_wrappers()
                    if mode == OURS_ALONE:
                        os.kill(self._export_pid, signal.SIGSTOP)
                    began = time.process_time()
                    self._add(mode, batch, prompt, tokens)
                    self._drain()
                    wrappers = self._wrapper_clock(mode) - wrappers
                    spent = time.process_time() - began
                    os.kill(self._export_pid, signal.SIGCONT)
                for name, seconds in self.modes.in_wrappers().items():
                    samples[mode + name].append((seconds - by_method.get(name, 0)) / batch * 1e6)
                samples[mode].append((wrappers if mode in TIMED else spent) / batch * 1e6)
                if mode == OURS:
                    samples["export"].append((self._settle() - exported) / batch * 1e6)
        return samples

    def _settle(self) -> float:
        vllm_tracing.flush()
        return common.cpu_seconds(self._export_pid)

    def steps(self, batch: int, rounds: int) -> tuple[float, float, float]:
        """Microseconds in a step with no transitions: ours, vLLM's whole, and its scheduler's."""
        count, samples = 40, defaultdict[str, list[float]](list)
        modes, engine = self.modes, self.modes.engine

        def own() -> tuple[int, int]:
            inside = modes.inside
            scheduler = inside["Scheduler.schedule"] + inside["Scheduler.update_from_output"]
            return inside["LLMEngine.step"], scheduler

        for turn in range(rounds):
            for mode in common.rotated(TIMED, turn):
                with modes.using(mode):
                    self._add(mode, batch, 16, count + 8)
                    for _ in range(5):
                        engine.step()
                    wrappers, before = self._wrapper_clock(mode), own()
                    for _ in range(count):
                        engine.step()
                    samples[mode].append((self._wrapper_clock(mode) - wrappers) / count * 1e6)
                    if mode == TIMED_OFF:
                        for name, a, b in zip(("step", "scheduler"), own(), before, strict=True):
                            samples[name].append((a - b) / count / 1e3)
                    self._drain()
        whole, scheduler = (statistics.median(samples[name]) for name in ("step", "scheduler"))
        return _wrappers(samples), whole, scheduler


def _wrappers(samples: Samples) -> float:
    return common.paired(samples[TIMED_OURS], samples[TIMED_OFF])[0]


def _against_peers(bench: Bench, tokens: int, rounds: int) -> None:
    common.heading(f"CPU added a request: 128 tokens in, {tokens} out, {rounds} rounds of {BATCH}")
    samples = bench.requests((OFF, *COMPARED, *TIMED), 128, tokens, rounds)
    print(f"vLLM's own                {statistics.median(samples[OFF]):8.0f} us")
    added = {}
    for mode in COMPARED:
        added[mode], margin = common.paired(samples[mode], samples[OFF])
        name = f"{mode} (noise)" if mode == OFF_AGAIN else mode
        print(f"{name:25} {added[mode]:+8.0f} us ± {margin:.0f}")
    wrappers, export = _wrappers(samples), statistics.median(samples["export"])
    print(f"ours, wrappers timed      {wrappers:+8.0f} us")
    for name in bench.modes.spent:
        timed = samples[TIMED_OURS + name][-rounds + 1 :], samples[TIMED_OFF + name][-rounds + 1 :]
        print(f"    {name:45} {common.paired(*timed)[0]:5.1f} us")
    print(f"ours, export process      {export:+8.0f} us")
    noisy = sum(map(abs, common.paired(samples[OFF_AGAIN], samples[OFF]))) > wrappers
    ours, method = (wrappers, "wrappers timed") if noisy else (added[OURS], "whole process")
    peer = min(added[BUILT_IN], added[DDTRACE])
    measured = f"{ours / peer:.2f} ({method})"
    common.target("at most 0.25 of the cheaper peer", measured, ours / peer <= 0.25)
    ratio = (ours + export) / added[BUILT_IN]
    common.target("all processes at most 3 times the built-in", f"{ratio:.2f}", ratio <= 3)


def _growth(bench: Bench) -> None:
    common.heading("Growth with the prompt and the output (wrappers timed)")
    short, long = (
        _wrappers(bench.requests(TIMED, prompt, 128, common.rounds(5))) for prompt in (100, 8000)
    )
    measured = f"{short:.0f} us at 100 tokens, {long:.0f} us at 8,000"
    common.target("no growth with the prompt (within 10%)", measured, long <= 1.1 * short)
    many = _wrappers(bench.requests(TIMED, 100, 2048, common.rounds(3)))
    each = (many - short) / (2048 - 128)
    measured = f"{each:.3f} us ({many:.0f} us at 2,048 tokens out)"
    common.target("at most 0.1 us a further token", measured, each <= 0.1)


def _steps(bench: Bench) -> None:
    common.heading("A step with no transitions (wrappers timed)")
    for batch in (256, 1024):
        ours, whole, scheduler = bench.steps(batch, common.rounds(7))
        measured = f"{ours:.0f} us on {whole:.0f} us ({scheduler:.0f} us of it in the scheduler)"
        share = ours / whole
        common.target(f"at most 1% at batch {batch}", f"{share:.2%}, {measured}", share <= 0.01)


def main() -> None:
    with Sink() as sink:
        bench = Bench(sink)
        _against_peers(bench, 4, common.rounds(60))
        _against_peers(bench, 128, common.rounds(16))
        _growth(bench)
        _steps(bench)
        vllm_tracing.flush()
        for mode in (BUILT_IN, DDTRACE, OURS):
            bench.modes.flush(mode)
            sink.expect(mode, bench.sent[mode])
        sink.expect("our cores", bench.sent[OURS])
        common.require(not vllm_tracing.guard.failures, "the error guard fired")
        print(f"Every span arrived: {dict(sink.counts())}")
        vllm_tracing.unpatch()


if __name__ == "__main__":
    main()
