"""What must hold for a revert that is not forced: it undoes no delete, and doubles or loses no key."""

from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from lance_late_fetch.changes.column_names import former_names
from lance_late_fetch.changes.rows import Rows
from lance_late_fetch.changes.selected_rows import rows_of
from lance_late_fetch.changes.walk import Changes, Stretch, changes_by, changes_since
from lance_late_fetch.commit.receipt_log import ReceiptLog
from lance_late_fetch.errors import JobError
from lance_late_fetch.modes.staging import Staging
from lance_late_fetch.reading.keys import KeyScan
from lance_late_fetch.reading.partition import Partition
from lance_late_fetch.reading.source import Table
from lance_late_fetch.reading.statistics import Statistics
from lance_late_fetch.spec.pin import Pin
from lance_late_fetch.spec.scope import may_be_of_rows
from lance_late_fetch.spec.values import counted, partition_label
from lance_late_fetch.table.effects import Effect
from lance_late_fetch.table.history import History, Step
from lance_late_fetch.table.pins import pin_of

_MAY_DELETE = (Effect.EDITED, Effect.UPDATED, Effect.UNKNOWN)
#: Of one key: its rows in the partition `then` and `now`, and `elsewhere` now. `moved` if it has been elsewhere.
_DOUBLED = "`then` + elsewhere > 1 AND `then` > now"
_LOST = "now > 0 AND `then` + elsewhere = 0 AND moved > 0"


@dataclass(frozen=True)
class NoDeleteSince:
    """No delete has removed a row of the partition since a version."""

    version: int
    partition: Partition

    def check(self, log: ReceiptLog) -> None:
        if log.history is None:
            return
        for step in reversed(changes_since(log.history, self.version).steps):
            if step.effect not in _MAY_DELETE or _is_by_another_mode(step, log):
                continue
            has_lost_rows = self._has_lost_rows(log.history, step)
            if has_lost_rows is not False:
                _refuse(
                    f"Version {step.after} of {log.store.uri} {'has' if has_lost_rows else 'may have'} deleted rows "
                    f"of {partition_label(self.partition.text)}, which a revert could bring back."
                )

    def _has_lost_rows(self, history: History, step: Step) -> bool | None:
        changes = changes_by(history, step.after)
        difference = changes and changes.net
        if not difference or difference.added is None or difference.removed is None:
            return None
        if not set(self.partition.columns) <= set(difference.removed.dataset.schema.names):
            return None
        rows = rows_of(self.partition, Statistics().of(history.store))
        return rows.count(difference.added) < rows.count(difference.removed)


def _is_by_another_mode(step: Step, log: ReceiptLog) -> bool:
    attempt_id = step.commit and step.commit.attempt_id
    if not attempt_id:
        return False
    entries = log.entries(lambda name: attempt_id.startswith(name.attempt))
    return not any(
        each.receipt.attempt_id == attempt_id and each.receipt.mode.removes_for_good for each in entries
    )


class KeysStayWhole:
    """Upserts move keys between partitions. Putting only one of those back must leave each key one row."""

    def __init__(self, staging: Staging, version: int, partition: Partition) -> None:
        self._staging = staging
        self._version = version
        self._partition = partition
        self._checked: Pin | None = None

    def check(self, log: ReceiptLog) -> None:
        history = log.history
        # What other programs append meanwhile counts as added after the revert, or they could starve it.
        if history is None or (self._checked and Changes(history, self._checked).only_others_appended):
            return
        changes = changes_since(history, self._version)
        for key, last_version in _upsert_keys(log).items():
            names = former_names(changes) or {}
            if all(names.get(column) == column for column in key):
                self._check_key(key, changes)
            elif last_version > self._version:
                self._refuse("may double or lose a key", key, "its columns have changed")
        self._checked = history.head_pin

    def _check_key(self, key: tuple[str, ...], changes: Changes) -> None:
        history = changes.history
        then, now = (Rows(history, v, history.fragments(v)) for v in (self._version, history.head.version))
        inside = partial(self._scan, key, is_inside=True)
        outside = partial(self._scan, key, is_inside=False)
        moved = [
            outside(then),
            *(outside(rows) for s in changes.stretches if (rows := self._moved_away(s, key))),
        ]
        scans = {"then": [inside(then)], "now": [inside(now)], "elsewhere": [outside(now)], "moved": moved}
        if not self._staging.count_keys(scans, f"({_DOUBLED}) OR ({_LOST})"):
            return
        doubled = self._staging.count_keys(scans, _DOUBLED)
        if doubled:
            self._refuse(f"would leave {counted(doubled, 'key')} twice", key, "they have rows elsewhere now")
        self._refuse("would lose keys", key, "they have moved there from another partition")

    def _moved_away(self, stretch: Stretch, key: tuple[str, ...]) -> Rows | None:
        """Returns the rows that an update has replaced."""
        if not stretch.effects & {Effect.UPDATED, Effect.UNKNOWN}:
            return None
        if stretch.has_cleaned_versions:
            self._refuse("may double or lose a key", key, "a cleanup hides which ones have moved")
        return stretch.difference.removed

    def _scan(self, key: tuple[str, ...], rows: Rows, *, is_inside: bool) -> KeyScan:
        """It reads whole fragments. A key that has stayed in one of them counts as elsewhere anyway."""
        store = self._staging.target
        table = Table(pin_of(rows.dataset, store), store)
        return KeyScan(table, key, rows.fragment_ids, partition=self._partition, is_inside=is_inside)

    def _refuse(self, what: str, key: tuple[str, ...], why: str) -> NoReturn:
        _refuse(
            f"{self._staging.target.uri} takes upserts by {', '.join(key)}. Reverting "
            f"{partition_label(self._partition.text)} {what}, because {why}."
        )


def _upsert_keys(log: ReceiptLog) -> dict[tuple[str, ...], int]:
    """Returns each key that an upsert has used on the table, with the last version that one made."""
    keys: dict[tuple[str, ...], int] = {}
    for entry in log.entries(lambda name: may_be_of_rows(name.scope_tag)):
        if entry.receipt.key and not entry.receipt.mode.removes_for_good:
            keys[tuple(entry.receipt.key)] = entry.receipt.target_version or log.version
    return keys


def _refuse(problem: str) -> NoReturn:
    raise JobError(f"{problem} Nothing was changed. If that is meant, set force=True.")
