"""The timeline of made-up steps, read back through its own format."""

import math
import random
from collections import Counter, defaultdict

import pytest
from msgspec.structs import replace

from tests.unit.scenario import MS, START, Script, World
from vllm_tracing import timeline
from vllm_tracing.analysis.figures import percentiles_of_counts
from vllm_tracing.analysis.model import gap_counts
from vllm_tracing.daemon.export.otlp.encode_json import JsonLinesEncoder
from vllm_tracing.daemon.timelines import EngineTimeline
from vllm_tracing.schema import records as r

SECOND = 1000 * MS


def written(script, wall_at=lambda now: 0):
    """Its spans, taken every ten seconds as the export process does."""
    world, spans, taken_at = World(), [], START
    world.hear(script.notes[:1])
    (engine,) = world.table.engines
    writer = EngineTimeline(engine, wall=0)
    engine.on_timed = lambda _, step: writer.add_timing(step)
    for note in script.notes[1:]:
        world.hear([note])
        if isinstance(note[1], r.StepDone):
            writer.add_step(engine.last_step)
            if (now := note[1].time) - taken_at >= 10 * SECOND:
                spans += writer.take(taken_at := now, wall_at(now), everything=False)
    writer.catch_up(script.now)
    engine.history.flush()
    return [*spans, *writer.take(script.now, wall_at(script.now), everything=True)]


def merged(spans):
    seconds = defaultdict(timeline.Second)
    for span in spans:
        for at, second in timeline.decode(span.start_ns, span.end_ns, span.attributes).items():
            seconds[at - START // SECOND].add(second)
    return seconds


def decoding(script, count):
    requests = [script.arrive() for _ in range(count)]
    script.step(prefill={request: request.prompt for request in requests}, ms=30)
    return requests


def test_a_noisy_engine_takes_under_a_kilobyte_a_second_and_keeps_its_percentiles():
    script, chance, gaps = Script(), random.Random(1), []
    requests = decoding(script, 200)
    while script.now < START + 60 * SECOND:
        gaps.append(max(round(chance.lognormvariate(math.log(6), 0.8) * MS), 1) / MS)
        script.step(requests, ms=gaps[-1])
        script.now = round(script.now)
        script.notes[-1] = "core", replace(script.notes[-1][1], time=script.now)
    spans = written(script)

    encoder = JsonLinesEncoder({f"resource.attribute.{n}": "x" * 20 for n in range(8)})
    assert len(encoder.batch([encoder.trace([span]) for span in spans])) / 60 < 1000
    seconds = merged(spans).values()
    counts = Counter(gap_counts(seconds))
    assert counts.total() == sum(s.decode_tokens for s in seconds) == 200 * len(gaps)
    assert sum(second.steps for second in seconds) == len(gaps) + 1
    assert sum(second.prefill_tokens for second in seconds) == 2000
    assert sum(second.work_tokens for second in seconds) == 2000 + 200 * len(gaps)
    assert sum(second.work_time for second in seconds) == pytest.approx(60, rel=0.02)
    found = percentiles_of_counts(counts)
    true = [sorted(gaps)[int(share * len(gaps))] / 1000 for share in (0.5, 0.9, 0.99)]
    assert [found.p50, found.p90, found.p99] == pytest.approx(true, rel=0.025)


def test_a_slow_step_is_spread_over_its_seconds():
    script = Script()
    requests = decoding(script, 3)
    for ms in [10] * 97 + [4000] + [10] * 100:
        script.step(requests, ms=ms)
    seconds = merged(written(script))
    excess = [seconds[at].slow_step_times.get("slow_step_unexplained", 0) for at in range(6)]
    assert excess == pytest.approx([0, 1, 1, 1, 1, 0], abs=0.01)
    assert [(seconds[at].running, seconds[at].busy) for at in range(6)] == [(3, 1)] * 6
    assert sum(second.slow_steps for second in seconds.values()) == 1


def test_a_step_that_never_ends_still_fills_its_seconds():
    script = Script()
    script.step(decoding(script, 2))
    script.notes.pop()
    script.now += 20 * SECOND
    seconds = merged(written(script))
    assert [(seconds[at].running, seconds[at].steps) for at in range(1, 18)] == [(2, 0)] * 17


def test_a_lasting_change_of_speed_is_marked_once():
    script = Script()
    requests = decoding(script, 2)
    for ms in [20] * 400 + [60] * 800:
        script.step(requests, ms=ms)
    changes = [s.speed_change for s in merged(written(script)).values() if s.speed_change]
    assert changes == [pytest.approx(3, rel=0.02)]


@pytest.mark.parametrize("idle_ms", [0, 400])
def test_seconds_that_come_twice_as_the_clock_steps_back_are_not_added(idle_ms):
    script = Script()
    while script.now < START + 150 * SECOND:
        request = script.arrive()
        script.step(prefill={request: request.prompt}, ms=100)
        script.finish(request)
        script.now += idle_ms * MS
    spans = written(script, lambda now: -60 * SECOND * (now > START + 75 * SECOND))
    seconds = merged(spans)
    assert max(seconds) in (89, 90)
    assert max(second.steps for second in seconds.values()) == 1000 // (100 + idle_ms)
    if not idle_ms:  # As format 2 has it.
        for span in spans:
            span.attributes.pop("vllm.timeline.clock_steps", None)
        assert max(second.running for second in merged(spans).values()) <= 1.1


def test_a_series_that_was_cut_short_is_refused():
    with pytest.raises(ValueError, match="one value for each second"):
        timeline.decode(0, 3 * SECOND, {"vllm.timeline.steps": "1 2"})
