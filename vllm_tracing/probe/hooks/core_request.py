"""What we remember of a request while a Scheduler holds it."""

import msgspec

from vllm_tracing.schema.records import Moment, Queued


class OpenRequest(msgspec.Struct, gc=False):
    start: Queued
    serial: int
    lora: int | None
    is_session: bool | None
    scheduled: Moment | None = None
    first_token: Moment | None = None
    cache_hits: tuple[int | None, int | None] | None = None
    computed: int | None = None  # While it prefills.
    lane: int | None = None  # While it decodes, unless the last batch of its lane left it out.
    preemptions: int = 0
    idle: bool = False
