"""The benchmark's truth and its scoring, on a schedule small enough to work out by hand."""

import json

import pytest

from benchmarks.blame import incidents, recording, score
from benchmarks.blame.recording import Period, Recording, Sent, Setup
from benchmarks.blame.truth import Truths

# A step takes 0.1 s, and 1 ms for each token.
CURVE = {"constant": 0.1, "per_token": 0.001}
SETUP = Setup(CURVE, rate=1, overlapped=False, token_budget=1001, eager_ms=0, launch_ms=0)
SCHEDULE = [
    ({"chat": (0, 100)}, 0),
    ({"chat": (100, 1)}, 0),
    ({"chat": (101, 1), "long": (0, 1000)}, 0),
    ({"chat": (102, 1), "long": (1000, 300), "late": (0, 100)}, 0),
    ({"chat": (103, 1), "late": (100, 1)}, 0),
    ({"chat": (104, 1), "bystander": (0, 50)}, 3),
]
SENT = {"chat": 0.0, "long": 0.3, "late": 0.3005, "bystander": 2.004}


@pytest.fixture
def run(tmp_path):
    lines, now, ended = [], 0.0, {}
    for members, frozen in SCHEDULE:
        price = 0.1 + 0.001 * sum(tokens for _, tokens in members.values())
        line = {"submitted": now, "start": now, "end": now + price + frozen, "price": price}
        requests = {f"cmpl-{name}-0-abcd": member for name, member in members.items()}
        lines.append(json.dumps({**line, "requests": requests, "frozen": frozen}))
        now = line["end"]
        ended.update(dict.fromkeys(members, now))
    (tmp_path / recording.DEVICE_LOG).write_text("\n".join(lines))
    requests = {name: Sent(name, f"{name}s", 0, 0, 0, at, ended[name]) for name, at in SENT.items()}
    periods = [Period(incidents.ORDINARY, 0, 1), Period("frozen step", 2, now, ["bystander"])]
    return Recording(tmp_path, SETUP, 1, "0.35.0", requests, periods)


def scored(run, **attributes_by_name):
    spans = [
        {
            "name": "llm_request",
            "attributes": [
                {"key": key, "value": {"any": value}}
                for key, value in {"gen_ai.request.id": f"cmpl-{name}", **attributes}.items()
            ],
        }
        for name, attributes in attributes_by_name.items()
    ]
    path = run.directory / recording.SPANS
    path.write_text(json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}))
    return score.of(run, path)


def blames(name, seconds):
    return {"vllm.culprit.request_id": f"cmpl-{name}", "vllm.culprit.time": seconds}


def test_each_prefill_is_charged_its_own_share(run):
    truth = Truths(run).of["chat"]
    shares = {"long": 1.3, "late": 0.1, "bystander": 0.05}
    assert truth.by_request["others_prefill"] == pytest.approx(shares)
    assert truth.losses["slow_step_unexplained"] == pytest.approx(3)


def test_a_wait_is_owed_by_those_who_used_the_budget(run):
    truth = Truths(run).of["late"]
    assert truth.losses["queue_token_budget"] == pytest.approx(1.101)
    assert truth.by_request["queue_token_budget"]["long"] == pytest.approx(1.0 * 1.101 / 1.001)
    assert truth.losses["others_prefill"] == pytest.approx(0.3)


def test_what_is_lost_to_others_is_owed_and_the_freeze_is_not(run):
    truths = Truths(run).of
    lost = sum(truth.losses[cause] for truth in truths.values() for cause in score.OWED_CAUSES)
    assert sum(truth.owes for truth in truths.values()) == pytest.approx(lost)
    assert truths["bystander"].owes == pytest.approx(0.05)


def test_the_true_culprit_scores(run):
    cause = {"vllm.cause.name": "slow_step_unexplained"}
    result = scored(run, chat={**blames("long", 1.3), **cause}, late=blames("long", 1.4))
    assert (result.named.right, result.named.misses) == (2, [])
    assert (result.plain.right, result.plain.misses) == (2, [])
    assert result.slow_steps.misses == []
    assert [case.request.name for case in result.causes["frozen step"].misses] == ["bystander"]


def test_a_blamed_bystander_and_a_missing_name_do_not(run):
    result = scored(run, chat=blames("bystander", 3.05), bystander={"vllm.delayed_others.time": 3})
    assert [case.request.name for case in result.named.misses] == ["chat"]
    assert [case.request.name for case in result.plain.misses] == ["chat", "late"]
    assert [case.request.name for case in result.slow_steps.misses] == ["chat", "bystander"]
