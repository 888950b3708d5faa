"""The ways in which a run can write. Each has a module in `lance_late_fetch.modes` that carries it out."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, get_args

from lance_late_fetch.errors import JobError
from lance_late_fetch.spec.hashing import without_defaults
from lance_late_fetch.spec.increment import DEFAULT_SERIES, Increment
from lance_late_fetch.spec.pin import TARGET
from lance_late_fetch.spec.query import Query
from lance_late_fetch.spec.values import PartitionValue, partition_values, value_from_json, value_to_json


@dataclass(frozen=True, kw_only=True)
class WritesRows:
    """The options of every mode that writes the query's rows."""

    #: Lets an empty result remove rows.
    allow_empty: bool = False
    #: Adds the result's new columns to the target.
    merge_schema: bool = False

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
    partition: Mapping[str, PartitionValue]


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


Mode = ReplacePartition | Overwrite | AddIncrement | AddColumns
MODES: dict[str, type[Mode]] = {mode.operation: mode for mode in get_args(Mode)}


def parse_mode(
    replace_partition: Mapping[str, object] | None = None,
    overwrite: bool = False,
    incremental: bool = False,
    series: str | None = None,
    *,
    allow_empty: bool = False,
    merge_schema: bool = False,
) -> Mode:
    """Returns the mode that the options of the operator, the command line or the library name."""
    if (bool(replace_partition), overwrite, incremental).count(True) != 1:
        raise JobError(
            "Name exactly one way to write: replace_partition with at least one column, overwrite or incremental."
        )
    if replace_partition:
        if series:
            raise JobError(
                f"The series {series!r} is for an incremental run or an overwrite, not for a partition."
            )
        return ReplacePartition(
            partition_values(replace_partition), allow_empty=allow_empty, merge_schema=merge_schema
        )
    kind = Overwrite if overwrite else AddIncrement
    return kind((series or "").strip() or DEFAULT_SERIES, allow_empty=allow_empty, merge_schema=merge_schema)


def require_fixed_since(query: Query) -> None:
    if any(pin.since == TARGET for pin in query.pins.values()):
        raise JobError(
            f'Only an incremental run has a target for since="{TARGET}". Give a version. To add columns, '
            "you can also choose the rows by a condition such as `embedding IS NULL`."
        )


def mode_to_json(mode: Mode) -> dict[str, Any]:
    data: dict[str, Any] = without_defaults({field.name: getattr(mode, field.name) for field in fields(mode)})
    if "partition" in data:
        data["partition"] = {column: value_to_json(value) for column, value in data["partition"].items()}
    if "increment" in data:
        data["increment"] = data["increment"].to_json()
    return {"operation": mode.operation, **data}


def mode_from_json(given: Mapping[str, Any]) -> Mode:
    data = dict(given)
    if "partition" in data:
        data["partition"] = {column: value_from_json(value) for column, value in data["partition"].items()}
    if "increment" in data:
        data["increment"] = Increment.from_json(data["increment"])
    return MODES[data.pop("operation")](**data)
