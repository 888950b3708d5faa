"""Removes the rows that a condition chooses, by deletion files alone. Nothing of the condition is stored."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import lance

from lance_late_fetch.commit.atomicity import require_atomic_commits
from lance_late_fetch.commit.order import take_place
from lance_late_fetch.commit.receipt_log import ReceiptLog
from lance_late_fetch.commit.requirements import Requirement
from lance_late_fetch.errors import ComputeAgain, JobError
from lance_late_fetch.modes.rows import own_reads
from lance_late_fetch.modes.staging import Staging
from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.job import Job
from lance_late_fetch.spec.modes import Delete
from lance_late_fetch.spec.pin import Pin
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.scope import RowsScope
from lance_late_fetch.table.effects import Effect
from lance_late_fetch.table.fragments import ids_by_state
from lance_late_fetch.table.store import Store
from lance_late_fetch.writing.removal import Planned, plan_addresses, removal_of


def prepare(mode: Delete, job: Job, sources: Mapping[str, Store], log: ReceiptLog) -> Job:
    log.store.head()
    if (checks := job.target.checks) and checks != Checks(checks.min_rows, checks.max_rows):
        raise JobError(
            "A delete has only the checks min_rows and max_rows, which count the rows that it removes."
        )
    return replace(job, attempt=take_place(log.store, job.attempt))


def stage(mode: Delete, staging: Staging) -> "Deletion":
    target, table = staging.target, staging.sources[staging.job.query.target_as or ""]
    target.head()
    require_atomic_commits(target)
    planned: Planned = {}
    for share in staging.by_fragment(partial(plan_addresses, table)):
        planned |= share
    rows, checks = sum(count for count, _ in planned.values()), staging.job.target.checks or Checks()
    if checks.min_rows is not None and rows < int(checks.min_rows):
        raise JobError(
            f"min_rows: the condition chooses {rows:,} rows, fewer than {checks.min_rows}. None was deleted."
        )
    if checks.max_rows is not None and rows > int(checks.max_rows):
        raise JobError(
            f"max_rows: the condition chooses {rows:,} rows, more than {checks.max_rows}. None was deleted."
        )
    with target.access("read"):
        if rows and rows == table.open().count_rows() and not mode.allow_empty:
            raise JobError(
                f"The condition chooses all {rows:,} rows of {target.uri}. If that is meant, set allow_empty."
            )
    unchanged = _UnlessOnlyAppended(table.pin, own_reads(staging, None))
    return Deletion(replace(staging.receipt(), rows_removed=rows), planned, [unchanged])


@dataclass(frozen=True)
class Deletion:
    receipt: Receipt
    planned: Planned
    requirements: Sequence[Requirement]
    scope = RowsScope()
    owned_files = ()
    reads = None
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
        if (history := log.history) and history.has(self.read):
            commits = map(history.commit, range(self.read.version + 1, history.head.version + 1))
            # One of our runs may have read the rows that are deleted, so it does not come after the delete.
            if all(c and c.effect in (Effect.APPENDED, Effect.NONE) and not c.attempt_id for c in commits):
                return ()
        return {number for requirement in self.requirements for number in requirement.check(log) or ()}
