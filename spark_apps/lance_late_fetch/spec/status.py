"""What a table holds, for people to read."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from functools import cached_property
from typing import Any, Self

from lance_late_fetch.spec.table import TableRef
from lance_late_fetch.spec.timeline import Timeline, timeline_of
from lance_late_fetch.spec.values import PartitionText, counted, partition_label, size_text

_MOST_LABELS = 12


class State(StrEnum):
    UP_TO_DATE = "up to date"
    #: Rows that its run read have changed.
    OUT_OF_DATE = "out of date"
    #: Someone has changed its rows since its run.
    EDITED = "edited"
    #: A cleanup, or a source that cannot be reached, hides whether it is up to date.
    UNCHECKED = "unchecked"
    #: It has rows that no run has published as a partition.
    UNRECORDED = "unrecorded"
    #: It has no rows and no run. It lies between two others in time, or a try has failed at it or before it.
    MISSING = "missing"


#: What a partition can be besides its state: its last try has failed, a backfill has failed before it, or it has a
#: run but no rows.
FAILED = "failed"
NOT_REACHED = "not reached"
EMPTY = "empty"
#: The names by which users ask for the partitions that may need a look.
FINDINGS = (FAILED, NOT_REACHED, *(state.value for state in State if state is not State.UP_TO_DATE), EMPTY)
_TO_COMPUTE = {FAILED, NOT_REACHED, State.MISSING, State.OUT_OF_DATE}


@dataclass(frozen=True)
class Run:
    """One try of a run."""

    #: As in a receipt: the task instance, or the user of the command line.
    run: dict[str, str | int]
    try_number: int
    #: The version that it made, or for one that failed the table's version then.
    version: int | None


@dataclass(frozen=True)
class RecentRun(Run):
    started_at: str
    subject: str
    rows_added: int
    rows_removed: int
    total_rows: int | None
    sources: dict[str, dict[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class PartitionStatus:
    partition: PartitionText
    rows: int
    state: State
    #: Of the run that published it.
    version: int | None = None
    started_at: str | None = None
    author: str | None = None
    sources: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: The sources in which rows that it read have changed.
    changed: list[str] = field(default_factory=list)
    #: If it is out of date, the tables in which that starts. Their own sources are up to date.
    stale_from: list[str] = field(default_factory=list)
    published_by: Run | None = None
    #: The last try for it, if that failed.
    failed: Run | None = None
    #: A backfill's try that has failed before it came to this partition.
    not_reached_by: Run | None = None
    #: Also if it is out of date, which its state says first.
    is_edited: bool = False

    @property
    def findings(self) -> list[str]:
        """Those of FINDINGS that apply to it."""
        applies = {
            FAILED: self.failed is not None,
            NOT_REACHED: self.not_reached_by is not None and self.failed is None,
            State.EDITED: self.is_edited,
            EMPTY: self.state is not State.MISSING and not self.rows,
        }
        return [name for name in FINDINGS if name == self.state or applies.get(name)]


@dataclass(frozen=True)
class TableStatus:
    uri: str
    version: int
    rows: int
    bytes: int
    as_of: str
    columns: list[str]
    partitions: list[PartitionStatus]
    #: Its name in the catalog, or else its URI.
    name: str
    #: Newest first.
    recent_runs: list[RecentRun]
    #: For a table without partitions, if a run has written it as a whole.
    all_rows: PartitionStatus | None = None
    #: The URI of each table that its partitions were compared with → the version that it had.
    compared_with: dict[str, int] = field(default_factory=dict)

    @classmethod
    def unknown(cls, table: TableRef) -> Self:
        """Stands for a table that cannot be opened now."""
        return cls(table.uri, 0, 0, 0, datetime.now(UTC).isoformat(), [], [], table.name, [])

    @property
    def parts(self) -> list[PartitionStatus]:
        """A table that is written as a whole counts as one partition, without columns."""
        if self.all_rows:
            return [self.all_rows]
        return self.partitions

    @property
    def stale_from(self) -> list[str]:
        """The tables whose jobs must run first. It is empty unless something is out of date."""
        return list(dict.fromkeys(name for each in self.parts for name in each.stale_from))

    @property
    def stale_above(self) -> list[str]:
        """Those of them that are further up."""
        return [name for name in self.stale_from if name != self.name]

    @property
    def headline(self) -> str:
        return f"{self.name} has {counted(self.rows, 'row')} and {size_text(self.bytes)} at version {self.version}."

    def having(self, state: State) -> list[PartitionText]:
        return [each.partition for each in self.parts if each.state is state]

    @property
    def failed(self) -> list[PartitionText]:
        return [each.partition for each in self.parts if each.failed]

    def found(self, finding: str) -> list[PartitionText]:
        return [each.partition for each in self.parts if finding in each.findings]

    def by_state(self) -> dict[str, list[Any]]:
        """Returns the partitions under keys such as `out_of_date`, and `stale_from`. One may be under several."""
        lists: dict[str, list[Any]] = {State.UP_TO_DATE.value: self.having(State.UP_TO_DATE)}
        lists |= {finding: self.found(finding) for finding in FINDINGS}
        lists["to_compute"] = [
            each.partition for each in self.partitions if _TO_COMPUTE.intersection(each.findings)
        ]
        lists["stale_from"] = self.stale_from
        return {name.replace(" ", "_"): partitions for name, partitions in lists.items()}

    @cached_property
    def timeline(self) -> Timeline | None:
        return timeline_of([each.partition for each in self.partitions])

    def label(self, partitions: list[PartitionText]) -> str:
        """Returns some of its partitions as people read them. Of a long list, it keeps the last."""
        if self.all_rows:
            return "all rows"
        if self.timeline:
            labels = self.timeline.ranges(partitions)
        else:
            labels = list(map(partition_label, partitions))
        text = "; ".join(labels[-_MOST_LABELS:])
        if len(labels) > _MOST_LABELS:
            return f"{text}; and earlier ones"
        return text

    def describe(self, findings: Iterable[str] = FINDINGS) -> list[str]:
        """Returns a sentence such as "Missing: ds=2026-01-03." for each of these that it has."""
        found = {finding: self.found(finding) for finding in findings}
        sentences = [f"{name.capitalize()}: {self.label(each)}." for name, each in found.items() if each]
        if State.OUT_OF_DATE in found and self.stale_above:
            sentences.append(f"The staleness starts in {', '.join(self.stale_from)}.")
        return sentences
