"""What each request really lost, and to whom. It reads the device's log and the client's notes.

The rules:

- Others' prefill cost a request the step's price, less its price without their chunks. Each
  chunk owes what leaving it out would have saved, and the rest is split by tokens.
- Others' decoding cost it that remaining price, less the price of its own part alone. Each
  decoder owes its context, and an equal share of what their number added.
- In lock step, a price is the slowest rank's.
- A launch that holds back a request's last token is the doing of the prefills that it launches.
- A wait is owed by those who held what ran out: slots equally, the KV cache by the tokens held,
  and the token budget or the step under way by tokens. Only a step's price is owed.
- A wait is for priority from when its turn would have come in order of arrival, until the last
  urgent request has overtaken it.
- What was staged on top of a step's price, and time for which the device stood idle with work
  to do, is a slow step and nobody's fault.
- What a request's own prompts cost each other is its own work.
"""

import bisect
import dataclasses
import math
from collections import Counter, defaultdict

from benchmarks.blame import steps as device_log
from benchmarks.blame.recording import Recording, Sent, name_in
from benchmarks.blame.steps import BUSY_HOST, Members, Prices, Step

PREFILL, DECODE = "others_prefill", "others_decode"
# For the API server, or through a slow step.
UNOWED_WAIT = "wait_that_nobody_owes"
# A request that reached the core this long before a step was planned was surely in the queue.
SURELY_QUEUED = 0.02
# Parts of a wait below this are added to the holder's debt, but not listed for each victim.
SMALL_SHARE = 0.03


@dataclasses.dataclass
class Truth:
    """Seconds, for one request."""

    losses: Counter[str] = dataclasses.field(default_factory=Counter)
    # For each cause, the share of each request, and of each tenant.
    by_request: dict[str, Counter[str]] = dataclasses.field(
        default_factory=lambda: defaultdict(Counter)
    )
    by_tenant: dict[str, Counter[str]] = dataclasses.field(
        default_factory=lambda: defaultdict(Counter)
    )
    owes: float = 0.0
    device: float = 0.0
    # Staged slow steps that it ran or waited through.
    staged_excess: float = 0.0
    # What all others lost to the staged slow steps that held its prefill.
    excess_beside_its_prefill: float = 0.0


@dataclasses.dataclass
class Course:
    """The steps that one of the engine's requests was in."""

    request: Sent
    arrived: float  # At the core.
    rank: int
    first: int
    last: int
    # The steps that it missed after a preemption, and those that computed its tokens again.
    preempted: set[int] = dataclasses.field(default_factory=set)
    recomputing: set[int] = dataclasses.field(default_factory=set)
    computed: int = 0
    most_computed: int = 0
    overtaken: range = range(0)


