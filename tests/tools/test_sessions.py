"""`explain --session`, on scripted turns. A live conversation is in tests/journeys."""

import pytest
from pytest import approx

from tests.tools import tracefile
from tests.tools.tracefile import HOSTILE_IDS, decided

TRACE = "ab" * 16
CACHED = "gen_ai.usage.cache_read.input_tokens"


def turns(values=None, **options):
    """Thirty of 2 s, with 1 s between them. The 21st finds its history evicted."""
    return [
        decided(
            f"turn-{n}",
            3 * n,
            own=(0.1, 0.89 if n == 20 else 1.89),
            lost={"cache_miss": 1.0} if n == 20 else None,
            tokens=(100 * (n + 1), 20),
            values={CACHED: 0 if n in (0, 20) else 100 * n + 20, **(values or {})},
            core_values={"vllm.cache.miss.reason": "evicted"} if n == 20 else None,
            **options,
        )
        for n in range(30)
    ]


@pytest.mark.parametrize(
    ("values", "trace_id", "words"),
    [
        ({"gen_ai.conversation.id": "s1"}, None, ["--session", "s1"]),
        ({"session.id": "s1"}, None, ["--session", "s1"]),
        ({"session.id": "s1"}, None, ["--session", "turn-7"]),
        ({"session.id": "s1"}, None, ["--request", "s1"]),
        (None, TRACE, ["--session", TRACE]),
        (None, TRACE, ["--request", TRACE]),
        (None, TRACE, ["--request", TRACE[:8].upper()]),
        ({"session.id": "s1"}, TRACE, ["--request", f"00-{TRACE}-{'1' * 16}-01"]),
    ],
)
def test_a_session_is_its_turns_and_the_time_between_them(explain, values, trace_id, words):
    made = [*turns(values, trace_id=trace_id), decided("stranger", 4)]
    found = explain(made[::-1], *words, "--json").json
    assert [turn["id"] for turn in found["turns"]] == [f"turn-{n}" for n in range(30)]
    assert (found["duration"], found["between_turns"]) == approx((89, 29))
    assert found["cache_reuse"] == approx(1 - 2020 / sum(100 * n + 20 for n in range(1, 30)))
    assert found["notes"] == []


def test_the_text_says_what_took_the_time(explain):
    text = explain(turns(trace_id=TRACE), "--session", TRACE).prose
    assert "60.0 s (67%) on the server, and 29.0 s (33%) between turns" in text
    assert "2,100 0 20 prefix cache miss, cache: evicted" in text
    assert "Turn 21 lost most" in text


def test_calls_side_by_side_count_their_time_once(explain):
    made = [decided("r", start, own=(0.1, 1.89), trace_id=TRACE) for start in (0, 0.5, 1, 5)]
    found = explain(made, "--session", TRACE, "--json").json
    assert (found["duration"], found["between_turns"]) == approx((7, 2))
    assert [turn["reusable_tokens"] for turn in found["turns"]] == [None, None, None, 100]


def test_it_says_when_sampling_left_turns_out(explain, tmp_path):
    made = turns({"session.id": "s1"})
    text = explain(tracefile.logged(tmp_path, made, made[::3]), "--session", "s1").prose
    assert "10 turns" in text and "traces of 20 requests. Turns may be missing" in text


def test_an_unknown_session_is_an_error_and_so_is_a_piece_of_many_requests_ids(explain):
    made = turns({"session.id": "s1"})
    result = explain(made, "--session", "s2")
    assert result.code == 1 and "session_id" in result.err
    assert "matches 30 requests" in explain(made, "--request", "turn-").err


@pytest.mark.parametrize("name", HOSTILE_IDS[:4])
def test_its_id_stays_text(explain, name):
    result = explain(turns({"session.id": name})[:2], "--session", name)
    assert result.code == 0 and result.out.replace("\n", "").isprintable()
