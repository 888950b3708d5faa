"""How far each partition has been checked. The next check starts there, so older versions may be cleaned away.

The record only saves work. If it is lost, or two runs write it at once, checks start from the receipts again.
"""

from dataclasses import astuple, dataclass
from typing import Any, Self

from lance_late_fetch.table import layout
from lance_late_fetch.table.history import Mark
from lance_late_fetch.table.store import Store

_FORMAT = 1


@dataclass(frozen=True)
class Checked:
    #: The attempt that published the partition.
    attempt_id: str
    #: A version of the target in which its commit stood.
    target: Mark
    is_edited: bool
    #: Source name → a version that still had the rows that were read.
    sources: dict[str, Mark]
    #: The sources in which those rows have changed since.
    changed: list[str]
    #: The target's columns when the partition was published, each by its id and name.
    columns: list[str]

    @classmethod
    def from_json(cls, data: list[Any]) -> Self:
        attempt_id, target, is_edited, sources, changed, columns = data
        return cls(
            attempt_id,
            Mark(*target),
            is_edited,
            {n: Mark(*mark) for n, mark in sources.items()},
            changed,
            columns,
        )


@dataclass(frozen=True)
class Record:
    #: The tag of a partition's scope → its last check.
    checked: dict[str, Checked]
    #: Path → a copy of the receipt, so that one request reads them all.
    receipts: dict[str, dict[str, Any]]

    @classmethod
    def read(cls, store: Store) -> Self:
        data = store.read_notes(layout.FRESHNESS)
        if data.get("format") != _FORMAT:
            return cls({}, {})
        return cls({tag: Checked.from_json(each) for tag, each in data["checked"].items()}, data["receipts"])

    def write(self, store: Store) -> None:
        checked = {tag: astuple(each) for tag, each in self.checked.items()}
        store.write_json(layout.FRESHNESS, {"format": _FORMAT, "checked": checked, "receipts": self.receipts})
