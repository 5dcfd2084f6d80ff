"""What the builders of spans have in common."""

import random

MAX_CORES = 128


def new_id(size: int = 8) -> str:
    return random.randbytes(size).hex()


def seconds(end: int | None, start: int | None = 0) -> float | None:
    return None if end is None or start is None else max(end - start, 0) / 1e9
