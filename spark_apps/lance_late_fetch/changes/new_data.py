"""Looking for new data."""

from collections.abc import Mapping
from dataclasses import dataclass

import lance

from lance_late_fetch.errors import STORE_ERRORS, JobError, brief, choices
from lance_late_fetch.spec.pin import Pin
from lance_late_fetch.spec.table import Location
from lance_late_fetch.table import history
from lance_late_fetch.table import pins as tables
from lance_late_fetch.writing.destination import find_name
from lance_late_fetch.writing.partition import Partition, typed_value


@dataclass(frozen=True)
class MatchingRows:
    #: Column → value, as text.
    partition: Mapping[str, str]
    filter: str | None
    min_rows: int


def look(location: Location, seen: Pin | None, wanted: MatchingRows | None = None) -> tuple[Pin | None, bool]:
    """The latest version, and whether its rows differ from those `seen` and include those `wanted`.

    A table that does not exist yet has no version and no news.
    """
    head = tables.open_if_exists(location)
    if head is None:
        return seen, False
    try:
        latest = tables.pin_of(head, location)
        # Without a commit id it is a mere version number, which the table may have yet to reach.
        if seen and seen.version >= head.version and seen.commit_id in (None, latest.commit_id):
            return seen, False
        if seen is None or tables.is_same_table(seen, location) is False:
            is_changed = head.count_rows() > 0
        else:
            is_changed = history.rows_changed(head, seen.version)
        return latest, is_changed and (wanted is None or _has(head, wanted))
    except STORE_ERRORS as error:
        raise tables.store_error(f"Cannot read {location.uri}", error, location) from None


def _has(head: lance.LanceDataset, wanted: MatchingRows) -> bool:
    values = {}
    for column, value in wanted.partition.items():
        name = find_name(column, head.schema.names)
        if name is None:
            raise JobError(f"{head.uri} has no column {column!r}. {choices(column, head.schema.names)}")
        values[name] = typed_value(value, head.schema.field(name))
    partition, rows = Partition(values), 0
    try:
        newest_first = head.get_fragments()[::-1]
        scanner = head.scanner(list(values), wanted.filter, fragments=newest_first, with_row_address=True)
        scanner.explain_plan()
    except ValueError as error:
        if "Invalid user input" not in str(error) and "Schema" not in str(error):
            raise
        raise JobError(f"Lance cannot apply the filter {wanted.filter!r}: {brief(error)}") from None
    return any(
        (rows := rows + partition.contains(batch).true_count) >= wanted.min_rows
        for batch in scanner.to_batches()
    )
