"""What we remember of a request while a Scheduler holds it."""

from vllm_tracing.records import Moment, Queued


class OpenRequest:
    """Defaults live on the class, so that making one costs a single assignment."""

    scheduled: Moment | None = None
    first_token: Moment | None = None
    cache_hits: tuple[int | None, int | None] | None = None
    computed: int | None = None  # While it prefills.
    lora: int | None = None
    lane: int | None = None  # While it decodes, unless the last batch of its lane left it out.
    preemptions = 0
    is_session = idle = False

    def __init__(self, start: Queued) -> None:
        self.start = start
