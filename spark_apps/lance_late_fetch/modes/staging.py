"""What a mode may ask of the engine that runs its query. `spark/staging.py` implements it with Spark."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Protocol, TypeVar

import pyarrow as pa

from lance_late_fetch.reading.assemble import Rows
from lance_late_fetch.reading.conditions import is_on_dates
from lance_late_fetch.reading.source import Table
from lance_late_fetch.reading.statistics import Statistics
from lance_late_fetch.spec.job import Job
from lance_late_fetch.spec.reads import Reads, Selection
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.table.fields import schema_hash
from lance_late_fetch.table.store import Store
from lance_late_fetch.writing.destination import Destination
from lance_late_fetch.writing.transform import Shape, Transform
from lance_late_fetch.writing.write_task import Staged

T = TypeVar("T")
R = TypeVar("R")


class Staging(Protocol):
    """One planned query. It runs when `shape` or `write` first needs its rows."""

    job: Job
    target: Store
    #: The Lance sources by name, with the target if the query reads it by `target_as`.
    sources: dict[str, Table]
    #: The query's columns, before any transform.
    schema: pa.Schema
    transform: Transform | None
    statistics: Statistics
    #: It is closed after the commit, or after a failure.
    cleanup: ExitStack

    def shape(self) -> Shape:
        """Tries the transform on a sample, and returns what it makes."""

    def write(
        self, destination: Destination, transform: Callable[[Rows], Rows] | None, *, may_splice: bool = False
    ) -> list[Staged]:
        """Writes the result as fragments that no version refers to yet."""

    def check(self, staged: Table) -> None:
        """Runs the job's checks on the staged rows, and raises if one fails."""

    def distinct(self, columns: pa.Schema, limit: int) -> pa.Table:
        """Returns up to `limit` distinct rows of some of the query's columns. It fetches no other column."""

    def spread(
        self, function: Callable[[Sequence[T]], R], items: Sequence[T], description: str = ...
    ) -> list[R]:
        """Calls a function on the executors, once for each share of the items."""

    def selections(self) -> dict[str, list[Selection]]:
        """Returns what the query and the checks have read of each source."""

    def reads(self) -> Reads:
        """Returns the record of what the result was made from."""

    def receipt(self) -> Receipt:
        """Returns the receipt with the run's figures so far."""


def record_reads(
    job: Job,
    target: Store,
    sources: Mapping[str, Table],
    selections: Mapping[str, list[Selection]],
    **doubts: bool,
) -> Reads:
    """Returns the record for `Staging.reads`. `doubts` are the fields of Reads that only the query's plan tells."""
    query = job.query
    if query.has_secrets:  # a wider selection is still right
        selections = {
            name: [replace(each, filters=tuple(filter(is_on_dates, each.filters))) for each in scans]
            for name, scans in selections.items()
        }
    schemas = {
        name: None
        if name == query.target_as or table.store.is_same_as(target)
        else schema_hash(table.open().schema)
        for name, table in sources.items()
    }
    return Reads(selections, schemas, query.target_as, job.settings, query.code_version, **doubts)
