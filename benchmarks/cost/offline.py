"""Instructions that each tracer adds to a request of an offline batch."""

import sys

from benchmarks.cost import callgrind, common, modes
from benchmarks.cost.batch import Batches
from benchmarks.cost.sink import Sink


def count(batches: Batches) -> None:
    for mode in modes.TRACERS:
        batches.switch_to(mode)
        batches.generate(1, modes.WARM_STEPS)
        batches.generate(modes.BATCH, 4)
    counter = callgrind.Counter()

    def once(tokens: int) -> float:
        counter.zero()
        batches.generate(modes.BATCH, tokens)
        return counter.read() / modes.BATCH

    counter.start()
    # A peer's threads now and then do a chore of their own, which a short run must not pay for.
    for tokens, repeats in ((4, 3), (128, 1)):
        common.heading(f"Offline, thousands of instructions a request, {tokens} tokens out")
        counts = {}
        for mode in modes.COUNTED:
            batches.switch_to(mode)
            counts[mode] = min(once(tokens) for _ in range(repeats))
        modes.compare(counts, most=0.25)
    counter.stop()


def main() -> int:
    if not callgrind.is_running():
        with callgrind.running(__spec__.name, *sys.argv[1:]) as process:
            return process.wait()
    with Sink() as sink:
        batches = Batches(sink)
        count(batches)
        batches.check_delivery()
    return 0


if __name__ == "__main__":
    sys.exit(main())
