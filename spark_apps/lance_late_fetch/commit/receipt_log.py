"""Receipts: one small file per attempt, in the target's folder.

They are kept out of the manifest, which every reader loads, and out of the folders that Lance cleans.
An attempt stores its receipt before it commits, and again afterwards with the version.
"""

import base64
import contextlib
import json
import re
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from enum import Enum, auto
from pathlib import Path
from typing import Any

import lance
import numpy as np
from lance.file import LanceFileSession

from lance_late_fetch.errors import STORE_ERRORS
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.table import Location
from lance_late_fetch.table import history
from lance_late_fetch.table import pins as tables
from lance_late_fetch.table.parallel import read_each

FOLDER = "_airflow_lance"
#: The transaction property that names the attempt behind a commit.
ATTEMPT_PROPERTY = "airflow_lance.attempt"

_FIRST_READ = 4
_RECEIPTS = f"{FOLDER}/receipts"
_NAME = re.compile(rf"{_RECEIPTS}/(\d{{8}}T\d{{12}})-(\w+)-(\w+)-(\w+)\.json")


#: Fragment id → its rows that a column backfill writes, as a compressed bitmap.
Footprint = dict[str, str]


class Outcome(Enum):
    COMMITTED = auto()
    NOT_COMMITTED = auto()
    #: The versions that would tell were cleaned away.
    UNKNOWN = auto()


@dataclass(frozen=True)
class Name:
    """A receipt's file name, which holds enough to choose the few files worth reading."""

    started: str
    task_key: str
    run_key: str
    attempt_id: str

    @classmethod
    def of(cls, receipt: Receipt) -> "Name":
        started = datetime.fromisoformat(receipt.started_at).astimezone(UTC)
        return cls(f"{started:%Y%m%dT%H%M%S%f}", receipt.task_key, receipt.run_key, receipt.attempt_id)

    @property
    def path(self) -> str:
        return f"{_RECEIPTS}/{self.started}-{self.task_key}-{self.run_key}-{self.attempt_id}.json"


@dataclass(frozen=True)
class Entry:
    receipt: Receipt
    #: The commit, if there is one, is later than this version.
    after_version: int
    #: One of the staged files. It shows the commit when the version is gone.
    witness: str | None
    footprint: Footprint = field(default_factory=dict)

    def overlaps(self, other: "Entry") -> bool:
        mine, theirs = self.receipt, other.receipt
        if mine.columns or theirs.columns:
            shared = self.footprint.keys() & other.footprint.keys()
            return not set(mine.columns).isdisjoint(theirs.columns) and any(
                _bits(self.footprint[fragment]) & _bits(other.footprint[fragment]) for fragment in shared
            )
        if mine.series is not None and mine.series == theirs.series:
            return True
        return all(theirs.partition.get(column, value) == value for column, value in mine.partition.items())

    def settle(self, head: lance.LanceDataset | None) -> tuple[Outcome, Receipt]:
        """Whether this attempt had committed as of `head`, and the receipt with its version if so."""
        if self.receipt.target_version is not None:
            return Outcome.COMMITTED, self.receipt
        if head is None:
            return Outcome.NOT_COMMITTED, self.receipt
        versions = set(history.versions(head))
        later = sorted(version for version in versions if version > self.after_version)
        complete = len(later) >= head.version - self.after_version
        for version in later:
            transaction = history.transaction(head, version)
            if transaction and attempt_behind(transaction) != self.receipt.attempt_id:
                continue
            if transaction and self._is_ancestor(version, versions, head):
                return Outcome.COMMITTED, replace(
                    self.receipt, target_version=version, target_commit_id=transaction.uuid
                )
            complete = False
        if complete:
            return Outcome.NOT_COMMITTED, self.receipt
        if self.witness in live_files(head):
            return Outcome.COMMITTED, replace(
                self.receipt, target_version=head.version, target_commit_id=tables.commit_id(head)
            )
        return Outcome.UNKNOWN, self.receipt

    def _is_ancestor(self, version: int, versions: set[int], head: lance.LanceDataset) -> bool:
        """A stalled commit can take a version number that a cleanup has freed, behind the head."""
        if version == head.version:
            return True
        if {version - 1, version + 1} <= versions and version - 1 not in tables.protected_versions(head):
            return True  # cleanup takes the oldest first, so it has not been here
        following = min(later for later in versions if later > version)
        return self.witness in live_files(head.checkout_version(following))


