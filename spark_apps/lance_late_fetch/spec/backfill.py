"""A backfill runs one query for many partitions, in order."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import lru_cache
from typing import Any, Self

from lance_late_fetch.errors import JobError
from lance_late_fetch.spec.hashing import digest
from lance_late_fetch.spec.job import Job
from lance_late_fetch.spec.modes import ReplacePartition
from lance_late_fetch.spec.receipt import Receipt, row_counts, row_counts_label
from lance_late_fetch.spec.values import (
    PartitionText,
    PartitionValue,
    partitions_label,
    value_from_json,
    value_to_json,
)

_MARKER_OR_TEXT = re.compile(r"'(?:[^'\\]|\\.)*'|--.*|:(\w+)")


class Skip(StrEnum):
    """Why a backfill has left a partition alone."""

    UNCHANGED = "unchanged"
    #: Its input is unchanged, and someone has changed its rows in the target.
    EDITED = "edited"
    SUPERSEDED = "superseded"


@dataclass(frozen=True)
class Backfill(Job):
    """Its mode is a ReplacePartition without a partition, which `job_for` fills in."""

    partitions: Sequence[Mapping[str, PartitionValue]] = ()
    skip_unchanged: bool = False
    #: The position of the first partition that may need to run. The runner sets it.
    start: int = 0
    #: The runner's reasons for leaving out those before it that are not published, by position.
    skipped: Mapping[int, Skip] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        given = {name.lower() for name in self.query.parameters}
        for column in self.partitions[0] if self.partitions else ():
            if column.lower() in given:
                raise JobError(
                    f"Each partition's value is bound as :{column}, so leave that out of the parameters."
                )

    @property
    def unused_columns(self) -> list[str]:
        """The partition's columns whose values the SQL never uses."""
        return [
            column
            for each in self.partitions[:1]
            for column in each
            if self.query.sql and not self._markers(column)
        ]

    def _markers(self, column: str) -> set[str]:
        """Returns how the SQL spells a column's marker. Spark tells markers apart by letter case."""
        return {name for name in _markers_in(self.query.sql or "") if name.lower() == column.lower()}

    @property
    def why_nothing_ran(self) -> str:
        return f"No partition of {self.target.table.name} needs to run."

    @property
    def runs(self) -> list[Job]:
        return list(map(self.job_for, self.partitions))

    def job_for(self, partition: Mapping[str, PartitionValue]) -> Job:
        mode = self.target.mode
        assert isinstance(mode, ReplacePartition)
        run_key = digest({"backfill": self.attempt.run_key, "partition": _partition_to_json(partition)})
        spelled = {name: value for column, value in partition.items() for name in self._markers(column)}
        return Job(
            replace(self.query, parameters={**self.query.parameters, **partition, **spelled}),
            replace(self.target, mode=replace(mode, partition=partition)),
            # All partitions have the backfill's place in the order.
            replace(
                self.attempt.restarted(),
                run_key=run_key,
                order_key=self.attempt.order_key or self.attempt.run_key,
            ),
            self.settings,
            size=(0, 0),  # its driver is running already
        )

    def to_json(self) -> dict[str, Any]:
        partitions = list(map(_partition_to_json, self.partitions))
        return super().to_json() | {
            "partitions": partitions,
            "skip_unchanged": self.skip_unchanged,
            "start": self.start,
            "skipped": {str(at): why for at, why in self.skipped.items()},
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        partitions = [{c: value_from_json(value) for c, value in each.items()} for each in data["partitions"]]
        return replace(
            super().from_json(data),
            partitions=partitions,
            skip_unchanged=data["skip_unchanged"],
            start=data["start"],
            skipped=skips_from_json(data["skipped"]),
        )


@dataclass(frozen=True)
class Backfilled:
    """What all the tries of a backfill have done."""

    target_uri: str
    #: In the order of the partitions.
    receipts: list[Receipt]
    skipped: list[tuple[PartitionText, Skip]]
    #: Of the skipped partitions that the same task had published before it was cleared.
    before_a_clear: list[Receipt] = field(default_factory=list)
    #: See `Receipt.outdated`.
    outdated: dict[str, Any] | None = None

    @property
    def last(self) -> Receipt | None:
        return max(self.receipts, key=lambda receipt: receipt.target_version or 0, default=None)

    def skipped_as(self, reason: Skip) -> list[PartitionText]:
        return [partition for partition, why in self.skipped if why is reason]

    def to_json(self) -> dict[str, Any]:
        return {
            "published": [receipt.partition for receipt in self.receipts],
            "skipped": [partition for partition, _ in self.skipped],
            "edited": self.skipped_as(Skip.EDITED),
            "superseded": self.skipped_as(Skip.SUPERSEDED),
            "empty": [receipt.partition for receipt in self.receipts if not receipt.rows],
            "rows": sum(receipt.rows for receipt in self.receipts),
            **row_counts(self.receipts),
            "target_uri": self.target_uri,
            "target_version": self.last and self.last.target_version,
            "target_commit_id": self.last and self.last.target_commit_id,
            "outdated": self.outdated,
        }

    def summary(self) -> str:
        rows, published = sum(r.rows for r in self.receipts), [receipt.partition for receipt in self.receipts]
        lines = [
            f"Published {len(published):,} partitions with {rows:,} rows to {self.target_uri}"
            + (f": {partitions_label(published)}." if published else "."),
            row_counts_label(row_counts(self.receipts)),
        ]
        for reason in Skip:
            if skipped := self.skipped_as(reason):
                lines.append(f"Skipped {len(skipped):,} as {reason}: {partitions_label(skipped)}.")
        return "\n".join(filter(None, lines))


@lru_cache(1)
def _markers_in(sql: str) -> set[str]:
    return set(_MARKER_OR_TEXT.findall(sql))


def skips_from_json(data: Mapping[str, str]) -> dict[int, Skip]:
    return {int(at): Skip(why) for at, why in data.items()}


def job_from_json(data: Mapping[str, Any]) -> Job:
    return (Backfill if "partitions" in data else Job).from_json(data)


def _partition_to_json(partition: Mapping[str, PartitionValue]) -> dict[str, Any]:
    return {column: value_to_json(value) for column, value in partition.items()}
