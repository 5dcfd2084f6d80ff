"""Which rank the evidence points to, in cases that a live server cannot be brought into."""

import pytest

from vllm_tracing.daemon.causes.slow_steps import Evidence, Stall, Worker
from vllm_tracing.daemon.incidents.freeze_report import FrozenProcess, awaited_ranks
from vllm_tracing.schema.records import Pulse

MS = 1_000_000


def explained(stages, passed_at, *stalls):
    """A step of 1 s too long, in which each rank passes one mark at its time in milliseconds."""
    evidence = Evidence()
    evidence.workers = {rank: Worker(stage, lambda *_: 0.0) for rank, stage in enumerate(stages)}
    for rank, time in enumerate(passed_at):
        evidence.passed(rank, 1, [time * MS])
    for stall in stalls:
        evidence.add(stall)
    excess = evidence.explain(0, 1020 * MS, 1.0)
    return list(excess.by_cause()), excess.clue and excess.clue.rank


def test_a_later_stage_is_not_late_for_following_an_earlier_one():
    assert explained([0, 1], [5, 1005]) == (["slow_step_unexplained"], None)
    assert explained([0, 0, 1, 1], [5, 1000, 1005, 1005]) == (["slow_step_rank"], 1)


def test_what_a_rank_does_while_it_waits_for_another_is_not_the_cause():
    collection = Stall("slow_step_gc", 10 * MS, 900 * MS, rank=0)
    assert explained([0, 0], [5, 1005], collection) == (["slow_step_rank"], 1)


def test_a_worker_whose_marks_never_come_costs_only_its_lateness():
    collection = Stall("slow_step_gc", 10 * MS, 1000 * MS, rank=2)
    assert explained([0, 0, 0], [5, 5], collection) == (["slow_step_gc"], 2)


def at(place, marks=7, stage=0):
    pulse = Pulse(0, False, None, None, [f"MainThread\n{place}"], marks)
    return FrozenProcess(stage, pulse, "sleeping")


COLLECTIVE, DISK = at("torch/distributed/distributed_c10d.py:1 all_reduce"), at("disk.py:1 read")
SILENT, STOPPED = FrozenProcess(0, None, "running"), FrozenProcess(0, None, "stopped by a signal")


@pytest.mark.parametrize(
    ("workers", "awaited"),
    [
        ([COLLECTIVE, DISK, COLLECTIVE], [1]),
        ([COLLECTIVE, SILENT], [1]),
        ([DISK, STOPPED], [1]),
        ([DISK, SILENT], []),
        ([COLLECTIVE, COLLECTIVE], []),
        ([DISK, DISK], []),
        ([at("a", marks=9), at("a", marks=7)], [1]),
        ([at("a", marks=9), at("a", marks=7, stage=1)], []),
    ],
)
def test_the_rank_that_never_came(workers, awaited):
    assert awaited_ranks(dict(enumerate(workers))) == awaited
