"""Who is named for a blocked event loop, given what the watching thread saw. Times are in ms."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from vllm_tracing.daemon.journeys.event_loop import MAX_BLOCKS, Block, LoopLog
from vllm_tracing.daemon.journeys.holds import block_behind
from vllm_tracing.probe.hooks.loop_blame import Reading, split
from vllm_tracing.schema.records import NO_SPAN, REQUEST_SPAN_ID, Blocker, LoopBlocked

MS = 1_000_000


def blame(*stretches, collections=()):
    """Each stretch is its length, the loop's CPU time in it, and what the reading after it saw."""
    readings = [Reading(0, 0)]
    for length, cpu, seen in stretches:
        fields = seen if isinstance(seen, dict) else {"call": seen}
        readings.append(
            Reading(readings[-1].time + length * MS, readings[-1].cpu + cpu * MS, **fields)
        )
    pauses = [(start * MS, end * MS) for start, end in collections]
    pieces = split(0, readings[-1].time, readings, pauses)
    return [(piece.start // MS, piece.end // MS, piece.call or piece.by) for piece in pieces]


def test_two_heavy_requests_in_one_block_each_get_their_own_time():
    assert blame((400, 400, "a"), *[(20, 20, "b")] * 10, (5, 5, None)) == [
        (0, 400, "a"),
        (400, 605, "b"),
    ]


def test_the_request_that_ran_when_the_process_was_stopped_is_not_named():
    assert blame((20, 20, "a"), (3000, 20, "a")) == [(0, 3020, "unknown")]


def test_a_small_request_that_set_off_a_long_collection_is_not_named():
    assert blame((540, 540, "a"), collections=[(20, 520)]) == [(0, 540, "gc")]


def test_the_collections_that_a_heavy_request_sets_off_are_its_own():
    assert blame((900, 900, "a"), collections=[(100, 400)]) == [(0, 900, "a")]


def test_many_small_callbacks_are_load():
    assert blame(*[(20, 20, f"call {n}") for n in range(10)]) == [(0, 200, "load")]


def test_a_bystander_seen_by_a_late_reading_is_not_named():
    seen = {"call": "bystander", "running_since": 299 * MS}
    assert blame((300, 300, seen)) == [(0, 300, "load")]


def test_a_thread_that_keeps_the_gil_is_named_and_one_that_only_runs_is_not():
    job = SimpleNamespace(call="a")
    assert blame((300, 1, {"job": job, "job_cpu": 290 * MS})) == [(0, 300, "a")]
    beside = [(20, 0, {"job": job, "job_cpu": 20 * n * MS}) for n in range(1, 11)]
    assert blame(*beside) == [(0, 200, "unknown")]


@given(
    st.lists(
        st.tuples(st.integers(1, 300), st.integers(0, 100), st.sampled_from(["a", "b", None])),
        min_size=1,
    ),
    st.lists(st.tuples(st.integers(0, 2000), st.integers(10, 300))),
)
def test_pieces_always_fill_the_block(stretches, pauses):
    pieces = blame(
        *[(length, length * busy // 100, call) for length, busy, call in stretches],
        collections=[(start, start + length) for start, length in pauses],
    )
    starts, ends, _ = zip(*pieces, strict=True)
    assert [0, *ends] == [*starts, sum(length for length, _, _ in stretches)]
    assert all(start < end for start, end, _ in pieces)


def test_a_victim_gets_the_blockers_latest_name_and_the_blocker_is_not_its_own_victim():
    heavy, victim = "a" * 57, "b" * 57
    log = LoopLog()
    log.name(Blocker(heavy, None, "team"))
    log.add(LoopBlocked(100, 200, "request", heavy))
    log.add(LoopBlocked(300, 400, "gc"))
    log.name(named := Blocker(heavy, "chatcmpl-1", "team"))
    assert log.blocks_during(150, 350, victim) == [
        Block(150, 200, "request", named),
        Block(300, 350, "gc"),
    ]
    assert log.blocks_during(0, 300, heavy) == log.blocks_during(200, 300, victim) == []
    log.attribute_wait(170, 400, victim)
    log.attribute_wait(0, 400, heavy)
    assert (log.blocking_by(heavy).time, log.blocking_by(heavy).others_time) == (100, 30)


def test_a_blocker_without_a_span_is_named_by_its_route_and_not_linked():
    log = LoopLog()
    log.name(Blocker("a" * 57, None, None, route="/tokenize", has_span=False))
    log.add(LoopBlocked(100, 200, "request", "a" * 57))
    ((*_, blocker),) = log.blocks_during(0, 300, "b" * 57)
    assert (blocker.request_id, blocker.request_key[REQUEST_SPAN_ID]) == ("POST /tokenize", NO_SPAN)


def test_a_request_that_blocks_in_pieces_is_named_for_their_sum():
    heavy, light = (Blocker(name * 60, name, None) for name in "ab")
    turns = [heavy, None, heavy, light, heavy, None, heavy]
    blocks = [
        Block(n * 100 * MS, (n + 1) * 100 * MS, "request" if blocker else "gc", blocker)
        for n, blocker in enumerate(turns)
    ]
    held = SimpleNamespace(by="api_busy", start=0, end=700 * MS, time=700 * MS)
    assert block_behind(held, blocks, 2).blocker == heavy
    assert block_behind(held, blocks[2:4], 2) is None


def test_the_log_is_bounded():
    log = LoopLog()
    for number in range(3 * MAX_BLOCKS):
        log.add(LoopBlocked(number, number + 1, "load"))
    assert MAX_BLOCKS / 2 < len(log.blocks_during(0, 3 * MAX_BLOCKS)) <= MAX_BLOCKS
