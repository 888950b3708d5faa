"""What a table's versions did to its rows."""

from collections.abc import Iterator
from itertools import pairwise

import lance
from lance import LanceOperation

from lance_late_fetch.errors import STORE_ERRORS

_LEAVES_ROWS_ALONE = (LanceOperation.CreateIndex, LanceOperation.Project, LanceOperation.UpdateConfig)


def versions(head: lance.LanceDataset) -> list[int]:
    """Those up to `head` that have not been cleaned away, oldest first."""
    return sorted(ref["version"] for ref in head.version_refs() if ref["version"] <= head.version)


def transaction(head: lance.LanceDataset, version: int) -> lance.Transaction | None:
    try:
        return head.read_transaction(version)
    except STORE_ERRORS as error:
        if "not found" in str(error).lower():
            return None
        raise


def ancestry(head: lance.LanceDataset, after: int) -> Iterator[tuple[int, lance.Transaction | None]]:
    """The versions later than `after` that made `head`, newest first. A restore skips those that it undid."""
    newest = head.version
    for version in reversed(versions(head)):
        if after < version <= newest:
            made_by = transaction(head, version)
            yield version, made_by
            newest = parent_of(version, made_by)


def parent_of(version: int, made_by: lance.Transaction | None) -> int:
    operation = made_by and made_by.operation
    return operation.version if isinstance(operation, LanceOperation.Restore) else version - 1


def is_compaction(made_by: lance.Transaction | None) -> bool:
    operation = made_by and made_by.operation
    is_repack = isinstance(operation, LanceOperation.DataReplacement) and not operation.data_change
    return is_repack or isinstance(operation, LanceOperation.Rewrite)


def may_add_rows(made_by: lance.Transaction | None) -> bool:
    operation = made_by and made_by.operation
    if isinstance(operation, LanceOperation.Append):
        return bool(operation.fragments)
    if isinstance(operation, LanceOperation.Update):
        return bool(operation.new_fragments)
    return operation is None or isinstance(
        operation, LanceOperation.Overwrite | LanceOperation.Restore | LanceOperation.Clone
    )


def rows_changed(head: lance.LanceDataset, after: int) -> bool:
    """Whether a row was added, removed or given another value since a version. In doubt, one was."""
    known = versions(head)
    for before, version in pairwise([after, *(version for version in known if version > after)]):
        made_by = transaction(head, version) if version == before + 1 else None
        if made_by and (is_compaction(made_by) or isinstance(made_by.operation, _LEAVES_ROWS_ALONE)):
            continue
        if before not in known:
            # Lance gives no class to the step that reserves a compaction's fragment ids.
            if made_by is None or type(made_by.operation) is not LanceOperation.BaseOperation:
                return True
        elif _contents(head.checkout_version(before)) != _contents(head.checkout_version(version)):
            return True
    return False


def _contents(dataset: lance.LanceDataset) -> list[object]:
    described = (fragment.metadata for fragment in dataset.get_fragments())
    return [
        ([file.path for file in m.files], m.to_json()["deletion_file"], str(m.overlays)) for m in described
    ]
