"""The ledger on engines whose steps are not plain: a launch, lock step, a pipeline, and more."""

import itertools
import random
from collections import Counter

import pytest
from msgspec.structs import replace

from tests.unit.busy import Busy, Verdict
from tests.unit.scenario import MS, World
from vllm_tracing.daemon.journeys.source import Source
from vllm_tracing.schema import records as r
from vllm_tracing.simulator.curves import NAMED, Member
from vllm_tracing.simulator.timing import Device, DeviceSettings

STAIRS = NAMED["stairs"]


def members(decoding, chunks):
    prefills = [Member(request.computed, tokens, True) for request, tokens in chunks.items()]
    return [*(Member(request.computed, 1, False) for request in decoding), *prefills]


def error_at_p90(verdicts, cause, truth):
    errors = [
        abs(v.time(cause) - truth[name]) / max(truth[name], 0.05) for name, v in verdicts.items()
    ]
    return sorted(errors)[len(errors) * 9 // 10]


def slow_time(verdict):
    return sum(v for name, v in verdict.items() if name.startswith("vllm.cause.time.slow_step"))


def test_a_launch_that_delays_the_step_before_it_is_the_prompts_doing():
    """One card. The core plans each batch a step ahead, and takes 30 ms to launch a large one."""
    busy, rng, lost = Busy(max_cudagraph_capture_size=512), random.Random(1), 0.0
    script, streams = busy.script, [busy.arrive(20, 1500) for _ in range(8)]
    for number in range(1500):
        is_before_a_prompt = number % 15 == 7
        plan = busy.plan()
        price, decoding = (STAIRS.seconds(members(plan[0], chunks)) for chunks in (plan[1], {}))
        if number % 15 == 8:
            # Its launch began with the step before, and its kernels have run since that one ended.
            lost, price = lost + max(price, 0.04) - decoding, max(price, 0.04) - (0.03 - decoding)
        if is_before_a_prompt:
            busy.arrive(rng.randint(600, 900), 1)
        busy.step(plan, seconds=0.03 if is_before_a_prompt else price * rng.gauss(1, 0.02))
    plans = [index for index, (_, note) in enumerate(script.notes) if isinstance(note, r.Plan)]
    for before, index in itertools.pairwise(plans[1:]):
        _, plan = script.notes.pop(index)
        done = next(i for i in range(before - 20, index) if is_end_of(script.notes[i][1], plan))
        script.notes.insert(done, ("core", replace(plan, time=plan.time - 9 * MS)))
    verdicts = busy.verdicts()
    for stream in streams:
        assert verdicts[stream.name].time("others_prefill") == pytest.approx(lost, rel=0.05)
        assert not slow_time(verdicts[stream.name])


def is_end_of(note, following):
    return isinstance(note, r.StepDone) and note.step == following.step - 1


class LockStep:
    """Two ranks that share each forward pass. One with nothing to do reports no step."""

    def __init__(self):
        self.ranks = [Busy("stairs", is_moe=True, data_parallel_size=2) for _ in range(2)]
        peer = self.ranks[1].script
        peer._numbers = itertools.count(10**5)
        peer.notes[0] = "core", replace(peer.notes[0][1], rank=1)
        self.notes, self.random = [], random.Random(1)
        self.lost_to_prefill, self.lost_to_decode = Counter(), Counter()  # The truth.

    def run(self, steps, stall=0.0):
        for _ in range(steps):
            plans = [rank.plan() for rank in self.ranks]
            price = max(STAIRS.seconds(members(*plan)) for plan in plans)
            without = max(STAIRS.seconds(members(decoding, {})) for decoding, _ in plans)
            seconds = price * self.random.gauss(1, 0.02) + stall
            for rank, plan, side in zip(self.ranks, plans, ("core", "peer"), strict=True):
                for request in plan[0]:
                    self.lost_to_prefill[request.name] += price - without
                    alone = STAIRS.seconds(members([request], {}))
                    self.lost_to_decode[request.name] += without - alone
                rank.script.now += MS // 100  # Planning.
                if any(plan):
                    rank.step(plan, seconds)
                else:
                    rank.script.now += round(seconds * 1000 * MS)
                self.notes += [(side if s == "core" else s, one) for s, one in rank.script.notes]
                rank.script.notes.clear()

    def chat(self, requests):
        for _ in range(requests):
            lengths = int(self.random.lognormvariate(6.7, 0.8)), self.random.randint(50, 300)
            self.random.choice(self.ranks).arrive(*lengths)
            self.run(self.random.randint(1, 4))

    def verdicts(self):
        while any(rank.running or rank.waiting for rank in self.ranks):
            self.run(1)
        world = World()
        world.sources["peer"] = Source()
        spans = world.hear(self.notes).wait(10**6).named("llm_request")
        return {span.attributes["gen_ai.request.id"]: Verdict(span.attributes) for span in spans}


def test_in_lock_step_a_request_loses_what_the_slowest_rank_adds():
    server = LockStep()
    server.chat(400)
    verdicts = server.verdicts()
    assert error_at_p90(verdicts, "others_prefill", server.lost_to_prefill) < 0.15
    assert error_at_p90(verdicts, "others_decode", server.lost_to_decode) < 0.15


def test_in_lock_step_a_long_prompt_on_the_other_rank_is_the_culprit():
    server = LockStep()
    server.chat(30)
    server.run(300)
    victim = server.ranks[0].arrive(20, 60)
    server.run(20)
    culprit = server.ranks[1].arrive(16_000, 1)
    verdict = server.verdicts()[victim.name]
    assert (verdict["vllm.cause.name"], verdict.culprit) == ("others_prefill", culprit.name)
    lost = server.lost_to_prefill[victim.name]
    assert verdict.time("others_prefill") == pytest.approx(lost, rel=0.05)
    assert not slow_time(verdict)


@pytest.mark.parametrize("cause", ["slow_step_unexplained", "slow_step_gc"])
def test_in_lock_step_a_stall_is_a_slow_step_on_every_rank(cause):
    server = LockStep()
    server.chat(30)
    victims = [rank.arrive(20, 60) for rank in server.ranks]
    server.run(20)
    if cause == "slow_step_gc":
        script = server.ranks[0].script
        script.core(r.Interval(r.GARBAGE_COLLECTION, script.now, script.now + 2000 * MS))
    server.run(1, stall=2)
    verdicts = server.verdicts()
    for victim in victims:
        verdict = verdicts[victim.name]
        assert (verdict["vllm.cause.name"], verdict.culprit) == (cause, None)
        assert verdict.time(cause) == pytest.approx(2, rel=0.02)


def test_in_lock_step_a_rank_that_waits_for_a_late_core_loses_that_time_to_a_slow_step():
    """The late core reports its step only as the other rank's next one is about to end."""
    server = LockStep()
    server.chat(30)
    victims = [rank.arrive(20, 60) for rank in server.ranks]
    server.run(20)
    first = len(server.notes)
    server.run(1)
    server.run(1, stall=2)
    own = [(i, n) for i, (side, n) in enumerate(server.notes) if i >= first and side == "peer"]
    (at, done), (then, plan) = [(i, n) for i, n in own if isinstance(n, r.StepDone | r.Plan)][1:3]
    server.notes[at] = "peer", replace(done, time=done.time + 2000 * MS)
    server.notes[then] = "peer", replace(plan, time=plan.time + 2000 * MS)
    verdicts = server.verdicts()
    assert [slow_time(verdicts[one.name]) for one in victims] == pytest.approx([2, 2], rel=0.02)


def in_a_pipeline(steps):
    """Two stages, and two batches in turn. Returns the verdicts, and each decoder's truth."""
    busy, rng = Busy("stairs", pipeline_parallel_size=2), random.Random(1)
    script, device = busy.script, Device(DeviceSettings("stairs", noise=0.02), stages=2)
    lanes, free_at, bases = [[], []], [script.now] * 2, [0.0, 0.0]
    notes, own, beside_decoders, whole = [], Counter(), Counter(), Counter()

    def note_down(lane):
        for side, note in script.notes:
            is_plan = isinstance(note, r.Plan)
            time = note.time if is_plan else script.now
            notes.append((time, side, replace(note, lane=lane) if is_plan else note))
        script.notes.clear()

    for number in range(steps):
        lane = number % 2
        script.now, busy.running = free_at[lane], lanes[lane]
        if number < 2 or (number < steps - 700 and rng.random() < 0.15):
            answer = steps // 2 if number < 2 else rng.randint(50, 300)
            busy.arrive(min(int(rng.lognormvariate(6.7, 0.8)), 1900), answer)
        note_down(lane)
        decoding, chunks = plan = busy.plan()
        seconds = device.book(script.now / 1e9, members(*plan)).end - script.now / 1e9
        bases[lane] = STAIRS.seconds(members(decoding, {}))
        for request in decoding:
            own[request.name] += STAIRS.seconds(members([request], {}))
            beside_decoders[request.name] += max(bases)
            whole[request.name] += seconds
        busy.step(plan, seconds)
        note_down(lane)
        free_at[lane], lanes[lane] = script.now, busy.running
    script.notes = [note[1:] for note in sorted(notes, key=lambda note: note[0])]
    truth = {"others_prefill": whole - beside_decoders, "others_decode": beside_decoders - own}
    return busy.verdicts(), truth


def test_in_a_pipeline_a_request_also_loses_what_holds_up_the_batch_before_its_own():
    verdicts, truths = in_a_pipeline(3000)
    for cause, truth in truths.items():
        assert error_at_p90(verdicts, cause, truth) < 0.15
    assert sum(map(slow_time, verdicts.values())) < 0.01 * truths["others_prefill"].total()


@pytest.mark.parametrize("curve", ["stairs", "fitted"])
def test_a_short_prompt_owes_what_leaving_it_out_would_have_saved(curve):
    """On a device that pads its batches, that is next to nothing."""
    busy = Busy(curve)
    busy.chat(30, rate=9)
    short, long = busy.arrive(60, 1), busy.arrive(6000, 1)
    decoding, chunks = plan = busy.plan()
    busy.step(plan)
    assert chunks.keys() == {short, long}
    linear = 60 * 36.8e-6 * len(decoding)
    owes = busy.verdicts()[short.name].owes
    assert owes == pytest.approx(linear * (curve == "fitted"), abs=0.3 * linear)


def test_a_context_grows_by_the_drafts_that_were_accepted():
    """By one token a step, the long answer's context would seem a third as large."""
    busy = Busy(noise=0.005, num_speculative_tokens=2)

    def run(steps):
        for _ in range(steps):
            for request in busy.running:
                request.tokens += 2 * bool(request.tokens)
            busy.step()

    for prompt in (20, 9000, 20_000):
        busy.arrive(prompt, 300)
        run(112)
    talker = busy.arrive(20, 15_000)
    run(4400)
    victim, context = busy.arrive(20, 1500), talker.tokens + 750
    run(610)
    beside = 500 * NAMED["fitted"].per_context * context
    assert busy.verdicts()[victim.name].time("others_decode") == pytest.approx(beside, rel=0.1)


def test_a_context_past_the_window_counts_only_in_the_layers_that_see_it():
    curve = DeviceSettings("fitted", sliding_window=2048).load_curve()
    busy = Busy(curve, budget=1 << 18, sliding_window=2048, windowed_share=0.5)
    for prompt in (20, 30_000, 60_000):
        busy.arrive(prompt, 50)
        busy.drain()
    short = [busy.arrive(1500, 400) for _ in range(40)]
    long = busy.arrive(60_000, 400)
    busy.step()
    victim = busy.arrive(20, 390)
    verdicts = busy.verdicts()
    weights = 40 * 1700, (60_200 + 2048) / 2
    beside = 390 * NAMED["fitted"].per_context * sum(weights)
    assert verdicts[victim.name].time("others_decode") == pytest.approx(beside, rel=0.05)
    own = verdicts[long.name].time("own_decode") - verdicts[short[0].name].time("own_decode")
    assert own == pytest.approx(400 * NAMED["fitted"].per_context * (weights[1] - 1700), rel=0.1)
