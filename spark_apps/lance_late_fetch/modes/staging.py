"""What a mode may ask of the engine that runs its query. `spark/execution/staging.py` implements it with Spark."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Protocol, TypeVar

import pyarrow as pa

from lance_late_fetch.calling.transform import Transform
from lance_late_fetch.commit.receipt_log import ReceiptLog
from lance_late_fetch.keeping.relations import Batches, Light, Relations
from lance_late_fetch.reading.assemble import Rows
from lance_late_fetch.reading.conditions import is_on_dates, widened
from lance_late_fetch.reading.external_blobs import has_external_blob
from lance_late_fetch.reading.keys import KeyScan
from lance_late_fetch.reading.missing_keys import FilledNull
from lance_late_fetch.reading.source import Table
from lance_late_fetch.reading.statistics import Statistics
from lance_late_fetch.spec.calls import Called
from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.job import PreparedJob
from lance_late_fetch.spec.reads import Reads, Selection
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.table.fields import schema_hash
from lance_late_fetch.table.store import Store
from lance_late_fetch.takedowns.guard import TakedownGuard
from lance_late_fetch.user_code import has_name
from lance_late_fetch.writing.destination import Destination
from lance_late_fetch.writing.merged_rows import MergedRows
from lance_late_fetch.writing.write_task import Staged, Steps

T = TypeVar("T")
R = TypeVar("R")

#: With more, the executors look through them.
MOST_FRAGMENTS_FOR_THE_DRIVER = 1000


class Staging(Protocol):
    """One planned query. It runs when its rows are first needed."""

    job: PreparedJob
    target: Store
    log: ReceiptLog
    #: The Lance sources by name, with the target if the query reads it by `target_as`.
    sources: dict[str, Table]
    #: The query's columns, before any transform.
    schema: pa.Schema
    transform: Transform | None
    statistics: Statistics
    takedowns: TakedownGuard
    #: It is closed after the commit, or after a failure.
    cleanup: ExitStack
    #: False if the user has turned splicing off.
    may_splice: bool

    relations: Relations
    #: Whether the target would keep the order of the query's rows.
    is_ordered: bool
    #: What the transform has been called for.
    called: Called
    #: In a run that adds columns: the chosen rows that have their values already.
    rows_filled_before: int

    def count(self) -> int | None:
        """Runs the query, and returns how many rows it gives. None if it runs only as they are written."""

    def sample(self, rows: int, task: Callable[[Iterator[Rows]], R]) -> R:
        """Gives one task the transform's columns of the query's first rows."""

    def tasks_at_once(self) -> int:
        """Returns the most tasks that `write` may run at the same time."""

    def light(self) -> Light:
        """Returns the result, in tasks that suit fetching its values. No heavy value is among its light ones."""

    def go_on_with(self, light: Light) -> None:
        """Takes other rows for the result from now on."""

    def write(self, destination: Destination, steps: Steps, *, may_splice: bool = False) -> list[Staged]:
        """Writes the result as fragments that no version refers to yet, in the buckets that it has."""

    def check(self, staged: Table, rows: int) -> None:
        """Runs the job's checks on a result of so many rows, and raises if one fails."""

    def failures(self, staged: Table, checks: Checks) -> list[str]:
        """Runs other checks than the job's on the staged rows, and describes each that fails."""

    def over_rows(
        self, columns: Sequence[str], task: Callable[[Iterator[Rows]], R], description: str
    ) -> list[R]:
        """Runs the query, and gives each task some of its rows. It fetches only these columns."""

    def by_fragment(self, task: Callable[[Batches], R]) -> list[R]:
        """Runs a query whose one column is addresses. Each task gets all those of some fragments, in order."""

    def match(self, new: KeyScan, old: Sequence[KeyScan], task: Callable[[Batches], R]) -> list[R]:
        """The same for the addresses of the `old` rows whose keys are among the `new`."""

    def merge(self, new: KeyScan, old: KeyScan, task: Callable[[Batches], R]) -> list[R]:
        """Gives tasks each new row once, as NEW, with OLD and ROW_ID of its first match. Those with one come first."""

    def write_merged(self, new: KeyScan, old: KeyScan, task: MergedRows) -> list[Staged]:
        """Does the same, with one task for each bucket if the task's destination has any."""

    def count_keys(self, scans: Mapping[str, Sequence[KeyScan]], condition: str) -> int:
        """Counts the keys that meet an SQL condition. In it, each name stands for the key's rows in those scans."""

    def distinct(self, columns: pa.Schema, limit: int) -> pa.Table:
        """Returns up to `limit` distinct rows of some of the query's columns. It fetches no other column."""

    def spread(
        self, function: Callable[[Sequence[T]], R], items: Sequence[T], description: str = ...
    ) -> list[R]:
        """Calls a function on the executors, once for each share of the items."""

    def filled_nulls(self, *, only_everywhere: bool) -> list[FilledNull]:
        """Returns where the query's columns may have null for a key that files lack, in some rows or in all."""

    def selections(self) -> dict[str, list[Selection]]:
        """Returns what the query and the checks have read of each source."""

    def may_have_hidden_rows(self, source: str) -> bool:
        """Whether the query may have missed rows of a source because their keys were taken down."""

    def reads(self) -> Reads:
        """Returns the record of what the result was made from."""

    def require_same_inputs(self) -> None:
        """Raises if a file that the query has read has changed meanwhile."""

    def receipt(self) -> Receipt:
        """Returns the receipt with the run's figures so far."""


def count_rows(batches: Batches) -> int:
    return sum(batch.num_rows for batch in batches)


def source_stores(staging: Staging) -> dict[str, Store]:
    return {name: source.store for name, source in staging.sources.items()}


def record_reads(staging: Staging) -> Reads:
    """Returns the record for `Staging.reads`, but for what only the query's plan tells."""
    query = staging.job.query
    selections = staging.selections()
    schemas: dict[str, str | None] = {}
    external_blobs = []
    for name, table in staging.sources.items():
        is_target = name == query.target_as or table.store.is_same_as(staging.target)
        schemas[name] = None if is_target else schema_hash(table.open().schema)
        with table.store.access("read"):
            if has_external_blob(table.open(), selections[name]):
                external_blobs.append(name)
    if query.has_secrets:
        selections = widened(selections, is_on_dates)
    lists = {
        name: table.hidden.source.header
        for name, table in staging.sources.items()
        if table.hidden and staging.may_have_hidden_rows(name)
    }
    return Reads(
        selections=selections,
        schemas=schemas,
        target_as=query.target_as,
        settings=staging.job.job.settings,
        code_version=query.code_version,
        is_unrepeatable=not all(map(has_name, query.code)),
        external_blobs=external_blobs,
        hidden_at={name: header.lifts for name, header in lists.items()},
        listed_at={name: header.additions for name, header in lists.items()},
        has_failed_rows=staging.called.failed_rows > 0,
        withheld_at=staging.takedowns.withheld_at,
    )
