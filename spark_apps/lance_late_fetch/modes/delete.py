"""Removes the rows that a condition chooses, by deletion files alone. Nothing of the condition is stored."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import lance

from lance_late_fetch.changes.walk import Changes
from lance_late_fetch.commit.atomicity import require_atomic_commits
from lance_late_fetch.commit.order import take_place
from lance_late_fetch.commit.receipt_log import ReceiptLog
from lance_late_fetch.commit.requirements import Requirement
from lance_late_fetch.errors import ComputeAgain, JobError
from lance_late_fetch.modes.rows import own_reads
from lance_late_fetch.modes.staging import Staging, count_rows
from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.job import Job, PreparedJob
from lance_late_fetch.spec.modes import Delete
from lance_late_fetch.spec.pin import Pin
from lance_late_fetch.spec.query import DELETED_FROM
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.scope import RowsScope
from lance_late_fetch.spec.values import counted
from lance_late_fetch.table.fragments import ids_by_state
from lance_late_fetch.table.store import Store
from lance_late_fetch.writing.removal import Planned, plan_addresses, removal_of


def prepare(mode: Delete, job: Job, sources: Mapping[str, Store], log: ReceiptLog) -> PreparedJob:
    log.store.head()
    return PreparedJob(job, take_place(log, job.attempt))


def stage(mode: Delete, staging: Staging) -> "Deletion":
    target = staging.target
    table = staging.sources[DELETED_FROM]
    target.head()
    require_atomic_commits(target)
    planned: Planned = {}
    for share in staging.by_fragment(partial(plan_addresses, table)):
        planned |= share
    rows = sum(count for count, _ in planned.values())
    checks = staging.job.target.checks or Checks()
    if checks.min_rows is not None and rows < int(checks.min_rows):
        raise JobError(
            f"min_rows: the condition chooses {counted(rows, 'row')}, fewer than {checks.min_rows}. None was deleted."
        )
    if checks.max_rows is not None and rows > int(checks.max_rows):
        raise JobError(
            f"max_rows: the condition chooses {counted(rows, 'row')}, more than {checks.max_rows}. None was deleted."
        )
    with target.access("read"):
        if rows and rows == table.open().count_rows() and not mode.allow_empty:
            raise JobError(
                f"The condition chooses every row of {target.uri}, {rows:,} in all. If that is meant, set allow_empty."
            )
    unchanged = _UnlessOnlyAppended(table.pin, own_reads(staging, None))
    return Deletion(replace(staging.receipt(), rows_removed=rows), planned, [unchanged])


def confirm(staging: Staging, receipt: Receipt) -> None:
    """The query sees the version that the receipt's delete left. The same delete would find no row there."""
    rows = sum(staging.by_fragment(count_rows))
    if rows:
        raise JobError(
            f"This run key has already published {receipt.subject} from {staging.target.uri}, and this condition "
            f"chooses {counted(rows, 'row')} that it left. So this is another delete, and none of them was deleted. "
            "Give it a run_key of its own."
        )


@dataclass(frozen=True)
class Deletion:
    receipt: Receipt
    planned: Planned
    requirements: Sequence[Requirement]
    scope = RowsScope()
    owned_files = ()
    reads = None
    written_columns = ()
    stable_row_ids = False

    def build(self, head: lance.LanceDataset | None) -> lance.LanceOperation.Update:
        states = ids_by_state(head) if head is not None else {}
        if head is None or not self.planned.keys() <= states.keys():
            raise ComputeAgain("Fragments with rows to delete have changed.")
        removal = removal_of({state: states[state] for state in self.planned}, self.planned)
        return lance.LanceOperation.Update(removal.removed_ids, removal.updated)


@dataclass(frozen=True)
class _UnlessOnlyAppended:
    """Rows that others have appended meanwhile count as added after the delete. So an appender cannot starve it."""

    read: Pin
    requirements: Sequence[Requirement]

    def check(self, log: ReceiptLog) -> Collection[int]:
        # One of our runs may have read the rows that are deleted, so it does not come after the delete.
        if log.history and Changes(log.history, self.read).only_others_appended:
            return ()
        return {number for requirement in self.requirements for number in requirement.check(log) or ()}
