"""Verdicts on busy traffic, against the prices of the steps that made it."""

import pytest
from msgspec.structs import replace

from tests.unit.busy import Busy
from tests.unit.scenario import MS, Script
from vllm_tracing.daemon.causes.ledger import Ledger
from vllm_tracing.schema import records as r
from vllm_tracing.simulator.curves import Curve

WAITS = ("queue_max_num_seqs", "queue_token_budget", "queue_running_step")
OWED = ("others_prefill", "others_decode", *WAITS)
TENANTS = ("red", "green", "blue")
# A small model on a CPU, where every token costs the same.
CPU = Curve(constant=0.08, per_token=0.012)


@pytest.fixture(scope="module", params=["fitted", "stairs", "roofline"])
def ordinary(request):
    busy = Busy(request.param)
    busy.chat(60, rate=9, tenants=TENANTS)
    return busy, busy.verdicts()


def test_time_lost_to_others_prefill_is_within_15_percent(ordinary):
    busy, verdicts = ordinary
    truth = busy.lost_to_prefill
    errors = sorted(
        abs(verdict.time("others_prefill") - truth[name]) / max(truth[name], 0.05)
        for name, verdict in verdicts.items()
    )
    assert len(errors) > 400 and errors[len(errors) * 9 // 10] < 0.15


def test_an_ordinary_request_has_no_culprit_and_no_advice(ordinary):
    _, verdicts = ordinary
    assert sum(bool(verdict.culprit) for verdict in verdicts.values()) < 0.08 * len(verdicts)
    assert sum("vllm.cause.text" in verdict for verdict in verdicts.values()) < 0.1 * len(verdicts)
    assert all("vllm.cause.text" in v for v in verdicts.values() if v.get("vllm.cause.advice"))


def test_what_all_lost_is_what_all_owe_and_device_time_adds_up(ordinary):
    busy, verdicts = ordinary
    lost = sum(verdict.time(cause) for verdict in verdicts.values() for cause in OWED)
    assert sum(verdict.owes for verdict in verdicts.values()) == pytest.approx(lost, rel=0.02)
    device = sum(verdict["vllm.device.time"] for verdict in verdicts.values())
    assert device == pytest.approx(busy.device_time, rel=0.02)


def test_a_frozen_step_is_not_charged_to_the_prompt_in_it():
    busy = Busy()
    busy.chat(20, rate=8)
    bystander, victims = busy.arrive(300, 20), [r for r in busy.running if r.answer > r.tokens + 2]
    busy.extra_seconds = 2.0
    verdicts = busy.verdicts()
    assert verdicts[bystander.name].owes < 0.06 * (len(victims) + 10)
    assert verdicts[bystander.name].time("own_prefill") < 0.2
    for victim in victims:
        verdict = verdicts[victim.name]
        assert verdict.time("slow_step_unexplained") == pytest.approx(2, rel=0.03)
        assert verdict["vllm.cause.unusual"] and verdict.culprit != bystander.name


@pytest.mark.parametrize("cause", ["slow_step_gc", "slow_step_cpu"])
def test_a_slow_step_is_named_by_its_evidence(cause):
    busy = Busy()
    victim = busy.arrive(20, 60)
    for _ in range(30):
        busy.step()
    start, busy.extra_seconds = busy.script.now, 0.5
    if cause == "slow_step_gc":
        busy.script.core(r.Interval(r.GARBAGE_COLLECTION, start, start + 500 * MS))

    def without_cpu(a, b):
        return max(min(b, start + 500 * MS) - max(a, start), 0) / 1e9 * (cause == "slow_step_cpu")

    verdict = busy.verdicts(time_without_cpu=without_cpu)[victim.name]
    assert verdict["vllm.cause.name"] == cause
    assert verdict.time(cause) == pytest.approx(0.5, rel=0.02)
    assert "max_tokens" not in (verdict["vllm.cause.advice"] or "")


def test_a_slow_first_step_is_not_the_first_requests_prompt():
    busy = Busy(CPU)
    first, busy.extra_seconds = busy.arrive(33, 16), 31.0
    verdict = busy.verdicts()[first.name]
    assert verdict["vllm.cause.name"] == "slow_step_unexplained"
    assert verdict.time("own_prefill") < 1 and "--" not in verdict["vllm.cause.advice"]


def test_a_short_prompt_that_shares_a_step_with_a_long_one():
    busy = Busy(CPU)
    busy.arrive(40, 16)
    busy.drain()
    short, long = busy.arrive(70, 4), busy.arrive(1500, 4)
    verdicts = busy.verdicts()
    assert verdicts[short.name].culprit == long.name
    assert verdicts[short.name]["vllm.culprit.time"] == pytest.approx(1500 * 0.012, rel=0.1)
    assert verdicts[short.name].time("own_prefill") < 2


def test_slot_holders_are_blamed_as_a_tenant_and_not_a_passing_prompt():
    busy = Busy(slots=8)
    holders = [busy.arrive(50, 400, tenant="batch") for _ in range(8)]
    busy.step()
    busy.arrive(600, 2, tenant="chat")
    victim = busy.arrive(20, 10, tenant="chat")
    verdicts = busy.verdicts()
    verdict = verdicts[victim.name]
    assert (verdict["vllm.cause.name"], verdict.culprit) == ("queue_max_num_seqs", "batch")
    assert "--max-num-seqs (now 8)" in verdict["vllm.cause.advice"]
    each = 2 * verdict.time("queue_max_num_seqs") / 8
    assert [verdicts[h.name].owes for h in holders] == pytest.approx([each] * 8, rel=0.1)


def test_a_flood_of_urgent_requests_owes_the_wait_though_it_holds_few_slots():
    busy = Busy(slots=20, scheduling_policy="priority")
    for answer in [900] * 16 + [20] * 4:
        busy.arrive(20, answer, tenant="steady")
    busy.step()
    victim, turn = busy.arrive(20, 4, tenant="steady"), None
    for _ in range(400):
        while len(busy.waiting) < 6:
            busy.script.now += 1
            busy.arrive(20, 20, tenant="urgent", priority=-1)
            busy.waiting.remove(victim)
            busy.waiting.append(victim)
        turn = turn or (busy.script.now if len(busy.running) < 20 else None)
        busy.step()
    verdict = busy.verdicts()[victim.name]
    assert (verdict["vllm.cause.name"], verdict.culprit) == ("queue_priority", "urgent")
    passed_over = (victim.scheduled[1] - turn) / 1e9
    assert verdict.time("queue_priority") == pytest.approx(passed_over, rel=0.1)


def test_without_tenants_it_says_how_many_shared_it():
    busy = Busy(slots=8)
    for _ in range(8):
        busy.arrive(50, 400)
    busy.step()
    victim = busy.arrive(20, 10)
    verdict = busy.verdicts()[victim.name]
    assert not verdict.culprit and verdict["vllm.cause.shared_by"] == 8
    assert "8 requests" in verdict["vllm.cause.text"]


def test_a_shared_server_names_no_other_request_or_tenant(monkeypatch):
    monkeypatch.setenv("TRACE_VLLM_NAME_CULPRITS", "false")
    busy = Busy()
    victim = busy.arrive(20, 40, tenant="mine")
    for _ in range(20):
        busy.step()
    long = busy.arrive(12_000, 1, tenant="theirs")
    verdict = busy.verdicts()[victim.name]
    assert verdict["vllm.culprit.time"] > 0.3 and "One other request" in verdict["vllm.cause.text"]
    own = [span for span in busy.world.spans if span.trace_id == victim.join_key[r.TRACE_ID]]
    assert long.name not in str(own) and "theirs" not in str(own)
    assert not any(span.links for span in own)


def test_a_rerank_waits_behind_its_own_documents_and_is_named_by_its_victim():
    busy = Busy(CPU, budget=512)
    busy.arrive(40, 16)
    busy.drain()
    first = busy.arrive(60, 1, http=False, choices=200)
    for _ in range(199):
        busy.arrive(60, 1, sibling_of=first)
    busy.step()
    victim = busy.arrive(20, 1)
    verdicts = busy.verdicts()
    assert verdicts[first.name]["vllm.cause.name"] == "own_prefill"
    assert verdicts[first.name].time("queue_token_budget") < 1
    assert verdicts[victim.name].culprit == first.name
    lost = sum(verdicts[victim.name].time(cause) for cause in OWED)
    assert verdicts[first.name].owes == pytest.approx(lost, rel=0.05)


def test_a_lasting_slowdown_is_reported_before_it_becomes_normal():
    busy = Busy()
    busy.chat(20, rate=3)
    busy.factor = 2
    early = busy.chat(10, rate=3)
    busy.chat(40, rate=3)
    late = busy.chat(10, rate=3)
    busy.drain()
    busy.factor = 1
    busy.chat(10, rate=3)
    recovered = busy.chat(10, rate=3)
    verdicts = busy.verdicts()
    assert {verdicts[one.name]["vllm.cause.name"] for one in early} == {"slow_step_unexplained"}
    assert "2.0 times as long" in verdicts[early[5].name]["vllm.cause.text"]
    assert sum(verdicts[one.name].time("slow_step_unexplained") for one in late + recovered) < 0.5
    for requests, factor in ((late[:10], 2), (recovered, 1)):
        said = sum(verdicts[one.name].time("others_prefill") for one in requests)
        truth = sum(busy.lost_to_prefill[one.name] for one in requests)
        assert said == pytest.approx(factor * truth, rel=0.15)


def test_steps_that_the_model_cannot_explain_blame_no_one():
    busy = Busy(noise=0.9)
    busy.chat(30, rate=4)
    verdicts = list(busy.verdicts().values())[30:]
    assert not any(verdict.culprit for verdict in verdicts)
    assert {verdict["vllm.cause.unpriced"] for verdict in verdicts if verdict.time("unknown")} == {
        "poor_fit"
    }


def test_a_freeze_is_a_slow_step_even_then():
    busy = Busy(noise=0.9)
    busy.chat(20, rate=4)
    victim, busy.extra_seconds = busy.arrive(20, 5), 13.0
    verdict = busy.verdicts()[victim.name]
    assert verdict.time("slow_step_unexplained") == pytest.approx(13, rel=0.02)


def test_beside_an_unseen_rank_a_prompt_of_its_own_rank_is_named():
    busy = Busy(is_moe=True, data_parallel_size=2)
    victim = busy.arrive(20, 40)
    for _ in range(20):
        busy.step()
    culprit = busy.arrive(12_000, 1)
    verdict = busy.verdicts()[victim.name]
    assert verdict.culprit == culprit.name
    lost = busy.lost_to_prefill[victim.name]
    assert verdict.time("others_prefill") == pytest.approx(lost, rel=0.1)


def test_one_recomputed_token_on_a_decode_node_is_no_prefill():
    script = Script()
    victim, handed_over = script.streaming(tokens=20), script.arrive(prompt=8000)
    handed_over.computed = 7999
    script.step([victim], {handed_over: 1}, ms=12)
    script.finish(victim)
    assert "vllm.cause.time.others_prefill" not in script.world().one("llm_request").attributes


def test_each_reason_of_a_wait_has_its_own_time():
    script = Script()
    running, waiting = script.streaming(), script.arrive()
    for reason, seconds in (("max_num_seqs", 3), ("token_budget", 3), ("kv_cache", 4)):
        for _ in range(seconds * 100):
            script.step([running], reason=reason)
    script.step([running], {waiting: 10})
    script.finish(waiting)
    attributes = script.world().one("llm_request").attributes
    waits = {k.rpartition(".queue_")[2]: v for k, v in attributes.items() if ".time.queue_" in k}
    assert waits == pytest.approx({"max_num_seqs": 3, "token_budget": 3, "kv_cache": 4})


@pytest.mark.parametrize("seconds", [2, 20])
def test_blocks_that_a_connector_keeps_are_charged_to_their_request(seconds):
    script = Script()
    holder = script.streaming(prompt=1000)
    script.api_ends(holder)
    script.core(r.Kept(1, holder.serial, script.now, 1000))
    script.core_ends(holder)
    script.arrive()
    script.core(r.Plan(1, script.steps, script.now, 0, 0, 0, 1, 1.0, "kv_cache"))
    world = script.world().wait(seconds)
    script.notes.clear()
    script.now += seconds * 1000 * MS
    script.core(r.Kept(1, holder.serial, script.now, 0))
    attributes = world.hear(script.notes).request_of(holder).attributes
    assert attributes["vllm.delayed_others.time"] == pytest.approx(seconds)


@pytest.mark.parametrize(("reason", "seconds"), [(None, 6), ("kv_cache", 61)])
def test_blocks_that_are_never_freed_do_not_hold_back_the_trace(reason, seconds):
    script = Script()
    holder = script.streaming()
    script.core(r.Kept(1, holder.serial, script.now, 10))
    script.finish(holder)
    script.core(r.Plan(1, script.steps, script.now, 0, 0, 0, 1, 1.0, reason))
    assert script.world().wait(6).wait(seconds).request_of(holder)


def with_saves(saves_in, slow_card=(), slow_store=()):
    """A request in whose steps a KV save lasts until the device is done, and then some."""
    busy = Busy()
    script, victim = busy.script, busy.arrive(20, 60)
    for index in range(60):
        start, first, busy.factor = script.now, len(script.notes), 3 if index in slow_card else 1
        busy.extra_seconds = 0.5 * (index in slow_store)
        busy.step()
        if index in saves_in:
            about = {"detail": "save", "waits_for_device": True}
            save = r.Interval("kv_transfer", start + MS // 2, script.now - MS // 2, about)
            script.notes.insert(first, ("core", save))
    return busy.verdicts()[victim.name]


@pytest.mark.parametrize("saves_in", [range(60), range(1, 60, 4)], ids=["always", "at times"])
def test_a_save_that_waits_for_a_slow_card_is_not_its_cause(saves_in):
    verdict = with_saves(saves_in, slow_card=range(40, 55))
    assert verdict.time("slow_step_unexplained") == pytest.approx(15 * 2 * 0.0135, rel=0.1)
    assert not verdict.time("slow_step_kv_transfer")


def test_slow_saves_are_named_while_the_card_is_well():
    verdict = with_saves([40, 41, 50], slow_store=[40, 41, 50])
    assert verdict.time("slow_step_kv_transfer") == pytest.approx(1.5, rel=0.02)


def test_device_time_leaves_out_the_hosts_delays_even_while_the_fit_is_poor():
    busy = Busy()
    busy.chat(20, rate=8)
    busy.drain()
    requests, before = [busy.arrive(20, 1500) for _ in range(2)], busy.device_time
    while busy.waiting or busy.running:
        busy.extra_seconds = 0.025 * (busy.script.steps % 3 > 0) + 0.025 * (busy.script.steps % 3)
        busy.step()
    verdict = busy.verdicts()[requests[0].name]
    assert verdict["vllm.cause.unpriced"] == "poor_fit"
    assert verdict["vllm.device.time"] < 1.5 * (busy.device_time - before) / 2


def arrive_during_a_step(busy, count):
    """The core reads its input only when the step is over."""
    script, first = busy.script, len(busy.script.notes)
    began = script.now
    busy.step()
    late = [busy.arrive(20, 4) for _ in range(count)]
    for request in late:
        request.call = replace(request.call, time=began)
        request.handoff = replace(request.handoff, time=began)
    for index, (side, record) in enumerate(script.notes[first:], first):
        if isinstance(record, r.CallStart | r.Handoff):
            script.notes[index] = side, replace(record, time=began)
    return late


def test_a_wait_for_a_running_step_is_owed_by_those_in_it_and_by_no_later_request():
    busy = Busy(CPU)
    runner = busy.arrive(40, 60)
    for _ in range(30):
        busy.step()
    late = arrive_during_a_step(busy, count=1)
    busy.drain()
    busy.arrive(40, 1)
    arrive_during_a_step(busy, count=1)
    busy.drain()
    busy.script.now += 3600_000 * MS
    alone = busy.arrive(40, 16)
    verdicts = busy.verdicts()
    assert verdicts[alone.name].owes == pytest.approx(0, abs=1e-6)
    lost = sum(verdicts[late[0].name].time(cause) for cause in OWED)
    assert verdicts[runner.name].owes == pytest.approx(lost, rel=0.02)


@pytest.mark.parametrize(("blocked_at", "before_first_token"), [(0, 0.4), (2000, 0.0)])
def test_a_loss_between_a_calls_turns_leaves_the_first_tokens_ledger_alone(
    blocked_at, before_first_token
):
    ledger = Ledger(0, 3000 * MS, 1500 * MS)
    for second, cause in enumerate(["preprocess", "own_decode", "preprocess"]):
        ledger.spent(cause, second * 1000 * MS, (second + 1) * 1000 * MS)
    assert ledger.move(0.4, ["preprocess"], "api_blocked", blocked_at * MS) == pytest.approx(0.4)
    assert ledger.times == pytest.approx({"preprocess": 1.6, "own_decode": 1, "api_blocked": 0.4})
    assert ledger.until_first_token.get("api_blocked", 0) == pytest.approx(before_first_token)
    assert sum(ledger.until_first_token.values()) == pytest.approx(1.5)
