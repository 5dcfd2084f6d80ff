"""How a request ended: the one vocabulary that hooks, records and the join share.

Spans name an ending in three ways, as their conventions differ. Each is a property here.
"""

from enum import Enum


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

    @property
    def is_natural(self) -> bool:
        """It ran to its end."""
        return self in _FINISH_STATUS

    @property
    def outcome(self) -> str:
        """The value of `vllm.outcome`."""
        return "success" if self.is_natural else _OUTCOME.get(self, self.value)

    @property
    def finish_reason(self) -> str:
        """An entry of `gen_ai.response.finish_reasons`."""
        if self.is_natural:
            return "length" if self is Ending.IGNORED else self.value
        return "error" if self.outcome in ("engine_error", "validation_error") else "abort"

    @property
    def finish_status(self) -> str:
        """The value of `finish.status` on `journey.FINISHED`."""
        return _FINISH_STATUS.get(self) or (
            "error" if self.outcome == "engine_error" else "aborted"
        )


_FINISH_STATUS = {
    Ending.STOP: "stopped",
    Ending.REPETITION: "stopped",
    Ending.LENGTH: "length",
    Ending.IGNORED: "ignored",
}
_OUTCOME = {Ending.ERROR: "engine_error", Ending.CORE_ABORT: "abort"}