class Truths:
    def __init__(self, recording: Recording) -> None:
        self._recording, self._setup = recording, recording.setup
        self._prices = Prices(recording.setup, recording.seed)
        self.steps = device_log.read(recording)
        self.of = {name: Truth() for name in recording.requests}
        self.running: list[int] = []  # For each step.
        self._courses = self._follow()
        self._latest: Members = {}  # Each engine request's part in its latest step.
        # A request with many prompts is as slow as the one that ends last.
        by_end = sorted(self._courses.items(), key=lambda item: item[1].last)
        self._followed = set({course.request.name: id_ for id_, course in by_end}.values())
        self._find_overtaken()
        self._account()

    @property
    def preemptions(self) -> int:
        return sum(bool(course.preempted) for course in self._courses.values())

    def first_decode_only_step(self) -> float:
        calm = (s for s in self.steps if not any(m.is_prefill for m in s.members.values()))
        return next(calm).end

    def _follow(self) -> dict[str, Course]:
        courses: dict[str, Course] = {}
        arrivals = self._recording.arrivals()
        for index, step in enumerate(self.steps):
            for id_, member in step.members.items():
                if id_ not in courses:
                    request = self._recording.requests[name_in(id_)]
                    arrived = arrivals.get(id_, request.sent)
                    rank = [id_ in batch for batch in step.batches].index(True)
                    courses[id_] = Course(request, arrived, rank, first=index, last=index)
                course = courses[id_]
                if member.position < course.computed:
                    course.preempted.update(range(course.last + 1, index))
                if member.position < course.most_computed:
                    course.recomputing.add(index)
                course.last, course.computed = index, member.position + member.tokens
                course.most_computed = max(course.most_computed, course.computed)
        return courses

    def _find_overtaken(self) -> None:
        urgent = [course for course in self._courses.values() if course.request.priority < 0]
        by_arrival = sorted(self._courses.values(), key=lambda course: course.arrived)
        admissions = sorted(course.first for course in by_arrival)
        for course, its_turn in zip(by_arrival, admissions, strict=True):
            overtakings = [
                other.first
                for other in (urgent if course.request.priority == 0 else ())
                if other.arrived > course.arrived and other.first < course.first
            ]
            course.overtaken = range(its_turn, max(overtakings, default=-1) + 1)

    def _account(self) -> None:
        ends = [step.end for step in self.steps]
        arriving = defaultdict(list)
        for id_, course in self._courses.items():
            arriving[bisect.bisect(ends, course.request.sent)].append(id_)
        present: dict[str, Course] = {}
        ahead = self._setup.overlapped + self._setup.stages - 1  # Batches that are planned early.
        for index, step in enumerate(self.steps):
            present.update({id_: self._courses[id_] for id_ in arriving[index]})
            self._latest.update(step.members)
            # With overlap, a request keeps its slot until its last step has come back.
            holding = {
                id_: course
                for id_, course in present.items()
                if course.first <= index <= course.last + ahead and index not in course.preempted
            }
            present = {id_: course for id_, course in present.items() if index <= course.last}
            running = [id_ for id_ in present if id_ in holding]
            waiting = [id_ for id_ in present if id_ not in holding]
            self.running.append(len(running))
            self._account_running(index, step, running)
            self._account_device(step)
            for rank in range(len(step.batches)):
                here = {id_: course for id_, course in holding.items() if course.rank == rank}
                queue = [id_ for id_ in waiting if present[id_].rank == rank]
                self._account_waiting(index, rank, queue, here)
            staged = sum(seconds for cause, seconds in step.excess.items() if cause != BUSY_HOST)
            for name in step.prefilling if staged else ():
                self.of[name].excess_beside_its_prefill += staged * (len(present) - 1)

    def _account_running(self, index: int, step: Step, running: list[str]) -> None:
        prices, prefilling = self._prices, step.prefilling
        shares = {name: prices.prefill_shares(step, own=name) for name in (None, *prefilling)}
        base = {name: prices.without_prefill(step, but_of=name) for name in (None, *prefilling)}
        for_prefill, for_decode, turn = self._in_a_pipeline(index, base[None])
        own_parts = defaultdict(list)
        for id_, member in step.members.items():
            own_parts[name_in(id_)].append(member)
        weights = prices.decode_weights(step)
        decoding = []
        for id_ in self._followed.intersection(running):
            course = self._courses[id_]
            name, truth = course.request.name, self.of[course.request.name]
            own = name if name in prefilling else None
            for other, seconds in shares[own].items():
                self._charge(truth, PREFILL, other, for_prefill * seconds)
            alone = prices.of(own_parts.get(name) or [self._latest[id_]])
            if own:
                lost = (base[own] - alone) * turn
            else:
                lost = for_decode - alone * turn
            decoding.append((course.request, max(lost, 0.0)))
            for cause, seconds in step.excess.items():
                # In its first step, it was not there for the time in which the device stood idle.
                seconds = min(seconds, max(0.0, step.end - step.price - course.request.sent))
                truth.losses[cause] += seconds
                truth.staged_excess += seconds * (cause != BUSY_HOST)
            if index in course.recomputing:
                truth.losses["preempted"] += alone * turn
            if index == course.last:
                self._account_launch(index, name)
        if sum(weights.values()) > 0:
            self._share(DECODE, decoding, weights, own_is_left_out=True)

    def _in_a_pipeline(self, index: int, base: float) -> tuple[float, float, float]:
        """The part of the prefills' price that showed between two ends, that time without them,
        and the part of a step's price that falls between two ends.

        Without prefills, a token would take as long as the slowest of the batches in rotation.
        """
        step, stages = self.steps[index], self._setup.stages
        if stages == 1:
            return 1.0, base, 1.0
        rotation = self.steps[max(index - stages + 1, 0) : index + 1]
        # A prompt's chunks can be in every batch, and a decoder only in one.
        lanes = [one for one in rotation[:-1] if one.decoders and not one.decoders & step.decoders]
        turn = 1 / (1 + len(lanes))
        without = turn * max([base, *map(self._prices.without_prefill, lanes)])
        length = step.end - step.since - sum(step.excess.values())
        return max(length - without, 0.0) / (step.price - base or math.inf), without, turn

    def _account_launch(self, index: int, name: str) -> None:
        step, following = self.steps[index], self.steps[min(index + 1, len(self.steps) - 1)]
        if min(following.submitted) < step.end < following.launched:
            shares = self._prices.prefill_shares(following, own=name)
            for other, share in shares.items():
                seconds = (following.launched - step.end) * share / sum(shares.values())
                self._charge(self.of[name], PREFILL, other, seconds)

    def _account_device(self, step: Step) -> None:
        """A rank that waits for another's prefill does so for that prefill."""
        length = step.price
        if self._setup.stages > 1:
            length = max(step.end - step.since - sum(step.excess.values()), 0.0)
        base = self._prices.without_prefill(step)
        for batch in filter(None, step.batches):
            shares = self._prices.device_shares(batch)
            for_peers = step.price - max(shares.total(), base)
            for id_, share in shares.items():
                self.of[name_in(id_)].device += (length - for_peers) * share / shares.total()
            if for_peers > 1e-9:
                peers = self._prices.prefill_shares(step, own=None)
                peers = {name: peers[name] for name in peers.keys() - set(map(name_in, batch))}
                for name, share in peers.items():
                    self.of[name].device += for_peers * share / sum(peers.values())

    def _charge(self, victim: Truth, cause: str, name: str, seconds: float) -> None:
        victim.losses[cause] += seconds
        victim.by_request[cause][name] += seconds
        victim.by_tenant[cause][self._recording.requests[name].tenant] += seconds
        self.of[name].owes += seconds

    def _account_waiting(
        self, index: int, rank: int, waiting: list[str], holding: dict[str, Course]
    ) -> None:
        step = self.steps[index]
        reason, weights = self._obstacle(step, rank, waiting, holding)
        urgent = {id_: 1.0 for id_, course in holding.items() if course.request.priority < 0}
        length = step.end - step.since
        excess = sum(step.excess.values())
        staged = excess - step.excess.get(BUSY_HOST, 0.0)
        victims = defaultdict(list)
        for id_ in self._followed.intersection(waiting):
            course = self._courses[id_]
            truth = self.of[course.request.name]
            waited = min(length, step.end - course.request.sent)
            truth.staged_excess += min(staged, waited)
            owed = 0.0
            if course.arrived >= step.submitted[rank]:
                owed = max(0.0, min(waited, step.end - course.arrived) - excess)
                victims["queue_running_step"].append((course.request, owed))
            elif reason:
                owed = min(waited, length - excess)
                overtaken = urgent and index in course.overtaken
                victims["queue_priority" if overtaken else reason].append((course.request, owed))
            truth.losses[UNOWED_WAIT] += waited - owed
        tokens = {id_: float(member.tokens) for id_, member in step.members.items()}
        holders = {reason: weights, "queue_priority": urgent, "queue_running_step": tokens}
        for cause, some in victims.items():
            self._share(cause, some, holders[cause])

    def _obstacle(
        self, step: Step, rank: int, waiting: list[str], holding: dict[str, Course]
    ) -> tuple[str | None, dict[str, float]]:
        """What kept requests out of this step, and how much of it each request held."""
        setup = self._setup
        tokens = {id_: float(member.tokens) for id_, member in step.batches[rank].items()}
        if len(holding) >= setup.slots - 1:
            return "queue_max_num_seqs", dict.fromkeys(holding, 1.0)
        if sum(tokens.values()) >= setup.token_budget:
            return "queue_token_budget", tokens
        earliest = min((self._courses[id_].arrived for id_ in waiting), default=math.inf)
        if earliest > step.submitted[rank] - SURELY_QUEUED:
            return None, {}
        held = {id_: float(setup.cached_tokens(sum(self._latest[id_][:2]))) for id_ in holding}
        if sum(held.values()) > 0.85 * setup.kv_tokens:
            return "queue_kv_cache", held
        if setup.stages > 1 and step.prefilling:  # vLLM caps each micro-batch's tokens.
            return "queue_token_budget", tokens
        return None, {}

    def _share(
        self,
        cause: str,
        victims: list[tuple[Sent, float]],
        weights: dict[str, float],
        *,
        own_is_left_out: bool = False,
    ) -> None:
        """Puts each victim's seconds on the others by their weights. Its own part is no loss."""
        total = sum(weights.values())
        shares: Counter[str] = Counter()
        tenants: Counter[str] = Counter()
        for id_, weight in weights.items():
            request = self._courses[id_].request
            shares[request.name] += weight / total
            tenants[request.tenant] += weight / total
        large = {name: share for name, share in shares.items() if share >= SMALL_SHARE}
        if own_is_left_out:
            victims = [
                (r, lost / (1 - shares[r.name])) for r, lost in victims if shares[r.name] < 1
            ]
        all_waited = sum(seconds for _, seconds in victims)
        for name, share in shares.items():
            self.of[name].owes += share * all_waited
        for request, seconds in victims:
            truth, own = self.of[request.name], shares[request.name]
            truth.owes -= own * seconds
            truth.losses[cause] += (1 - own) * seconds
            for name in large.keys() - {request.name}:
                truth.by_request[cause][name] += large[name] * seconds
            for tenant, share in tenants.items():
                truth.by_tenant[cause][tenant] += (
                    share - own * (tenant == request.tenant)
                ) * seconds
