"""The files that this package keeps in a table's `_airflow_lance/` folder. Lance ignores that folder."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from lance_late_fetch.spec.hashing import digest
from lance_late_fetch.spec.receipt_formats import Entry

FOLDER = "_airflow_lance"
RECEIPTS = f"{FOLDER}/receipts"
ORDER = f"{FOLDER}/order"
CLEANED_HISTORY = f"{FOLDER}/history"
#: What maintenance remembered of removed versions in format 1.
ERASED = f"{FOLDER}/erased.json"
#: How far each partition has been checked for changes.
FRESHNESS = f"{FOLDER}/freshness.json"
STATISTICS = f"{FOLDER}/statistics"
PROGRESS = f"{FOLDER}/progress"
NEW_COLUMNS = f"{FOLDER}/new_columns"
FAILED_TRIES = f"{FOLDER}/failed"

_TEMPORARY = ("failures/", "inputs/", "measurements/", "skipped/", "probe-", "progress/", "scratch/")
#: Format 1 has a time here. This one is later than any, so that release 0.2.0 reads the receipt, and stops.
_LATEST = "99999999T"
_RECEIPT = re.compile(rf"{RECEIPTS}/{_LATEST}(\d{{12}})-(\w+)-(\w+)-\w+\.json")
_RECEIPT_OF_FORMAT_1 = re.compile(rf"{RECEIPTS}/\d{{8}}T\d{{12}}-\w+-(\w+)-\w+\.json")
_TICKET = re.compile(rf"{ORDER}/(\d{{12}})-(\w+)-(\w+)-(\d+)-(\w+)(-cleared)?")
_HISTORY = re.compile(rf"{CLEANED_HISTORY}/(\d{{12}})-([\w-]+)\.json")


@dataclass(frozen=True, order=True)
class ReceiptName:
    """A receipt's path, which says enough to choose the few receipts that are worth reading."""

    sequence: int
    path: str
    #: None if the name does not tell.
    scope_tag: str | None = None
    run_key: str | None = None

    @classmethod
    def of(cls, entry: Entry) -> Self:
        receipt, tag = entry.receipt, entry.scope.tag
        path = f"{RECEIPTS}/{_LATEST}{receipt.sequence:012}-{tag}-{receipt.run_key}-{receipt.attempt_id}.json"
        return cls(receipt.sequence, path, tag, receipt.run_key)

    @classmethod
    @lru_cache(1 << 16)
    def parse(cls, path: str) -> Self:
        if match := _RECEIPT.fullmatch(path):
            return cls(int(match[1]), path, match[2], match[3])
        match = _RECEIPT_OF_FORMAT_1.fullmatch(path)
        return cls(0, path, None, match[1] if match else None)


@dataclass(frozen=True, order=True)
class Ticket:
    """An empty file whose name records a run's place in the order."""

    sequence: int
    order_key: str
    #: The task, try and attempt that took it.
    task_key: str
    try_number: int
    attempt_id: str
    is_cleared: bool

    @property
    def path(self) -> str:
        taker = f"{self.task_key}-{self.try_number}-{self.attempt_id}"
        return f"{ORDER}/{self.sequence:012}-{self.order_key}-{taker}{'-cleared' * self.is_cleared}"

    @classmethod
    def parse(cls, path: str) -> Self | None:
        match = _TICKET.fullmatch(path)
        return (
            cls(int(match[1]), match[2], match[3], int(match[4]), match[5], bool(match[6])) if match else None
        )


def cleaned_history(kept: int, commit_id: str | None) -> str:
    """The record of one cleanup, named for the oldest version that it kept."""
    return f"{CLEANED_HISTORY}/{kept:012}-{commit_id}.json"


def parse_cleaned_history(path: str) -> tuple[int, str] | None:
    match = _HISTORY.fullmatch(path)
    return (int(match[1]), match[2]) if match else None


def new_column(name: str) -> str:
    """Marks a column that a run has added and has not filled yet."""
    return f"{NEW_COLUMNS}/{digest(name)}"


def contention_marker(attempt_id: str) -> str:
    """Tells other runs that this attempt commits without the conflict token. It is listed with the receipts."""
    return f"{RECEIPTS}/contended-{attempt_id}"


def is_contention_marker(path: str) -> bool:
    return path.startswith(contention_marker(""))


def listings(key: str) -> str:
    """The files that a run's first try has found in its sources."""
    return f"{FOLDER}/inputs/{key}.json"


def failure(run_key: str) -> str:
    """The error of a driver that cannot print to its launcher."""
    return f"{FOLDER}/failures/{run_key}.json"


def failed_try(partition_tag: str) -> str:
    return f"{FAILED_TRIES}/{partition_tag}.json"


def measurements(run_key: str, try_number: int) -> str:
    """The figures for a try's report."""
    return f"{FOLDER}/measurements/{run_key}-{try_number}.json"


def skipped(run_key: str) -> str:
    """The partitions that a backfill's driver has left alone."""
    return f"{FOLDER}/skipped/{run_key}.json"


def statistics(source_uri: str | None) -> str:
    """What is known of a source's data files, or for None of the table's own."""
    return f"{STATISTICS}/{digest(source_uri) if source_uri else 'own'}.json"


def scratch(name: str) -> str:
    return f"{FOLDER}/scratch/{name}"


def probe(name: str) -> str:
    return f"{FOLDER}/probe-{name}"


def data_file(name: str) -> str:
    return f"data/{name}"


def is_in_use_by_a_job(path: str) -> bool:
    """Whether a job needs this file for as long as it runs, or until its retry."""
    return path.startswith(tuple(f"{FOLDER}/{name}/" for name in ("inputs", "progress", "scratch")))


def may_hold_values(path: str) -> bool:
    """Whether a file can quote rows, and can be deleted once no job is running."""
    quoting = tuple(f"{FOLDER}/{name}/" for name in ("failed", "failures", "measurements", "statistics"))
    return is_in_use_by_a_job(path) or path.startswith(quoting)


def owner_of_temporary(path: str) -> str | None:
    """Returns the scratch table or single file that a temporary path belongs to. None for any other path."""
    name = path.removeprefix(f"{FOLDER}/")
    is_temporary = name != path and (name.startswith(_TEMPORARY) or is_contention_marker(path))
    return "/".join(name.split("/")[:2]) if is_temporary else None
