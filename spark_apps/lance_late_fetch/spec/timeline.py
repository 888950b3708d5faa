"""Tells from a table's partitions whether they are hours, days, weeks or months, and which of those are absent."""

import calendar
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Self

from lance_late_fetch.spec.values import PartitionText, partition_label

#: A longer gap comes of a stray date.
_LONGEST_GAP = timedelta(days=2 * 366)
_DAY_PATTERNS = ("%Y-%m-%d", "%Y%m%d", "%Y/%m/%d")
_MONTH_PATTERNS = ("%Y-%m", "%Y%m", "%Y/%m")
_WEEK_PATTERN = "%G-W%V"
_HOUR_PATTERNS = (
    *(f"%Y-%m-%d{gap}%H{rest}" for gap in " T" for rest in (":%M:%S+00:00", ":%M:%S", ":%M:%SZ", ":%M", "")),
    "%Y-%m-%d-%H",
    "%Y%m%d%H",
    "%Y%m%dT%H%M%S",
)
_HOUR_COLUMNS = ("hour", "hr", "hh", "h")
#: A number outside these years is no date.
_YEARS_OF_NUMBERS = range(1900, 2100)
_SAMPLED = 10
_LAST_DAY = 31


class Grain(StrEnum):
    HOUR = "hour"
    DAY = "day"
    WEEK = "week"
    MONTH = "month"


@dataclass(frozen=True)
class _Hours:
    """Counts them from the year 0 on."""

    def fitted_to(self, moments: Sequence[datetime]) -> Self:
        return self

    def number(self, moment: datetime) -> int | None:
        """Returns None for a moment between two."""
        number = moment.toordinal() * 24 + moment.hour
        return number if self.moment(number) == moment else None

    def moment(self, number: int) -> datetime:
        day, hour = divmod(number, 24)
        return datetime.fromordinal(day).replace(hour=hour, tzinfo=UTC)


@dataclass(frozen=True)
class _Months:
    """Counts one moment of each month. A month that is too short has it on its last day."""

    day: int = 1
    hour: int = 0

    def fitted_to(self, moments: Sequence[datetime]) -> "_Months":
        """Returns the one that counts the most of them. Of equals, it is the first or the last day."""
        counts = Counter(_Months(moment.day, moment.hour) for moment in moments)
        candidates = [_Months(), _Months(_LAST_DAY), *(each for each, _ in counts.most_common(1))]
        return max(candidates, key=lambda each: sum(each.number(moment) is not None for moment in moments))

    def number(self, moment: datetime) -> int | None:
        number = moment.year * 12 + moment.month - 1
        return number if self.moment(number) == moment else None

    def moment(self, number: int) -> datetime:
        year, month = divmod(number, 12)
        _, days = calendar.monthrange(year, month + 1)
        return datetime(year, month + 1, min(self.day, days), self.hour, tzinfo=UTC)


@dataclass(frozen=True)
class _Rhythm:
    grain: Grain
    unit: _Hours | _Months
    step: int
    #: It takes this many partitions, and this share of all, to believe in it.
    fewest: int
    share: float


_QUARTERS = (
    _Rhythm(Grain.MONTH, _Months(), 12, fewest=3, share=1),
    _Rhythm(Grain.MONTH, _Months(), 3, fewest=3, share=1),
)
_DAYS_OR_LONGER = (
    *_QUARTERS,
    _Rhythm(Grain.MONTH, _Months(), 1, fewest=2, share=0.75),
    _Rhythm(Grain.WEEK, _Hours(), 14 * 24, fewest=4, share=1),
    _Rhythm(Grain.WEEK, _Hours(), 7 * 24, fewest=2, share=0.75),
    _Rhythm(Grain.DAY, _Hours(), 24, fewest=1, share=0.75),
)
_HOURS = (
    *(_Rhythm(Grain.HOUR, _Hours(), step, fewest=4, share=1) for step in (12, 8, 6, 4, 3, 2)),
    _Rhythm(Grain.HOUR, _Hours(), 1, fewest=1, share=0.75),
)
_MONTHS = (*_QUARTERS, _Rhythm(Grain.MONTH, _Months(), 1, fewest=1, share=1))
_WEEKS = (_Rhythm(Grain.WEEK, _Hours(), 7 * 24, fewest=1, share=1),)