class Ledger:
    def __init__(self, location: Location) -> None:
        self.location = location
        self.files = LanceFileSession(location.uri, location.storage_options)

    def store(self, entry: Entry) -> None:
        data = {**entry.receipt.to_json(), "after_version": entry.after_version, "witness": entry.witness}
        self.put(Name.of(entry.receipt).path, {"format": 1, **data, "footprint": entry.footprint})

    def delete_staged(self, paths: Iterable[str]) -> None:
        """Lance's cleanup would take a week to remove them."""
        for path in paths:
            self.files.delete_file(f"data/{path}")

    def withdraw(self, entry: Entry) -> None:
        self.files.delete_file(Name.of(entry.receipt).path)

    def entries(self, wanted: Callable[[Name], bool] = lambda _: True) -> list[Entry]:
        """In the order in which the attempts started."""
        return self._read(self._paths(wanted))

    def newest_first(self) -> Iterator[Entry]:
        """Reads little more than what is asked for."""
        paths, count = self._paths(lambda _: True), _FIRST_READ
        while paths:
            yield from reversed(self._read(paths[-count:]))
            paths, count = paths[:-count], 2 * count

    def _paths(self, wanted: Callable[[Name], bool]) -> list[str]:
        matches = map(_NAME.fullmatch, sorted(self.files.list(_RECEIPTS)))
        return [match[0] for match in matches if match and wanted(Name(*match.groups()))]

    def _read(self, paths: list[str]) -> list[Entry]:
        found = filter(None, read_each(self.location, self.get, paths))
        return [
            Entry(Receipt.from_json(data), data["after_version"], data["witness"], data.get("footprint", {}))
            for data in found
        ]

    def settled(self, wanted: Callable[[Name], bool] = lambda _: True) -> list[tuple[Outcome, Receipt]]:
        entries = self.entries(wanted)
        head = tables.open_if_exists(self.location) if entries else None
        return [] if head is None else [entry.settle(head) for entry in entries]

    def published(self, wanted: Callable[[Name], bool] = lambda _: True) -> Iterator[Receipt]:
        return (receipt for outcome, receipt in self.settled(wanted) if outcome is Outcome.COMMITTED)

    def receipt_of(self, run_key: str) -> Receipt | None:
        """The receipt of whichever try of this run committed."""
        try:
            return next(self.published(lambda name: name.run_key == run_key), None)
        except STORE_ERRORS as error:
            raise tables.store_error(
                f"Cannot read the receipts of {self.location.uri}", error, self.location
            ) from None

    def put(self, path: str, data: dict[str, Any]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            local = Path(folder, "file.json")
            local.write_text(json.dumps(data), encoding="utf-8")
            self.files.upload_file(local, path)

    def take(self, path: str) -> dict[str, Any] | None:
        """Reads a message, and removes it."""
        data = self.get(path)
        if data is not None:
            with contextlib.suppress(*STORE_ERRORS):
                self.files.delete_file(path)
        return data

    def get(self, path: str) -> dict[str, Any] | None:
        with tempfile.TemporaryDirectory() as folder:
            local = Path(folder, "file.json")
            for last in (False, True):  # its owner may replace or withdraw the file during a download
                try:
                    self.files.download_file(path, local)
                    return dict(json.loads(local.read_bytes()))
                except STORE_ERRORS:
                    if not self.files.contains(path):
                        break
                    if last:
                        raise
        return None


def attempt_behind(transaction: lance.Transaction) -> str | None:
    """None for another writer's commit."""
    return (transaction.transaction_properties or {}).get(ATTEMPT_PROPERTY)


def bitmap(offsets: np.ndarray) -> str:
    rows = np.zeros(offsets.max(initial=0) + 1, bool)
    rows[offsets] = True
    return base64.b64encode(zlib.compress(np.packbits(rows, bitorder="little").tobytes())).decode()


def _bits(text: str) -> int:
    return int.from_bytes(zlib.decompress(base64.b64decode(text)), "little")


def live_files(dataset: lance.LanceDataset) -> set[str]:
    return {file.path for fragment in dataset.get_fragments() for file in fragment.data_files()}
