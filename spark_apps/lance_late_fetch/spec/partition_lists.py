"""Reads the partitions of a backfill, as users give them."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from typing import ClassVar

from lance_late_fetch.errors import JobError
from lance_late_fetch.spec.values import MOST_PARTITIONS, PartitionValue, partition_text, partition_values

_RANGE = re.compile(r"\s*(\d{4}-[\d-]+|None|)\s*\.\.\s*(\d{4}-[\d-]+|None|)\s*")
_NUMBERS = re.compile(r"\s*(\d+)\s*\.\.\s*(\d+)\s*")
_DATE = re.compile(r"(?<!\d)\d{4}[-/](\d\d?)[-/](\d\d?)(?!\d)")
_COMPACT_DAYS = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])([0-3]\d)?")


@dataclass
class Days:
    """Each day from the first to the last. See `days`."""

    template_fields: ClassVar[Sequence[str]] = ("first", "last")

    first: date | str
    last: date | str

    def values(self) -> list[str]:
        first = _day(self.first)
        last = _day(self.last)
        if first > last:
            raise JobError(f"The first day, {first}, is after the last, {last}. Swap them.")
        _require_few((last - first).days + 1)
        return [(first + timedelta(count)).isoformat() for count in range((last - first).days + 1)]


def days(first: date | str, last: date | str) -> Days:
    """Returns each day from `first` to `last`, both included, as text such as "2026-01-03". Both are templated."""
    return Days(first, last)


def parse_partitions(given: object) -> list[dict[str, PartitionValue]]:
    """Takes a list of partitions, or each column's values, of which it makes every combination."""
    listed: Sequence[object]
    if isinstance(given, Mapping) and given:
        columns = {column: _values(column, values) for column, values in given.items()}
        for column, values in columns.items():
            if any(isinstance(value, Mapping) for value in values):
                raise JobError(
                    f"The partitions have lists of partitions under keys such as {column!r}. Give one of those lists, "
                    f"as in status.output[{column!r}]."
                )
        _require_few(math.prod(map(len, columns.values())))
        listed = [dict(zip(columns, values, strict=True)) for values in itertools.product(*columns.values())]
    elif isinstance(given, list | tuple):
        listed = given
    else:
        listed = [given]
    found: dict[tuple[str | None, ...], dict[str, PartitionValue]] = {}
    for each in listed:
        if not isinstance(each, Mapping) or not each:
            raise JobError(
                f'The partitions have {each!r}. Give each column\'s values, as {{"ds": ["2026-01-01", …]}}, or a '
                'list such as [{"ds": "2026-01-01"}, …]. If they come from a task, see that it has returned them.'
            )
        partition = partition_values(each)
        first = next(iter(found.values()), None)
        if first and first.keys() != partition.keys():
            raise JobError(
                f"All partitions must name the same columns, not {list(first)} and {list(partition)}."
            )
        found.setdefault(tuple(map(partition_text, partition.values())), partition)
    _require_few(len(found))
    return list(found.values())


def _values(column: str, given: object) -> list[object]:
    if isinstance(given, Days):
        return list(given.values())
    if isinstance(given, str):
        match = _RANGE.fullmatch(given)
        if match:
            return list(Days(match[1], match[2]).values())
        match = _NUMBERS.fullmatch(given)
        if match and int(match[1]) <= int(match[2]):
            return list(_numbers(match[1], match[2]))
        if match or len(_DATE.findall(given)) > 1:
            raise JobError(
                f"{given!r} is no value of {column!r}. Give a range as FIRST..LAST, or each value on its own."
            )
        day = _DATE.fullmatch(given.strip())
        if day:
            if len(day[1] + day[2]) < len("MMDD"):
                raise JobError(
                    f"{given!r} would be another partition than the same day with two digits for month and day. Write "
                    f"it so, or if it is meant, as Exactly({given!r})."
                )
            return [given.strip()]
    if isinstance(given, set | frozenset):
        return sorted(given, key=str)
    if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping):
        return [
            value for each in itertools.islice(given, MOST_PARTITIONS + 1) for value in _values(column, each)
        ]
    return [given]


def _numbers(first: str, last: str) -> list[str]:
    """Returns a range of numbers. One between days or months, such as 20260131 or 202512, has only days or months."""
    if len(first) == len(last) and all(map(_COMPACT_DAYS.fullmatch, (first, last))):
        every_day = Days(
            *(end if len(end) == len("YYYYMMDD") else f"{end}01" for end in (first, last))
        ).values()
        return list(dict.fromkeys(day.replace("-", "")[: len(first)] for day in every_day))
    _require_few(int(last) - int(first) + 1)
    return [str(number).zfill(len(first)) for number in range(int(first), int(last) + 1)]


def _day(given: date | str) -> date:
    try:
        return datetime.fromisoformat(
            given.isoformat() if isinstance(given, date) else str(given).strip()
        ).date()
    except ValueError:
        raise JobError(f"A range of days has {given!r} as an end. Give a date such as 2026-01-03.") from None


def _require_few(count: int) -> None:
    if count > MOST_PARTITIONS:
        raise JobError(f"A backfill takes up to {MOST_PARTITIONS:,} partitions, and this has more. Split it.")
