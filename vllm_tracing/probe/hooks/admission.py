"""Sees which of the scheduler's own checks turns a waiting request away.

Some of those methods also run for every running request, where a wrapper would cost too much.
So they are wrapped only from the moment that a `schedule()` call first looks at its queue until
that call ends, on the instance, and only in steps where no plain limit is likely to explain the
wait.
"""

from collections.abc import Callable
from typing import Any

import wrapt

from vllm_tracing import guard
from vllm_tracing.probe.extractors import waiting


class AdmissionWatch:
    def __init__(self) -> None:
        self.reason: str | None = None  # Of the last refusal in this step.
        self.loads_started = 0
        self._wrapped: list[tuple[Any, str]] = []

    def begin(self, scheduler: Any) -> None:
        def on_first_look(_: Any, __: Any) -> None:
            self.end()
            for owner, check in waiting.admission_checks(scheduler):
                self._wrap(owner, check.method, self._judge(check))

        for queue in waiting.queues(scheduler):
            self._wrap(queue, waiting.PEEK, on_first_look)

    def end(self) -> None:
        """Takes the wrappers off, which also drops our references to vLLM's objects."""
        while self._wrapped:
            owner, method = self._wrapped.pop()
            vars(owner).pop(method, None)

    def _judge(self, check: waiting.Check) -> Callable[[Any, Any], None]:
        def judge(result: Any, options: Any) -> None:
            if check.refuses(result):
                self.reason = check.reason
            elif waiting.starts_a_load(options):
                self.loads_started += 1

        return judge

    def _wrap(self, owner: Any, method: str, after: Callable[[Any, Any], None]) -> None:
        own = getattr(owner, "__dict__", None)
        original = waiting.method_of(owner, method)
        if own is None or original is None or method in own:
            return

        def wrapper(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
            result = wrapped(*args, **kwargs)
            try:
                after(result, kwargs)
            except Exception as error:
                guard.failed(f"{type(owner).__name__}.{method}", error)
            return result

        wrapt.apply_patch(owner, method, wrapt.FunctionWrapper(original, wrapper))
        self._wrapped.append((owner, method))
