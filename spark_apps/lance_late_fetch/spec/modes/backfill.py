"""The mode that runs one query for many partitions, in order."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, Self

from lance_late_fetch.errors import JobError
from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.hashing import digest
from lance_late_fetch.spec.modes.base import WritesRows
from lance_late_fetch.spec.modes.replace import ReplacePartition
from lance_late_fetch.spec.query import Query
from lance_late_fetch.spec.values import (
    PartitionValue,
    partition_from_json,
    partition_to_json,
)

if TYPE_CHECKING:
    from lance_late_fetch.spec.job import Job
    from lance_late_fetch.spec.receipt import Receipt

_MARKER_OR_TEXT = re.compile(r"'(?:[^'\\]|\\.)*'|--.*|:(\w+)")


@dataclass(frozen=True)
class Backfill(WritesRows):
    """Replaces each partition by a run of its own."""

    operation: ClassVar[str] = "backfill"

    partitions: Sequence[Mapping[str, PartitionValue]]

    def check(self, query: Query, checks: Checks | None) -> None:
        super().check(query, checks)
        given = {name.lower() for name in query.parameters}
        for column in self.partition_columns:
            if column.lower() in given:
                raise JobError(
                    f"Each partition's value is bound as :{column}, so leave that out of the parameters."
                )

    @property
    def partition_columns(self) -> list[str]:
        if not self.partitions:
            return []
        return list(self.partitions[0])

    def unused_columns(self, query: Query) -> list[str]:
        """Returns the partitions' columns whose values the SQL never uses."""
        return [column for column in self.partition_columns if query.sql and not _markers_of(column, query)]

    def runs_of(self, job: "Job") -> list["Job"]:
        return [self.job_for(job, partition) for partition in self.partitions]

    def job_for(self, job: "Job", partition: Mapping[str, PartitionValue]) -> "Job":
        """Returns the run of one partition. All of them have the backfill's place in the order."""
        parameters = {**job.query.parameters, **partition}
        for column, value in partition.items():
            parameters |= dict.fromkeys(_markers_of(column, job.query), value)
        attempt = replace(
            job.attempt.restarted(),
            run_key=digest({"backfill": job.attempt.run_key, "partition": partition_to_json(partition)}),
            order_key=job.attempt.order_key or job.attempt.run_key,
        )
        query = replace(job.query, parameters=parameters)
        return replace(
            job, query=query, target=replace(job.target, mode=self._mode_for(partition)), attempt=attempt
        )

    def why_nothing_ran(self, job: "Job") -> str:
        return f"No partition of {job.target.table.name} needs to run."

    def hashed(self) -> dict[str, Any]:
        """A retry is the same run whichever partitions it names."""
        return self._mode_for({}).hashed()

    def has_event(self, receipts: Sequence["Receipt"]) -> bool:
        """Without a receipt, its event says that it has no partitions."""
        return True

    def event(self, receipts: Sequence["Receipt"]) -> dict[str, Any]:
        news = [receipt for receipt in receipts if receipt.is_news]
        return {
            "partition": {},
            "columns": [],
            "partitions": [receipt.partition for receipt in news or receipts],
        }

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"partitions": list(map(partition_to_json, self.partitions))}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return super().from_json({**data, "partitions": list(map(partition_from_json, data["partitions"]))})

    def _mode_for(self, partition: Mapping[str, PartitionValue]) -> ReplacePartition:
        options = {field.name: getattr(self, field.name) for field in fields(WritesRows)}
        options["skip_unchanged"] = False  # the backfill has decided that
        return ReplacePartition(partition, **options)


def _markers_of(column: str, query: Query) -> set[str]:
    """Returns how the SQL spells a column's marker. Spark tells markers apart by letter case."""
    return {name for name in _markers_in(query.sql or "") if name.lower() == column.lower()}


@lru_cache(1)
def _markers_in(sql: str) -> set[str]:
    return set(_MARKER_OR_TEXT.findall(sql))
