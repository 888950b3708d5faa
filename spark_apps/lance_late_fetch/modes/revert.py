"""Puts one partition back as an earlier version of the target had it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from lance_late_fetch.changes.changed_rows import count_in
from lance_late_fetch.changes.column_names import names_at
from lance_late_fetch.commit.receipt_log import ReceiptLog
from lance_late_fetch.commit.requirements import in_order
from lance_late_fetch.errors import JobError, choices
from lance_late_fetch.modes.replace import take_turn
from lance_late_fetch.modes.rows import RowChange, match_rows, remover_for, write_rows
from lance_late_fetch.modes.staging import Staging
from lance_late_fetch.reading.partition import Partition, partition_in
from lance_late_fetch.spec.job import Job
from lance_late_fetch.spec.modes import Delete, Revert
from lance_late_fetch.spec.query import quoted
from lance_late_fetch.spec.scope import PartitionScope, RowsScope
from lance_late_fetch.spec.values import partition_label
from lance_late_fetch.table.effects import Effect
from lance_late_fetch.table.history import History, Step
from lance_late_fetch.table.store import Store

_BY_HAND = "Copy them to another table, with a pin of that version and a query, and replace the partition from there."


def prepare(mode: Revert, job: Job, sources: Mapping[str, Store], log: ReceiptLog) -> Job:
    """Gives the job its query: the partition's old rows, in today's columns."""
    ((name, pin),) = job.query.pins.items()
    store, head = log.store, log.store.head()
    if (old := store.open(pin.version)) is None:
        why = (
            "was cleaned away"
            if pin.version < head.version
            else f"does not exist: the latest is {head.version}"
        )
        raise JobError(f"Version {pin.version} of {store.uri} {why}. `airflow-lance history` lists the runs.")
    partition = partition_in(head.schema, mode.partition)
    if partition is None or not set(partition.columns) <= set(old.schema.names):
        wanted = ", ".join(mode.partition)
        raise JobError(
            f"{store.uri} must have {wanted} now and at version {pin.version}. {choices(wanted, old.schema.names)}"
        )
    if not (count_in(store, old, partition) or count_in(store, head, partition)):
        raise JobError(
            f"{store.uri} has no row with {partition_label(partition.text)}, now or at version {pin.version}."
        )
    _NoDeleteSince(pin.version, partition, mode.force).check(log)
    names = log.history and names_at(log.history, pin.version)
    if not names or any(names.get(column) != column for column in partition.columns):
        raise JobError(
            f"The columns of {store.uri} cannot be followed back to version {pin.version}. {_BY_HAND}"
        )
    tests = [
        f"{quoted(column)} = :p{at}" if value.is_valid else f"{quoted(column)} IS NULL"
        for at, (column, value) in enumerate(partition.values.items())
    ]
    columns = ", ".join(f"{quoted(then)} AS {quoted(now)}" for now, then in names.items())
    query = replace(
        job.query,
        sql=f"SELECT {columns} FROM {name} WHERE {' AND '.join(tests)}",
        parameters={
            f"p{at}": value.as_py() for at, value in enumerate(partition.values.values()) if value.is_valid
        },
    )
    return take_turn(mode.partition, replace(job, query=query), sources, log)


def stage(mode: Revert, staging: Staging) -> RowChange:
    ((name, old),) = staging.sources.items()
    try:
        destination, _ = match_rows(staging, mode, mode.partition)
    except JobError as error:
        raise JobError(f"The old rows do not fit today's columns. {_BY_HAND} ({error})") from None
    partition, staged = destination.partition, write_rows(staging, destination, None)
    receipt, scope = replace(staging.receipt(), partition=partition.text), PartitionScope(partition.text)
    with old.store.access("read"):
        if receipt.rows != (expected := count_in(old.store, old.open(), partition)):
            raise JobError(
                f"Spark found {receipt.rows:,} of the partition's {expected:,} rows. Check its time zone."
            )
    requirements = [
        *in_order(staging.job, scope, {name: old.store}),
        _NoDeleteSince(old.pin.version, partition, mode.force),
    ]
    remover = remover_for(staging, destination, partition)
    return RowChange(destination, staged, receipt, scope, requirements, remover, allow_empty=True)


@dataclass(frozen=True)
class _NoDeleteSince:
    """No delete has removed a row of the partition since a version."""

    version: int
    partition: Partition
    is_forced: bool

    def check(self, log: ReceiptLog) -> None:
        if self.is_forced or log.history is None:
            return
        runs = log.entries(lambda name: name.scope_tag == RowsScope().tag)
        deletes = {entry.receipt.attempt_id for entry in runs if entry.receipt.operation == Delete.operation}
        for step in log.history.steps(self.version):
            is_other_run = step.commit and step.commit.attempt_id and step.commit.attempt_id not in deletes
            if step.effect not in (Effect.EDITED, Effect.UPDATED, Effect.UNKNOWN) or is_other_run:
                continue
            if (has_lost := self._has_lost_rows(log.history, step)) is not False:
                raise JobError(
                    f"Version {step.after} of {log.store.uri} {'has' if has_lost else 'may have'} deleted rows of "
                    f"{partition_label(self.partition.text)}, which a revert could bring back. Nothing was changed. "
                    "If that is meant, set force (--force)."
                )

    def _has_lost_rows(self, history: History, step: Step) -> bool | None:
        versions = step.before, step.after
        if not all(
            history.is_readable(version)
            and set(self.partition.columns) <= set(history.checkout(version).schema.names)
            for version in versions
        ):
            return None
        before, after = (
            count_in(history.store, history.checkout(version), self.partition, fragments)
            for version, fragments in zip(versions, history.difference(*versions), strict=True)
        )
        return after < before
