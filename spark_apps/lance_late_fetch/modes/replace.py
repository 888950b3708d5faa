"""Replaces the rows of one partition by the result."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from lance_late_fetch.commit.order import take_place
from lance_late_fetch.commit.receipt_log import ReceiptLog
from lance_late_fetch.commit.requirements import in_order
from lance_late_fetch.modes.rows import RowChange, match_rows, own_reads, remover_for, write_rows
from lance_late_fetch.modes.staging import Staging
from lance_late_fetch.reading.partition import partition_in
from lance_late_fetch.spec.job import Job
from lance_late_fetch.spec.modes import ReplacePartition, WritesRows
from lance_late_fetch.spec.scope import PartitionScope
from lance_late_fetch.spec.values import PartitionValue
from lance_late_fetch.table.store import Store

logger = logging.getLogger(__name__)


def prepare(mode: ReplacePartition, job: Job, sources: Mapping[str, Store], log: ReceiptLog) -> Job:
    return take_turn(mode.partition, job, sources, log)


def stage(mode: ReplacePartition, staging: Staging) -> RowChange:
    return replacement(mode, mode.partition, staging)


def take_turn(
    values: Mapping[str, PartitionValue], job: Job, sources: Mapping[str, Store], log: ReceiptLog
) -> Job:
    """Gives the run its place in the order. If it has been superseded already, Spark need not start."""
    job = replace(job, attempt=take_place(log.store, job.attempt))
    if log.history and (partition := partition_in(log.history.head.schema, values)):
        for requirement in in_order(job, PartitionScope(partition.text), sources):
            requirement.check(log)
    return job


def replacement(mode: WritesRows, values: Mapping[str, PartitionValue], staging: Staging) -> RowChange:
    destination, transform = match_rows(staging, mode, values)
    staged = write_rows(staging, destination, transform)
    remover, scope = (
        remover_for(staging, destination, destination.partition),
        PartitionScope(destination.partition.text),
    )
    stores = {name: source.store for name, source in staging.sources.items()}
    requirements = [*in_order(staging.job, scope, stores), *own_reads(staging, destination.partition)]
    if (
        (name := staging.job.query.target_as)
        and values
        and not all(each.filters for each in staging.selections()[name])
    ):
        logger.warning(
            "The query reads all of %s, the rows that it replaces too, so running it again may give other rows. "
            "To leave those out, filter it by %s.",
            *(name, " and ".join(values)),
        )
    receipt = replace(staging.receipt(), partition=destination.partition.text)
    return RowChange(
        destination, staged, receipt, scope, requirements, remover, mode.allow_empty, staging.reads()
    )
