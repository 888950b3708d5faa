"""The commit protocol, which docs/commit-protocol.md sets out. No executor runs it."""

import contextlib
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import lance

from lance_late_fetch.commit.receipt_log import ATTEMPT_PROPERTY, Entry, Footprint, Ledger, Name, Outcome
from lance_late_fetch.errors import STORE_ERRORS, JobError, LateFetchError, TransientError, brief
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.table import Location
from lance_late_fetch.table import pins as tables
from lance_late_fetch.table.contention import is_conflict, rounds
from lance_late_fetch.table.parallel import read_each

log = logging.getLogger(__name__)

_STORE_ERRORS_TOLERATED = 3
_FILES_PER_LISTING = 1000


class Change(Protocol):
    """What a run has staged."""

    @property
    def files(self) -> Sequence[str]:
        """The data files that the commit will refer to."""

    @property
    def footprint(self) -> Footprint:
        """The rows that it changes, if it changes only some of their columns."""

    def plan(self, head: lance.LanceDataset | None) -> lance.LanceOperation.BaseOperation | None:
        """The operation to commit on `head`, or None if it had to stage files anew."""


def commit(location: Location, receipt: Receipt, change: Change) -> Receipt:
    """Commits the change once, or not at all."""
    try:
        return _Committer(location, receipt, change).run()
    except STORE_ERRORS as error:
        raise tables.store_error(f"Cannot commit to {location.uri}", error, location) from None


class _Committer:
    def __init__(self, location: Location, receipt: Receipt, change: Change) -> None:
        self._location, self._change, self._ledger = location, change, Ledger(location)
        self._entry = Entry(receipt, self._head_version(), next(iter(change.files), None), change.footprint)
        self._request_may_be_in_flight = False

    def run(self) -> Receipt:
        start = time.monotonic()
        self._ledger.store(self._entry)
        try:
            receipt = self._commit()
        except LateFetchError:
            self._give_up()
            raise
        if receipt.attempt_id != self._entry.receipt.attempt_id:
            self._give_up()
            return receipt
        receipt = replace(receipt, seconds=round(receipt.seconds + time.monotonic() - start, 3))
        try:
            self._ledger.store(replace(self._entry, receipt=receipt))
        except STORE_ERRORS as error:  # the first receipt and the commit's own mark tell the same
            log.warning("Committed, but could not add the version to the receipt: %s", brief(error))
        return receipt

    def _commit(self) -> Receipt:
        store_errors = 0
        for _ in rounds(f"commit to {self._location.uri}"):
            # Before the head is read: the less happens between that and the commit, the fewer conflicts.
            missing = self._missing_files()
            head = tables.open_if_exists(self._location)
            if receipt := self._check_ledger(head):
                return receipt
            if missing:
                raise TransientError(
                    f"{len(missing)} staged files, such as {missing[0]}, are not in {self._location.uri}, "
                    "so nothing was published. Driver and executors must see the same storage, and no "
                    "cleanup with delete_unverified may run meanwhile."
                )
            try:
                operation = self._change.plan(head)
                if operation is None:
                    self._entry = replace(self._entry, witness=next(iter(self._change.files), None))
                    self._ledger.store(self._entry)
                    continue
                mark = {ATTEMPT_PROPERTY: self._entry.receipt.attempt_id}
                lance.LanceDataset.commit(
                    self._location.uri,  # not `head`: by URI, Lance fails if that version was cleaned away
                    lance.Transaction(_version(head), operation, transaction_properties=mark),
                    max_retries=0,
                    storage_options=self._location.storage_options,
                )
            except STORE_ERRORS as error:
                # The reply may have been lost, so the next round first looks for this very commit.
                self._request_may_be_in_flight |= not is_conflict(error)
                overtaken = is_conflict(error) or self._head_version() != _version(head)
                if not overtaken and (store_errors := store_errors + 1) > _STORE_ERRORS_TOLERATED:
                    raise
                continue
            outcome, receipt = self._entry.settle(tables.open_latest(self._location))
            if outcome is Outcome.COMMITTED:
                return receipt
        raise AssertionError("rounds() ends by raising")

    def _check_ledger(self, head: lance.LanceDataset | None) -> Receipt | None:
        """Returns this run's receipt if a try has committed. Raises if a later attempt has."""
        mine, my_name = self._entry.receipt, Name.of(self._entry.receipt)
        relevant = self._ledger.entries(
            lambda name: (
                name.started >= my_name.started
                or name.task_key == mine.task_key
                or name.run_key == mine.run_key
            )
        )
        for entry in relevant if head is not None else ():
            if entry.receipt.run_key == mine.run_key:
                outcome, receipt = entry.settle(head)
                if outcome is Outcome.COMMITTED:
                    return receipt
        for entry in relevant:
            other = entry.receipt
            rival = _started_after(other, mine) and entry.overlaps(self._entry)
            if rival and (outcome := entry.settle(head)[0]) is not Outcome.NOT_COMMITTED:
                has = "has" if outcome is Outcome.COMMITTED else "may have"
                if mine.increment:
                    raise TransientError(
                        f"{other.author}, which started later, {has} published {other.scope} of "
                        f"{self._location.uri}, so nothing was changed. A retry, or the next run, takes the "
                        "rows that are still missing."
                    )
                raise JobError(
                    f"Superseded: {other.author}, which started later ({other.started_at}), {has} published "
                    f"{other.scope} of {self._location.uri}. Nothing was changed. Run this again to replace those rows."
                )
        return None

    def _missing_files(self) -> list[str]:
        files = self._change.files
        if len(files) > _FILES_PER_LISTING:
            return sorted(
                set(files) - {path.removeprefix("data/") for path in self._ledger.files.list("data")}
            )
        found = read_each(self._location, lambda path: self._ledger.files.contains(f"data/{path}"), files)
        return [path for path, exists in zip(files, found, strict=True) if not exists]

    def _head_version(self) -> int:
        return _version(tables.open_if_exists(self._location))

    def _give_up(self) -> None:
        """Removes what this attempt left, unless a commit may refer to it."""
        with contextlib.suppress(*STORE_ERRORS, TransientError):
            outcome, _ = self._entry.settle(tables.open_if_exists(self._location))
            if outcome is Outcome.NOT_COMMITTED and not self._request_may_be_in_flight:
                self._ledger.withdraw(self._entry)
                self._ledger.delete_staged(self._change.files)


def _version(head: lance.LanceDataset | None) -> int:
    return 0 if head is None else head.version


def _started_after(other: Receipt, mine: Receipt) -> bool:
    by_clock = (Name.of(other).started, other.attempt_id) > (Name.of(mine).started, mine.attempt_id)
    if other.task_key == mine.task_key and other.try_number != mine.try_number:
        # A series' last increment is found by the clock alone.
        return other.try_number > mine.try_number or (by_clock and mine.increment is not None)
    return by_clock
