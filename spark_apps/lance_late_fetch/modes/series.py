"""Where a target's increments have got to.

Each increment's receipt names all source versions that its series has published, so only the last is read.
"""

from collections.abc import Iterator, Mapping

import lance
import pyarrow.compute as pc

from lance_late_fetch.commit.receipt_log import Entry, Ledger, Outcome
from lance_late_fetch.errors import JobError, TransientError
from lance_late_fetch.spec.increment import COLUMN
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.table import Location
from lance_late_fetch.table import history
from lance_late_fetch.table.cleaned_history import Erased

REBUILD = "rebuild the target, by one run with overwrite=True on a pin without since"


def standing(
    series: str, target: Location, head: lance.LanceDataset, run: Mapping[str, str | int] | None = None
) -> Iterator[Receipt]:
    """The series' increments that `head` has, newest first, and then the last overwrite.

    With `run`, only the increments that it published. Overlapping runs commit in the order in which they
    started, and all of these overlap.
    """
    erased = Erased.of(target)
    for entry in Ledger(target).newest_first():
        receipt = entry.receipt
        is_overwrite = not receipt.partition and not receipt.columns
        is_wanted = receipt.series == series and run in (None, receipt.run)
        if (is_overwrite or is_wanted) and _stands(entry, head, erased):
            yield receipt
            if is_overwrite:
                return


def require_unmoved(receipt: Receipt, target: Location, head: lance.LanceDataset) -> None:
    assert receipt.series is not None
    assert receipt.increment is not None
    last = next(standing(receipt.series, target, head), None)
    if (last and last.attempt_id) != receipt.increment["follows"]:
        raise TransientError(
            f"Another run has published to {target.uri} since this increment was planned, so nothing was "
            "published. A retry, or the next run, takes the rows that are still missing."
        )


def has_unaccounted_rows(head: lance.LanceDataset, series: str) -> bool:
    """For a series without a receipt: whether the target has rows that no other series wrote."""
    return any(key is None or key.rsplit(":", 2)[0] == series for key in _keys(head))


def _stands(entry: Entry, head: lance.LanceDataset, erased: Erased) -> bool:
    """Whether it was committed, and neither a restore nor someone else's overwrite has undone it."""
    outcome, receipt = entry.settle(head)
    if outcome is Outcome.UNKNOWN:
        if not receipt.increment:
            raise JobError(
                f"{receipt.author} died at its commit, and a cleanup has since erased whether it overwrote "
                f"{receipt.target_uri}. To go on, {REBUILD}."
            )
        return receipt.increment["key"] in _keys(head)
    version = receipt.target_version
    if version is None or version > head.version or erased.has_undone(version):
        return False
    for later, made_by in history.ancestry(head, version - 1):
        if later == version:
            return made_by is None or receipt.target_commit_id in (None, made_by.uuid)
        overwrote = made_by is not None and isinstance(made_by.operation, lance.LanceOperation.Overwrite)
        if history.parent_of(later, made_by) < version or overwrote:
            return False
    return True


def _keys(head: lance.LanceDataset) -> Iterator[str | None]:
    if COLUMN not in head.schema.names:
        yield from [None] if head.count_rows() else []
        return
    for batch in head.to_batches([COLUMN]):
        yield from pc.unique(batch[0]).to_pylist()
