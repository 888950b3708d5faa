"""What maintenance remembers of the versions that it removes, because increments still need to know."""

from dataclasses import asdict, dataclass, field, fields, replace
from datetime import datetime
from typing import Self

import lance
from lance import LanceOperation

from lance_late_fetch.commit.receipt_log import FOLDER, Ledger, attempt_behind
from lance_late_fetch.spec.increment import Span, joined
from lance_late_fetch.spec.table import Location
from lance_late_fetch.table import history
from lance_late_fetch.table import pins as tables

_PATH = f"{FOLDER}/erased.json"


@dataclass(frozen=True)
class Erased:
    #: The oldest version that was kept, and its commit.
    kept: int = 0
    commit_id: str | None = None
    #: No later version up to `kept` added a row. A reader of an idle table stays here, however old it gets.
    last_added: int = 0
    #: The last version that put other rows in the place of old ones.
    last_replaced: int = 0
    #: When version 1 was made.
    created_at: str | None = None
    #: Versions that an overwrite or a restore has undone.
    undone: list[Span] = field(default_factory=list)

    @classmethod
    def of(cls, location: Location) -> Self:
        data = Ledger(location).get(_PATH) or {}
        return cls(**{known.name: data[known.name] for known in fields(cls) if known.name in data})

    def was_created_after(self, moment: str) -> bool:
        return self.created_at is not None and datetime.fromisoformat(
            self.created_at
        ) > datetime.fromisoformat(moment)

    def has_undone(self, version: int) -> bool:
        return any(after < version <= last for after, last in self.undone)

    def skip_quiet_versions(self, dataset: lance.LanceDataset, since: int) -> int:
        return self.kept if self.last_added <= since < self.kept and self.is_of(dataset) else since

    def is_of(self, dataset: lance.LanceDataset) -> bool:
        made_by = history.transaction(dataset, self.kept) if 0 < self.kept <= dataset.version else None
        return made_by is not None and made_by.uuid == self.commit_id


def note_before_erasing(head: lance.LanceDataset, location: Location, oldest_kept: int) -> None:
    before = Erased.of(location)
    note = before if before.is_of(head) else replace(before, kept=0, last_added=0)
    in_line = {version for version, _ in history.ancestry(head, 0)}
    for version in (version for version in history.versions(head) if note.kept < version <= oldest_kept):
        made_by = history.transaction(head, version)
        operation = made_by and made_by.operation
        if history.may_add_rows(made_by):
            note = replace(note, last_added=version)
        elif version > note.kept + 1:  # someone else has cleaned the versions before it
            note = replace(note, last_added=version - 1)
        if version == 1:
            note = replace(note, created_at=tables.version_times(head)[1].isoformat())
        elif _replaces_rows(made_by):
            note = replace(note, last_replaced=max(note.last_replaced, version))
        if version in in_line and isinstance(operation, LanceOperation.Overwrite | LanceOperation.Restore):
            stays = operation.version if isinstance(operation, LanceOperation.Restore) else 0
            note = replace(note, undone=joined([*((a, b) for a, b in note.undone), (stays, version - 1)]))
        note = replace(note, kept=version)
    note = replace(note, commit_id=tables.commit_id(head.checkout_version(note.kept)))
    Ledger(location).put(_PATH, {"format": 1, **asdict(note)})


def _replaces_rows(made_by: lance.Transaction | None) -> bool:
    operation = made_by and made_by.operation
    if made_by is not None and isinstance(operation, LanceOperation.Update):
        removes = operation.removed_fragment_ids or operation.updated_fragments
        return bool(attempt_behind(made_by) and removes and operation.new_fragments)
    return isinstance(operation, LanceOperation.Overwrite | LanceOperation.Restore)
