"""Takes the values that could be those of deleted rows out of the receipts, and out of the copies of them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import pyarrow as pa

from lance_late_fetch.commit.receipt_log import ReceiptLog
from lance_late_fetch.freshness.check import Freshness
from lance_late_fetch.freshness.publishers import partition_columns
from lance_late_fetch.freshness.record import Record
from lance_late_fetch.reading.conditions import is_comparable, is_like_a_date, on_dates_only
from lance_late_fetch.reading.partition import Partitions, distinct_rows, partition_type
from lance_late_fetch.reading.statistics import Statistics
from lance_late_fetch.spec.increment import COLUMN as INCREMENT
from lance_late_fetch.spec.receipt_formats import Entry
from lance_late_fetch.spec.scope import PartitionsScope, UnknownScope
from lance_late_fetch.table.store import Store

_ERASED = "(erased)"


def erase_values(store: Store) -> None:
    """Call it before the old versions go. It checks each partition once more, so that the next check needs none."""
    log = ReceiptLog(store)
    columns = partition_columns(log)
    freshness = Freshness(ReceiptLog(store), lambda name, pin: None, Statistics(None, columns))
    for partition in freshness.publishers(columns).partitions() if columns else ():
        freshness.check(partition)
    freshness.save()
    if (record := Record.read(store)).checked:
        replace(record, receipts={}).write(store)
    eraser = _Eraser(store)
    for entry in log.entries():
        if (erased := eraser.applied_to(entry)) != entry:
            log.store_entry(erased)


class _Eraser:
    def __init__(self, store: Store) -> None:
        self._head, self._values_of = store.head(), cache(self._read_values)

    def applied_to(self, entry: Entry) -> Entry:
        """Keeps dates, and the partition values that rows still have. It widens the record of what was read."""
        receipt, scope, reads = entry.receipt, entry.scope, entry.reads
        if not self._is_live(receipt.partition):
            receipt, scope = (
                replace(receipt, partition=dict.fromkeys(receipt.partition, _ERASED)),
                UnknownScope(),
            )
        if isinstance(scope, PartitionsScope):
            kept = [
                pair
                for pair in zip(receipt.partitions, receipt.partition_rows, strict=True)
                if self._is_live(pair[0])
            ]
            receipt = replace(
                receipt,
                partitions=[partition for partition, _ in kept],
                partition_rows=[rows for _, rows in kept],
                skipped=list(filter(self._is_live, receipt.skipped)),
            )
            scope = PartitionsScope(receipt.partitions)
        reads = reads and replace(reads, selections=on_dates_only(reads.selections))
        return replace(entry, receipt=receipt, scope=scope, reads=reads)

    def _is_live(self, partition: Mapping[str, str | None]) -> bool:
        return all(
            value is None or column == INCREMENT or is_like_a_date(value) or value in self._values_of(column)
            for column, value in partition.items()
        )

    def _read_values(self, column: str) -> set[str | None]:
        if column not in self._head.schema.names or not is_comparable(
            (field := self._head.schema.field(column)).type
        ):
            return set()
        schema = pa.schema([(column, partition_type(field))])
        batches = self._head.to_batches([column])
        return {
            each[column] for batch in batches for each in Partitions(distinct_rows(batch, schema)[0]).texts
        }
