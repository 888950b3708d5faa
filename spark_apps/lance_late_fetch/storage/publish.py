"""The commit protocol, which docs/commit-protocol.md sets out. Only the driver runs it."""

import contextlib
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import lance
from lance.fragment import FragmentMetadata
from lance.schema import LanceSchema

from lance_late_fetch.errors import STORE_ERRORS, JobError, LateFetchError, TransientError, brief
from lance_late_fetch.receipt import Receipt
from lance_late_fetch.snapshot import Pin
from lance_late_fetch.storage import tables
from lance_late_fetch.storage.atomicity import conflict_token
from lance_late_fetch.storage.contention import is_conflict, rounds
from lance_late_fetch.storage.destination import Destination
from lance_late_fetch.storage.ledger import ATTEMPT_PROPERTY, Entry, Ledger, Name, Outcome
from lance_late_fetch.storage.parallel import read_each
from lance_late_fetch.storage.replaced_rows import Planned, Remover, changed_since
from lance_late_fetch.storage.write import Staged, layout_of, write_files

log = logging.getLogger(__name__)

_STORE_ERRORS_TOLERATED = 3


@dataclass(frozen=True)
class Publication:
    destination: Destination
    staged: Sequence[Staged]
    #: Lacks only the target's version. Its `rows` is what the query produced.
    receipt: Receipt
    allow_empty: bool = False
    #: Pins of the target itself, if the query read it.
    own_pins: Sequence[Pin] = ()
    #: What executors have already found out about the rows to replace.
    planned: Planned | None = None

    @property
    def fragments(self) -> list[FragmentMetadata]:
        return [fragment for task in self.staged for fragment in task.fragments]

    @property
    def files(self) -> list[str]:
        return [file.path for fragment in self.fragments for file in fragment.files]


def publish(publication: Publication) -> Receipt:
    """Replaces the partition by the staged rows in one commit, or changes nothing."""
    location = publication.destination.location
    written = sum(task.rows for task in publication.staged)
    if written != publication.receipt.rows:
        raise TransientError(
            f"The query produced {publication.receipt.rows} rows but {written} were written, so nothing "
            "was published. A query that is not deterministic can cause this when Spark repeats a task."
        )
    try:
        return _Publisher(publication).run()
    except STORE_ERRORS as error:
        raise tables.store_error(f"Cannot commit to {location.uri}", error, location) from None


class _Publisher:
    def __init__(self, publication: Publication) -> None:
        self._publication = publication
        self._location = publication.destination.location
        self._ledger = Ledger(self._location)
        self._remover = Remover(publication.destination, publication.planned)
        self._entry = Entry(publication.receipt, self._head_version(), next(iter(publication.files), None))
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
                lance.LanceDataset.commit(
                    self._location.uri,  # not `head`: by URI, Lance fails if that version was cleaned away
                    self._plan(head),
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
            rival = _started_after(other, mine) and _overlap(other, mine)
            if rival and (outcome := entry.settle(head)[0]) is not Outcome.NOT_COMMITTED:
                has = "has" if outcome is Outcome.COMMITTED else "may have"
                raise JobError(
                    f"Superseded: {other.author}, which started later ({other.started_at}), {has} published "
                    f"{other.scope} of {self._location.uri}. Nothing was changed. Run this again to replace those rows."
                )
        return None

    def _plan(self, head: lance.LanceDataset | None) -> lance.Transaction:
        publication = self._publication
        operation = self._creation() if head is None else self._replacement(head)
        mark = {ATTEMPT_PROPERTY: publication.receipt.attempt_id}
        return lance.Transaction(_version(head), operation, transaction_properties=mark)

    def _creation(self) -> lance.LanceOperation.Overwrite:
        destination = self._publication.destination
        if destination.exists:
            raise TransientError(f"{self._location.uri} was dropped while this run was writing.")
        if not self._publication.fragments:  # no file fixes the file version, so it will be the newest
            destination = replace(destination, storage_version=None)
        _, schema = write_files([], destination)
        self._require_layout(schema)
        return lance.LanceOperation.Overwrite(schema, self._publication.fragments)

    def _replacement(self, head: lance.LanceDataset) -> lance.LanceOperation.Update:
        publication, partition = self._publication, self._publication.destination.partition
        self._require_layout(head.lance_schema)
        for pin in publication.own_pins:
            if changed_since(tables.open_pinned(pin, self._location), head, partition):
                raise JobError(
                    f"{self._location.uri} is both source and target, and the rows to replace "
                    f"({publication.receipt.scope}) have changed since version {pin.version} was pinned. "
                    "Publishing would undo that change. Pin anew by clearing the snapshot task."
                )
        removal = self._remover.plan(head.get_fragments())
        if removal.rows and not publication.fragments and not publication.allow_empty:
            raise JobError(
                f"The result is empty, and publishing it would remove {removal.rows:,} rows "
                f"({publication.receipt.scope}) from {self._location.uri}. If that is meant, set allow_empty."
            )
        return lance.LanceOperation.Update(
            removal.removed_ids, removal.updated, publication.fragments, inserted_rows_filter=conflict_token()
        )

    def _require_layout(self, schema: LanceSchema) -> None:
        """Staged files name columns by id. New nullable columns are harmless: they read as null."""
        layout, written = layout_of(schema), set(self._publication.destination.schema.names)
        same = all(t.layout.items() <= layout.items() for t in self._publication.staged if t.fragments)
        fields = schema.to_pyarrow()
        if (
            not same
            or not written <= set(fields.names)
            or any(
                not field.nullable and (field.name not in written or self._may_be_null(field.name))
                for field in fields
            )
        ):
            raise TransientError(
                f"The columns of {self._location.uri} changed while this run was writing, "
                "so nothing was published. A retry writes for the new ones."
            )

    def _may_be_null(self, column: str) -> bool:
        return bool(self._publication.destination.schema.field(column).nullable)

    def _missing_files(self) -> list[str]:
        files = self._publication.files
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
                for path in self._publication.files:
                    self._ledger.files.delete_file(f"data/{path}")


def _version(head: lance.LanceDataset | None) -> int:
    return 0 if head is None else head.version


def _started_after(other: Receipt, mine: Receipt) -> bool:
    if other.task_key == mine.task_key and other.try_number != mine.try_number:
        return other.try_number > mine.try_number
    return (Name.of(other).started, other.attempt_id) > (Name.of(mine).started, mine.attempt_id)


def _overlap(one: Receipt, other: Receipt) -> bool:
    return all(other.partition.get(column, value) == value for column, value in one.partition.items())
