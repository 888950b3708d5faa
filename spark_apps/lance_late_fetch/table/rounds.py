"""Taking turns with other writers. The engine is shipped without dependencies, so without a retry library."""

import itertools
import logging
import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from lance_late_fetch.errors import ComputeAgain, Conflict, TransientError
from lance_late_fetch.table.store import Store

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 600
_LONGEST_PAUSE_SECONDS = 2
_RECOMPUTING_SECONDS = 2 * 3600
_LONGEST_PAUSE_BEFORE_RECOMPUTING = 15

T = TypeVar("T")


def rounds(
    goal: str, seconds: float | None = None, longest_pause: float = _LONGEST_PAUSE_SECONDS
) -> Iterator[int]:
    """Counts rounds, with a random pause between them, and raises when the time is up."""
    deadline = time.monotonic() + (seconds or _PATIENCE_SECONDS)
    for number in itertools.count():
        yield number
        if time.monotonic() > deadline:
            raise TransientError(f"Could not {goal} in {number + 1} rounds: other writers kept changing it.")
        time.sleep(random.uniform(0, longest_pause * min(1, 0.01 * 2 ** min(number, 10))))


def until_no_conflict(goal: str, change: Callable[[], T]) -> T:
    """Repeats a change until no other writer gets in first."""
    for _ in rounds(goal):
        try:
            return change()
        except Conflict:
            log.info("Another writer got in first, so the step to %s is repeated.", goal)
    raise AssertionError("rounds() ends by raising")


def despite_conflicts(store: Store, verb: str, change: Callable[[], T]) -> T:
    """Has Lance change a table, as often as it takes."""

    def attempt() -> T:
        with store.access(verb):
            return change()

    return until_no_conflict(f"{verb} {store.uri}", attempt)


def until_current(target_uri: str, publish: Callable[[], T]) -> T:
    """Computes and publishes a result again for as long as the target changes under it."""
    for _ in rounds(f"publish to {target_uri}", _RECOMPUTING_SECONDS, _LONGEST_PAUSE_BEFORE_RECOMPUTING):
        try:
            return publish()
        except ComputeAgain as reason:
            log.info("%s Computing again.", reason)
    raise AssertionError("rounds() ends by raising")
