"""When one engine request got its tokens, followed without a record for each of them."""

from vllm_tracing.daemon.journeys.engine import Lane


class TokenTimes:
    """While it is in a lane, it gets a token as each of that lane's steps ends."""

    longest_gap: int | None = None
    last_token: int | None = None
    decode_steps = uneven_steps = 0
    lane: Lane | None = None
    _steps_before = _uneven_before = 0

    def join(self, lane: Lane, *, decoded: bool) -> None:
        """It got a token in the step of this lane that has just ended."""
        self.leave()
        if self.last_token is not None:
            self._saw_gap(lane.last_end - self.last_token)
        self.lane, self._steps_before = lane, lane.steps
        self._uneven_before = lane.uneven_steps
        self.decode_steps += decoded
        lane.members += 1

    def leave(self) -> None:
        if (lane := self.lane) is None:
            return
        if (gap := lane.gaps.after(self._steps_before)) is not None:
            self._saw_gap(int(gap))
        self.decode_steps += lane.steps - self._steps_before
        self.uneven_steps += lane.uneven_steps - self._uneven_before
        self.lane, self.last_token = None, lane.last_end
        lane.members -= 1

    def _saw_gap(self, gap: int) -> None:
        self.longest_gap = max(self.longest_gap or 0, gap)
