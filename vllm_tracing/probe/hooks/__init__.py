"""The wrappers that take notes inside vLLM's processes."""

from vllm_tracing.probe import context
from vllm_tracing.probe.hooks import stalls
from vllm_tracing.probe.hooks.patching import HookReport, patcher
from vllm_tracing.probe.hooks.table import HOOKS
from vllm_tracing.transport.sender import sender


def install() -> None:
    sender.after_restore = context.forget_spare_ids
    patcher.install(HOOKS)


def remove() -> None:
    patcher.remove()
    stalls.stop_watching_collections()
    for tracker in list(sender.trackers):
        tracker.retire()
    sender.trackers.clear()


def survey() -> list[HookReport]:
    """Whether each hook can attach here. Imports vLLM, and patches nothing."""
    return [hook.survey() for hook in HOOKS]
