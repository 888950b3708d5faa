"""The receipts in a target's folder: one small file for each attempt that reached its commit.

An attempt stores its receipt before it commits, and again afterwards with the version. The receipts are kept out
of the manifest, which every reader loads, and out of the folders that Lance cleans.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.receipt_formats import Entry
from lance_late_fetch.spec.scope import is_known_tag
from lance_late_fetch.table import layout
from lance_late_fetch.table.fragments import data_files
from lance_late_fetch.table.history import History
from lance_late_fetch.table.holds import protected_versions
from lance_late_fetch.table.layout import ReceiptName
from lance_late_fetch.table.store import Store

_FIRST_READ = 2


class Outcome(Enum):
    #: The commit led to the head.
    COMMITTED = auto()
    NOT_COMMITTED = auto()
    #: A restore has taken the commit back, so it counts as never made.
    UNDONE = auto()
    #: The versions that would tell were cleaned away.
    UNKNOWN = auto()

    @property
    def may_stand(self) -> bool:
        return self in (Outcome.COMMITTED, Outcome.UNKNOWN)


@dataclass(frozen=True)
class Settled:
    outcome: Outcome
    #: With its version, if the commit was found.
    receipt: Receipt


class ReceiptLog:
    """The target's head and receipts, as they were at the last `refresh`."""

    def __init__(self, store: Store) -> None:
        self.store = store
        #: None if the table does not exist.
        self.history: History | None = None
        #: Whether another attempt may be committing without the conflict token.
        self.is_contended = False
        #: In the order of their runs.
        self.names: list[ReceiptName] = []
        self._by_run: dict[str | None, list[ReceiptName]] = {}
        self._copies: Mapping[str, Mapping[str, Any]] = {}
        self._completed: dict[str, Entry] = {}
        self._paths: dict[str, str] = {}
        self.refresh()

    def refresh(self) -> None:
        # In this order: a receipt precedes its commit, so every commit in the head has its receipt listed.
        head = self.store.open()
        paths = self.store.list(layout.RECEIPTS)
        self.history = None if head is None else History(self.store, head, self.history)
        self.is_contended = any(map(layout.is_contention_marker, paths))
        self.names = sorted(ReceiptName.parse(path) for path in paths if path.endswith(".json"))
        self._by_run = {}
        for name in self.names:
            self._by_run.setdefault(name.run_key, []).append(name)
        # A later release that writes here would have written the newest receipt, or one with a name unlike ours.
        of_format_1 = [name for name in self.names if name.run_key and not name.scope_tag]
        unlike = [
            name
            for name in self.names
            if not name.run_key or (name.scope_tag and not is_known_tag(name.scope_tag))
        ]
        self._read([*self.names[-1:], *of_format_1[-1:], *unlike])

    @property
    def version(self) -> int:
        """The head's version, or 0 if the table does not exist."""
        return self.history.head.version if self.history else 0

    def store_entry(self, entry: Entry) -> None:
        self.store.write_json(self._path_of(entry), entry.to_json())

    def withdraw(self, entry: Entry) -> None:
        self.store.delete(self._path_of(entry))

    def entries(self, wanted: Callable[[ReceiptName], bool] = lambda _: True) -> list[Entry]:
        """Returns the entries in the order of their runs."""
        return self._read([name for name in self.names if wanted(name)])

    def newest_first(self, wanted: Callable[[ReceiptName], bool]) -> Iterator[Entry]:
        """Yields the entries in reverse order, and reads few more than the caller takes."""
        names, count = [name for name in self.names if wanted(name)], _FIRST_READ
        while names:
            yield from reversed(self._read(names[-count:]))
            names, count = names[:-count], 2 * count

    def receipt_of(self, run_key: str) -> Receipt | None:
        """Returns the receipt of whichever try of a run has a commit that stands."""
        settled = map(self.settle, self._read(self._by_run.get(run_key, ())))
        return next((each.receipt for each in settled if each.outcome is Outcome.COMMITTED), None)

    def published(self, *, or_may_have: bool = False) -> list[Receipt]:
        """Returns the receipts of all runs that have committed, even if a restore has undone that since."""
        found = []
        for entry in self.entries():
            settled = (
                Settled(Outcome.COMMITTED, entry.receipt)
                if entry.receipt.target_version
                else self.settle(entry)
            )
            if settled.receipt.target_version or (or_may_have and settled.outcome is Outcome.UNKNOWN):
                found.append(settled.receipt)
        return found

    def settle(self, entry: Entry) -> Settled:
        """Finds out what has become of an attempt."""
        if self.history is None:
            return Settled(Outcome.NOT_COMMITTED, entry.receipt)
        with self.store.access("read the history of"):
            found = Settled(Outcome.COMMITTED, entry.receipt)
            if entry.receipt.target_version is None:
                found = _find_commit(entry, self.history)
            if (version := found.receipt.target_version) is None:
                return found
            stands = self.history.descends_from(version, found.receipt.target_commit_id, entry.witness)
        return Settled(
            {True: Outcome.COMMITTED, False: Outcome.UNDONE, None: Outcome.UNKNOWN}[stands], found.receipt
        )

    def _path_of(self, entry: Entry) -> str:
        """Returns where an entry is stored. One of format 1 keeps the name that it has."""
        return self._paths.get(entry.receipt.attempt_id) or ReceiptName.of(entry).path

    def _read(self, names: Sequence[ReceiptName]) -> list[Entry]:
        return list(self.read(names).values())

    def read(self, names: Sequence[ReceiptName]) -> dict[ReceiptName, Entry]:
        """Returns the entries of these names, but for any that has been withdrawn."""

        def read(path: str) -> Entry | None:
            if path in self._completed:
                return self._completed[path]
            if (data := self._copies.get(path) or self.store.read_json(path)) is None:
                return None
            entry = Entry.from_json(data)
            self._paths[entry.receipt.attempt_id] = path
            if entry.receipt.target_version:
                self._completed[path] = entry
            return entry

        unread = [
            name.path for name in names if name.path not in self._completed and name.path not in self._copies
        ]
        fetched = dict(zip(unread, self.store.each(read, unread), strict=True))
        entries = ((name, fetched[name.path] if name.path in fetched else read(name.path)) for name in names)
        return {name: entry for name, entry in entries if entry}

    def copies(self, attempt_ids: Collection[str]) -> dict[str, dict[str, Any]]:
        """Returns the completed receipts of these attempts, for `preload`. Such a receipt never changes."""
        known = {
            **self._copies,
            **{path: entry.to_json() for path, entry in self._completed.items() if path not in self._copies},
        }
        return {path: dict(data) for path, data in known.items() if data["attempt_id"] in attempt_ids}

    def preload(self, copies: Mapping[str, Mapping[str, Any]]) -> None:
        self._copies = copies


