"""How a benchmark with targets ends."""

import os
from collections.abc import Sequence


def conclude(missed: Sequence[str]) -> int:
    """Prints the host's load and each missed target. Returns the exit code."""
    print(f"\nLoad average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores.")
    for target in missed:
        print(f"Missed: {target}.")
    return int(bool(missed))
