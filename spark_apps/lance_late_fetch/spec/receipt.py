"""The record of one published run."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

from lance_late_fetch import __version__


@dataclass(frozen=True)
class Receipt:
    target_uri: str
    #: Column → value, as text in the column's type. Empty for an overwrite.
    partition: dict[str, str]
    rows: int
    sources: dict[str, dict[str, Any]]
    query_hash: str
    run: dict[str, str | int]
    run_key: str
    task_key: str
    attempt_id: str
    try_number: int
    started_at: str
    #: The columns that a column backfill wrote. Empty for a run that replaced rows.
    columns: list[str] = field(default_factory=list)
    #: The series that the run adds to, or that goes on from its overwrite.
    series: str | None = None
    #: For an incremental run, an Increment as JSON.
    increment: dict[str, Any] | None = None
    late_columns: list[str] = field(default_factory=list)
    shuffle_bytes: int = 0
    fetched_bytes: int = 0
    written_bytes: int = 0
    spilled_bytes: int = 0
    seconds: float = 0
    #: None until the commit is known to have happened.
    target_version: int | None = None
    target_commit_id: str | None = None
    package_version: str = __version__

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        """Leaves out what a later release adds, since two releases may share a table."""
        return cls(**{f.name: data[f.name] for f in fields(cls) if f.name in data})

    @property
    def scope(self) -> str:
        if self.increment:
            return f"increment {self.increment['key']}"
        if self.columns:
            return f"columns {', '.join(self.columns)}"
        return ", ".join(f"{column}={value}" for column, value in self.partition.items()) or "all rows"

    @property
    def author(self) -> str:
        if "dag_id" in self.run:
            return f"{self.run['dag_id']}.{self.run['task_id']} {self.run['run_id']} try {self.try_number}"
        return f"user {self.run.get('user', 'unknown')}"

    @property
    def inputs(self) -> str:
        return ", ".join(
            f"{name}={pin['uri']}@{pin.get('version') or pin['files_hash']}"
            + (f" since {pin['since']}" if pin.get("since") else "")
            for name, pin in self.sources.items()
        )

    def summary(self) -> str:
        return (
            f"Published {self.rows:,} rows to {self.target_uri} ({self.scope}) as version "
            f"{self.target_version}, from {self.inputs}. Shuffled {size_text(self.shuffle_bytes)}; "
            f"fetched {size_text(self.fetched_bytes)} late ({', '.join(self.late_columns) or 'no column'})."
        )


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
