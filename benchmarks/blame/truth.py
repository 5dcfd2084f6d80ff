"""What each request really lost, and to whom. It reads the device's log and the client's notes.

The rules:

- Others' prefill cost a request the step's price, less its price without their chunks. Each
  chunk owes what leaving it out would have saved, and the rest is split by tokens.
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
from typing import Any, NamedTuple

from benchmarks.blame.recording import Recording, Sent, name_in
from vllm_tracing.simulator.curves import Member
from vllm_tracing.simulator.timing import Device

PREFILL = "others_prefill"
# The machine held the core up, and nobody staged that.
BUSY_HOST = "slow_step_of_the_host"
# Without overlap, the device waits up to this long for the core's ordinary work on each step.
CORE_WORK = 0.01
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
    # Staged slow steps that it ran or waited through.
    staged_excess: float = 0.0
    # What all others lost to the staged slow steps that held its prefill.
    excess_beside_its_prefill: float = 0.0


class Step(NamedTuple):
    """A step covers the time from the end of the one before it to its own end."""

    since: float
    end: float
    submitted: float
    price: float
    members: dict[str, Member]  # By the engine's id.
    excess: dict[str, float]  # By cause.


@dataclasses.dataclass
class Course:
    """The steps that one of the engine's requests was in."""

    request: Sent
    arrived: float  # At the core.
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
        self._device = Device(recording.setup.device(recording.seed))
        self.steps = self._read_steps()
        self.of = {name: Truth() for name in recording.requests}
        self.running: list[int] = []  # For each step.
        self._courses = self._follow()
        self._lengths: dict[str, int] = {}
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

    def _read_steps(self) -> list[Step]:
        stops = [period.stopped for period in self._recording.periods if period.stopped]
        steps: list[Step] = []
        for line in self._recording.steps():
            since = steps[-1].end if steps else line["start"]
            members = {
                id_: Member(position, tokens, is_prefill=tokens > 1)
                for id_, (position, tokens) in line["requests"].items()
            }
            excess = _excess(line, since, stops, self._setup.stages)
            steps.append(
                Step(since, line["end"], line["submitted"], line["price"], members, excess)
            )
        return steps

    def _follow(self) -> dict[str, Course]:
        courses: dict[str, Course] = {}
        arrivals = self._recording.arrivals()
        for index, step in enumerate(self.steps):
            for id_, member in step.members.items():
                if id_ not in courses:
                    request = self._recording.requests[name_in(id_)]
                    arrived = arrivals.get(id_, request.sent)
                    courses[id_] = Course(request, arrived, first=index, last=index)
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
        for index, step in enumerate(self.steps):
            present.update({id_: self._courses[id_] for id_ in arriving[index]})
            self._lengths.update({id_: m.position + m.tokens for id_, m in step.members.items()})
            # With overlap, a request keeps its slot until its last step has come back.
            holding = {
                id_: course
                for id_, course in present.items()
                if course.first <= index <= course.last + self._setup.overlapped
                and index not in course.preempted
            }
            present = {id_: course for id_, course in present.items() if index <= course.last}
            running = [id_ for id_ in present if id_ in holding]
            waiting = [id_ for id_ in present if id_ not in holding]
            self.running.append(len(running))
            self._account_running(index, step, running)
            self._account_waiting(index, step, waiting, holding)
            staged = sum(seconds for cause, seconds in step.excess.items() if cause != BUSY_HOST)
            for name in self._prefilling(step) if staged else ():
                self.of[name].excess_beside_its_prefill += staged * (len(present) - 1)

    def _prefilling(self, step: Step) -> set[str]:
        return {name_in(id_) for id_, member in step.members.items() if member.is_prefill}

    def _account_running(self, index: int, step: Step, running: list[str]) -> None:
        prefilling = self._prefilling(step)
        shares = {name: self._prefill_shares(step, own=name) for name in (None, *prefilling)}
        for id_ in self._followed.intersection(running):
            course = self._courses[id_]
            name, truth = course.request.name, self.of[course.request.name]
            lost = shares[name if name in prefilling else None]
            for other, seconds in lost.items():
                self._charge(truth, PREFILL, other, seconds)
            for cause, seconds in step.excess.items():
                # In its first step, it was not there for the time in which the device stood idle.
                seconds = min(seconds, max(0.0, step.end - step.price - course.request.sent))
                truth.losses[cause] += seconds
                truth.staged_excess += seconds * (cause != BUSY_HOST)
            if index in course.recomputing:
                truth.losses["preempted"] += step.price - sum(lost.values())

    def _prefill_shares(self, step: Step, own: str | None) -> dict[str, float]:
        others, rest = defaultdict(list), []
        for id_, member in step.members.items():
            if member.is_prefill and name_in(id_) != own:
                others[name_in(id_)].append(member)
            else:
                rest.append(member)
        if not others:
            return {}
        without = self._device.price(rest)
        lost = step.price - without
        if self._setup.stages > 1:
            # A long step also holds up the steps around it, so the price alone does not tell.
            length = step.end - step.since - sum(step.excess.values())
            lost = max(0.0, length - without / self._setup.stages)
        tokens = {name: sum(chunk.tokens for chunk in chunks) for name, chunks in others.items()}
        saved = {
            name: step.price
            - self._device.price([m for id_, m in step.members.items() if name_in(id_) != name])
            for name in others
        }
        unowned = (step.price - without - sum(saved.values())) / sum(tokens.values())
        shares = {name: max(saved[name] + unowned * tokens[name], 1e-9) for name in others}
        total = sum(shares.values())
        return {name: lost * share / total for name, share in shares.items()}

    def _charge(self, victim: Truth, cause: str, name: str, seconds: float) -> None:
        victim.losses[cause] += seconds
        victim.by_request[cause][name] += seconds
        victim.by_tenant[cause][self._recording.requests[name].tenant] += seconds
        self.of[name].owes += seconds

    def _account_waiting(
        self, index: int, step: Step, waiting: list[str], holding: dict[str, Course]
    ) -> None:
        reason, weights = self._obstacle(step, waiting, holding)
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
            if course.arrived >= step.submitted:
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
            self._share_wait(cause, some, holders[cause])

    def _obstacle(
        self, step: Step, waiting: list[str], holding: dict[str, Course]
    ) -> tuple[str | None, dict[str, float]]:
        """What kept requests out of this step, and how much of it each request held."""
        setup = self._setup
        tokens = {id_: float(member.tokens) for id_, member in step.members.items()}
        if len(holding) >= setup.slots - 1:
            return "queue_max_num_seqs", dict.fromkeys(holding, 1.0)
        if sum(tokens.values()) >= setup.token_budget:
            return "queue_token_budget", tokens
        earliest = min((self._courses[id_].arrived for id_ in waiting), default=math.inf)
        if earliest > step.submitted - SURELY_QUEUED:
            return None, {}
        held = {id_: float(setup.cached_tokens(self._lengths[id_])) for id_ in holding}
        if sum(held.values()) > 0.85 * setup.kv_tokens:
            return "queue_kv_cache", held
        if setup.stages > 1 and self._prefilling(step):  # vLLM caps each micro-batch's tokens.
            return "queue_token_budget", tokens
        return None, {}

    def _share_wait(
        self, cause: str, victims: list[tuple[Sent, float]], weights: dict[str, float]
    ) -> None:
        total = sum(weights.values())
        shares: Counter[str] = Counter()
        tenants: Counter[str] = Counter()
        for id_, weight in weights.items():
            request = self._courses[id_].request
            shares[request.name] += weight / total
            tenants[request.tenant] += weight / total
        large = {name: share for name, share in shares.items() if share >= SMALL_SHARE}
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


def _excess(
    line: dict[str, Any], since: float, stops: list[tuple[float, float]], stages: int
) -> dict[str, float]:
    excess = {}
    if staged := line.get("frozen", 0.0) + line.get("slowed", 0.0) / stages:
        excess["slow_step_unexplained"] = staged
    if (idle := line["start"] - since - CORE_WORK) > 0:
        cause = "slow_step_gc" if "gc" in line else BUSY_HOST
        if any(since < end and start < line["start"] for start, end in stops):
            cause = "slow_step_cpu"
        excess[cause] = idle
    return excess
