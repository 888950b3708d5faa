"""A receipt is the record of one published run."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

from lance_late_fetch import __version__
from lance_late_fetch.spec.modes import MODES, Mode
from lance_late_fetch.spec.pin import Pin
from lance_late_fetch.spec.values import counted, partitions_label, size_text

HIDDEN_AUTHOR = "a DAG that you may not see"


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
    #: For an upsert or a takedown, the columns of its key.
    key: list[str] = field(default_factory=list)
    #: For a takedown or a lift, how many different keys its query gave.
    key_count: int = 0
    #: The rows of the result that were left out, because their keys were taken down.
    rows_withheld: int = 0
    #: With keep_unchanged, the rows that were in the target already. They are among `rows`, unless it adds columns.
    rows_kept: int | None = None
    #: The rows that the transform was called for, and the rows of the query on which it has failed.
    rows_transformed: int = 0
    rows_failed: int = 0
    #: What the commit did to the table. A row that was replaced counts as removed and as added.
    rows_added: int = 0
    rows_removed: int = 0
    #: The table's rows after the commit. None if the three are not known.
    total_rows: int | None = None
    #: The columns that a run added or refreshed. Empty for a run that wrote whole rows.
    columns: list[str] = field(default_factory=list)
    #: The indexes that the table lost when the run replaced its schema.
    dropped_indexes: list[str] = field(default_factory=list)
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
    #: The target's `partitions` that had read rows which this run changed, and whether the same job made them.
    #: Operators and commands give the `command` that fixes them. It is found after the commit, and is not stored.
    outdated: dict[str, Any] | None = None
    #: The target's head when the try ended, as a pin. It is not stored either.
    pin: dict[str, Any] | None = field(default=None, compare=False)
    #: Whether `skip_unchanged` has found nothing to do. The receipt is then that of the run whose rows stand.
    was_up_to_date: bool = False
    #: The partitions that it has then left alone though their input has changed, because that came after its pin.
    left_out_of_date: list[dict[str, str | None]] = field(default_factory=list)
    package_version: str = __version__

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        """Ignores keys that it does not know. A change that matters to readers gets a new format."""
        return cls(**{f.name: data[f.name] for f in fields(cls) if f.name in data})

    @property
    def pins(self) -> list[Pin]:
        """Of the sources that are Lance tables."""
        return [Pin.from_json(source) for source in self.sources.values() if "version" in source]

    @property
    def mode(self) -> type[Mode]:
        return MODES[self.operation]

    @property
    def subject(self) -> str:
        return self.mode.subject(self)

    @property
    def effect(self) -> tuple[str, str]:
        return self.mode.effect(self)

    @property
    def is_news(self) -> bool:
        if self.rows_kept is not None and self.total_rows is not None and not self.columns:
            return bool(self.rows_added or self.rows_removed)
        return self.mode.is_news(self)

    # With these two, a receipt can stand wherever a backfill's outcome does.

    @property
    def receipts(self) -> list["Receipt"]:
        if self.was_up_to_date:
            return []
        return [self]

    @property
    def before_a_clear(self) -> list["Receipt"]:
        return []

    @property
    def author(self) -> str:
        return author_label(self.run, self.try_number)

    @property
    def inputs(self) -> str:
        return sources_label(self.sources)

    def summary(self) -> str:
        if self.left_out_of_date:
            return (
                f"Nothing was committed to {self.target_uri}. {left_out_of_date_label(self.left_out_of_date)}"
            )
        if self.was_up_to_date:
            return (
                f"{self.target_uri} ({self.subject}) is up to date, as {self.author} has published it in version "
                f"{self.target_version}. Spark was not needed, and nothing was committed."
            )
        return f"{' '.join(self.effect)}, from {self.inputs}. {self.figures()}"

    def figures(self) -> str:
        """Says what became of the rows and bytes."""
        shuffled = f"Shuffled {size_text(self.shuffle_bytes)}"
        if self.shuffled_columns:
            shuffled += f", with the values of {', '.join(self.shuffled_columns)}"
        if self.late_columns:
            shuffled += f"; fetched {size_text(self.late_bytes)} late ({', '.join(self.late_columns)})"
        sentences = [row_counts_label(row_counts([self])), f"{shuffled}."]
        if self.rows_transformed or self.rows_failed:
            failed = f", and failed on {self.rows_failed:,}" if self.rows_failed else ""
            sentences.append(f"Transformed {counted(self.rows_transformed, 'row')}{failed}.")
        if self.rows_withheld:
            sentences.append(f"Left out {counted(self.rows_withheld, 'row')} whose keys were taken down.")
        if self.dropped_indexes:
            sentences.append(f"The new schema has dropped the indexes {', '.join(self.dropped_indexes)}.")
        if self.skipped:
            sentences.append(f"Left {partitions_label(self.skipped)}, which a later run has published.")
        return " ".join(filter(None, sentences))


def row_counts(receipts: Sequence[Receipt]) -> dict[str, Any]:
    """Returns the rows that some runs have added and removed together, and the table's total after the last."""
    last = max(receipts, key=lambda receipt: receipt.target_version or 0, default=None)
    kept = [receipt.rows_kept for receipt in receipts if receipt.rows_kept is not None]
    return {
        **({"rows_kept": sum(kept)} if kept else {}),
        "rows_added": sum(receipt.rows_added for receipt in receipts),
        "rows_removed": sum(receipt.rows_removed for receipt in receipts),
        "total_rows": last and last.total_rows,
    }


def row_counts_label(counts: Mapping[str, Any]) -> str:
    if counts["total_rows"] is None:
        return ""
    rest = "and removed {rows_removed:,}; the table has {total_rows:,}.".format(**counts)
    if counts.get("rows_kept") is None:
        return f"Added {counted(counts['rows_added'], 'row')} {rest}"
    return f"Kept {counted(counts['rows_kept'], 'row')}, added {counts['rows_added']:,} {rest}"


def left_out_of_date_label(partitions: Sequence[Mapping[str, str | None]]) -> str:
    what = partitions_label(partitions) or "all rows"
    return f"Left out of date: {what}. The input has changed only after this run's pin."


def author_label(run: Mapping[str, str | int], try_number: int) -> str:
    if not run:  # a page has taken its name out
        return HIDDEN_AUTHOR
    if "dag_id" in run:
        return f"{run['dag_id']}.{run['task_id']} {run['run_id']} try {try_number}"
    return f"user {run.get('user', 'unknown')}"


def sources_label(sources: Mapping[str, Mapping[str, Any]]) -> str:
    return ", ".join(
        f"{name}={pin.get('name') or pin['uri']}@{pin.get('version') or pin['files_hash']}"
        + (f" since {pin['since']}" if pin.get("since") else "")
        for name, pin in sources.items()
    )
