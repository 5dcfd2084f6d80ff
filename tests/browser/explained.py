"""Sets the page's summary against `explain`, run with the command that the page itself shows."""

import contextlib
import io
import json
import shlex

import pytest

from tests.browser.driving import rows, seconds
from vllm_tracing.analysis.wording import share_met
from vllm_tracing.cli.main import main
from vllm_tracing.schema.causes import cause_named

MEASURES = {"TTFT": "first_token", "TPOT": "per_token", "ITL": "token_gap", "Duration": "duration"}
RANKS = ("p50", "p90", "p99")


def explain(*words):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["explain", *map(str, words), "--json"]) == 0
    return json.loads(output.getvalue())


def _microseconds(value, rows=1):
    """The page rounds each row's."""
    return pytest.approx(value * 1e6, abs=rows)


def _assert_group_agrees(own, theirs):
    size = theirs["requests"]
    assert own["requests"] == size
    assert own["lost"] == _microseconds(theirs["time_lost"], 10 * size)
    assert (own["cost"] or 0) == _microseconds(theirs["delayed_others"] or 0, size)
    assert (own["deviceTime"] or 0) == _microseconds(theirs["device_time"] or 0, size)
    for name in ("TTFT", "TPOT", "Duration"):
        expected = theirs["latency"].get(MEASURES[name])
        assert own["latency"][name] == (expected and {p: _microseconds(expected[p]) for p in RANKS})


def _assert_slo_agrees(page, own, theirs):
    for name in ("requests", "missed", "attainment", "goodput"):
        assert own["slo"][name] == (theirs[name] and pytest.approx(theirs[name], rel=1e-4)), name
    misses = [{k: v for k, v in each["misses"].items() if v} for each in (own["slo"], theirs)]
    assert misses[0] == misses[1]
    assert page.inner_text("#slo .met b") == share_met(theirs["attainment"])
    tenants = {group["name"]: group["slo"]["missed"] for group in own["tenants"] if group["slo"]}
    assert all(tenants[each["value"] or ""] == each["missed"] for each in theirs["tenants"])


def assert_agrees_with_explain(page, path):
    """Returns what `explain` says."""
    _, _, _, *words = shlex.split(page.inner_text("#source code"))
    theirs, own = explain(path, *words), page.evaluate("summaryOf(state)")
    size = theirs["requests"]
    _assert_group_agrees(own, theirs)
    assert f"{size:,} request" in page.inner_text("#latency")
    for name, row in rows(page, "latency").items():
        expected = [theirs["latency"][MEASURES[name]][p] for p in RANKS]
        assert list(map(seconds, row[:3])) == pytest.approx(expected, rel=0.01, abs=0.001), name
    causes = {each["cause"]: each["seconds"] for each in theirs["causes"] if each["seconds"] > 1e-3}
    assert {c: dict(own["causes"])[c] for c in causes} == {
        cause: _microseconds(time, size) for cause, time in causes.items()
    }
    assert next(iter(rows(page, "causes"))) == cause_named(next(iter(causes))).label
    assert (own["withCulprit"], own["preempted"]) == (theirs["with_culprit"], theirs["preempted"])
    if "routine sharing" not in page.inner_text("#culprits"):
        shown = zip(rows(page, "culprits").items(), theirs["worst_culprits"], strict=True)
        for (name, (victims, _)), each in shown:
            assert victims == f"{each['victims']:,}"
            # The page also reads the victims' traces, which can tell a missing culprit's id.
            expected = each["id"] or f"tenant {each['tenant']}"
            assert name == expected or expected.startswith("span ")
    tenants = {group["name"]: group for group in own["tenants"]}
    for group in theirs["tenants"]:
        _assert_group_agrees(tenants[group["value"] or ""], group)
    if page.is_visible("#servers"):
        servers = {group["name"]: group for group in own["servers"]}
        for group in explain(path, *words, "--by", "server")["groups"]:
            _assert_group_agrees(servers[group["value"]], group)
    assert bool(own["slo"]) == bool(theirs["slo"])
    if own["slo"]:
        _assert_slo_agrees(page, own, theirs["slo"])
    return theirs
