"""Sees which of the scheduler's own checks turns a waiting request away.

Some of those methods also run for every running request, where a wrapper would cost too much.
So they are wrapped only from the moment that a `schedule()` call first looks at its queue until
that call ends, and only in steps where no plain limit is likely to explain the wait.

The KV cache manager and the connector are left as they are, and the scheduler holds a proxy
meanwhile. Once an object's `__dict__` has been touched, or a method of it shadowed, CPython looks
up its attributes the slow way for good, and vLLM reads some twenty of these for each token.
"""

from collections.abc import Callable
from typing import Any

import wrapt

from vllm_tracing import guard
from vllm_tracing.probe.extractors import waiting
from vllm_tracing.probe.extractors.fields import optional

_After = Callable[[Any, Any], None]  # Gets a call's result and its keyword arguments.


class _WithOneMethod(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def __init__(self, wrapped: Any, name: str, method: Any) -> None:
        super().__init__(wrapped)
        self._self_name, self._self_method = name, method

    def __getattr__(self, name: str) -> Any:
        return self._self_method if name == self._self_name else super().__getattr__(name)


class AdmissionWatch:
    def __init__(self, step: waiting.Step) -> None:
        self._step = step
        self._placed: list[tuple[dict[str, Any], str, Any]] = []  # Where, and what of ours.

    def begin(self, scheduler: Any) -> None:
        def on_first_look(_: Any, __: Any) -> None:
            self.end()
            for check in waiting.CHECKS:
                self._watch(scheduler, check)

        for queue in waiting.queues(scheduler):
            self._shadow(queue, waiting.PEEK, on_first_look)

    def end(self) -> None:
        """Takes the wrappers off, which also drops our references to vLLM's objects."""
        while self._placed:
            fields, name, ours = self._placed.pop()
            if fields.get(name) is not ours:
                continue
            if type(ours) is _WithOneMethod:
                fields[name] = ours.__wrapped__
            else:
                del fields[name]

    def _watch(self, scheduler: Any, check: waiting.Check) -> None:
        def judge(result: Any, options: Any) -> None:
            if check.refuses(result):
                self._step.refusal = check.reason
            elif options.get(waiting.FOR_A_LOAD):
                self._step.loads_started += 1

        if check.owner is None:
            self._shadow(scheduler, check.method, judge)
            return
        # A scheduler has too many fields for the fast way, so it has nothing to lose.
        fields, part = vars(scheduler), optional(scheduler, "Scheduler", check.owner)
        if (method := _observed(part, check.method, judge)) and fields.get(check.owner) is part:
            self._place(fields, check.owner, _WithOneMethod(part, check.method, method))

    def _shadow(self, owner: Any, name: str, after: _After) -> None:
        if method := _observed(owner, name, after):
            fields = getattr(owner, "__dict__", None)
            if fields is not None and name not in fields:
                self._place(fields, name, method)

    def _place(self, fields: dict[str, Any], name: str, ours: Any) -> None:
        self._placed.append((fields, name, ours))
        fields[name] = ours


def _observed(owner: Any, name: str, after: _After) -> Any:
    """None if this release lacks the method."""

    def wrapper(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        result = wrapped(*args, **kwargs)
        try:
            after(result, kwargs)
        except Exception as error:
            guard.failed(f"{type(owner).__name__}.{name}", error)
        return result

    original = waiting.method_of(owner, name)
    return original and wrapt.FunctionWrapper(original, wrapper)
