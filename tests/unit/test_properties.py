"""Whatever becomes of the records on their way: no crash, no negative duration, no state left."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.unit.scenario import MS, Script, World

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)
ENDINGS = [("length", "length"), ("core_abort", "stop"), ("core_abort", "client_disconnect")]
ENDINGS += [("error", "error"), ("core_abort", "core_abort"), ("shutdown", "shutdown")]


@st.composite
def scripts(draw):
    script, live = Script(), []
    actions = st.sampled_from(["arrive", "step", "step", "step", "preempt", "end"])
    for action in ["arrive", *draw(st.lists(actions, max_size=25))]:
        if action == "arrive":
            live.append(script.arrive(draw(st.integers(1, 200)), http=draw(st.booleans())))
        elif live and action == "step":
            decoding = [q for q in live if q.tokens and q.computed == q.prompt + q.tokens - 1]
            behind = {q: q.prompt + q.tokens - q.computed for q in live if q not in decoding}
            script.step(decoding, {q: min(n, 100) for q, n in behind.items()}, ms=7)
        elif live and action == "preempt":
            if (victim := draw(st.sampled_from(live))).computed > 1:
                script.preempt(victim)
        elif live:
            _end(script, live.pop(0), draw(st.sampled_from(ENDINGS)))
    for request in live:
        _end(script, request, ENDINGS[2])
    return script


def _end(script, request, ending):
    script.core_ends(request, ending[0])
    script.api_ends(request, ending[1])


def check(world, end):
    for source in world.sources.values():
        world.table.source_gone(source, end)
    world.wait(3600)
    assert not world.table.open and not world.table.settling
    assert not any(source.core_requests for source in world.sources.values())
    spans = world.spans
    assert len({span.span_id for span in spans}) == len(spans)
    for span in spans:
        times = [span.start_ns, *(event.time_ns for event in span.events), span.end_ns]
        assert times == sorted(times), span
        for holder in (span, *span.events):
            assert all(v >= 0 for v in holder.attributes.values() if isinstance(v, int | float))
        if parts := [v for k, v in span.attributes.items() if k.startswith("vllm.time.")]:
            assert math.isclose(sum(parts), (span.end_ns - span.start_ns) / 1e9, abs_tol=1e-9)
        if causes := [v for k, v in span.attributes.items() if k.startswith("vllm.cause.time.")]:
            assert math.isclose(sum(causes), (span.end_ns - span.start_ns) / 1e9, abs_tol=1e-6)
        phases = [s for s in spans if s.parent_id == span.span_id and s.name.startswith("vllm.")]
        if phases:
            starts, ends = [p.start_ns for p in phases], [p.end_ns for p in phases]
            assert [span.start_ns, *ends] == [*starts, span.end_ns]


def spans_of(world):
    """Phase spans get random ids."""
    return sorted(repr(replace(s, span_id="")) for s in world.spans)


@seeded
@given(scripts(), st.randoms(use_true_random=True))
def test_any_interleaving_of_the_sockets_gives_the_same_spans(script, random):
    queues = [[n for n in script.notes if n[0] == side] for side in ("api", "core")]
    mixed = [random.choice([q for q in queues if q]).pop(0) for _ in script.notes]
    expected, world = script.world().wait(), World().hear(mixed).wait()
    assert spans_of(world) == spans_of(expected)
    assert not any(span.attributes.get("vllm.partial") for span in world.spans)
    check(world, script.now)


@seeded
@given(scripts(), st.data())
def test_reordered_repeated_and_missing_records(script, data):
    notes = [n for n in script.notes for _ in range(data.draw(st.sampled_from([1, 1, 1, 0, 2])))]
    if data.draw(st.booleans()):
        notes = data.draw(st.permutations(notes))
    pause = data.draw(st.integers(0, len(notes)))
    world = World().hear(notes[:pause]).wait().hear(notes[pause:])
    check(world, script.now + data.draw(st.integers(-50, 50)) * MS)
