"""Adds the result for the source rows that the target's series has not published yet."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import lance

from lance_late_fetch.changes.added_rows import added_rows
from lance_late_fetch.commit.atomicity import require_atomic_commits
from lance_late_fetch.commit.loop import commit
from lance_late_fetch.commit.order import take_place
from lance_late_fetch.commit.receipt_log import ReceiptLog
from lance_late_fetch.commit.requirements import Requirement
from lance_late_fetch.errors import JobError, TransientError
from lance_late_fetch.modes.next_increment import next_increment
from lance_late_fetch.modes.rows import RowChange, match_rows, own_reads, remover_for, write_rows
from lance_late_fetch.modes.series import SeriesAt
from lance_late_fetch.modes.staging import Staging
from lance_late_fetch.reading.addresses import live_rows
from lance_late_fetch.spec.increment import COLUMN
from lance_late_fetch.spec.job import Job
from lance_late_fetch.spec.modes import AddIncrement, Upsert
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.scope import IncrementScope, Scope
from lance_late_fetch.table.pins import open_pinned
from lance_late_fetch.table.store import Store

logger = logging.getLogger(__name__)

M = TypeVar("M", AddIncrement, Upsert)


def prepare(mode: AddIncrement, job: Job, sources: Mapping[str, Store], log: ReceiptLog) -> Job | None:
    return narrowed(mode, job, sources, log, _particulars)


def narrowed(
    mode: M,
    job: Job,
    sources: Mapping[str, Store],
    log: ReceiptLog,
    particulars: Callable[[M, Receipt], tuple[Receipt, Scope, Sequence[Requirement]]],
) -> Job | None:
    """Narrows the job to the rows that the target lacks. Returns None if there are none."""
    ((name, pin),) = job.query.pins_with_since.items()
    source, target = sources[name], log.store
    if source.is_same_as(target):
        raise JobError(f"{target.uri} cannot take increments of itself: each would be the next one's source.")
    with source.access("read"), target.access("find the next increment of"):
        plan = next_increment(mode.series, job, pin, source, log)
        if plan is None:
            logger.info("%s already has the rows of %s up to version %s.", target.uri, pin.uri, pin.version)
            return None
        bounds = added_rows(plan.pin, source, plan.seen)
        has_rows = bool(live_rows(open_pinned(pin, source), bounds))
    if not has_rows:
        logger.info(
            "No row was added to %s after version %s, up to %s.", pin.uri, plan.pin.since, pin.version
        )
        if log.history is None or plan.increment.is_repeat:
            return None
    query = replace(
        job.query,
        sources={**job.query.sources, name: plan.pin},
        added_rows={} if bounds is None else {name: bounds},
    )
    mode = replace(mode, increment=plan.increment, is_vouched_for=plan.is_vouched_for)
    # A new place for each try, because increments are ordered by their commits.
    attempt = take_place(target, job.attempt, anew=True)
    job = replace(job, query=query, target=replace(job.target, mode=mode), attempt=attempt)
    if not has_rows:
        require_atomic_commits(target)
        commit(target, _NoRows(*particulars(mode, job.draft_receipt())))
        return None
    logger.info(
        "Increment %s: the rows added after version %s, up to %s.",
        plan.increment.key,
        plan.pin.since,
        pin.version,
    )
    return job


def stage(mode: AddIncrement, staging: Staging) -> RowChange:
    assert mode.increment is not None, "The runner has prepared the job"
    destination, transform = match_rows(staging, mode, {COLUMN: mode.increment.key}, own_column=COLUMN)
    staged = write_rows(staging, destination, transform)
    remover = remover_for(staging, destination, destination.partition) if mode.increment.is_repeat else None
    receipt, scope, requirements = _particulars(mode, staging.receipt())
    reads = own_reads(staging, destination.partition if remover else None)
    return RowChange(destination, staged, receipt, scope, [*requirements, *reads], remover, mode.allow_empty)


def series_particulars(mode: AddIncrement | Upsert, draft: Receipt) -> tuple[Receipt, SeriesAt]:
    """Returns the receipt with its place in the series, and the requirement that the series is still there."""
    assert mode.increment is not None
    receipt = replace(draft, series=mode.series, increment=mode.increment.to_json())
    return receipt, SeriesAt(mode.series, mode.increment.follows, mode.is_vouched_for)


def _particulars(mode: AddIncrement, draft: Receipt) -> tuple[Receipt, IncrementScope, list[SeriesAt]]:
    assert mode.increment is not None
    receipt, requirement = series_particulars(mode, replace(draft, partition={COLUMN: mode.increment.key}))
    return receipt, IncrementScope(mode.series, mode.increment.key), [requirement]


@dataclass(frozen=True)
class _NoRows:
    """Moves the series past versions that added no row, which a cleanup may have removed by the next run."""

    receipt: Receipt
    scope: Scope
    requirements: Sequence[Requirement]
    owned_files: tuple[str, ...] = ()
    reads: None = None
    stable_row_ids: bool = False

    def build(self, head: lance.LanceDataset | None) -> lance.LanceOperation.Update:
        if head is None:
            raise TransientError(f"{self.receipt.target_uri} was dropped while this run was looking at it.")
        return lance.LanceOperation.Update()
