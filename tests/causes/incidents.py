"""Incidents with a known cause. Each returns its victim's reply, once that request has ended."""

import secrets
import time

from tests.causes.stage import ADAPTERS, KV_TOKENS, SEQUENCES, TOKEN_BUDGET


def stall(stage, *prompts, tokens=60, **fields):
    """A stream is decoding when these prompts arrive. Returns their replies too."""
    victim = stage.send(24, tokens)
    victim.next_event()
    others = [stage.send(prompt, 1, **fields) for prompt in prompts]
    stage.finish(victim, *others)
    return victim, others


def calm(stage, neighbours=0, prompt=200, tokens=20, **orders):
    """The neighbours are past their prefill before the request arrives."""
    held = [stage.hold() for _ in range(neighbours)]
    request = stage.send(prompt, tokens, **orders)
    stage.finish(request)
    stage.release(*held)
    return request


def _wait_behind(stage, held, seconds, prompt=24, **fields):
    victim = stage.send(prompt, 3, **fields)
    until_queued(stage)
    return keep_waiting(stage, victim, held, seconds)


def keep_waiting(stage, victim, held, seconds):
    time.sleep(seconds)
    assert not stage.device.turns(victim.name), "it did not have to wait"
    stage.release(*held)
    stage.finish(victim)
    return victim


def until_queued(stage):
    stage.until(lambda: stage.server.counter("vllm:num_requests_waiting"), "a request to queue")


def wait_for_max_num_seqs(stage, seconds):
    return _wait_behind(stage, [stage.hold() for _ in range(SEQUENCES)], seconds)


def wait_for_kv_cache(stage, seconds, room=600, prompt=900):
    return _wait_behind(stage, [stage.hold(KV_TOKENS - room)], seconds, prompt)


def wait_for_lora_slots(stage, seconds):
    return _wait_behind(stage, [stage.hold(model=ADAPTERS[0])], seconds, model=ADAPTERS[1])


def wait_for_token_budget(stage, chunks=6):
    """Two of the chunks may be planned before the victim arrives, so use at least five."""
    hog = stage.send(chunks * TOKEN_BUDGET, 1)
    stage.until_scheduled(hog)
    victim = stage.send(24, 3)
    stage.finish(hog, victim)
    first_step = stage.device.turns(victim.name)[0].index
    assert first_step >= stage.device.turns(hog.name)[-1].index, "it did not have to wait"
    return victim


def wait_for_grammar(stage, seconds):
    grammar = {"choice": ["yes", secrets.token_hex(4)]}
    victim = stage.send(24, 16, structured_outputs=grammar, sim_grammar_seconds=seconds)
    stage.finish(victim)
    return victim


def wait_for_remote_kv(stage, seconds, prompt=400):
    victim = stage.send(prompt, 3, sim_remote_tokens=prompt, sim_remote_seconds=seconds)
    stage.finish(victim)
    assert stage.device.turns(victim.name)[0].computed, "nothing was loaded"
    return victim


def wait_for_paused(stage, seconds):
    """Newer releases refuse requests while paused, so it queues for a slot first, for less long."""
    held = [stage.hold() for _ in range(SEQUENCES)]
    sent_at = time.monotonic()
    victim = stage.send(24, 3)
    until_queued(stage)
    stage.command("/pause?mode=keep&clear_cache=false")
    try:
        time.sleep(max(seconds, 2 * (time.monotonic() - sent_at)))
        stage.release(*held)
    finally:
        stage.command("/resume")
    stage.finish(victim)
    return victim


def wait_for_running_step(stage, seconds):
    slow = stage.send(24, 1, sim_freeze_after=0, sim_freeze_seconds=seconds)
    stage.until_scheduled(slow)
    victim = stage.send(24, 3)
    stage.finish(slow, victim)
    return victim


def preempt_in_decode(stage, times=1, seconds=0.5, prompt=500):
    """Older streams grow until the cache is full. Each one that leaves makes room for a while."""
    small, spare = 192, 128
    held = [stage.hold(small) for _ in range(times - 1)]
    # They grow while the next is on its way, which on a busy machine can be long.
    held.append(stage.hold((stage.free_tokens() if held else KV_TOKENS) - prompt - spare))
    victim = stage.send(stage.free_tokens() - spare, 1000)
    for holder in held:
        stage.until(lambda: stage.device.is_left_out(victim.name), "a preemption")
        time.sleep(seconds)
        stage.release(holder)
        _until_it_decodes_again(stage, victim)
    stage.release(victim)
    return victim


def _until_it_decodes_again(stage, victim):
    wanted = len(stage.device.answers(victim.name)) + 4
    stage.until(lambda: len(stage.device.answers(victim.name)) >= wanted, "it to resume")


def preempt_in_prefill(stage, seconds=0.5):
    """Two chunks of its prompt fit. Needs an engine that admits a prompt by its first chunk."""
    holder = stage.hold(KV_TOKENS - 2 * TOKEN_BUDGET - 500)
    victim = stage.send(3 * TOKEN_BUDGET, 3)
    stage.until(lambda: stage.device.is_left_out(victim.name), "a preemption")
    time.sleep(seconds)
    stage.release(holder)
    stage.finish(victim)
    return victim


def preempt_by_cache_reset(stage, prompt, tokens, **options):
    """vLLM preempts it from outside any step, right after its first."""
    victim = stage.send(prompt, tokens, **options)
    stage.until_scheduled(victim)
    stage.preempt_all()
    stage.finish(victim)
    return victim
