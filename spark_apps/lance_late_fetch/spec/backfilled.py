"""What a backfill has done."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from lance_late_fetch.spec.files import bad_lines_label
from lance_late_fetch.spec.receipt import Receipt, row_counts, row_counts_label
from lance_late_fetch.spec.values import PartitionText, partitions_label


class Skip(StrEnum):
    """Why a backfill has left a partition alone."""

    UNCHANGED = "unchanged"
    #: Its input is unchanged, and someone has changed its rows in the target.
    EDITED = "edited"
    #: Its input has changed, but only after the job's pin.
    OUT_OF_DATE = "out of date"
    SUPERSEDED = "superseded"


@dataclass(frozen=True)
class Backfilled:
    """What all the tries of a backfill have done."""

    target_uri: str
    #: In the order of the partitions.
    receipts: list[Receipt]
    skipped: list[tuple[PartitionText, Skip]]
    #: Of the skipped partitions that the same task had published before it was cleared.
    before_a_clear: list[Receipt] = field(default_factory=list)
    #: See `Receipt` for these two.
    outdated: dict[str, Any] | None = None
    pin: dict[str, Any] | None = field(default=None, compare=False)

    @property
    def last(self) -> Receipt | None:
        return max(self.receipts, key=lambda receipt: receipt.target_version or 0, default=None)

    @property
    def published(self) -> list[PartitionText]:
        return [receipt.partition for receipt in self.receipts]

    @property
    def rows(self) -> int:
        return sum(receipt.rows for receipt in self.receipts)

    @property
    def in_report(self) -> dict[str, Any]:
        return {"backfill": self.to_json()}

    def skipped_as(self, reason: Skip) -> list[PartitionText]:
        return [partition for partition, why in self.skipped if why is reason]

    def to_json(self) -> dict[str, Any]:
        return {
            "published": self.published,
            "skipped": [partition for partition, _ in self.skipped],
            "edited": self.skipped_as(Skip.EDITED),
            "out_of_date": self.skipped_as(Skip.OUT_OF_DATE),
            "superseded": self.skipped_as(Skip.SUPERSEDED),
            "empty": [receipt.partition for receipt in self.receipts if not receipt.rows],
            "bad_lines": bad_lines_label(
                each for receipt in self.receipts for each in receipt.sources.values()
            ),
            "rows": self.rows,
            **row_counts(self.receipts),
            "target_uri": self.target_uri,
            "target_version": self.last and self.last.target_version,
            "target_commit_id": self.last and self.last.target_commit_id,
            "outdated": self.outdated,
            "pin": self.pin,
        }

    def summary(self) -> str:
        total = f"Published {len(self.receipts):,} partitions with {self.rows:,} rows to {self.target_uri}"
        named = ""
        if self.receipts:
            named = f": {partitions_label(self.published)}"
        lines = [f"{total}{named}.", row_counts_label(row_counts(self.receipts))]
        for reason in Skip:
            skipped = self.skipped_as(reason)
            if skipped:
                lines.append(f"Skipped {len(skipped):,} as {reason}: {partitions_label(skipped)}.")
        return "\n".join(filter(None, lines))
