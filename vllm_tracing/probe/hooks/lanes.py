"""Which decoding requests are in a batch, noted as the change from an earlier batch.

A decoding request is usually in every batch. With pipeline parallelism it is in every second or
third one, with much the same neighbours. Such a series of batches is a lane. Noting only who
joined or left a lane keeps a step's record small however many requests run.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import islice

from vllm_tracing.probe.hooks.core_request import OpenRequest

# This many of a batch's requests decide which lane it continues.
_VOTERS = 16


class Lanes:
    def __init__(self, pipeline_stages: int) -> None:
        # The spare lane takes a batch of new requests without emptying another.
        count = pipeline_stages + 1 if pipeline_stages > 1 else 1
        self.members: list[set[str]] = [set() for _ in range(count)]

    def lane_of(self, batch: Mapping[str, int], running: Mapping[str, OpenRequest]) -> int:
        known = (running[name].lane for name in islice(batch, _VOTERS) if name in running)
        votes = Counter(lane for lane in known if lane is not None)
        if votes:
            return votes.most_common(1)[0][0]
        return min(range(len(self.members)), key=lambda lane: len(self.members[lane]))

    def follow(
        self,
        lane: int,
        batch: Mapping[str, int],
        prefills: Collection[str],
        running: Mapping[str, OpenRequest],
    ) -> tuple[Sequence[int], Sequence[int]]:
        """The serials that left the lane, and those that joined it. Only they are looked at."""
        members = self.members[lane]
        left, joined = [], []
        for request_id in members.difference(batch):
            members.remove(request_id)
            tracked = running[request_id]
            tracked.lane = None
            left.append(tracked.serial)
        if len(members) + len(prefills) < len(batch):
            for request_id in (batch.keys() - members).difference(prefills):
                if (newcomer := running.get(request_id)) is not None:
                    if newcomer.lane is not None:
                        self.members[newcomer.lane].remove(request_id)
                    newcomer.lane = lane
                    members.add(request_id)
                    joined.append(newcomer.serial)
        return left, joined
