"""A receipt is the record of one published run."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

from lance_late_fetch import __version__
from lance_late_fetch.spec.modes import Delete, ReplaceDynamic, Revert, Upsert
from lance_late_fetch.spec.values import partition_label, partitions_label


@dataclass(frozen=True)
class Receipt:
    #: The name of the run's mode, such as "replace_partition".
    operation: str
    target_uri: str
    sources: dict[str, dict[str, Any]]
    query_hash: str
    run: dict[str, str | int]
    run_key: str
    task_key: str
    attempt_id: str
    try_number: int
    started_at: str
    #: The run's place in the order of the target's runs. It is 0 in receipts of format 1.
    sequence: int = 0
    rows: int = 0
    #: Column → value, as text in the column's type, or None for null. Empty for an overwrite.
    partition: dict[str, str | None] = field(default_factory=dict)
    #: For dynamic partitions: those that it replaced, the rows of each, and those that a later run had published.
    partitions: list[dict[str, str | None]] = field(default_factory=list)
    partition_rows: list[int] = field(default_factory=list)
    skipped: list[dict[str, str | None]] = field(default_factory=list)
    #: For an upsert, the columns of its key.
    key: list[str] = field(default_factory=list)
    #: What the commit did to the table. A row that was replaced counts as removed and as added.
    rows_added: int = 0
    rows_removed: int = 0
    #: The table's rows after the commit. None if the three are not known.
    total_rows: int | None = None
    #: The columns that a run added or refreshed. Empty for a run that wrote whole rows.
    columns: list[str] = field(default_factory=list)
    #: The series that the run adds to, or that goes on from its overwrite.
    series: str | None = None
    #: For an incremental run, an Increment as JSON.
    increment: dict[str, Any] | None = None
    late_columns: list[str] = field(default_factory=list)
    #: The heavy columns whose bytes the query needed in a shuffle.
    shuffled_columns: list[str] = field(default_factory=list)
    shuffle_bytes: int = 0
    #: The part of `fetched_bytes` that is of the late columns.
    late_bytes: int = 0
    fetched_bytes: int = 0
    spliced_bytes: int = 0
    written_bytes: int = 0
    spilled_bytes: int = 0
    seconds: float = 0
    #: None until the commit is known to have happened.
    target_version: int | None = None
    target_commit_id: str | None = None
    #: The target's `partitions` that had read rows which this run changed, and the `command` that mends them.
    #: It is found after the commit, and is not stored.
    outdated: dict[str, Any] | None = None
    package_version: str = __version__

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        """Ignores keys that it does not know. A change that matters to readers gets a new format."""
        return cls(**{f.name: data[f.name] for f in fields(cls) if f.name in data})

    @property
    def subject(self) -> str:
        """What the run wrote, for people to read."""
        if self.key:
            return f"rows by {', '.join(self.key)}"
        if self.operation == Delete.operation:
            return f"a delete of {self.rows_removed:,} rows"
        if self.operation == Revert.operation:
            return f"a revert of {partition_label(self.partition)}"
        if self.increment:
            return f"increment {self.increment['key']}"
        if self.columns:
            return f"columns {', '.join(self.columns)}"
        if self.operation == ReplaceDynamic.operation:
            return partitions_label(self.partitions) or "no partition"
        return partition_label(self.partition) or "all rows"

    def rows_of(self, partition: Mapping[str, str | None]) -> int | None:
        """Returns how many rows the run wrote to a partition. None if it has not counted by those columns."""
        if partition in self.partitions:
            return self.partition_rows[self.partitions.index(dict(partition))]
        return self.rows if partition == self.partition else None

    @property
    def is_news(self) -> bool:
        """False if the run wrote no row, and cannot have removed one."""
        if self.operation in (Upsert.operation, Delete.operation):
            return bool(self.rows or self.rows_removed)
        only_adds = self.columns or (self.increment and not self.increment["is_repeat"])
        return bool(self.rows or not (only_adds or self.operation == ReplaceDynamic.operation))

    @property
    def author(self) -> str:
        return author_label(self.run, self.try_number)

    @property
    def inputs(self) -> str:
        return sources_label(self.sources)

    @property
    def effect(self) -> tuple[str, str]:
        """What the run did, as a verb and the rest of the sentence."""
        where = f"{self.target_uri} as version {self.target_version}"
        if self.operation == Delete.operation:
            return "Deleted", f"{self.rows_removed:,} rows from {where}"
        subject = f"by {', '.join(self.key)}, replacing {self.rows_removed:,}" if self.key else self.subject
        return (
            "Published",
            f"{self.rows:,} rows to {self.target_uri} ({subject}) as version {self.target_version}",
        )

    def summary(self) -> str:
        heavy = f", with the values of {', '.join(self.shuffled_columns)}" if self.shuffled_columns else ""
        late = f"; fetched {size_text(self.late_bytes)} late ({', '.join(self.late_columns)})"
        sentences = [
            f"{' '.join(self.effect)}, from {self.inputs}.",
            row_counts_label(row_counts([self])),
            f"Shuffled {size_text(self.shuffle_bytes)}{heavy}{late if self.late_columns else ''}.",
            f"Left {partitions_label(self.skipped)}, which a later run has published."
            if self.skipped
            else "",
        ]
        return " ".join(filter(None, sentences))


def row_counts(receipts: Sequence[Receipt]) -> dict[str, Any]:
    """Returns the rows that some runs have added and removed together, and the table's total after the last."""
    last = max(receipts, key=lambda receipt: receipt.target_version or 0, default=None)
    return {
        "rows_added": sum(receipt.rows_added for receipt in receipts),
        "rows_removed": sum(receipt.rows_removed for receipt in receipts),
        "total_rows": last and last.total_rows,
    }


def row_counts_label(counts: Mapping[str, Any]) -> str:
    if counts["total_rows"] is None:
        return ""
    return "Added {rows_added:,} rows and removed {rows_removed:,}; the table has {total_rows:,}.".format(
        **counts
    )


def author_label(run: Mapping[str, str | int], try_number: int) -> str:
    if "dag_id" in run:
        return f"{run['dag_id']}.{run['task_id']} {run['run_id']} try {try_number}"
    return f"user {run.get('user', 'unknown')}"


def sources_label(sources: Mapping[str, Mapping[str, Any]]) -> str:
    return ", ".join(
        f"{name}={pin.get('name') or pin['uri']}@{pin.get('version') or pin['files_hash']}"
        + (f" since {pin['since']}" if pin.get("since") else "")
        for name, pin in sources.items()
    )


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
