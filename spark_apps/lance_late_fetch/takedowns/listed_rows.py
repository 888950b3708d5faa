"""Finds and deletes the rows of a table that have a listed key.

A table's config says up to which takedown its rows have been deleted. A restore takes that note back with the rows,
and a takedown that dies never writes it. Either way the next run sees that it is behind, and deletes them first.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import lance
import numpy as np

from lance_late_fetch.changes.walk import changes_since
from lance_late_fetch.commit.atomicity import conflict_token
from lance_late_fetch.reading.addresses import ADDRESS, OFFSET_MASK, Addresses, addresses_of
from lance_late_fetch.reading.fetch import BATCH_BYTES
from lance_late_fetch.reading.source import Table
from lance_late_fetch.reading.takedown_list import SWEPT_UP_TO, Header, ListedKeys, TakedownList, is_swept
from lance_late_fetch.spec.values import counted
from lance_late_fetch.table.effects import ATTEMPT_PROPERTY, KEEPS_ROWS_PROPERTY, SWEEP, Effect
from lance_late_fetch.table.fragments import fragment_at, ids_by_state, state_of
from lance_late_fetch.table.history import History
from lance_late_fetch.table.pins import pin_of
from lance_late_fetch.table.rounds import despite_conflicts
from lance_late_fetch.table.store import Store
from lance_late_fetch.writing.removal import Planned, Removal, removal_of, without_rows

log = logging.getLogger(__name__)

#: Calls a function once for each share of some fragment ids.
Spread = Callable[[Callable[[Sequence[int]], Any], Sequence[int]], list[Any]]


def in_this_process(function: Callable[[Sequence[int]], Any], fragment_ids: Sequence[int]) -> list[Any]:
    return [function(fragment_ids)]


class ListedRows:
    """Plans their removal. After a conflict, it reads only the fragments that changed."""

    def __init__(self, store: Store, spread: Spread) -> None:
        self._store = store
        self._spread = spread
        self._planned: Planned = {}
        #: Of the list that the last plan was made for.
        self.header: Header | None = None

    def plan(self, head: lance.LanceDataset, takedowns: TakedownList) -> Removal:
        if takedowns.header != self.header:
            self._planned = {}
            self.header = takedowns.header
        listed = takedowns.in_version(head)
        if listed is None:
            return Removal([], [], 0)
        states = ids_by_state(head)
        unread = [number for state, number in states.items() if state not in self._planned]
        table = Table(pin_of(head, self._store), self._store)
        for planned in self._spread(partial(_plan_share, table, listed), unread) if unread else ():
            self._planned |= planned
        return removal_of(states, self._planned)


def sweep(store: Store, spread: Spread = in_this_process) -> None:
    """Deletes the listed rows, in a commit that conflicts with that of every run which has not seen the list."""
    rows = ListedRows(store, spread)

    def delete() -> int | None:
        head = store.head()
        takedowns = TakedownList.of(store)
        if takedowns is None:
            return None
        removal = rows.plan(head, takedowns)
        if removal.rows:
            log.warning(
                "Deleting %s of %s whose keys were taken down.", counted(removal.rows, "row"), store.uri
            )
        return store.commit(_transaction(head, removal)).version

    version = despite_conflicts(store, "delete the listed rows of", delete)
    if version is not None and rows.header is not None:
        note_swept(store, version, rows.header)


def note_swept(store: Store, version: int, header: Header) -> None:
    """Notes that a version has no row with a key of that list."""

    def note() -> None:
        head = store.head()
        is_restored = changes_since(History(store, head), version).has(Effect.RESTORED)
        if not (is_restored or is_swept(head, header)):
            head.update_config({SWEPT_UP_TO: str(header.additions)})

    despite_conflicts(store, "note the takedown in", note)


def count_listed(table: Table, listed: ListedKeys, fragment_ids: Sequence[int]) -> int:
    with table.store.access("read"):
        return sum(len(_listed_offsets(fragment_at(table.open(), number), listed)) for number in fragment_ids)


def _transaction(head: lance.LanceDataset, removal: Removal) -> lance.Transaction:
    properties = {ATTEMPT_PROPERTY: SWEEP}
    if not removal.rows:
        properties[KEEPS_ROWS_PROPERTY] = "true"
    # A run that commits without the token lists the first fragment instead.
    first = set(sorted(head.fragment_ids())[:1]) - {
        *removal.removed_ids,
        *(each.id for each in removal.updated),
    }
    updated = [*removal.updated, *(fragment_at(head, number).metadata for number in first)]
    operation = lance.LanceOperation.Update(
        removal.removed_ids, updated, inserted_rows_filter=conflict_token()
    )
    return lance.Transaction(head.version, operation, transaction_properties=properties)


def _plan_share(table: Table, listed: ListedKeys, fragment_ids: Sequence[int]) -> Planned:
    with table.store.access("write to"):
        fragments = [fragment_at(table.open(), number) for number in fragment_ids]
        return {
            state_of(each.metadata): without_rows(each, _listed_offsets(each, listed)) for each in fragments
        }


def _listed_offsets(fragment: lance.LanceFragment, listed: ListedKeys) -> Addresses:
    batches = fragment.to_batches(columns=listed.columns, with_row_address=True, batch_size_bytes=BATCH_BYTES)
    found = [addresses_of(batch[ADDRESS])[listed.among(batch, batch.num_rows)] for batch in batches]
    return np.asarray(np.concatenate([np.empty(0, np.int64), *found]) & OFFSET_MASK)
