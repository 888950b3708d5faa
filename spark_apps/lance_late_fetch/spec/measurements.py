"""What the driver saw of a run, for its report."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Scanned:
    source: str
    #: The rows that the pin exposes.
    source_rows: int
    #: What passed Lance's filter in all its scans, and its size in Arrow as Spark got it.
    rows: int
    bytes: int
    #: False if tasks were cut short, as by a LIMIT or a failure.
    is_complete: bool
    #: The key by which Spark shuffled it, if it has no buckets.
    shuffled_by: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class LateColumn:
    name: str
    fetched_bytes: int
    #: Its sampled width times the rows scanned: an estimate of what an eager scan would have carried.
    estimated_scan_bytes: int | None
    #: How much of it was copied as stored, at its size in memory, and why the rest was not.
    spliced_bytes: int = 0
    not_spliced: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Stage:
    name: str
    tasks: int
    median_seconds: float
    slowest_seconds: float
    #: Rows that a task read from the shuffle before it.
    median_rows: int
    most_rows: int
    shuffle_bytes: int
    spilled_bytes: int


@dataclass(frozen=True)
class Join:
    kind: str
    left_rows: int
    right_rows: int
    rows: int


@dataclass(frozen=True)
class FileCount:
    """A table's fragments, or the files of another source."""

    table: str
    count: int
    bytes: int
    is_lance: bool = True


@dataclass(frozen=True)
class Measurements:
    plan: list[str]
    shuffled_columns: list[str]
    scans: list[Scanned]
    late: list[LateColumn]
    stages: list[Stage]
    joins: list[Join]
    files: list[FileCount]
    #: None if the run failed before the step was done.
    query_rows: int | None
    written_rows: int | None
    fetched_bytes: int
    written_bytes: int
    #: The first few rows that the transform has failed on, each with its error.
    failed_rows: list[str] = field(default_factory=list)

    @property
    def shuffle_bytes(self) -> int:
        return sum(stage.shuffle_bytes for stage in self.stages)

    @property
    def spilled_bytes(self) -> int:
        return sum(stage.spilled_bytes for stage in self.stages)
