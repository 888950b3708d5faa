"""The values that users give as parameters and as partitions, and their form in JSON."""

import base64
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any

from lance_late_fetch.errors import JobError

Value = str | bool | int | float | Decimal | bytes | date | datetime | list["Value"] | None
PartitionValue = str | bool | int | date | datetime | None
#: Column → value as text, or None for null.
PartitionText = dict[str, str | None]

#: The most partitions of one backfill, or of one run with dynamic partitions.
MOST_PARTITIONS = 10_000
_MOST_LABELS = 20

_PARSERS: dict[str, Callable[[str], Value]] = {
    "float": float,
    "decimal": Decimal,
    "bytes": base64.b64decode,
    "date": date.fromisoformat,
    "timestamp": datetime.fromisoformat,
}


@dataclass(frozen=True)
class Exactly:
    """A partition value that is meant as it is, such as `Exactly("")` or `Exactly(None)` for null.

    Without it these are refused, because they are what a template gives when its variable is missing.
    """

    value: PartitionValue


def plain(value: object, what: str) -> Value:
    """Converts a value to a standard type. The cluster has neither pendulum nor the user's classes."""
    if isinstance(value, datetime):
        try:
            moment = value.astimezone(UTC) if value.tzinfo else value
        except OverflowError:
            raise JobError(
                f"The {what} is outside the years 1 to 9999 in UTC. Give a time within them."
            ) from None
        return datetime(*moment.timetuple()[:6], moment.microsecond, tzinfo=UTC)
    if isinstance(value, date):
        return date(value.year, value.month, value.day)
    if isinstance(value, list | tuple):
        return [plain(item, what) for item in value]
    if isinstance(value, str):
        return "".join(value)
    if value is None or isinstance(value, bool | Decimal | bytes):
        return value
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value)
    raise JobError(
        f"The {what} is a {type(value).__name__}. "
        "Use a string, number, boolean, date, datetime, bytes, None or a list of those."
    )


def value_to_json(value: Value) -> Any:
    """Writes a type that JSON lacks as an object, such as `{"date": "2026-01-03"}`."""
    if isinstance(value, list):
        return [value_to_json(item) for item in value]
    if isinstance(value, date):
        return {"timestamp" if isinstance(value, datetime) else "date": value.isoformat()}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, Decimal | float):
        return {"decimal" if isinstance(value, Decimal) else "float": str(value)}
    return value


def value_from_json(data: Any) -> Any:
    if isinstance(data, list):
        return [value_from_json(item) for item in data]
    if isinstance(data, dict):
        ((kind, text),) = data.items()
        return _PARSERS[kind](text)
    return data


def partition_to_json(partition: Mapping[str, PartitionValue]) -> dict[str, Any]:
    return {column: value_to_json(value) for column, value in partition.items()}


def partition_from_json(data: Mapping[str, Any]) -> dict[str, PartitionValue]:
    return {column: value_from_json(value) for column, value in data.items()}


def partition_values(given: Mapping[str, object] | None) -> dict[str, PartitionValue]:
    """Checks a partition as the user gave it, and returns it with plain values."""
    partition: dict[str, PartitionValue] = {}
    for column, raw in sorted((given or {}).items()):
        value = plain(raw.value if isinstance(raw, Exactly) else raw, f"partition column {column!r}")
        is_blank = value is None or (isinstance(value, str) and value.strip() in ("", "None"))
        if is_blank and not isinstance(raw, Exactly):
            raise JobError(
                f"The value for partition column {column!r} is {value!r}. If it comes from a template, "
                "the run may have no logical date: trigger it with one, or pass the value as a parameter. "
                f"If you mean it, write Exactly({value!r})."
            )
        if not isinstance(value, str | int | date | None):
            raise JobError(
                f"The value for partition column {column!r} is a {type(value).__name__}. "
                "Use a string, an integer, a boolean, a date or a timestamp."
            )
        partition[column] = value
    return partition


def partition_text(value: PartitionValue) -> str | None:
    if value is None:
        return None
    if isinstance(value, date):
        return value.isoformat()
    return str(value)


def partition_label(partition: Mapping[str, str | None]) -> str:
    """Returns a partition as people read it, such as `ds=2026-01-03, lang=null`."""

    def shown(text: str | None) -> str:
        is_plain = text and text != "null" and text.isprintable() and text == text.strip()
        if text is None:
            return "null"
        if is_plain:
            return text
        return repr(text)

    return ", ".join(f"{column}={shown(text)}" for column, text in partition.items())


def partitions_label(partitions: Sequence[Mapping[str, str | None]]) -> str:
    """Returns partitions as people read them. A long list is cut short."""
    labels = as_ranges(partitions)
    more = ""
    if len(labels) > _MOST_LABELS:
        more = f"; and {len(labels) - _MOST_LABELS:,} more"
    return "; ".join(labels[:_MOST_LABELS]) + more


def as_ranges(partitions: Sequence[Mapping[str, str | None]]) -> list[str]:
    """Returns a label for each partition, but one such as `ds=2026-01-01..2026-01-30` for a run of days."""
    labels: list[str] = []
    previous = None
    for partition in partitions:
        day = day_of(partition)
        if day and previous and (day - previous).days == 1:
            labels[-1] = f"{labels[-1].partition('..')[0]}..{day}"
        else:
            labels.append(partition_label(partition))
        previous = day
    return labels


def in_order_of_values(partitions: Iterable[PartitionText]) -> list[PartitionText]:
    """Sorts partitions as people would, with 9 before 10."""

    def order(value: str | None) -> tuple[int, str]:
        text = "" if value is None else str(value)
        return int(text) if text.isdecimal() else 0, text

    return sorted(partitions, key=lambda partition: list(map(order, partition.values())))


def day_of(partition: Mapping[str, str | None]) -> date | None:
    """Returns the day, if the partition has one column and that is a date."""
    try:
        (text,) = partition.values()
        day = date.fromisoformat(text or "")
    except ValueError:
        return None
    if day.isoformat() != text:
        return None
    return day


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            if unit == "B":
                return f"{size:.0f} B"
            return f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def counted(count: int, noun: str) -> str:
    """Returns "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
