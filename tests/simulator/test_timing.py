"""Prices and bookings, with no vLLM and on a virtual clock."""

import statistics

import pytest

from vllm_tracing import simulator
from vllm_tracing.simulator import curves
from vllm_tracing.simulator.curves import Member
from vllm_tracing.simulator.timing import Device, DeviceSettings, Submission

ONE_SECOND = {"constant": 1.0}
STEP = [Member(0, 1, is_prefill=False)]


def decoders(count, context):
    return [Member(context, 1, is_prefill=False)] * count


def chunk(tokens, position=0):
    return [Member(position, tokens, is_prefill=True)]


# Sums of the layer timings that LLMServingSim published, in milliseconds.
PUBLISHED = [
    (decoders(1, 128), 11.3),
    (decoders(32, 128), 12.1),
    (decoders(32, 8192), 35.1),
    (decoders(32, 8192) + chunk(16), 49.3),
    (chunk(512), 23.7),
    (chunk(512, position=16384), 45.3),
    (chunk(2048), 82.9),
]


@pytest.mark.parametrize(
    ("name", "tolerance"), [("stairs", 0.05), ("fitted", 0.21), ("roofline", 0.3)]
)
def test_named_curves_are_near_the_published_timings(name, tolerance):
    for members, ms in PUBLISHED:
        assert curves.NAMED[name].seconds(members) * 1e3 == pytest.approx(ms, rel=tolerance)


def test_stairs_rise_in_jumps_and_go_on_past_the_last():
    price = curves.Curve(stairs=[(128, 1.0), (256, 1.5)]).seconds
    sizes = (2, 128, 129, 256, 257, 512, 513)
    assert [price(chunk(size)) for size in sizes] == [1.0, 1.0, 1.5, 1.5, 2.5, 3.0, 4.0]


def test_a_small_prefill_is_free_under_the_roofline():
    price, busy = curves.NAMED["roofline"].seconds, decoders(100, 1000)
    assert price(busy + chunk(200)) == price(busy) < price(busy + chunk(1000))


def test_coefficients_make_a_curve():
    terms = {"constant": 1, "per_token": 2, "knees": [[10, 3]], "per_attention": 0.5}
    terms |= {"per_context": 0.1, "per_context_with_prefill": 0.2}
    curve = DeviceSettings(terms).load_curve()
    assert curve.seconds(decoders(2, 50)) == pytest.approx(1 + 4 + 10)
    assert curve.seconds(decoders(2, 50) + chunk(10, 5)) == pytest.approx(1 + 24 + 6 + 50 + 30)


def test_a_window_caps_the_context_of_half_the_layers():
    device = Device(DeviceSettings({"per_context": 1}, sliding_window=100))
    assert device.price(decoders(1, 60) + decoders(1, 300)) == 60 + (300 + 100) / 2


def test_noise_is_seeded_and_has_no_bias():
    def lengths(seed):
        device = Device(DeviceSettings(ONE_SECOND, scale=2, noise=0.03, seed=seed))
        bookings = [device.book(0, STEP) for _ in range(2000)]
        assert {booking.price for booking in bookings} == {2}
        return [booking.end - booking.start for booking in bookings]

    assert lengths(1) == lengths(1) != lengths(2)
    assert statistics.mean(lengths(1)) == pytest.approx(2, rel=0.003)
    assert statistics.stdev(lengths(1)) == pytest.approx(0.06, rel=0.1)


def test_steps_queue_and_a_slowdown_ends():
    device = Device(DeviceSettings(ONE_SECOND))
    assert device.book(10, STEP, frozen=2) == (10, 13, 1, 0, 10)
    device.slow_down(1.5, until=14)
    slowed, after = (device.book(11, STEP) for _ in range(2))
    assert (slowed[:4], after[:4]) == ((13, 14.5, 1, 0.5), (14.5, 15.5, 1, 0))
    assert device.book(20, STEP).start == 20


def test_a_pipeline_overlaps_steps_and_keeps_their_order():
    device = Device(DeviceSettings({"per_token": 1}), stages=2)
    times = [device.book(0, chunk(tokens))[:2] for tokens in (8, 2, 2)]
    assert times == [(0, 8), (4, 9), (8, 10)]  # The third needs the first one's tokens.


def test_a_batch_past_the_largest_graph_has_a_floor_and_a_launch():
    device = Device(DeviceSettings({"per_token": 1}, graph_tokens=4, eager_ms=9000, launch_ms=7000))
    assert [device.price(chunk(tokens)) for tokens in (4, 5, 12)] == [4, 9, 12]
    small, large = device.book(0, chunk(4)), device.book(1, chunk(5))
    assert (small.launched, small.end) == (0, 4)
    assert (large.start, large.launched, large.end) == (4, 8, 13)


def test_a_rank_in_lock_step_starts_with_the_last_and_ends_with_the_slowest():
    peer = Submission(time=3, work=5, frozen=1, launch=2)
    device = Device(DeviceSettings(ONE_SECOND), meet=lambda own: Submission(*map(max, own, peer)))
    booking = device.book(0, STEP)
    assert (booking.start, booking.launched, booking.end, booking.price) == (3, 5, 9, 1)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"curve": "h100"}, "Choose from: fitted, stairs, roofline"),
        ({"curve": {"per_tokens": 1}}, "unknown field `per_tokens`"),
        ({"curve": {"constant": -1}}, ">= 0.* at `..constant`"),
        ({"curve": {"knees": [256, 1]}}, "Expected `array`, got `int` - at `..knees"),
        ({"launch_ms": -1}, ">= 0.* at `..launch_ms`"),
        ({"noise": float("nan")}, ">= 0.* at `..noise`"),
        ({"scale": float("inf")}, "at `..scale`"),
        ({"scales": 2}, "unknown field `scales`"),
    ],
)
def test_bad_settings_are_refused_before_vllm_starts(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        simulator.device(**options)
