"""Follows a table's sources all the way up, to the tables in which staleness starts."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import pyarrow as pa

from lance_late_fetch.changes.selected_rows import Answer
from lance_late_fetch.commit.receipt_log import ReceiptLog
from lance_late_fetch.freshness.check import Freshness, Published
from lance_late_fetch.freshness.status import until, with_files
from lance_late_fetch.reading.conditions import Condition, Range, comparable, conditions_in
from lance_late_fetch.reading.listings import FilesHash
from lance_late_fetch.reading.partition import partition_in
from lance_late_fetch.reading.statistics import Statistics
from lance_late_fetch.spec.pin import Pin
from lance_late_fetch.spec.reads import Selection
from lance_late_fetch.spec.table import TableRef, folder_of
from lance_late_fetch.table.history import History


class _Stale(NamedTuple):
    """A partition that is out of date."""

    #: By column.
    values: dict[str, Range]
    starts_in: list[str]

    def may_meet(self, conditions: Sequence[Condition]) -> bool:
        return all(
            each.may_hold_in(self.values[each.column]) for each in conditions if each.column in self.values
        )


class Upstream:
    """Looks at each table once, so it also comes to an end where tables read each other."""

    def __init__(
        self,
        start: TableRef,
        latest: Callable[[TableRef], History | None],
        files_hash: FilesHash,
        deadline: float,
    ) -> None:
        self._deadline = deadline
        self._latest = latest
        self._files_hash = files_hash
        self._stale: dict[str, list[_Stale]] = {folder_of(start.uri): []}

    def stale_above(self, published: Published) -> list[str]:
        """Implements StaleAbove."""
        run = published.publication
        found = []
        for name, source in run.sources.items():
            if "version" not in source:
                continue
            selections = run.reads.selections.get(name, []) if run.reads else [Selection()]
            scans = [conditions_in(selection.filters) for selection in selections]
            for stale in self._stale_in(Pin.from_json(source).table):
                if any(map(stale.may_meet, scans)):
                    found += stale.starts_in
        return list(dict.fromkeys(found))

    def _stale_in(self, table: TableRef) -> list[_Stale]:
        key = folder_of(table.uri)
        if key not in self._stale:
            self._stale[key] = []
            history = self._latest(table)
            if history is not None:
                with history.store.access("read"):
                    self._stale[key] = self._look_at(history)
        return self._stale[key]

    def _look_at(self, history: History) -> list[_Stale]:
        freshness = Freshness(ReceiptLog(history.store), Statistics(history.store))
        stale = []
        for partition in until(self._deadline, freshness.named()):
            published = freshness.check(partition, lambda _, pin: self._latest(pin.table))
            typed = partition_in(history.head.schema, partition)
            if published is None or typed is None:
                continue
            starts_in = self.stale_above(published)
            if not starts_in and with_files(published, self._files_hash).input is Answer.CHANGED:
                starts_in = [history.store.table.name]
            if starts_in:
                values = {column: _range_of(value) for column, value in typed.values.items()}
                stale.append(_Stale(values, starts_in))
        return stale


def _range_of(value: pa.Scalar) -> Range:
    if not value.is_valid:
        return None, None, True
    (only,) = comparable(pa.array([value]))
    return only, only, False
