"""Which time in a real pool's queue counts as a call's wait."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context

import pytest

from vllm_tracing.probe.hooks.calls import Call, enter_call
from vllm_tracing.probe.hooks.loop_watch import loop_watch
from vllm_tracing.probe.hooks.renderer_threads import TimedSubmit
from vllm_tracing.probe.hooks.tenants import TenantSource
from vllm_tracing.schema.records import CallStart


def new_call():
    return Call(CallStart("k" * 57, None, 0), {}, TenantSource())


def submit(pool, call, *job, **options):
    def within_the_call():
        enter_call(call)
        return pool.submit(*job, **options)

    return Context().run(within_the_call)


@pytest.mark.parametrize(("holder", "waits"), [("another", 1), ("none", 1), ("itself", 0)])
def test_a_call_waits_only_behind_the_jobs_of_others(holder, waits):
    call, release = new_call(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        timed = TimedSubmit(pool, "tokenizer_wait", 1)
        submit(pool, {"another": new_call(), "none": None, "itself": call}[holder], release.wait)
        job = submit(pool, call, int, "ff", base=16)
        release.set()
        assert job.result() == 255
        submit(pool, call, int).result()  # The thread is free by now.
    assert [name for name, *_ in call.parts] == ["tokenizer_wait"] * waits
    assert not timed.queued and not loop_watch.jobs


def test_a_job_beside_one_of_its_own_call_has_not_waited():
    call, own, others = new_call(), threading.Event(), threading.Event()
    both_run = threading.Barrier(3)

    def hold(release):
        both_run.wait()
        release.wait()

    with ThreadPoolExecutor(2) as pool:
        TimedSubmit(pool, "tokenizer_wait", 2)
        submit(pool, call, hold, own)
        submit(pool, new_call(), hold, others)
        both_run.wait()
        job = submit(pool, call, int)
        others.set()
        job.result()
        own.set()
    assert call.parts == []


def test_the_wrapper_passes_on_errors_and_does_not_keep_its_pool():
    pool = ThreadPoolExecutor(1)
    timed, reference = TimedSubmit(pool, "tokenizer_wait", 1), weakref.ref(pool)
    assert type(submit(pool, new_call(), int, "x").exception()) is ValueError
    pool.shutdown()
    del pool
    assert reference() is None
    timed.remove()
