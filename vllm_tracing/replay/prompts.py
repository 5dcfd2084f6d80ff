"""Makes up prompts that share prefixes as the recorded ones did. No text is in a trace file.

A prompt copies its head from an earlier request, and the rest is its own. The file's serial numbers
say which prompts are equal, in parts of a few hundred tokens. The recorded cache hit gives what is
shared beyond those: a short system prompt, or the previous answer of a chat.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from vllm_tracing.analysis.model import Core, Request, Server
from vllm_tracing.replay.jobs import Segment, head_of

_REMEMBERED = 64  # Of the requests that branch off at one place.


class Recorded(NamedTuple):
    """One engine request of the file."""

    request: Request
    core: Core
    prompt: tuple[Segment, ...]
    source: int  # Of its own tokens, and of its answer.
    cached_before: int  # Its cache hit, if that came from a request that is not in this traffic.

    @property
    def length(self) -> int:
        return self.prompt[-1].end + (self.core.output_tokens or 0)

    def head(self, tokens: int) -> tuple[Segment, ...]:
        """The first tokens of its prompt and answer."""
        return head_of((*self.prompt, Segment(self.source, tokens)), tokens)


def with_prompts(requests: Iterable[Request]) -> list[Recorded]:
    """Those that reached an engine, in order of arrival there."""
    cores = [(r, core) for r in requests for core in r.cores if (core.prompt_tokens or 0) > 0]
    cores.sort(key=lambda pair: pair[1].start_ns)
    first_with: dict[tuple[Server, int], Recorded] = {}
    # The requests whose sharing ends after a part, each with how many parts it has in all.
    branches: defaultdict[tuple[Server, int], deque[tuple[Recorded, int]]]
    branches = defaultdict(lambda: deque(maxlen=_REMEMBERED))
    found = []
    for source, (request, core) in enumerate(cores, start=1):
        length = core.prompt_tokens or 0
        serials, stride = _parts_of(core)
        parts = [(core.server, serial) for serial in (0, *serials)]  # 0 is the empty prefix.
        known = next(
            (n for n, part in enumerate(parts[1:]) if part not in first_with), len(serials)
        )
        model, shared = first_with.get(parts[known]), known * stride
        cached, cached_before = min(core.local_cached_tokens or 0, length - 1), 0
        if cached > shared:
            # One that has a next part differs within it.
            is_within_next = not stride or cached < shared + stride
            others = [each for each, n in branches[parts[known]] if is_within_next or n == known]
            others = [model, *others] if model and is_within_next else others
            if giver := _likeliest_giver(request, core, cached, others):
                model, shared = giver, cached
            else:
                cached_before = cached
        prompt = (*(model.head(shared) if model else ()), Segment(source, length))
        found.append(made := Recorded(request, core, prompt, source, cached_before))
        for part in parts:
            first_with.setdefault(part, made)
        for part in {parts[known], parts[-1]}:
            branches[part].append((made, len(serials)))
    return found


def _likeliest_giver(
    request: Request, core: Core, cached: int, earlier: Sequence[Recorded]
) -> Recorded | None:
    """The request whose blocks this one found in the cache."""
    return max(
        (each for each in earlier if each.length >= cached and each.core.engine == core.engine),
        key=lambda each: (
            each.request.tenant == request.tenant,
            each.core.local_cached_tokens == cached,
            each.source,
        ),
        default=None,
    )


def _parts_of(core: Core) -> tuple[list[int], int]:
    """From a text such as "1-4,90". A damaged one counts as none."""
    stride, serials = core.prefix_stride or 0, list[int]()
    try:
        most = ((core.prompt_tokens or 0) - 1) // stride
        for run in (core.prefix_parts or "").split(","):
            first, _, last = run.partition("-")
            serials += range(int(first), int(last or first) + 1)[: max(most - len(serials), 0)]
    except (ValueError, ZeroDivisionError):
        return [], 0
    return serials, stride
