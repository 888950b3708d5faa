"""Taking turns with other writers. The engine ships without dependencies, so without a retry library."""

import itertools
import random
import time
from collections.abc import Iterator

from lance_late_fetch.errors import TransientError

_PATIENCE_SECONDS = 600
_LONGEST_PAUSE_SECONDS = 2


def rounds(goal: str) -> Iterator[int]:
    """Counts rounds, with a random pause between them, and raises when time is up."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for number in itertools.count():
        yield number
        if time.monotonic() > deadline:
            raise TransientError(f"Could not {goal} in {number + 1} rounds: other writers kept changing it.")
        time.sleep(random.uniform(0, min(_LONGEST_PAUSE_SECONDS, 0.02 * 2 ** min(number, 10))))


def is_conflict(error: Exception) -> bool:
    """Only `commit` raises Lance's CommitConflictError. Its other writes raise a plain OSError."""
    return any(
        words in str(error).lower() for words in ("conflict", "incompatible transaction", "concurrent")
    )
