"""The verbs that run on Spark. Each turns its options into a Job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from lance_late_fetch.errors import JobError
from lance_late_fetch.spec import modes
from lance_late_fetch.spec.calls import CallLimits
from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.increment import DEFAULT_SERIES
from lance_late_fetch.spec.job import Job, Target
from lance_late_fetch.spec.modes.add_columns import rows_for_new_columns
from lance_late_fetch.spec.modes.delete import rows_to_delete
from lance_late_fetch.spec.modes.revert import rows_at
from lance_late_fetch.spec.modes.takedown import keys_to_list
from lance_late_fetch.spec.modes.upsert import MISSING_COLUMNS
from lance_late_fetch.spec.new_table import NewTable
from lance_late_fetch.spec.pin import Pin
from lance_late_fetch.spec.query import Input, Query
from lance_late_fetch.spec.table import TableRef
from lance_late_fetch.spec.values import PartitionValue, Value
from lance_late_fetch.user_code import Code
from lance_late_fetch.verbs.options import Kind, Verb, option

_WAYS_TO_WRITE = ("replace_partition", "dynamic_partitions", "overwrite", "incremental")
#: The fields of a Query that users do not set.
_NO_OPTIONS = ("has_secrets", "where", "is_withheld", "sees_everything")


@dataclass(frozen=True, kw_only=True)
class SparkVerb(Verb):
    trust_indexes: tuple[str, ...] = option(
        Kind.NAMES, "The scalar indexes that scans may use, as ds_idx or crawl.ds_idx.", (), templated=False
    )

    def to_job(self) -> Job:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class _RunsUserCode(SparkVerb):
    transform_arguments: Mapping[str, Value] | None = option(
        Kind.PARAMETERS, "Keywords for the transform's function, or for its class.", None
    )
    calls: CallLimits | None = option(Kind.CALLS, "How the transform is called.", None)
    code_version: str | None = option(
        Kind.TEXT,
        "Any text that changes whenever your Python code does. Without it, its work is never skipped, saved or reused.",
        None,
    )


@dataclass(frozen=True, kw_only=True)
class DryRun(_RunsUserCode):
    """A query without a target, as `explain` and `preview` take it. The verbs that write rows add to these options."""

    sources: Mapping[str, Input] | None = option(
        Kind.SOURCES, "The query's tables, each under its name there.", None
    )
    sql: str | None = option(Kind.SQL, "One query.", None)
    job: Code | None = option(
        Kind.CODE,
        "In place of sql: a function that gets the sources and parameters as keywords, and returns a DataFrame.",
        None,
        templated=False,
    )
    parameters: Mapping[str, Value] | None = option(
        Kind.PARAMETERS, "Values for the query's :name markers.", None
    )
    functions: Mapping[str, Code] | None = option(
        Kind.FUNCTIONS, "Python functions for the SQL to call.", None, templated=False
    )
    transform: Code | None = option(
        Kind.CODE, "A function or class that is run on each Arrow batch of the result.", None, templated=False
    )
    read_columns: tuple[str, ...] = option(
        Kind.NAMES,
        "The columns that the transform gets, if not all. The others pass it by.",
        (),
        templated=False,
    )
    require_late: tuple[str, ...] = option(
        Kind.NAMES, "Columns that fail the run if they would be shuffled.", (), templated=False
    )
    target_as: str | None = option(
        Kind.TEXT, "A name under which the query sees its target.", None, templated=False
    )
    new_table: NewTable | None = option(
        Kind.NEW_TABLE, "How a missing target is created.", None, templated=False
    )
    #: No option. The library sets it in place of `sql`, for a DataFrame that its caller has built.
    frame: str | None = None

    @classmethod
    def check(cls, given: Mapping[str, Any]) -> None:
        if {"sql", "job"} <= given.keys() and [given["sql"], given["job"], given.get("frame")].count(
            None
        ) != 2:
            raise JobError("Give exactly one of sql and job.")

    def query(self) -> Query:
        """Each field of Query gets the option of its name, which must exist."""
        values = {
            each.name: getattr(self, each.name) for each in fields(Query) if each.name not in _NO_OPTIONS
        }
        given = {name: value for name, value in values.items() if value is not None}
        return Query(**{"sources": {}, **given})


@dataclass(frozen=True, kw_only=True)
class _WritesRows(DryRun):
    target_uri: TableRef = option(Kind.TARGET, "The table to write. It is created if it is missing.")
    allow_empty: bool = option(Kind.FLAG, "Lets an empty result remove rows.", False)
    merge_schema: bool = option(
        Kind.FLAG, "Adds the result's new columns and members, and widens numbers.", False
    )
    checks: Checks | None = option(Kind.CHECKS, "What must hold before the result is published.", None)

    def _job(self, mode: type[modes.WritesRows], **given: Any) -> Job:
        """Each field of the mode that is not `given` gets the option of its name, which must exist."""
        named_alike = {each.name: getattr(self, each.name) for each in fields(mode) if each.name not in given}
        return Job(self.query(), Target(self.target_uri, mode(**named_alike, **given), self.checks))


@dataclass(frozen=True, kw_only=True)
class _ReplacesRows(_WritesRows):
    keep_unchanged: bool = option(Kind.FLAG, "Rows that the target already has stay as they are.", False)
    skip_unchanged: bool = option(Kind.FLAG, "Leaves out what is up to date, without starting Spark.", False)


@dataclass(frozen=True, kw_only=True)
class Publish(_ReplacesRows):
    """Runs a query with its heavy columns fetched late, and publishes the result exactly once.

    Name exactly one way to write: replace_partition, dynamic_partitions, overwrite or incremental.
    """

    replace_partition: Mapping[str, PartitionValue] | None = option(
        Kind.PARTITION, "Replaces the rows that have these column values.", None
    )
    dynamic_partitions: tuple[str, ...] = option(
        Kind.NAMES,
        "Replaces the partitions, by these columns, that the result has rows for.",
        (),
        templated=False,
    )
    overwrite: bool = option(Kind.FLAG, "Replaces all rows.", False)
    replace_schema: bool = option(
        Kind.FLAG, "With overwrite, the target takes the result's columns and types.", False
    )
    incremental: bool = option(
        Kind.FLAG,
        "Adds the result for the rows of a source with since, unless the target has it already.",
        False,
    )
    series: str | None = option(
        Kind.TEXT,
        "Tells apart several jobs that add increments to one target. It goes on after an overwrite.",
        None,
    )

    @classmethod
    def check(cls, given: Mapping[str, Any]) -> None:
        super().check(given)
        if given.keys() >= set(_WAYS_TO_WRITE) and sum(bool(given[way]) for way in _WAYS_TO_WRITE) != 1:
            raise JobError(
                "Name exactly one way to write: replace_partition or dynamic_partitions with at least one column, "
                "overwrite or incremental."
            )
        if given.get("replace_schema") and not given.get("overwrite", True):
            raise JobError("replace_schema replaces all rows too, so it needs overwrite.")
        if given.get("replace_schema") and given.get("keep_unchanged"):
            raise JobError(
                "replace_schema writes every row anew, so it cannot keep any. Leave out one of the two."
            )
        for name in ("keep_unchanged", "skip_unchanged"):
            if given.get(name) and given.get("incremental"):
                raise JobError(f"An increment takes only the rows that are new, so it has no use for {name}.")

    def to_job(self) -> Job:
        if self.overwrite:
            return self._job(modes.Overwrite, series=_series(self.series))
        if self.incremental:
            return self._job(modes.AddIncrement, series=_series(self.series))
        if self.series:
            raise JobError(
                f"The series {self.series!r} is for an incremental run or an overwrite, not for a partition."
            )
        if self.replace_partition:
            return self._job(modes.ReplacePartition, partition=self.replace_partition)
        return self._job(modes.ReplaceDynamic, columns=list(self.dynamic_partitions))


@dataclass(frozen=True, kw_only=True)
class Backfill(_ReplacesRows):
    """Runs a query once for each partition, in order and in one Spark app. Each partition is one commit."""

    partitions: Sequence[Mapping[str, PartitionValue]] = option(
        Kind.PARTITIONS, "Each column's values. A value is bound as the parameter of its column's name."
    )

    def to_job(self) -> Job:
        return self._job(modes.Backfill)


@dataclass(frozen=True, kw_only=True)
class Upsert(_WritesRows):
    """Replaces the target's rows that have the result's keys, and adds the others, in one commit."""

    key: tuple[str, ...] = option(Kind.NAMES, "Columns that identify a row.", templated=False)
    missing_columns: str = option(
        Kind.CHOICE,
        "What happens to a column of the target that the result lacks.",
        MISSING_COLUMNS[0],
        templated=False,
        choices=MISSING_COLUMNS,
    )
    series: str | None = option(
        Kind.TEXT, "Tells apart several jobs that upsert increments into one target.", None
    )

    def to_job(self) -> Job:
        return self._job(
            modes.Upsert, series=_series(self.series), keep_unchanged=False, skip_unchanged=False
        )


@dataclass(frozen=True, kw_only=True)
class Delete(SparkVerb):
    """Removes the rows that a Spark SQL condition chooses. The condition reaches no table, receipt, report or log."""

    uri: TableRef = option(Kind.TABLE, "The table.")
    where: str = option(Kind.SQL, "The condition. It sees the table as `target`.")
    sources: Mapping[str, Input] | None = option(
        Kind.SOURCES, "The other tables that its subqueries use.", None
    )
    parameters: Mapping[str, Value] | None = option(Kind.PARAMETERS, "Values for its :name markers.", None)
    allow_empty: bool = option(Kind.FLAG, "Lets it remove every row.", False)
    checks: Checks | None = option(Kind.CHECKS, "min_rows and max_rows bound the rows that it removes.", None)

    def to_job(self) -> Job:
        query = rows_to_delete(
            self.where, self.sources or {}, self.parameters or {}, trust_indexes=self.trust_indexes
        )
        return Job(query, Target(self.uri, modes.Delete(self.allow_empty), self.checks))


@dataclass(frozen=True, kw_only=True)
class Takedown(SparkVerb):
    """Deletes the rows that have a query's keys, and keeps them out for good. The keys are stored only as hashes."""

    uri: TableRef = option(Kind.TABLE, "The table.")
    key: tuple[str, ...] = option(Kind.NAMES, "The columns that make up a key.", templated=False)
    sql: str = option(Kind.SQL, "A query that gives the keys. It sees the table as `target`.")
    sources: Mapping[str, Input] | None = option(Kind.SOURCES, "The other tables that the query uses.", None)
    parameters: Mapping[str, Value] | None = option(Kind.PARAMETERS, "Values for its :name markers.", None)
    lift: bool = option(Kind.FLAG, "Takes the keys off the list, so that runs may publish them again.", False)
    allow_empty: bool = option(Kind.FLAG, "Lets the query give no key.", False)

    def to_job(self) -> Job:
        query = keys_to_list(
            self.sql, self.sources or {}, self.parameters or {}, trust_indexes=self.trust_indexes
        )
        mode = modes.Lift if self.lift else modes.Takedown
        return Job(query, Target(self.uri, mode(list(self.key), self.allow_empty)))


