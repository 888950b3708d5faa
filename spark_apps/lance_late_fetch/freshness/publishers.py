"""Finds the runs that have replaced a partition."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from lance_late_fetch.commit.receipt_log import ReceiptLog
from lance_late_fetch.spec.modes import REPLACING
from lance_late_fetch.spec.receipt_formats import Entry
from lance_late_fetch.spec.scope import PartitionScope, PartitionsScope, columns_tag, is_of_whole_rows
from lance_late_fetch.spec.values import PartitionText
from lance_late_fetch.table.layout import ReceiptName


def partition_columns(log: ReceiptLog) -> list[str]:
    """Returns the columns by which the last run that replaced partitions has named them."""
    for entry in log.newest_first(lambda name: is_of_whole_rows(name.scope_tag)):
        if partitions := _replaced(entry):
            return sorted(partitions[0])
    return []


class Publishers:
    """Of the partitions by some columns. It reads one receipt for each, unless that run did not commit."""

    def __init__(self, log: ReceiptLog, columns: Sequence[str]) -> None:
        self._log, self._columns = log, sorted(columns)
        #: The receipts whose names tell which partition they are of.
        self._by_tag: defaultdict[str, list[ReceiptName]] = defaultdict(list)
        others, prefix = list[ReceiptName](), columns_tag(columns)
        for name in (name for name in log.names if is_of_whole_rows(name.scope_tag)):
            (
                self._by_tag[name.scope_tag]
                if name.scope_tag and name.scope_tag.startswith(prefix)
                else others
            ).append(name)
        #: Some of the columns → their values → the other receipts that name these.
        self._by_values: dict[tuple[str, ...], dict[tuple[str | None, ...], list[ReceiptName]]] = {}
        self._listed: list[PartitionText] = []
        for name, entry in log.read(others).items():
            for partition in _replaced(entry):
                shared = tuple(column for column in self._columns if column in partition)
                values = self._by_values.setdefault(shared, {})
                values.setdefault(tuple(map(partition.__getitem__, shared)), []).append(name)
                if sorted(partition) == self._columns:
                    self._listed.append(partition)

    def partitions(self) -> list[PartitionText]:
        """Returns each partition that a run has named, whether it committed or not."""
        newest = self._log.read([names[-1] for names in self._by_tag.values()]).values()
        named = [*self._listed, *(partition for entry in newest for partition in _replaced(entry))]
        return list({PartitionScope(partition).tag: partition for partition in named}.values())

    def of(self, partition: PartitionText) -> Iterator[Entry]:
        """Yields the attempts that set out to replace all or part of a partition, newest first."""
        names = set(self._by_tag.get(PartitionScope(partition).tag, ()))
        for shared, by_values in self._by_values.items():
            names.update(by_values.get(tuple(map(partition.__getitem__, shared)), ()))
        for name in sorted(names, reverse=True):
            yield from filter(_replaced, self._log.read([name]).values())


def _replaced(entry: Entry) -> list[PartitionText]:
    if entry.receipt.operation in REPLACING and isinstance(entry.scope, PartitionScope | PartitionsScope):
        return list(map(dict, entry.scope.partitions))
    return []
