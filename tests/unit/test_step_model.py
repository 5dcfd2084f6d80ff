"""The step model on made-up devices and hosts, against what their steps really take."""

import json
import random
import statistics

import numpy as np
import pytest

from benchmarks import gpu_steps
from tests.unit import gpu
from tests.unit.gpu import Card
from vllm_tracing.daemon import cpu_watch
from vllm_tracing.daemon.causes.least_squares import fit_non_negative
from vllm_tracing.daemon.causes.series import RunningTotals
from vllm_tracing.daemon.causes.slow_steps import Evidence
from vllm_tracing.daemon.causes.step_curve import Fit, Observation, StepCurve, Work, attention_of
from vllm_tracing.daemon.causes.step_model import StepModel
from vllm_tracing.daemon.causes.step_timing import ObservedStep, StepTimer

SECOND = 10**9
DENSE = Card(weights=20, per_token=0.055, per_attention=2.2e-6, per_context=6e-5)
# The host needs longer to launch most of its prefills than the device to compute them.
EXPERTS = Card(3, 6, 0.008, 2e-7, 4e-6, launch_in_graph=16, launch_past_graph=42)
SLOW_HOST = EXPERTS._replace(graph_tokens=256, launch_in_graph=30, launch_past_graph=90)
LOCK_STEP = {"is_moe": True, "data_parallel_size": 2}


def decoding(count, context=1000):
    return Work(count, count, 0.0, count * context, False)


def with_prefill(tokens, count=8):
    return Work(count + 1, count + tokens, attention_of(0, tokens), count * 1000, True)


def timed(steps, evidence=None):
    """`steps` are pairs of work and seconds, which follow each other with no overlap."""
    timer, timings, now = StepTimer(evidence or Evidence()), [], SECOND
    observed = []
    for work, seconds in steps:
        observed.append(ObservedStep(now, now := now + round(seconds * SECOND), work, False))
    for first in range(0, len(observed), 20):
        timings += timer.judge(observed[first : first + 20])
    return timer.model, timings


@pytest.mark.parametrize("card", [DENSE, EXPERTS, SLOW_HOST], ids=["dense", "experts", "slow host"])
@pytest.mark.parametrize("launches", [gpu.IN_WORKERS, gpu.AFTER_THE_STEP])
@pytest.mark.parametrize("knows_the_graphs", [False, True])
def test_prefills_are_priced_across_the_launch_and_the_jump(card, launches, knows_the_graphs):
    card = card._replace(launches=launches)
    size = {"max_cudagraph_capture_size": card.graph_tokens} if knows_the_graphs else {}
    score = gpu_steps.score_run(gpu.run(card, steps=1500), {**card.settings, **size})
    assert score.prefill_error_p90 < 0.12 and abs(score.prefill_cost_error) < 0.05
    assert score.false_slow_steps == 0


@pytest.mark.parametrize("card", [DENSE, EXPERTS], ids=["dense", "experts"])
@pytest.mark.parametrize("launches", [gpu.BESIDE_THE_STEP, gpu.BEFORE_THE_DEVICE])
def test_prefills_add_up_where_the_step_before_can_hide_a_launch(card, launches):
    card = card._replace(launches=launches)
    score = gpu_steps.score_run(gpu.run(card, seed=2), card.settings)
    assert abs(score.prefill_cost_error) < 0.05 and score.false_slow_steps <= 3


def test_a_graph_size_that_is_no_power_of_two():
    card = EXPERTS._replace(graph_tokens=352)
    score = gpu_steps.score_run(gpu.run(card), {**card.settings, "max_cudagraph_capture_size": 352})
    assert score.prefill_error_p90 < 0.12 and score.false_slow_steps == 0


def test_timings_cover_the_time_once_and_give_the_launch_to_its_own_step():
    card = EXPERTS._replace(launches=gpu.AFTER_THE_STEP)
    rows = gpu.run(card)
    timings = gpu_steps.play(rows, card.settings)
    assert all(one.end == after.start for one, after in zip(timings, timings[1:], strict=False))
    for row, timing in list(zip(rows, timings, strict=True))[500:]:
        if not row.prefill_tokens:
            assert timing.seconds == pytest.approx(card.device(row.work), abs=0.002)


@pytest.mark.parametrize(
    ("launches", "settings"),
    [(gpu.IN_WORKERS, {}), (gpu.AFTER_THE_STEP, {}), (gpu.IN_WORKERS, LOCK_STEP)],
)
def test_stalls_are_found_and_not_learned(launches, settings):
    card, rng = EXPERTS._replace(launches=launches), random.Random(1)
    rows = gpu.run(card)
    prefills = [index for index, row in enumerate(rows) if row.prefill_tokens]
    before_prefills = [index - 1 for index in prefills[20:]]
    stalled = {3, *rng.sample(prefills, 8), *rng.sample(before_prefills, 8), *range(700, 2000, 99)}
    for index in stalled:
        rows[index] = rows[index]._replace(seconds=rows[index].seconds + rng.uniform(0.3, 5))
    score = gpu_steps.score_run(rows, {**card.settings, **settings})
    assert score.stalls == score.stalls_found == len(stalled) and score.false_slow_steps == 0
    assert score.prefill_error_p90 < 0.12


