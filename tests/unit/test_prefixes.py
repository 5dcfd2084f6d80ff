"""Cache misses across engines and tenants, and the bound on what is remembered."""

from vllm_tracing.daemon.causes import prefixes
from vllm_tracing.daemon.causes.prefixes import CacheMiss, Prefixes, Use, explain_miss
from vllm_tracing.schema.records import Prefix

PROMPT = [11, 22, 33, 44]


def ask(table, fingerprints, *, engine=0, tenant=None, hit=0, now=100):
    use = Use(engine, resets=0)
    serials, earlier = table.admit(use, fingerprints, tenant)
    prefix = Prefix(serial=0, stride=256, fingerprints=fingerprints)
    miss = earlier is not None and explain_miss(use, earlier, prefix, {}, hit=hit, now=now)
    use.is_computed, use.released = True, now
    return miss, serials


def test_another_engine_had_the_prefix():
    table = Prefixes(by_tenant=False)
    ask(table, PROMPT, engine=1, now=40)
    assert ask(table, [*PROMPT[:3], 55], hit=16)[0] == CacheMiss("other_engine", 3 * 256 - 16, 60)
    assert ask(table, PROMPT[:3])[0].reason == "evicted"


def test_on_a_shared_server_only_a_tenants_own_history_counts():
    table = Prefixes(by_tenant=True)
    _, theirs = ask(table, PROMPT, tenant="theirs")
    miss, mine = ask(table, PROMPT, tenant="mine")
    assert miss == CacheMiss("new") and not set(mine) & set(theirs)
    assert ask(table, PROMPT, tenant="theirs")[0].reason == "evicted"
    assert not ask(table, PROMPT, tenant=None)[0]


def test_serial_numbers_are_equal_for_an_equal_prefix_and_hold_no_hash():
    table = Prefixes(by_tenant=False)
    assert [ask(table, prompt)[1] for prompt in (PROMPT, [11, 22, 99])] == [[1, 2, 3, 4], [1, 2, 5]]


def test_the_table_is_bounded_and_forgets_tails_first(monkeypatch):
    monkeypatch.setattr(prefixes, "MAX_FINGERPRINTS", 6)
    table = Prefixes(by_tenant=False)
    ask(table, PROMPT)
    ask(table, [5, 6, 7, 8])
    assert ask(table, PROMPT)[0] == CacheMiss("evicted", 2 * 256, 0)
