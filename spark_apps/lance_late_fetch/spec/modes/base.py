"""What every mode can say of itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar, Self

from lance_late_fetch.errors import JobError
from lance_late_fetch.spec.attempt import Attempt
from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.hashing import without_defaults
from lance_late_fetch.spec.new_table import NewTable
from lance_late_fetch.spec.pin import TARGET
from lance_late_fetch.spec.query import Query
from lance_late_fetch.spec.values import (
    PartitionValue,
    counted,
    partition_from_json,
    partition_label,
    partition_to_json,
)

if TYPE_CHECKING:
    from lance_late_fetch.spec.job import Job
    from lance_late_fetch.spec.receipt import Receipt


@dataclass(frozen=True)
class Mode:
    """How a run writes. A subclass has the mode's options as its fields."""

    #: Its name in receipts.
    operation: ClassVar[str]
    #: Fields that are left out of the query's hash, because they do not change the result.
    unhashed: ClassVar[tuple[str, ...]] = ()
    #: Whether it publishes whole partitions, which can then go out of date.
    replaces_partitions: ClassVar[bool] = False
    #: Whether the rows that it removes are meant to stay away.
    removes_for_good: ClassVar[bool] = False
    #: Whether it is usual for it to write no row.
    is_often_empty: ClassVar[bool] = False

    def check(self, query: Query, checks: Checks | None) -> None:
        """Refuses a query or checks that this mode cannot publish."""

    @property
    def named_partition(self) -> Mapping[str, PartitionValue]:
        """The one partition that it writes, if it names one."""
        return {}

    @property
    def partition_columns(self) -> list[str]:
        """The columns by which it divides its target."""
        return list(self.named_partition)

    @property
    def creates(self) -> NewTable:
        """How it creates a missing target."""
        return NewTable()

    @property
    def replaces_schema(self) -> bool:
        """Whether it takes its target for a missing one, whose columns do not bind the result."""
        return False

    @property
    def may_be_skipped(self) -> bool:
        """Whether the run is left out if its target is up to date."""
        return False

    def runs_of(self, job: "Job") -> list["Job"]:
        """Returns the jobs that each leave one receipt."""
        return [job]

    def why_nothing_ran(self, job: "Job") -> str:
        if self.may_be_skipped:
            return f"{job.target.table.name} is up to date."
        return f"{', '.join(job.query.pins_with_since)} has no rows that {job.target.table.name} lacks."

    # Its identity

    def hashed(self) -> dict[str, Any]:
        """Returns its part of the query's hash. If that changes, retries and published partitions do not match."""
        return {name: value for name, value in self.to_json().items() if name not in self.unhashed}

    def rows_named(self) -> dict[str, Any]:
        """Returns what tells apart the runs under one run key of the user's. A retry may mend any other option."""
        hashed = self.hashed()
        return {name: hashed.get(name) for name in ("operation", "partition", "columns", "series")}

    def must_confirm(self, receipt: "Receipt", attempt: Attempt) -> bool:
        """Whether a receipt with the attempt's run key may be that of another job, which only a driver can tell."""
        return False

    # How its receipts read

    @classmethod
    def subject(cls, receipt: "Receipt") -> str:
        """Says what the run wrote."""
        return partition_label(receipt.partition) or "all rows"

    @classmethod
    def effect(cls, receipt: "Receipt") -> tuple[str, str]:
        """Says what the run did, as a verb and the rest of the sentence."""
        return published(receipt, cls.subject(receipt))

    @classmethod
    def is_news(cls, receipt: "Receipt") -> bool:
        """False if the run wrote no row, and cannot have removed one."""
        return True

    def has_event(self, receipts: Sequence["Receipt"]) -> bool:
        """A single run that was up to date has nothing to tell."""
        return bool(receipts)

    def event(self, receipts: Sequence["Receipt"]) -> dict[str, Any]:
        """Returns its part of the asset event."""
        return {"partition": receipts[-1].partition, "columns": receipts[-1].columns}

    # How it travels

    def to_json(self) -> dict[str, Any]:
        data: dict[str, Any] = without_defaults(
            {field.name: getattr(self, field.name) for field in fields(self)}
        )
        if "partition" in data:
            data["partition"] = partition_to_json(data["partition"])
        if "new_table" in data:
            data["new_table"] = data["new_table"].to_json()
        return {"operation": self.operation, **data}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        given = {name: value for name, value in data.items() if name != "operation"}
        if "partition" in given:
            given["partition"] = partition_from_json(given["partition"])
        if "new_table" in given:
            given["new_table"] = NewTable.from_json(given["new_table"])
        return cls(**given)


@dataclass(frozen=True, kw_only=True)
class WritesRows(Mode):
    """The options of every mode that writes the query's rows."""

    unhashed: ClassVar[tuple[str, ...]] = ("new_table", "keep_unchanged", "skip_unchanged")

    #: Lets an empty result remove rows.
    allow_empty: bool = False
    #: Lets the target's columns grow so that the result fits.
    merge_schema: bool = False
    new_table: NewTable | None = None
    #: Leaves the rows that the target has already. Only the modes that replace partitions take this and the next.
    keep_unchanged: bool = False
    #: Does nothing if the input is the same as when the rows were published.
    skip_unchanged: bool = False

    @property
    def creates(self) -> NewTable:
        return self.new_table or NewTable()

    @property
    def may_be_skipped(self) -> bool:
        return self.skip_unchanged

    def check(self, query: Query, checks: Checks | None) -> None:
        for name in query.pins_with_since:
            raise JobError(
                f"Source {name!r} has only the rows added since a version, so its result must "
                "not replace others. Write with incremental=True, or pin without since."
            )


def published(receipt: "Receipt", what: str) -> tuple[str, str]:
    return (
        "Published",
        f"{counted(receipt.rows, 'row')} to {receipt.target_uri} ({what}) as version {receipt.target_version}",
    )


def require_fixed_since(query: Query) -> None:
    if any(pin.since == TARGET for pin in query.pins.values()):
        raise JobError(
            f'Only an incremental run has a target for since="{TARGET}". Give a version. To add columns, '
            "you can also choose the rows by a condition such as `embedding IS NULL`."
        )
