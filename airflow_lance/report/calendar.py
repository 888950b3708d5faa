"""Lays out partitions that are hours, days, weeks or months."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from airflow_lance.report.marks import Mark
from lance_late_fetch.spec.status import PartitionStatus
from lance_late_fetch.spec.timeline import Grain

#: Of the days before these, a table of hours shows only those that need a look.
DAYS_OF_HOURS = 60


@dataclass(frozen=True)
class Cell:
    status: PartitionStatus
    #: None if it has no place in the calendar.
    moment: datetime | None
    #: The most urgent first.
    marks: list[Mark]
    #: Where a click leads: to its remedy, its task, or its row in the list.
    address: str | None
    #: What to do there.
    hint: str
    #: The id of its row, if it is in the list.
    anchor: str | None

    @property
    def short_rows(self) -> str:
        """Has at most four characters."""
        rows = float(self.status.rows)
        for unit in ("", "k", "M", "G"):
            if rows < 999.5:
                if unit and rows < 9.95:
                    return f"{rows:.1f}{unit}"
                return f"{rows:.0f}{unit}"
            rows /= 1000
        return f"{rows:.0f}T"


class Patterns(NamedTuple):
    """For `strftime`. Neighbours with the same text share a heading."""

    heading: str
    block: str
    cell: str
    in_full: str


PATTERNS = {
    Grain.HOUR: Patterns("%B %Y", "%A, %B %d", "%H", "%Y-%m-%d %H:00"),
    Grain.DAY: Patterns("%Y", "%B", "%d", "%Y-%m-%d"),
    Grain.WEEK: Patterns("%Y", "", "%b %d", "%Y-%m-%d"),
    Grain.MONTH: Patterns("%Y", "", "%b", "%Y-%m"),
}


class Block(NamedTuple):
    title: str
    cells: list[Cell]


class Section(NamedTuple):
    heading: str
    blocks: list[Block]


def sections(cells: Sequence[Cell], grain: Grain) -> list[Section]:
    """Takes the cells that have a moment, in order. Returns the latest section first."""
    patterns = PATTERNS[grain]
    if grain is Grain.HOUR:
        cells = _recent_or_urgent(cells)
    return [
        Section(heading, _grouped(group, patterns.block))
        for heading, group in reversed(_grouped(cells, patterns.heading))
    ]


def _recent_or_urgent(hours: Sequence[Cell]) -> list[Cell]:
    days = [day.cells for day in _grouped(hours, "%Y-%m-%d")]
    earlier = days[:-DAYS_OF_HOURS]
    urgent = [day for day in earlier if any(mark.is_urgent for cell in day for mark in cell.marks)]
    return list(itertools.chain(*urgent, *days[-DAYS_OF_HOURS:]))


def _grouped(cells: Sequence[Cell], pattern: str) -> list[Block]:
    def title(cell: Cell) -> str:
        assert cell.moment is not None
        return cell.moment.strftime(pattern)

    return [Block(text, list(group)) for text, group in itertools.groupby(cells, title)]