@dataclass(frozen=True, kw_only=True)
class Revert(SparkVerb):
    """Puts one partition back as an earlier version had it, and leaves the others alone."""

    uri: TableRef = option(Kind.TABLE, "The table.")
    partition: Mapping[str, PartitionValue] = option(
        Kind.PARTITION, "The column values of the rows to put back."
    )
    to_version: int = option(Kind.VERSION, "The version that has them as they should be.")
    force: bool = option(Kind.FLAG, "Lets it bring back deleted rows, and double or lose a key.", False)

    def to_job(self) -> Job:
        query = rows_at(self.uri, self.to_version, trust_indexes=self.trust_indexes)
        return Job(query, Target(self.uri, modes.Revert(self.partition, self.force)))


@dataclass(frozen=True, kw_only=True)
class AddColumns(_RunsUserCode):
    """Adds or refreshes columns for some rows of a table, without rewriting its other columns."""

    source: Pin = option(Kind.PIN, "The version to read. Its table is written too.")
    transform: Code = option(
        Kind.CODE, "A function or class that returns one row for each in its Arrow batch.", templated=False
    )
    where: str | None = option(
        Kind.SQL, "A Spark SQL condition that chooses the rows. The default is all.", None
    )
    parameters: Mapping[str, Value] | None = option(Kind.PARAMETERS, "Values for its :name markers.", None)
    read_columns: tuple[str, ...] = option(
        Kind.NAMES, "The columns that the transform gets. The default is all.", (), templated=False
    )
    checks: Checks | None = option(
        Kind.CHECKS, "What must hold of the new columns before they are published.", None
    )
    keep_unchanged: bool = option(
        Kind.FLAG, "Fills only the rows that are new, or whose input has changed.", False
    )

    def to_job(self) -> Job:
        query = rows_for_new_columns(
            self.source,
            self.where,
            self.read_columns,
            parameters=self.parameters or {},
            transform=self.transform,
            transform_arguments=self.transform_arguments or {},
            calls=self.calls or CallLimits(),
            code_version=self.code_version,
            trust_indexes=self.trust_indexes,
        )
        return Job(query, Target(self.source.table, modes.AddColumns(self.keep_unchanged), self.checks))


def _series(given: str | None) -> str:
    return (given or "").strip() or DEFAULT_SERIES
