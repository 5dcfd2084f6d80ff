"""What sharing steps costs: others' decoding, the slowdown, and the first token's own ledger."""

import pytest

from tests.unit.busy import Busy
from vllm_tracing.simulator.curves import NAMED, Member

TENANTS = ("red", "green", "blue")
OWN_WORK = ("own_prefill", "own_decode")


def alone(request, curve="fitted"):
    """The seconds of its decode steps, with no one else in them."""
    lengths = range(request.prompt, request.prompt + request.answer - 1)
    return sum(NAMED[curve].seconds([Member(length, 1, False)]) for length in lengths)


def until_first_token(verdict):
    start = "vllm.cause.ttft."
    return {name.removeprefix(start): v for name, v in verdict.items() if name.startswith(start)}


@pytest.fixture(scope="module", params=["fitted", "stairs"])
def calm(request):
    busy = Busy(request.param)
    requests = busy.chat(50, rate=7, tenants=TENANTS)
    return request.param, requests, busy.verdicts()


def test_own_decode_is_what_it_would_take_alone(calm):
    curve, requests, verdicts = calm
    errors = sorted(
        abs(verdicts[one.name].time("own_decode") / alone(one, curve) - 1) for one in requests
    )
    assert errors[len(errors) * 9 // 10] < 0.05


def test_a_calm_server_is_quiet(calm):
    *_, verdicts = calm
    assert sum(verdict["vllm.slowdown"] > 1.3 for verdict in verdicts.values()) > len(verdicts) / 2
    named = [v for v in verdicts.values() if v["vllm.cause.name"] not in OWN_WORK]
    assert len(named) < 0.1 * len(verdicts)


def test_a_tenant_whose_prompts_are_always_long_is_no_culprit_for_that():
    busy = Busy()
    for _ in range(60):
        busy.chat(1, rate=6, tenants=TENANTS)
        busy.arrive(3000, 5, tenant="documents")
    verdicts = busy.verdicts().values()
    named = [v for v in verdicts if v.culprit == "documents" and not v.get("vllm.cause.unusual")]
    assert len(named) < 0.05 * len(verdicts)


def test_a_tenant_that_waits_for_its_own_requests_is_told_so():
    busy = Busy(slots=8)
    *_, last = [busy.arrive(20, 100, tenant="batch") for _ in range(9)]
    verdict = busy.verdicts()[last.name]
    assert verdict["vllm.cause.text"].endswith("from 8 requests, mostly of its own tenant.")
    assert not verdict.culprit


def test_the_first_tokens_ledger_is_a_part_of_the_whole(calm):
    for verdict in calm[2].values():
        early = until_first_token(verdict)
        assert sum(early.values()) == pytest.approx(verdict["gen_ai.latency.time_to_first_token"])
        assert all(seconds <= verdict.time(cause) + 1e-9 for cause, seconds in early.items())


def test_long_contexts_are_blamed_on_their_tenant():
    busy = Busy()
    busy.arrive(20, 100)
    busy.drain()
    for _ in range(10):
        busy.arrive(40_000, 600, tenant="agents")
    while busy.waiting or not all(request.tokens for request in busy.running):
        busy.step()
    victim = busy.arrive(20, 100, tenant="chat")
    verdict = busy.verdicts()[victim.name]
    assert (verdict["vllm.cause.name"], verdict.culprit) == ("others_decode", "agents")
    beside = 100 * NAMED["fitted"].per_context * 10 * 40_100
    assert verdict.time("others_decode") == pytest.approx(beside, rel=0.1)
    assert verdict["vllm.slowdown"] == pytest.approx(1 + beside / alone(victim), rel=0.1)


def test_a_long_prompt_on_a_calm_server_is_its_own_cause():
    busy = Busy()
    busy.chat(20, rate=7)
    long = busy.arrive(12_000, 5)
    busy.chat(2, rate=7)
    verdict = busy.verdicts()[long.name]
    assert verdict["vllm.cause.name"] == verdict["vllm.cause.ttft_name"] == "own_prefill"


def test_a_requests_own_choices_are_its_own_work():
    busy = Busy()
    first = busy.arrive(8000, 200, http=False, choices=4)
    for _ in range(3):
        busy.arrive(8000, 200, sibling_of=first)
    verdict = busy.verdicts()[first.name]
    assert max(verdict.time("others_decode"), verdict.owes) < 0.01 * verdict.time("own_decode")


def test_a_wait_names_the_first_token_however_long_the_answer():
    busy = Busy(slots=2)
    busy.arrive(20, 200), busy.arrive(20, 9000)
    busy.step()
    victim = busy.arrive(20, 8000)
    verdict = busy.verdicts()[victim.name]
    assert verdict["vllm.cause.ttft_name"] == "queue_max_num_seqs"
    waited = (victim.scheduled[1] - victim.queued.time) / 1e9
    assert until_first_token(verdict)["queue_max_num_seqs"] == pytest.approx(waited)
    assert "own_decode" not in until_first_token(verdict)


@pytest.mark.parametrize("factor", [3, 0.5])
def test_the_ledger_follows_a_gradual_change_of_speed(factor):
    busy = Busy()
    busy.chat(40, 3)
    during = []
    for part in range(1, 15):
        busy.factor = 1 + (factor - 1) * part / 14
        during += busy.chat(5, 3 / busy.factor)
    busy.drain()
    after = busy.chat(30, 3 / factor)
    verdicts = busy.verdicts()
    assert sum(verdicts[request.name].time("unknown") for request in during + after) == 0
    truth = factor * sum(busy.lost_to_prefill[request.name] for request in after)
    found = sum(verdicts[request.name].time("others_prefill") for request in after)
    assert found == pytest.approx(truth, rel=0.1)
