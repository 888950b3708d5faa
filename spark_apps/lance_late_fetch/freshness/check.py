"""Checks a published partition: is it still in the target, and are the rows that it was made from unchanged?"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace

from lance_late_fetch.changes.changed_rows import SelectedRows
from lance_late_fetch.commit.receipt_log import Outcome, ReceiptLog
from lance_late_fetch.errors import JobError, LateFetchError
from lance_late_fetch.freshness.publishers import Publishers
from lance_late_fetch.freshness.record import Checked, Record
from lance_late_fetch.reading.partition import Partition, partition_in
from lance_late_fetch.reading.statistics import Statistics
from lance_late_fetch.spec.pin import Pin
from lance_late_fetch.spec.reads import Selection
from lance_late_fetch.spec.receipt_formats import Entry
from lance_late_fetch.spec.scope import PartitionScope
from lance_late_fetch.spec.table import folder_of
from lance_late_fetch.spec.values import PartitionText
from lance_late_fetch.table.effects import Effect
from lance_late_fetch.table.history import History, Mark

#: Returns the version to compare a run's source with, by its name and pin. None if that table cannot be reached.
Current = Callable[[str, Pin], History | None]


@dataclass(frozen=True)
class Published:
    partition: PartitionText
    #: Of the last run that replaced it.
    entry: Entry
    #: False if a cleanup has erased the proof that no restore has undone that run.
    is_proven: bool
    #: Whether something else has changed its rows since, such as a delete or a dropped column.
    is_edited: bool
    #: Source name → whether the rows that were read have changed. None if that cannot be told.
    inputs: dict[str, bool | None]
    #: Whether it had read its own table, and this very check has found those rows changed.
    newly_outdated_by_target: bool = False

    @property
    def is_out_of_date(self) -> bool | None:
        if any(self.inputs.values()):
            return True
        return False if self.is_proven and self.entry.reads and None not in self.inputs.values() else None


class Freshness:
    """Checks partitions against the head that the log has. Make calls on it within the target's `access`."""

    def __init__(self, log: ReceiptLog, current: Current, statistics: Statistics) -> None:
        self.log, self._current, self.statistics = log, current, statistics
        self._record = Record.read(log.store)
        log.preload(self._record.receipts)
        self._checked = dict(self._record.checked)
        self._publishers: dict[tuple[str, ...], Publishers] = {}
        self._compared: dict[tuple[str, str, Mark], bool | None] = {}

    def refresh(self) -> None:
        self.log.refresh()
        self._publishers, self._compared = {}, {}

    def publishers(self, columns: list[str]) -> Publishers:
        if (key := tuple(sorted(columns))) not in self._publishers:
            self._publishers[key] = Publishers(self.log, columns)
        return self._publishers[key]

    def check(self, partition: PartitionText) -> Published | None:
        """Returns None if the target has nothing that a run has published as this partition."""
        history, tag = self.log.history, PartitionScope(partition).tag
        rows = history and _rows_of(history, partition)
        for entry in self.publishers(list(partition)).of(partition) if history and rows else ():
            assert history and rows  # noqa: PT018
            known = self._checked.get(tag)
            known = known if known and known.attempt_id == entry.receipt.attempt_id else None
            if standing := self._standing(history, rows, entry, known):
                published, marks = self._with_inputs(history, Published(partition, *standing, {}), known)
                columns = (
                    known.columns if known else _columns(history, published.entry.receipt.target_version)
                )
                if published.is_proven:
                    changed = [name for name, has_changed in published.inputs.items() if has_changed]
                    self._checked[tag] = Checked(
                        entry.receipt.attempt_id, history.mark, published.is_edited, marks, changed, columns
                    )
                has_lost_a_column = not set(columns) <= set(_columns(history))
                return replace(published, is_edited=published.is_edited or has_lost_a_column)
        return None

    def save(self) -> None:
        """Keeps the checks for the next time. It never raises."""
        if self._checked != self._record.checked:
            attempts = {each.attempt_id for each in self._checked.values()}
            self._record = Record(dict(self._checked), self.log.copies(attempts))
            with contextlib.suppress(LateFetchError):
                self._record.write(self.log.store)
        self.statistics.save()

    def _standing(
        self, history: History, rows: Partition, entry: Entry, known: Checked | None
    ) -> tuple[Entry, bool, bool] | None:
        """Returns the entry with `is_proven` and `is_edited`, or None if its rows are not in the head."""
        selected = SelectedRows(Selection(tuple(rows.columns)), self.statistics.of(history.store), rows)
        has_changed = selected.changed(history, known.target) if known else None
        if known and has_changed is False and entry.receipt.target_version:
            return entry, True, known.is_edited
        settled = self.log.settle(entry)
        if not settled.outcome.may_stand:
            return None
        entry, version = replace(entry, receipt=settled.receipt), settled.receipt.target_version
        is_proven = settled.outcome is Outcome.COMMITTED
        if known and history.descends_from(known.target.version, known.target.commit_id, None):
            is_proven, version = True, known.target.version
        if version is None:
            return entry, False, False
        is_edited = selected.changed(
            history, Mark(entry.receipt.target_version or version, entry.receipt.target_commit_id)
        )
        if is_edited is False:
            return entry, True, False
        if any(step.effect is Effect.OVERWRITTEN for step in history.steps(version)):
            return None
        if is_edited is None:
            is_edited = bool(has_changed) or entry.receipt.rows_of(rows.text) not in (
                None,
                selected.count(history),
            )
        return entry, is_proven, is_edited

    def _with_inputs(
        self, target: History, published: Published, known: Checked | None
    ) -> tuple[Published, dict[str, Mark]]:
        """Compares each source. Also returns the versions at which the next check can start."""
        receipt, reads = published.entry.receipt, published.entry.reads
        inputs: dict[str, bool | None] = {}
        marks, is_new = dict(known.sources) if known else {}, False
        for name, selections in reads.selections.items() if reads else ():
            # A run that found its own target missing has no pin of it.
            pin = (
                Pin.from_json(receipt.sources[name])
                if name in receipt.sources
                else Pin(receipt.target_uri, 0)
            )
            is_own = folder_of(pin.uri) == folder_of(receipt.target_uri)
            history = target if is_own else self._current(name, pin)
            first = Mark(pin.version, pin.commit_id)
            since = marks.get(name, first)
            if known and name in known.changed:
                inputs[name] = True
            elif history is None:
                inputs[name] = None
            else:
                is_behind = history.head.version < since.version
                inputs[name] = self._compare(
                    receipt.attempt_id, name, selections, history, first if is_behind else since
                )
                if inputs[name] is False and not is_behind:
                    marks[name] = history.mark
                is_new |= is_own and bool(inputs[name])
        return replace(published, inputs=inputs, newly_outdated_by_target=is_new), marks

    def _compare(
        self, attempt_id: str, name: str, selections: list[Selection], history: History, since: Mark
    ) -> bool | None:
        key = attempt_id, name, since  # the partitions of one run share what it read
        if key not in self._compared:
            statistics = self.statistics.of(history.store)
            with history.store.access("read"):
                found = {
                    SelectedRows(selection, statistics).changed(history, since) for selection in selections
                }
            self._compared[key] = True if True in found else None if None in found else False
        return self._compared[key]


def _columns(history: History, version: int | None = None) -> list[str]:
    """Returns the columns of a version if it is still there, or else those of the head."""
    columns = history.columns(version if version and history.is_readable(version) else history.head.version)
    return [f"{number} {name}" for number, name in columns.items()]


def _rows_of(history: History, partition: PartitionText) -> Partition | None:
    """Returns None if the table has no such column, or one of another type."""
    try:
        return partition_in(history.head.schema, partition)
    except JobError:
        return None