def _find_commit(entry: Entry, history: History) -> Settled:
    """Looks for the commit of an attempt that did not complete its receipt."""

    def found_at(version: int, receipt: Receipt) -> Settled:
        commit = history.commit(version)
        receipt = replace(receipt, target_version=version, target_commit_id=commit.id if commit else None)
        return Settled(Outcome.COMMITTED, receipt)

    is_complete = True
    for version in range(entry.read_version + 1, history.head.version + 1):
        commit = history.commit(version)
        if commit and commit.attempt_id == entry.receipt.attempt_id and _is_in_line(entry, version, history):
            return found_at(version, _with_row_counts(entry.receipt, version, history))
        is_complete &= (
            commit is not None and commit.id is not None and commit.attempt_id != entry.receipt.attempt_id
        )
    if is_complete:
        return Settled(Outcome.NOT_COMMITTED, entry.receipt)
    if entry.witness in data_files(history.fragments(history.head.version)):
        return found_at(history.head.version, entry.receipt)
    return Settled(Outcome.UNKNOWN, entry.receipt)


def _with_row_counts(receipt: Receipt, version: int, history: History) -> Receipt:
    """Compares the version of a commit with the one before, if both are still there."""
    if not history.is_readable(version) or (version > 1 and not history.is_readable(version - 1)):
        return receipt
    before = history.checkout(version - 1).count_rows() if version > 1 else 0
    added, after = 0 if receipt.columns else receipt.rows, history.checkout(version).count_rows()
    return replace(receipt, rows_added=added, rows_removed=before + added - after, total_rows=after)


def _is_in_line(entry: Entry, version: int, history: History) -> bool:
    """False for a stalled commit that took a version number which a cleanup had freed. It is lost there."""
    if version == history.head.version or not history.is_readable(version):
        return True
    has_neighbours = history.is_readable(version - 1) and history.is_readable(version + 1)
    if has_neighbours and version - 1 not in protected_versions(history.head):
        return True  # a cleanup takes the oldest first, so it has not been here
    following = next(later for later in history.versions if later > version)
    return entry.witness in data_files(history.fragments(following))
