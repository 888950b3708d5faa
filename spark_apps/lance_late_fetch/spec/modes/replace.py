"""The modes that replace whole partitions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from lance_late_fetch.spec.increment import DEFAULT_SERIES
from lance_late_fetch.spec.modes.base import WritesRows
from lance_late_fetch.spec.values import PartitionValue, partitions_label

if TYPE_CHECKING:
    from lance_late_fetch.spec.receipt import Receipt


@dataclass(frozen=True)
class ReplacePartition(WritesRows):
    """Replaces the rows that have these column values."""

    operation: ClassVar[str] = "replace_partition"
    replaces_partitions: ClassVar[bool] = True

    partition: Mapping[str, PartitionValue]

    @property
    def named_partition(self) -> Mapping[str, PartitionValue]:
        return self.partition


@dataclass(frozen=True)
class ReplaceDynamic(WritesRows):
    """Replaces the partitions, by these columns, that the result has rows for."""

    operation: ClassVar[str] = "dynamic_partitions"
    replaces_partitions: ClassVar[bool] = True

    columns: Sequence[str]

    @property
    def partition_columns(self) -> list[str]:
        return list(self.columns)

    @classmethod
    def subject(cls, receipt: "Receipt") -> str:
        return partitions_label(receipt.partitions) or "no partition"

    @classmethod
    def is_news(cls, receipt: "Receipt") -> bool:
        return bool(receipt.rows or receipt.partitions)

    def event(self, receipts: Sequence["Receipt"]) -> dict[str, Any]:
        return super().event(receipts) | {"partitions": receipts[-1].partitions}


@dataclass(frozen=True)
class Overwrite(WritesRows):
    """Replaces all rows. The series goes on from the source versions that were read."""

    operation: ClassVar[str] = "overwrite"
    replaces_partitions: ClassVar[bool] = True

    series: str = DEFAULT_SERIES
    #: Gives the target the result's columns and types.
    replace_schema: bool = False

    @property
    def replaces_schema(self) -> bool:
        return self.replace_schema

    def hashed(self) -> dict[str, Any]:
        hashed = super().hashed()
        if self.replace_schema and self.new_table:  # it then shapes a table that exists
            hashed["new_table"] = self.new_table.to_json()
        return hashed
