"""Which records a process still sends while the export process cannot take them all.

An end record holds its start record, so the ends alone give a trace. They are kept for failed
requests, and for those that had begun before the shedding did, whose journeys would stay open.
"""

import time
from collections.abc import Sequence

from vllm_tracing.schema import records as r
from vllm_tracing.schema.endings import Ending
from vllm_tracing.transport import frames

# These are few, and tell of an engine's start, crash or end.
_ALWAYS = frames.URGENT | {r.EngineGone, *r.EngineRecord.__args__}
_FAILURES = [ending for ending in Ending if ending.is_failure]


class Shedding:
    """One unbroken period of it. The outbox adds the bytes of what was kept to `spent`."""

    def __init__(self) -> None:
        self.spent = 0
        self._since = time.monotonic_ns()
        self._failed_calls: set[str] = set()  # Their CallEnd may not show the failure.

    def kept(self, records: Sequence[r.Record], allowance: int) -> list[r.Record]:
        """Ends may take `allowance` bytes in all, and only failures its second half."""
        since = self._since if self.spent < allowance / 2 else 0
        return [
            record
            for record in records
            if type(record) in _ALWAYS
            or isinstance(record, r.CallEnd | r.ApiEnd | r.CoreEnd)
            and self.spent < allowance
            and (self._is_failure(record) or record.start.time < since)
        ]

    def _is_failure(self, end: r.CallEnd | r.ApiEnd | r.CoreEnd) -> bool:
        ending = end.outcome if isinstance(end, r.CallEnd) else end.ending
        failed = ending in _FAILURES
        if isinstance(end, r.CallEnd):
            return failed or end.start.request_key[r.REQUEST_SPAN_ID] in self._failed_calls
        if failed:
            self._failed_calls.add(end.start.join_key[r.REQUEST_SPAN_ID])
        return failed
