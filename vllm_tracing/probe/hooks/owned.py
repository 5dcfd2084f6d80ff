"""State that lives and dies with one of vLLM's objects."""

import weakref
from typing import Any, TypeVar

from vllm_tracing.transport.trackers import Tracker

ATTRIBUTE = "_vllm_tracing"
T = TypeVar("T", bound="Owned")


class Owned(Tracker):
    """Only its owner holds it strongly, and it holds the owner weakly: it can pin nothing."""

    def __init__(self, owner: Any) -> None:
        self._owner = weakref.ref(owner)
        setattr(owner, ATTRIBUTE, self)

    @classmethod
    def of(cls: type[T], owner: Any) -> T:
        found: T | None = getattr(owner, ATTRIBUTE, None)
        return cls(owner) if found is None else found

    def retire(self) -> None:
        owner = self._owner()
        if owner is not None:
            vars(owner).pop(ATTRIBUTE, None)
