"""What a mode may ask of the engine that runs its query. `spark/staging.py` implements it with Spark."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Protocol, TypeVar

import pyarrow as pa

from lance_late_fetch.changes.changed_rows import Selection
from lance_late_fetch.reading.assemble import Rows
from lance_late_fetch.reading.source import Table
from lance_late_fetch.spec.job import Job
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.table.store import Store
from lance_late_fetch.writing.destination import Destination
from lance_late_fetch.writing.fragments import Staged
from lance_late_fetch.writing.transform import Shape, Transform

T = TypeVar("T")
R = TypeVar("R")


class Staging(Protocol):
    """One planned query. It runs when `shape` or `write` first needs its rows."""

    job: Job
    target: Store
    #: The Lance sources, by name.
    sources: dict[str, Table]
    #: The query's columns, before any transform.
    schema: pa.Schema
    transform: Transform | None
    #: How many tasks can run at once.
    cores: int
    #: It is closed after the commit, or after a failure.
    cleanup: ExitStack

    def shape(self) -> Shape:
        """Tries the transform on a sample, and returns what it makes."""

    def write(self, destination: Destination, transform: Callable[[Rows], Rows] | None) -> list[Staged]:
        """Writes the result as fragments that no version refers to yet."""

    def check(self, staged: Table) -> None:
        """Runs the job's checks on the staged rows, and raises if one fails."""

    def map(self, function: Callable[[T], R], items: Sequence[T], description: str) -> list[R]:
        """Calls a function on the executors, in one task for each item."""

    def reads(self, source: str) -> list[Selection]:
        """Returns what the query and the checks have read of a source."""

    def receipt(self) -> Receipt:
        """Returns the receipt with the run's figures so far."""