@dataclass(frozen=True)
class _Spelling:
    """How partitions write a time."""

    #: Column → its pattern for `strftime`.
    patterns: dict[str, str]
    #: Those that it can express, the longest first.
    rhythms: Sequence[_Rhythm]

    def partition(self, moment: datetime) -> PartitionText:
        return {
            column: moment.strftime(pattern.replace("%-H", str(moment.hour)))
            for column, pattern in self.patterns.items()
        }

    def moment(self, partition: PartitionText) -> datetime | None:
        texts = [partition.get(column) or "" for column in self.patterns]
        patterns = [pattern.replace("%-H", "%H") for pattern in self.patterns.values()]
        if patterns == [_WEEK_PATTERN]:  # strptime needs a day of the week
            texts.append("1")
            patterns.append("%u")
        try:
            moment = datetime.strptime(" ".join(texts), " ".join(patterns)).replace(tzinfo=UTC)
        except ValueError:
            return None
        if texts[0].isdecimal() and moment.year not in _YEARS_OF_NUMBERS:
            return None
        if self.partition(moment) != partition:
            return None
        return moment


@dataclass(frozen=True)
class Timeline:
    _spelling: _Spelling
    _rhythm: _Rhythm
    #: What is left of each partition's number, divided by the step. It tells the weekday of weeks, for example.
    _remainder: int

    @property
    def grain(self) -> Grain:
        return self._rhythm.grain

    def moment(self, partition: PartitionText) -> datetime | None:
        """Returns None for a partition that is not on it."""
        number = self._number(partition)
        if number is None:
            return None
        return self._rhythm.unit.moment(number)

    def gaps(self, partitions: Sequence[PartitionText]) -> Iterator[PartitionText]:
        """Yields those that are absent between two of these."""
        unit = self._rhythm.unit
        step = self._rhythm.step
        numbers = sorted(number for number in map(self._number, partitions) if number is not None)
        for before, after in itertools.pairwise(numbers):
            if unit.moment(after) - unit.moment(before) <= _LONGEST_GAP:
                for number in range(before + step, after, step):
                    yield self._spelling.partition(unit.moment(number))

    def ranges(self, partitions: Sequence[PartitionText]) -> list[str]:
        """Returns a label for each partition, but one such as `month=2026-01..2026-05` for neighbours."""
        groups: list[list[PartitionText]] = []
        expected = None
        for partition in partitions:
            number = self._number(partition)
            if number is not None and number == expected:
                groups[-1].append(partition)
            else:
                groups.append([partition])
            expected = None
            if number is not None:
                expected = number + self._rhythm.step
        return list(map(_range_label, groups))

    def _number(self, partition: PartitionText) -> int | None:
        moment = self._spelling.moment(partition)
        if moment is None:
            return None
        number = self._rhythm.unit.number(moment)
        if number is None or number % self._rhythm.step != self._remainder:
            return None
        return number


def timeline_of(partitions: Sequence[PartitionText]) -> Timeline | None:
    """Returns None unless the partitions are times."""
    spelling = _spelling_of(partitions)
    if spelling is None:
        return None
    moments = list(filter(None, map(spelling.moment, partitions)))
    fitted = {unit: unit.fitted_to(moments) for unit in (_Hours(), _Months())}
    for each in spelling.rhythms:
        rhythm = replace(each, unit=fitted[each.unit])
        numbers = map(rhythm.unit.number, moments)
        remainders = Counter(number % rhythm.step for number in numbers if number is not None)
        for remainder, count in remainders.most_common(1):
            if count >= max(rhythm.fewest, rhythm.share * len(moments)):
                return Timeline(spelling, rhythm, remainder)
    return None


def _spelling_of(partitions: Sequence[PartitionText]) -> _Spelling | None:
    """Returns the one that reads the most of a sample."""
    if not partitions:
        return None
    sample = [*partitions[:_SAMPLED], *partitions[:: len(partitions) // _SAMPLED + 1]]
    best = None
    most = 0
    for spelling in _spellings(list(partitions[0])):
        count = sum(spelling.moment(partition) is not None for partition in sample)
        if count > most:
            best = spelling
            most = count
    return best


def _spellings(columns: list[str]) -> Iterator[_Spelling]:
    if len(columns) == 1:
        (column,) = columns
        yield from (_Spelling({column: pattern}, _DAYS_OR_LONGER) for pattern in _DAY_PATTERNS)
        yield from (_Spelling({column: pattern}, _MONTHS) for pattern in _MONTH_PATTERNS)
        yield from (_Spelling({column: pattern}, (*_DAYS_OR_LONGER, *_HOURS)) for pattern in _HOUR_PATTERNS)
        yield _Spelling({column: _WEEK_PATTERN}, _WEEKS)
    elif len(columns) == 2:
        for day, hour in itertools.permutations(columns):
            if hour.lower() in _HOUR_COLUMNS:
                for of_day, of_hour in itertools.product(_DAY_PATTERNS, ("%H", "%-H")):
                    yield _Spelling({day: of_day, hour: of_hour}, _HOURS)


def _range_label(neighbours: Sequence[PartitionText]) -> str:
    first = partition_label(neighbours[0])
    last = neighbours[-1]
    if len(neighbours) == 1:
        return first
    if len(last) > 1:
        return f"{first} to {partition_label(last)}"
    (text,) = last.values()
    return f"{first}..{text}"
