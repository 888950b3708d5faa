"""What a table holds, for people to read."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from lance_late_fetch.spec.values import PartitionText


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
    #: A day between the first and the last that has no rows and no run.
    MISSING = "missing"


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


@dataclass(frozen=True)
class TableStatus:
    uri: str
    version: int
    rows: int
    bytes: int
    as_of: str
    columns: list[str]
    partitions: list[PartitionStatus]

    def having(self, state: State) -> list[PartitionText]:
        return [each.partition for each in self.partitions if each.state is state]
