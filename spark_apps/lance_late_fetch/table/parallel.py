"""Hiding an object store's latency."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from lance_late_fetch.spec.table import Location

_REQUESTS_AT_ONCE = 32

T = TypeVar("T")
R = TypeVar("R")


def read_each(location: Location, read: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Side by side on a remote store. On a local disk, threads would only contend."""
    if location.is_local or len(items) < 2:
        return [read(item) for item in items]
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(read, items))
