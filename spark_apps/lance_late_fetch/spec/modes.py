"""The ways in which a run can write. Each has a module in `lance_late_fetch.modes` that carries it out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, get_args

from lance_late_fetch.errors import JobError
from lance_late_fetch.spec.hashing import without_defaults
from lance_late_fetch.spec.increment import DEFAULT_SERIES, Increment
from lance_late_fetch.spec.new_table import NewTable
from lance_late_fetch.spec.pin import TARGET
from lance_late_fetch.spec.query import Query, names
from lance_late_fetch.spec.values import PartitionValue, partition_values, value_from_json, value_to_json

MISSING_COLUMNS = ("fail", "keep", "null")


@dataclass(frozen=True, kw_only=True)
class WritesRows:
    """The options of every mode that writes the query's rows."""

    #: Lets an empty result remove rows.
    allow_empty: bool = False
    #: Adds the result's new columns to the target.
    merge_schema: bool = False
    new_table: NewTable | None = None

    def check(self, query: Query) -> None:
        """Refuses a query that this mode cannot publish."""
        for name in query.pins_with_since:
            raise JobError(
                f"Source {name!r} has only the rows added since a version, so its result must "
                "not replace others. Write with incremental=True (--incremental), or pin without since."
            )


@dataclass(frozen=True)
class ReplacePartition(WritesRows):
    """Replaces the rows that have these column values."""

    operation: ClassVar[str] = "replace_partition"
    partition: Mapping[str, PartitionValue] = field(default_factory=dict)


@dataclass(frozen=True)
class ReplaceDynamic(WritesRows):
    """Replaces the partitions, by these columns, that the result has rows for."""

    operation: ClassVar[str] = "dynamic_partitions"
    columns: Sequence[str]


@dataclass(frozen=True)
class Overwrite(WritesRows):
    """Replaces all rows. The series goes on from the source versions that were read."""

    operation: ClassVar[str] = "overwrite"
    series: str = DEFAULT_SERIES


@dataclass(frozen=True)
class AddIncrement(WritesRows):
    """Adds the result for the source rows that the series has not published yet."""

    operation: ClassVar[str] = "increment"
    series: str = DEFAULT_SERIES
    #: Set by the runner, before Spark starts.
    increment: Increment | None = None
    #: Set by the runner if the user has said where the series is, by a version as `since`.
    is_vouched_for: bool = False

    def check(self, query: Query) -> None:
        if (count := len(query.pins_with_since)) != 1:
            raise JobError(f"An incremental run needs exactly one source pinned with since, not {count}.")


@dataclass(frozen=True)
class AddColumns:
    """Writes the transform's columns back to the rows of the job's one source."""

    operation: ClassVar[str] = "add_columns"

    def check(self, query: Query) -> None:
        require_fixed_since(query)
        if any(pin.branch for pin in query.pins.values()):
            raise JobError("A branch can only be read. To add columns, pin the table's main line.")


@dataclass(frozen=True)
class Upsert(WritesRows):
    """Replaces the rows that have the result's keys, and adds the others."""

    operation: ClassVar[str] = "upsert"
    key: Sequence[str]
    #: What becomes of a column of the target that the result lacks.
    missing_columns: str = MISSING_COLUMNS[0]
    #: These three are as in AddIncrement, if a source is pinned with `since`.
    series: str = DEFAULT_SERIES
    increment: Increment | None = None
    is_vouched_for: bool = False
    #: Set by the runner: the place in the order that the run took at its first try.
    place: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", [name.strip() for name in names(self.key)])
        object.__setattr__(self, "missing_columns", str(self.missing_columns).strip().lower())
        object.__setattr__(self, "series", self.series.strip() or DEFAULT_SERIES)
        if not self.key:
            raise JobError("An upsert needs a key. Name at least one column.")
        if self.missing_columns not in MISSING_COLUMNS:
            raise JobError(
                f"missing_columns is {self.missing_columns!r}. Give one of {', '.join(MISSING_COLUMNS)}."
            )

    def check(self, query: Query) -> None:
        if (count := len(query.pins_with_since)) > 1:
            raise JobError(f"An upsert takes at most one source pinned with since, not {count}.")


