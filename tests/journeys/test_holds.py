"""Where a stream's tokens are said to have been held, in made-up cases. Times are in ms."""

from types import SimpleNamespace

from vllm_tracing.daemon.journeys.event_loop import Block
from vllm_tracing.daemon.journeys.holds import longest_hold
from vllm_tracing.daemon.journeys.summary import Stage
from vllm_tracing.schema.records import Stream

MS = 1_000_000
FIRST_TOKEN = 1000
ALWAYS_BLOCKED = [(start, start + 80) for start in range(0, 9000, 100)]


def held(*, first_content=1002, gap=(6000, 6020), engine_gap=20, blocks=(), **stream):
    core = SimpleNamespace(longest_gap=engine_gap and engine_gap * MS)
    stages = [
        Stage("prefill", 0, FIRST_TOKEN * MS, core),
        Stage("decode", FIRST_TOKEN * MS, 9000 * MS, core),
    ]
    hold = longest_hold(
        Stream(first_content * MS, gap[0] * MS, gap[1] * MS, **{"client_wait": 0, **stream}),
        stages,
        [Block(start * MS, end * MS, "load") for start, end in blocks],
        first_output=(FIRST_TOKEN + 1) * MS,
    )
    return hold and (hold.by, hold.at)


def test_a_gap_that_the_engine_had_too_is_no_hold():
    assert held() is None
    assert held(gap=(6000, 8010), engine_gap=2000) is None
    assert held(gap=(6000, 8010), engine_gap=2000, blocks=[(6500, 7000)]) is None


def test_a_gap_on_the_wire_alone_is_the_loops_or_a_buffers():
    assert held(gap=(6000, 8000)) == ("buffering", "gap")
    assert held(gap=(6000, 8000), blocks=[(6010, 7990)]) == ("api_busy", "gap")


def test_buffering_is_not_claimed_without_the_engines_gaps_or_the_clients_waits():
    assert held(gap=(6000, 8000), engine_gap=None) is None
    assert held(gap=(6000, 8000), first_content=3000, client_wait=None) is None


def test_a_loop_that_is_slow_but_never_blocked_is_not_taken_for_a_parser():
    assert held(first_content=1200, lagged_before_content=True) == ("api_busy", "first_chunk")
    assert held(gap=(6000, 6200), lagged_in_gap=True) == ("api_busy", "gap")


def test_a_parser_is_still_found_on_a_loop_that_is_always_busy():
    found = held(first_content=5000, blocks=ALWAYS_BLOCKED, lagged_before_content=True)
    assert found == ("buffering", "first_chunk")


def test_a_frozen_step_after_a_first_token_without_text_is_no_buffering():
    assert held(first_content=3010, engine_gap=2000) is None
    # Here the stream shows that the engine's gap came later.
    assert held(first_content=3010, gap=(6000, 8000), engine_gap=2000) == (
        "buffering",
        "first_chunk",
    )


def test_a_slow_readers_many_short_waits_add_up():
    assert held(client_wait=3000 * MS, client_wait_in_gap=15 * MS) == ("client", "gap")
