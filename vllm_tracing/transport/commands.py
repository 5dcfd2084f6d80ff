"""What the export process sends to vLLM's processes. They are framed as records are."""

from typing import Any, NamedTuple

from vllm_tracing.schema.records import LiveSettings


class Heartbeat(NamedTuple):
    """Sent every second. While the spool is full, senders drop their records and count them."""

    spool_is_full: bool = False
    kind: str = "heartbeat"


class SendSnapshot(NamedTuple):
    kind: str = "send_snapshot"


class Probe(NamedTuple):
    """Asks for a Pulse, to see whether the process is frozen."""

    stacks: bool = False
    kind: str = "probe"


class FlushResult(NamedTuple):
    number: int
    delivered: bool
    kind: str = "flush_result"


class Receipt(NamedTuple):
    """How many of the ended requests from this connection have left the export process."""

    requests: int
    kind: str = "receipt"


class Goodbye(NamedTuple):
    """To its last senders, when the export process has done all that it could."""

    kind: str = "goodbye"


Command = Heartbeat | SendSnapshot | Probe | FlushResult | Receipt | Goodbye | LiveSettings
_TYPES: dict[str, Any] = {kind._field_defaults["kind"]: kind for kind in Command.__args__}


def from_row(row: list[Any]) -> Command:
    """The command that was encoded as this JSON array; raises if there is none."""
    command: Command = _TYPES[row[-1]]._make(row)
    return command
