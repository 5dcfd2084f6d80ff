"""When each engine request got its tokens, followed without a record for each of them."""

from msgspec import Struct, field

from vllm_tracing.daemon.causes.series import Peaks


class Lane(Struct, eq=False, gc=False):
    """A series of batches with much the same decoders. Their tokens come as its steps end."""

    steps: int = 0
    uneven_steps: int = 0  # Those in which not every decoder had all its drafts.
    last_end: int = 0
    members: int = 0
    gaps: Peaks = field(default_factory=Peaks)


class TokenTimes(Struct, gc=False):
    """While it is in a lane, it gets a token as each of that lane's steps ends."""

    longest_gap: int | None = None
    last_token: int | None = None
    decode_steps: int = 0
    uneven_steps: int = 0
    lane: Lane | None = None
    _steps_before: int = 0
    _uneven_before: int = 0

    def join(self, lane: Lane, *, decoded: bool) -> None:
        """It got a token in the step of this lane that has just ended."""
        self.leave()
        if self.last_token is not None:
            self.longest_gap = max(self.longest_gap or 0, lane.last_end - self.last_token)
        self.lane, self._steps_before = lane, lane.steps
        self._uneven_before = lane.uneven_steps
        self.decode_steps += decoded
        lane.members += 1

    def leave(self) -> None:
        if (lane := self.lane) is None:
            return
        if (gap := lane.gaps.after(self._steps_before)) is not None:
            self.longest_gap = max(self.longest_gap or 0, int(gap))
        self.decode_steps += lane.steps - self._steps_before
        self.uneven_steps += lane.uneven_steps - self._uneven_before
        self.lane, self.last_token = None, lane.last_end
        lane.members -= 1
