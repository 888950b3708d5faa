"""What a backfill has done."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from lance_late_fetch.spec.files import bad_lines_label
from lance_late_fetch.spec.receipt import Receipt, row_counts
from lance_late_fetch.spec.values import PartitionText, counted, partition_label, partitions_label

#: The figures of a receipt that add up over a backfill's partitions.
_SUMMED = (
    "rows",
    "rows_withheld",
    "rows_transformed",
    "rows_failed",
    "shuffle_bytes",
    "late_bytes",
    "fetched_bytes",
    "spliced_bytes",
    "written_bytes",
    "spilled_bytes",
    "seconds",
)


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
    #: A try that has failed does not know why.
    skipped: list[tuple[PartitionText, Skip | None]]
    #: Of the skipped partitions that the same task had published before it was cleared.
    before_a_clear: list[Receipt] = field(default_factory=list)
    #: See `Receipt` for these two.
    outdated: dict[str, Any] | None = None
    pin: dict[str, Any] | None = field(default=None, compare=False)
    #: The table's rows, if no receipt tells them.
    total_rows: int | None = None
    #: If the last try has failed: the partition at which it stopped, where that is known, and those after it.
    failed: PartitionText | None = None
    not_reached: list[PartitionText] = field(default_factory=list)

    @property
    def last(self) -> Receipt | None:
        return max(self.receipts, key=lambda receipt: receipt.target_version or 0, default=None)

    @property
    def published(self) -> list[PartitionText]:
        return [receipt.partition for receipt in self.receipts]

    @property
    def left_out_of_date(self) -> list[PartitionText]:
        return self.skipped_as(Skip.OUT_OF_DATE)

    @property
    def rows(self) -> int:
        return sum(receipt.rows for receipt in self.receipts)

    @property
    def totals(self) -> Receipt | None:
        """The last receipt, with the figures and the heavy columns of all."""
        if self.last is None:
            return None
        figures = row_counts(self.receipts)
        for name in _SUMMED:
            figures[name] = sum(getattr(receipt, name) for receipt in self.receipts)
        for name in ("late_columns", "shuffled_columns"):
            figures[name] = sorted({column for each in self.receipts for column in getattr(each, name)})
        return replace(self.last, **figures)

    @property
    def versions(self) -> str:
        """Other runs may have made some of those between the first and the last."""
        numbers = [receipt.target_version for receipt in self.receipts if receipt.target_version]
        if not numbers:
            return "a version that is not known"
        if len(numbers) == 1:
            return f"version {numbers[0]}"
        return f"versions {min(numbers)} to {max(numbers)}"

    @property
    def effect(self) -> tuple[str, str]:
        """Says what it did, as a verb and the rest of the sentence."""
        if self.receipts:
            what = f"{counted(len(self.receipts), 'partition')} with {counted(self.rows, 'row')}"
            return "Published", f"{what} to {self.target_uri} as {self.versions}"
        why = "it was given no partition"
        if self.skipped:
            why = "every partition was skipped"
        total = ""
        if self.total_rows is not None:
            total = f". The table has {counted(self.total_rows, 'row')}"
        return "Published nothing", f"to {self.target_uri}: {why}{total}"

    def skipped_as(self, reason: Skip) -> list[PartitionText]:
        return [partition for partition, why in self.skipped if why is reason]

    def to_json(self) -> dict[str, Any]:
        return {
            "published": self.published,
            "skipped": [partition for partition, _ in self.skipped],
            "edited": self.skipped_as(Skip.EDITED),
            "left_out_of_date": self.left_out_of_date,
            "superseded": self.skipped_as(Skip.SUPERSEDED),
            "empty": [receipt.partition for receipt in self.receipts if not receipt.rows],
            "bad_lines": bad_lines_label(
                each for receipt in self.receipts for each in receipt.sources.values()
            ),
            "rows": self.rows,
            **row_counts(self.receipts),
            "total_rows": self.last.total_rows if self.last else self.total_rows,
            "target_uri": self.target_uri,
            "target_version": self.last and self.last.target_version,
            "target_commit_id": self.last and self.last.target_commit_id,
            "outdated": self.outdated,
            "pin": self.pin,
        }

    def summary(self) -> str:
        sentences = [f"{' '.join(self.effect)}."]
        if self.totals:
            sentences = [
                f"{' '.join(self.effect)}: {partitions_label(self.published)}.",
                self.totals.figures(),
            ]
        for reason in Skip:
            skipped = self.skipped_as(reason)
            if skipped:
                sentences.append(f"Skipped {len(skipped):,} as {reason}: {partitions_label(skipped)}.")
        return " ".join(sentences)

    def aftermath(self) -> str:
        """Says what a try that has failed leaves, if it has published something."""
        assert self.totals is not None
        what = f"{partitions_label(self.published)} with {counted(self.rows, 'row')}"
        sentences = [f"The backfill has published {what}, as {self.versions}.", self.totals.figures()]
        return " ".join([*sentences, *self.about_the_stop(), "The rest of the table is unchanged."])

    def about_the_stop(self) -> list[str]:
        sentences = []
        if self.failed:
            sentences.append(f"It stopped at {partition_label(self.failed)}.")
        if self.not_reached:
            sentences.append(f"It did not reach {partitions_label(self.not_reached)}.")
        return sentences