def test_an_unseen_ranks_prefills_are_not_learned_and_only_its_stalls_are_slow():
    rows, rng = gpu.run(EXPERTS), random.Random(1)
    for first in rng.sample(range(100, 1990), 60):
        for index in range(first, first + rng.randint(1, 3)):
            rows[index] = rows[index]._replace(seconds=max(rows[index].seconds, 0.07))
    timings = gpu_steps.play(rows, {**EXPERTS.settings, **LOCK_STEP})
    assert not any(timing.excess for timing in timings)
    for row, timing in list(zip(rows, timings, strict=True))[100:]:
        if not row.prefill_tokens:
            assert timing.expected == pytest.approx(EXPERTS.device(row.work), rel=0.1)


def test_a_few_steps_that_were_reported_early_do_not_bend_the_curve():
    rows = gpu.run(DENSE)
    for index in [index for index, row in enumerate(rows) if row.prefill_tokens > 900][2:40:9]:
        rows[index] = rows[index]._replace(seconds=0.0003)
    curve = gpu_steps.play(rows, DENSE.settings)[-1].curve
    for work in (decoding(31, 4000), with_prefill(2000, 31), with_prefill(8000, 31)):
        assert curve.seconds(work) == pytest.approx(DENSE.device(work), rel=0.1)


@pytest.mark.parametrize("seconds", [0.06, 0.9])
def test_no_kind_of_step_is_always_slow(seconds):
    """The curve cannot follow this one, as larger batches take less time."""
    usual = [(decoding(8), 0.01)] * 9 + [(with_prefill(n), 0.012) for n in (20, 70, 100, 150)]
    steps = usual * 10 + [*usual, (with_prefill(40), seconds)] * 20
    _, timings = timed(steps)
    assert sum(timing.excess is not None for timing in timings) <= 3
    assert timings[-1].expected == pytest.approx(seconds, rel=0.1)


def test_a_model_whose_expected_times_do_not_add_up_says_so():
    """Its median error is 0, and yet it accounts for less than half of the time."""
    model, timings = timed([(decoding(8), 0.02), (decoding(8), 0.02), (decoding(8), 0.09)] * 300)
    assert model.error < 0.01 and model.balance == pytest.approx(6 / 13, rel=0.05)
    assert timings[-1].problem == "poor_fit" and timings[-1].curve is None


def test_stalls_leave_the_balance_alone():
    model, timings = timed(([(decoding(8), 0.02)] * 50 + [(decoding(8), 3.0)]) * 30)
    assert model.problem is None and model.balance == pytest.approx(1)
    assert sum(timing.excess is not None for timing in timings) == 30


def test_a_sudden_slowdown_is_no_drift_though_its_short_steps_are_not_slow():
    rng = random.Random(1)

    def steps(rounds, factor):
        for tokens in [300, 600, 1200, 2400, 4800] * rounds:
            yield decoding(8), factor * 0.005
            yield with_prefill(tokens), factor * rng.uniform(0.005, 0.006) + factor * tokens * 1e-4

    _, timings = timed([*steps(40, 1), *steps(3, 2)])
    assert [timing.excess is not None for timing in timings[-30:]] == [False, True] * 15


def cpu_seconds(work):
    return 0.02 + 0.004 * work.tokens + 2e-6 * work.context


def on_a_busy_host(quiet_seconds, neighbours, seed, seconds=600):
    """A model on one CPU. Each slice of 3 ms waits for its turn, and /proc is read every 0.1 s."""
    rng, lost = random.Random(seed), RunningTotals(1, capacity=10**5)
    steps, now, sampled, waited = [], 1.0, 1.0, 0.0
    while now < seconds:
        count = 1 + int(now / 7) % 4
        work = with_prefill(rng.randint(20, 150), count) if rng.random() < 0.05 else decoding(count)
        start, own = now, cpu_seconds(work) * rng.lognormvariate(0, 0.05)
        slices = round(own / 0.003)
        for _ in range(slices):
            wait = rng.expovariate(1 / (0.003 * neighbours)) if now > quiet_seconds else 0.0
            if now + wait > sampled + 0.1:
                lost.add(round(sampled * SECOND), round((sampled + 0.1) * SECOND), [waited])
                sampled, waited = sampled + 0.1, 0.0
            now, waited = now + wait + own / slices, waited + wait
        steps.append((work, now - start))
    return steps, Evidence(lambda start, end: lost.between(start, end)[0])


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("neighbours", [1, 4], ids=["two busy loops", "load 10"])
@pytest.mark.parametrize("quiet_seconds", [0, 30])
def test_a_busy_host_leaves_the_expected_times_and_is_named(quiet_seconds, neighbours, seed):
    steps, evidence = on_a_busy_host(quiet_seconds, neighbours, seed)
    model, timings = timed(steps, evidence)
    later = [(work, t) for (work, _), t in zip(steps, timings, strict=True) if t.end > 60 * SECOND]
    errors = [abs(timing.expected / cpu_seconds(work) - 1) for work, timing in later]
    assert statistics.quantiles(errors, n=20)[-1] < 0.25
    true_excess = sum((t.end - t.start) / SECOND - cpu_seconds(work) for work, t in later)
    excesses = [timing.excess for _, timing in later if timing.excess]
    assert sum(excess.by_cause().get("slow_step_cpu", 0) for excess in excesses) == pytest.approx(
        true_excess, rel=0.1
    )
    assert sum(excess.unexplained for excess in excesses) < 0.03 * true_excess
    assert not any(timing.speed_change for timing in timings)