@dataclass(frozen=True)
class Delete:
    """Removes the rows that the query's condition chooses."""

    operation: ClassVar[str] = "delete"
    #: Lets it remove every row.
    allow_empty: bool = False

    def check(self, query: Query) -> None:
        require_fixed_since(query)


@dataclass(frozen=True)
class Revert(WritesRows):
    """Puts a partition back as the job's one source has it, which is an earlier version of the target."""

    operation: ClassVar[str] = "revert"
    partition: Mapping[str, PartitionValue]
    #: Lets it bring back rows that a delete has removed.
    force: bool = False

    def __post_init__(self) -> None:
        if not self.partition:
            raise JobError("Name the partition to revert, by at least one column.")


Mode = ReplacePartition | ReplaceDynamic | Overwrite | AddIncrement | AddColumns | Upsert | Delete | Revert
MODES: dict[str, type[Mode]] = {mode.operation: mode for mode in get_args(Mode)}
#: The operations that publish whole partitions, which can then go out of date.
REPLACING = {mode.operation for mode in (ReplacePartition, ReplaceDynamic, Overwrite)}
#: The operations for which it is usual to write no row.
OFTEN_EMPTY = {mode.operation for mode in (AddColumns, Delete, Revert)}
#: The fields that make no other job of a mode. The runner sets the first three, and the last is for a missing table.
INCIDENTAL_FIELDS = ("increment", "is_vouched_for", "place", "new_table")


def parse_mode(
    replace_partition: Mapping[str, object] | None = None,
    overwrite: bool = False,
    incremental: bool = False,
    series: str | None = None,
    dynamic_partitions: Sequence[str] = (),
    **options: Any,
) -> Mode:
    """Returns the mode that the operator, the command line or the library names. `options` are those of WritesRows."""
    if (bool(replace_partition), bool(dynamic_partitions), overwrite, incremental).count(True) != 1:
        raise JobError(
            "Name exactly one way to write: replace_partition or dynamic_partitions with at least one column, "
            "overwrite or incremental."
        )
    if series and not (overwrite or incremental):
        raise JobError(
            f"The series {series!r} is for an incremental run or an overwrite, not for a partition."
        )
    if replace_partition:
        return ReplacePartition(partition_values(replace_partition), **options)
    if dynamic_partitions:
        return ReplaceDynamic(list(names(dynamic_partitions)), **options)
    return (Overwrite if overwrite else AddIncrement)((series or "").strip() or DEFAULT_SERIES, **options)


def partition_columns(mode: Mode) -> list[str]:
    """Returns the columns by which a mode divides its target."""
    return [*getattr(mode, "partition", ()), *getattr(mode, "columns", ())]


def require_fixed_since(query: Query) -> None:
    if any(pin.since == TARGET for pin in query.pins.values()):
        raise JobError(
            f'Only an incremental run has a target for since="{TARGET}". Give a version. To add columns, '
            "you can also choose the rows by a condition such as `embedding IS NULL`."
        )


def mode_to_json(mode: Mode) -> dict[str, Any]:
    data: dict[str, Any] = without_defaults({each.name: getattr(mode, each.name) for each in fields(mode)})
    if "partition" in data:
        data["partition"] = {column: value_to_json(value) for column, value in data["partition"].items()}
    for name in data.keys() & {"increment", "new_table"}:
        data[name] = data[name].to_json()
    return {"operation": mode.operation, **data}


def mode_from_json(given: Mapping[str, Any]) -> Mode:
    data = dict(given)
    if "partition" in data:
        data["partition"] = {column: value_from_json(value) for column, value in data["partition"].items()}
    if "increment" in data:
        data["increment"] = Increment.from_json(data["increment"])
    if "new_table" in data:
        data["new_table"] = NewTable.from_json(data["new_table"])
    return MODES[data.pop("operation")](**data)
