"""The device's log as steps, and what the requests in a step added to its price."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from benchmarks.blame.recording import Recording, Setup, name_in
from vllm_tracing.simulator.curves import Member
from vllm_tracing.simulator.timing import Device

# The machine held the core up, and nobody staged that.
BUSY_HOST = "slow_step_of_the_host"
# Without overlap, the device waits up to this long for the core's ordinary work on each step.
CORE_WORK = 0.01

Members = dict[str, Member]  # By the engine's id.


class Step(NamedTuple):
    """A step covers the time from the end of the one before it to its own end."""

    since: float
    end: float
    submitted: list[float]  # By rank.
    launched: float
    price: float
    batches: list[Members]  # By rank.
    members: Members
    excess: dict[str, float]  # By cause.

    @property
    def prefilling(self) -> set[str]:
        return {name_in(id_) for id_, member in self.members.items() if member.is_prefill}

    @property
    def decoders(self) -> set[str]:
        return {id_ for id_, member in self.members.items() if not member.is_prefill}


def read(recording: Recording) -> list[Step]:
    """In lock step, every rank logs every step: with a dummy batch if it has nothing to do."""
    stops = [period.stopped for period in recording.periods if period.stopped]
    by_rank = defaultdict(list)
    for line in recording.steps():
        by_rank[line.get("engine", 0)].append(line)
    steps: list[Step] = []
    for lines in zip(*(by_rank[rank] for rank in sorted(by_rank)), strict=False):
        batches = [
            {id_: Member(at, tokens, tokens > 1) for id_, (at, tokens) in line["requests"].items()}
            for line in lines
        ]
        since = steps[-1].end if steps else lines[0]["start"]
        step = Step(
            since,
            end=lines[0]["end"],
            submitted=[line["submitted"] for line in lines],
            launched=lines[0].get("launched", 0.0),
            price=max(line["price"] for line in lines),
            batches=batches,
            members={id_: member for batch in batches for id_, member in batch.items()},
            excess=_excess(lines, since, stops, recording.setup.stages),
        )
        steps.append(step)
    return steps


def _excess(
    lines: Iterable[dict[str, Any]], since: float, stops: list[tuple[float, float]], stages: int
) -> dict[str, float]:
    excess, (first, *_) = {}, lines
    staged = max(line.get("frozen", 0.0) for line in lines)
    if any("slowed" in line for line in lines):
        slowest = max(line["price"] + line.get("slowed", 0.0) for line in lines)
        # In a pipeline only a part of a step falls after the end of the one before it.
        length = slowest if stages == 1 else first["end"] - max(since, first["start"]) - staged
        staged += length * (1 - max(line["price"] for line in lines) / slowest)
    if staged:
        excess["slow_step_unexplained"] = staged
    if (idle := first["start"] - since - CORE_WORK) > 0:
        cause = "slow_step_gc" if any("gc" in line for line in lines) else BUSY_HOST
        if any(since < end and start < first["start"] for start, end in stops):
            cause = "slow_step_cpu"
        excess[cause] = idle
    return excess


class Prices:
    """What a step would have cost with only some of its requests."""

    def __init__(self, setup: Setup, seed: int) -> None:
        self._setup, self._device = setup, Device(setup.device(seed))

    def of(self, members: Iterable[Member]) -> float:
        return self._device.price(list(members))

    def only(self, step: Step, is_kept: Callable[[str, Member], bool]) -> float:
        return max(
            self.of(member for id_, member in batch.items() if is_kept(name_in(id_), member))
            for batch in step.batches
        )

    def without_prefill(self, step: Step, but_of: str | None = None) -> float:
        return self.only(step, lambda name, member: not member.is_prefill or name == but_of)

    def prefill_shares(self, step: Step, own: str | None) -> dict[str, float]:
        """What leaving each one out would have saved, and the rest of their cost by tokens."""
        tokens: Counter[str] = Counter()
        for id_, member in step.members.items():
            if member.is_prefill and name_in(id_) != own:
                tokens[name_in(id_)] += member.tokens
        if not tokens:
            return {}
        lost = step.price - self.without_prefill(step, own)
        saved = {
            left_out: step.price - self.only(step, lambda name, _, out=left_out: name != out)
            for left_out in tokens
        }
        unowned = (lost - sum(saved.values())) / tokens.total()
        shares = {name: max(saved[name] + unowned * tokens[name], 1e-9) for name in tokens}
        total = sum(shares.values())
        return {name: lost * share / total for name, share in shares.items()}

    def decode_weights(self, step: Step) -> dict[str, float]:
        """Of the slowest rank's decoders: each one's context, and what their number adds alike."""
        batches = [{i: m for i, m in batch.items() if not m.is_prefill} for batch in step.batches]
        decoders = max(batches, key=lambda batch: self.of(batch.values()))
        without_context = self.of([Member(0, 1, False)] * len(decoders))
        each = (without_context - self.of([Member(0, 1, False)])) / max(len(decoders) - 1, 1)
        contexts = self._split(
            self.of(decoders.values()) - without_context, self._contexts(decoders)
        )
        return {id_: each + seconds for id_, seconds in contexts.items()}

    def device_shares(self, batch: Members) -> Counter[str]:
        """Of one rank's price: to each its own attention and context, and the rest by tokens."""
        tokens = {id_: float(member.tokens) for id_, member in batch.items()}
        plain = self.of([Member(0, round(sum(tokens.values())), False)])
        decoders = {id_: member for id_, member in batch.items() if not member.is_prefill}
        attention = {
            id_: member.tokens * self._setup.cached_tokens(member.position + member.tokens // 2)
            for id_, member in batch.items()
            if member.is_prefill
        }
        no_context = self.of(m if m.is_prefill else m._replace(position=0) for m in batch.values())
        shares = Counter(self._split(plain, tokens))
        shares.update(self._split(no_context - plain, attention))
        shares.update(self._split(self.of(batch.values()) - no_context, self._contexts(decoders)))
        return shares

    def _contexts(self, decoders: Members) -> dict[str, float]:
        return {id_: self._setup.cached_tokens(member.position) for id_, member in decoders.items()}

    @staticmethod
    def _split(seconds: float, weights: dict[str, float]) -> dict[str, float]:
        total = sum(weights.values()) or 1.0
        return {id_: seconds * weight / total for id_, weight in weights.items()}