def test_noise_without_evidence_does_not_ratchet_the_curve_down():
    steps, _ = on_a_busy_host(0, neighbours=1, seed=1, seconds=300)
    model, _ = timed(steps)
    assert model.curve.seconds(decoding(2)) == pytest.approx(2 * cpu_seconds(decoding(2)), rel=0.2)


@pytest.mark.parametrize(("is_stopped", "cause"), [(False, "unexplained"), (True, "cpu")])
def test_a_core_that_always_waits_for_a_cpu_is_no_evidence_for_a_slow_card(is_stopped, cause):
    """It polls on a busy host, so it waits 60% of the time while the device works ahead."""
    late = 20 * SECOND

    def waited(start, end):
        return (end - start) / SECOND * (1 if is_stopped and start >= late else 0.6)

    timer, timings, now = StepTimer(Evidence(waited)), [], SECOND
    while now < late + 2 * SECOND:
        length = SECOND // 50 * (3 if now >= late else 1)
        steps = [ObservedStep(now, now := now + length, decoding(8), True) for _ in range(10)]
        timings += timer.judge(steps)
    assert timings[-1].excess.by_cause() == {f"slow_step_{cause}": pytest.approx(0.04, rel=0.01)}


@pytest.mark.parametrize(
    ("core", "worker", "lost"),
    [((2, 98), (70, 30), 30), ((2, 98), (100, 0), 0), ((20, 80), (5, 0), 75), ((20, 80), None, 80)],
)
def test_a_cores_wait_counts_only_while_no_worker_runs(core, worker, lost):
    now = {1: core, **({2: worker} if worker else {})}
    assert max(cpu_watch._waits(1, dict.fromkeys(now, (0, 0)), now).values()) == lost


@pytest.mark.parametrize("card", [DENSE, EXPERTS])
def test_more_work_never_takes_less_time(card):
    for timing in gpu_steps.play(gpu.run(card, noise=0.1), card.settings)[20::200]:
        times = [timing.curve.seconds(Work(1, tokens, 0, 0, True)) for tokens in range(1, 9000, 7)]
        assert all(a <= b + 1e-12 for a, b in zip(times, times[1:], strict=False))
        assert timing.curve.seconds(decoding(1)) > 0
        assert StepCurve.from_dict(json.loads(json.dumps(timing.curve.as_dict()))) == timing.curve


def test_a_curve_of_format_2_is_read():
    stored = (
        '{"constant":0.01,"per_sequence":0.0,"per_token":0.0,"per_attention":0.0,"per_context":0.0,'
        '"per_context_with_prefill":0.0,"with_prefill":0.002,"knees":[[256,4e-05]]}'
    )
    curve = StepCurve.from_dict(json.loads(stored))
    assert curve.seconds(Work(1, 1256, 0, 0, True)) == pytest.approx(0.052)


@pytest.mark.parametrize("seed", range(5))
def test_least_squares_finds_the_minimum_from_any_start(seed):
    rng = np.random.default_rng(seed)
    terms, targets = rng.normal(size=(30, 12)), rng.normal(size=30)
    terms[:, 3], terms[:, 5] = 0, terms[:, 4]
    for start in (None, rng.random(12)):
        found = fit_non_negative(terms, targets, start=start)
        slopes = (targets - terms @ found) @ terms
        assert found.min() >= 0 and slopes.max() < 1e-6 and abs(slopes @ found) < 1e-6


def test_a_step_that_the_curve_gives_no_time_is_not_slow():
    model, nothing = StepModel(), Work(0, 0, 0.0, 0.0, False)
    for seconds in (0.01, 0.01, 0.01, 0.01, 0.5):
        model.fit = Fit(StepCurve(per_token=0.001))
        expectation = model.expect(nothing, seconds)
        assert not expectation.is_slow
        assert model.learn(Observation(nothing, seconds), expectation) is None
