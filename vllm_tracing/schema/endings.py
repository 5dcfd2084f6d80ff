"""How a request ended: the one vocabulary that hooks, records and the join share.

Spans name an ending in three ways, as their conventions differ. Each is a property here.
"""

from enum import Enum
from functools import cached_property


class Ending(str, Enum):
    STOP = "stop"
    LENGTH = "length"
    REPETITION = "repetition"
    IGNORED = "ignored"  # The scheduler found it too long to run.
    # The core aborted it, and does not know why: a stop string and a hang-up look the same there.
    CORE_ABORT = "core_abort"
    ERROR = "error"  # The engine failed this request, and lives on.
    CLIENT_DISCONNECT = "client_disconnect"
    VALIDATION_ERROR = "validation_error"
    ENGINE_ERROR = "engine_error"
    SHUTDOWN = "shutdown"
    ABORT = "abort"
    OVERLOADED = "overloaded"  # Shed on purpose, by a limit on the queue.
    UNAUTHORIZED = "unauthorized"

    @classmethod
    def _missing_(cls, value: object) -> "Ending | None":
        """A finish reason that a later vLLM adds keeps its name, and counts as a natural end."""
        if not isinstance(value, str) or not value:
            return None
        new = str.__new__(cls, value)
        new._name_, new._value_ = value.upper(), value
        return new

    @cached_property
    def is_natural(self) -> bool:
        """It ran to its end."""
        return self not in _CUT_SHORT

    @cached_property
    def is_refusal(self) -> bool:
        """The server did not take it."""
        return self is Ending.VALIDATION_ERROR or self.is_routine_refusal

    @cached_property
    def is_routine_refusal(self) -> bool:
        """Refused as configured. These come in floods, so sampling must not keep them all."""
        return self in (Ending.OVERLOADED, Ending.UNAUTHORIZED)

    @cached_property
    def is_failure(self) -> bool:
        """The server's fault, which gives a span the status ERROR."""
        return self in (Ending.ERROR, Ending.ENGINE_ERROR)

    @cached_property
    def outcome(self) -> str:
        """The value of `vllm.outcome`."""
        return "success" if self.is_natural else _OUTCOME.get(self, self.value)

    @cached_property
    def finish_reason(self) -> str:
        """An entry of `gen_ai.response.finish_reasons`."""
        if self.is_natural:
            return "length" if self is Ending.IGNORED else self.value
        return "error" if self.is_failure or self.is_refusal else "abort"

    @cached_property
    def finish_status(self) -> str:
        """The value of `finish.status` on `journey.FINISHED`."""
        if self.is_natural:
            return self.value if self in (Ending.LENGTH, Ending.IGNORED) else "stopped"
        return "error" if self.is_failure else "aborted"


_CUT_SHORT = frozenset(Ending) - {Ending.STOP, Ending.LENGTH, Ending.REPETITION, Ending.IGNORED}
_OUTCOME = {Ending.ERROR: "engine_error", Ending.CORE_ABORT: "abort"}
