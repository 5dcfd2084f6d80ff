"""What the export process sends to vLLM's processes. They are framed as records are."""

from vllm_tracing.schema.records import LiveSettings, Message


class Heartbeat(Message, frozen=True):
    """Sent every second. While the spool is full, senders shed records and count them."""

    spool_is_full: bool = False
    is_delivering: bool = True  # Whether a sender that is exiting gains anything by waiting.


class SendSnapshot(Message, frozen=True):
    """Asks for a Snapshot."""


class Probe(Message, frozen=True):
    """Asks for a Pulse, to see whether the process is frozen."""

    stacks: bool = False


class FlushResult(Message, frozen=True):
    number: int
    delivered: bool


class Receipt(Message, frozen=True):
    """How many of the ended requests from this connection have left the export process."""

    requests: int


class Goodbye(Message, frozen=True):
    """To its last senders, when the export process has done all that it could."""


Command = Heartbeat | SendSnapshot | Probe | FlushResult | Receipt | Goodbye | LiveSettings
