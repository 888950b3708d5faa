"""What a Lance transaction did to the table's rows. No other module looks at Lance's operations."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

import lance
from lance import LanceOperation
from lance.fragment import FragmentMetadata

#: The transaction property that names the attempt behind one of our commits.
ATTEMPT_PROPERTY = "airflow_lance.attempt"
#: Set if our commit lists fragments as updated only so that it conflicts with changes to them.
KEEPS_ROWS_PROPERTY = "airflow_lance.keeps_rows"

_ONLY_METADATA = (
    LanceOperation.CreateIndex,
    LanceOperation.Project,
    LanceOperation.UpdateConfig,
    LanceOperation.UpdateMemWalState,
)


class Effect(Enum):
    """The values are stored, in the record of cleaned versions."""

    NONE = "none"
    #: The same rows with the same values are in other files.
    COMPACTED = "compacted"
    #: New fragments hold new rows, and the others are as they were.
    APPENDED = "appended"
    #: Rows were deleted, or got other values where they are. None was added or moved.
    EDITED = "edited"
    #: Rows left some fragments, and new fragments hold them again, new rows, or both.
    UPDATED = "updated"
    #: One of our runs removed rows, and wrote others in their place.
    REPLACED = "replaced"
    OVERWRITTEN = "overwritten"
    RESTORED = "restored"
    #: Anything may have happened.
    UNKNOWN = "unknown"

    @property
    def may_add_rows(self) -> bool:
        return self not in (Effect.NONE, Effect.COMPACTED, Effect.EDITED)


@dataclass(frozen=True)
class Commit:
    version: int
    id: str | None
    effect: Effect
    #: The version whose rows it started from. A restore names an earlier one than the version before.
    parent: int
    #: None for another writer's commit.
    attempt_id: str | None = None
    #: The fragments that it added. They may lack their ids.
    added: Sequence[FragmentMetadata] = ()
    #: The fragments from which rows may have moved elsewhere.
    moved_from: frozenset[int] = frozenset()
    #: For a compaction: each group of old fragments, with the new ones that have their rows.
    groups: Sequence[tuple[Sequence[FragmentMetadata], Sequence[FragmentMetadata]]] = ()
    #: Whether it brought a data file or deletion file that no earlier version has.
    has_own_file: bool = False


def describe(version: int, transaction: lance.Transaction | None) -> Commit:
    """Says what a transaction did. An operation that is not known here counts as UNKNOWN."""
    if transaction is None:
        return Commit(version, None, Effect.UNKNOWN, version - 1)
    operation, properties = transaction.operation, transaction.transaction_properties or {}
    attempt_id = properties.get(ATTEMPT_PROPERTY)
    effect, parent, deletes_some = Effect.UNKNOWN, version - 1, False
    added: Sequence[FragmentMetadata] = ()
    moved_from: set[int] = set()
    groups = []
    if isinstance(operation, _ONLY_METADATA):
        effect = Effect.NONE
    elif isinstance(operation, LanceOperation.Append):
        added = list(operation.fragments)
        effect = Effect.APPENDED if added else Effect.NONE
    elif isinstance(operation, LanceOperation.Delete):
        effect, deletes_some = Effect.EDITED, bool(operation.updated_fragments)
    elif isinstance(operation, LanceOperation.Update):
        added = operation.new_fragments
        changed = {
            *operation.removed_fragment_ids,
            *(fragment.id for fragment in operation.updated_fragments),
        }
        if KEEPS_ROWS_PROPERTY in properties or not changed:
            effect = Effect.APPENDED if added else Effect.NONE
        elif added:
            effect, moved_from = Effect.REPLACED if attempt_id else Effect.UPDATED, changed
        else:
            effect = Effect.EDITED
    elif isinstance(operation, LanceOperation.Rewrite):
        groups = [(list(group.old_fragments), list(group.new_fragments)) for group in operation.groups]
        effect, added = Effect.COMPACTED, [fragment for _, new in groups for fragment in new]
        moved_from = {fragment.id for old, _ in groups for fragment in old}
    elif isinstance(operation, LanceOperation.DataReplacement):
        effect = Effect.EDITED if operation.data_change else Effect.COMPACTED
    elif isinstance(operation, LanceOperation.DataOverlay):
        effect = Effect.EDITED
    elif isinstance(operation, LanceOperation.Overwrite):
        effect, added = Effect.OVERWRITTEN, list(operation.fragments)
    elif isinstance(operation, LanceOperation.Clone):
        effect = Effect.OVERWRITTEN
    elif isinstance(operation, LanceOperation.Restore):
        effect, parent = Effect.RESTORED, operation.version
    has_own_file = bool(added) or deletes_some
    return Commit(
        version,
        transaction.uuid,
        effect,
        parent,
        attempt_id,
        added,
        frozenset(moved_from),
        groups,
        has_own_file,
    )
