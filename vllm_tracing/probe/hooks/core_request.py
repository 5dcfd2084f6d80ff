"""What we remember of a request while a Scheduler holds it."""

from vllm_tracing.schema.records import Moment, Queued


class OpenRequest:
    """It has no defaults on the class, which would make Python slow to read each field."""

    def __init__(self, start: Queued, serial: int) -> None:
        self.start, self.serial = start, serial
        self.scheduled: Moment | None = None
        self.first_token: Moment | None = None
        self.cache_hits: tuple[int | None, int | None] | None = None
        self.computed: int | None = None  # While it prefills.
        self.lora: int | None = None
        # While it decodes, unless the last batch of its lane left it out.
        self.lane: int | None = None
        self.preemptions = 0
        self.is_session = self.idle = False
