"""Tells each sender how many of its ended requests have left the export process.

If the process is killed, the rest is what the sender reports as dropped. That is an upper bound:
it includes requests that were not sampled, and those delivered since the last receipt.
"""

from collections.abc import Callable, Iterable

from vllm_tracing.journeys.journey import SECOND
from vllm_tracing.transport import frames
from vllm_tracing.transport.listener import Peer

# A receipt wakes a thread in vLLM's process.
_SHORTEST_ROUND = SECOND // 4


class Receipts:
    """Each round notes the counts, then waits until those requests are published, then sent."""

    def __init__(
        self,
        peers: Iterable[Peer],
        is_published: Callable[[int], bool],
        mark: Callable[[], Callable[[], bool]],
    ) -> None:
        self._peers, self._is_published, self._mark = peers, is_published, mark
        self._confirmed: dict[Peer, int] = {}
        self._counts: dict[Peer, int] | None = None
        self._counted_at = 0
        self._are_sent: Callable[[], bool] | None = None

    def tick(self, now: int) -> None:
        if self._counts is None:
            if now - self._counted_at < _SHORTEST_ROUND:
                return
            self._counts, self._counted_at = {peer: peer.ended for peer in self._peers}, now
        if self._are_sent is None and self._is_published(self._counted_at):
            self._are_sent = self._mark()
        if self._are_sent is not None and self._are_sent():
            for peer, count in self._counts.items():
                if count > self._confirmed.get(peer, 0):
                    peer.tell(frames.SETTLED, count)
            self._confirmed, self._counts, self._are_sent = self._counts, None, None
