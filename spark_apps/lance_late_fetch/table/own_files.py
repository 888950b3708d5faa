"""Gives the data files and indexes that we write names of our own, so that a purge can tell them from other programs'.

Lance chooses a file's name itself, and tells it only when the file is complete. So Lance writes in a workshop, and
each finished file moves from there into the table:

    <workshop>/data/0110….lance    →    data/0110…-airflow17.lance

17 is the table's purge number when the file was written. A purge raises that number, and then deletes the unreferenced
files that have a lower one. Nothing commits a file whose number is not the head's.
"""

import re
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import lance
from lance.fragment import DataFile

from lance_late_fetch.errors import LateFetchError
from lance_late_fetch.table import layout
from lance_late_fetch.table.store import Store

#: In the table's config: the version at which its last purge began.
PURGE_NUMBER = "airflow_lance.purge"
#: The same for the last purge that has got as far as to erase values from the receipts.
ERASURE_NUMBER = "airflow_lance.erasure"
_WITH_DYNAMODB = "s3+ddb://"
_OWN_FILE = re.compile(r".*-airflow(\d+)")
#: An index's name must be a UUID. Ours start like this, and go on with the purge number.
_OWN_INDEX_START = "a12f1011a2ce"
_OWN_INDEX = re.compile(rf"{_OWN_INDEX_START}([0-9a-f]{{10}})[0-9a-f]{{10}}")


def purge_number(dataset: lance.LanceDataset | None) -> int:
    if dataset is None:
        return 0
    return int(dataset.config().get(PURGE_NUMBER, 0))


def erasure_number(dataset: lance.LanceDataset | None) -> int:
    if dataset is None:
        return 0
    return int(dataset.config().get(ERASURE_NUMBER, 0))


def purge_number_in(name: str) -> int | None:
    """Takes the name of a data file or of an index. Returns None if it is another program's."""
    stem = PurePosixPath(name).stem
    if file := _OWN_FILE.fullmatch(stem):
        return int(file[1])
    if index := _OWN_INDEX.fullmatch(stem.replace("-", "")):
        return int(index[1], 16)
    return None


def own_name(stem: str, number: int) -> str:
    return f"{stem}-airflow{number}.lance"


class Workshop:
    """A folder on this machine. Make calls on it within the target's `access`."""

    def __init__(self, target: Store, folder: Path, number: int) -> None:
        self.store = Store.at(str(folder))
        self._target = target
        self._folder = folder
        self._number = number
        self._delivered: list[str] = []

    def clone(self, dataset: lance.LanceDataset) -> lance.LanceDataset:
        """Returns a table that reads the files of a version of the target, and writes its new ones here."""
        options = self._target.storage_options
        uri = self._target.uri
        if self._target.table.entry or uri.startswith(_WITH_DYNAMODB):
            # The clone would commit through the table's catalog, or through DynamoDB.
            uri = uri.replace(_WITH_DYNAMODB, "s3://").partition("?")[0]
            dataset = lance.LanceDataset(uri, dataset.version, storage_options=options)
        return dataset.shallow_clone(self._folder, dataset.version, options)

    def deliver(self, file: DataFile, label: str = "") -> None:
        """Moves a data file and its blobs into the target, and gives `file` the new name, with the label in it."""
        stem = PurePosixPath(file.path).stem
        name = own_name(stem + label, self._number)
        self._move_all(layout.data_file(stem), layout.data_file(PurePosixPath(name).stem))
        self._move(self._folder / layout.data_file(file.path), layout.data_file(name))
        file._path = name  # Lance has no setter

    def deliver_index(self, index_id: str) -> str:
        """Moves an index's files into the target, and returns its new id."""
        own_id = str(uuid.UUID(f"{_OWN_INDEX_START}{self._number:010x}{uuid.uuid4().hex[-10:]}"))
        self._move_all(f"_indices/{index_id}", f"_indices/{own_id}")
        return own_id

    def withdraw(self) -> None:
        """Deletes all that it has delivered, which no commit must refer to. It never raises."""
        with suppress(LateFetchError):
            self._target.each(self._target.delete, self._delivered)

    def _move_all(self, folder: str, to: str) -> None:
        for file in [path for path in (self._folder / folder).rglob("*") if path.is_file()]:
            self._move(file, f"{to}/{file.relative_to(self._folder / folder).as_posix()}")

    def _move(self, file: Path, to: str) -> None:
        self._delivered.append(to)
        if self._target.is_local:
            place = Path(self._target.uri, to)
            place.parent.mkdir(parents=True, exist_ok=True)
            file.rename(place)
        else:
            self._target.files.upload_file(file, to)
            file.unlink()


@contextmanager
def workshop(target: Store, head: lance.LanceDataset | None) -> Iterator[Workshop]:
    """For a local table it lies in the table's folder, so that a move is a rename."""
    parent = None
    with target.access("write to"):
        if target.is_local:
            parent = Path(target.uri, layout.SCRATCH.root)
            parent.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(prefix="workshop-", dir=parent, ignore_cleanup_errors=True)
    with folder:
        yield Workshop(target, Path(folder.name), purge_number(head))
