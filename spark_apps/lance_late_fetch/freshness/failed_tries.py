"""Remembers the last try that failed for each partition, so that a table's page can tell failed from missing."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from typing import NamedTuple

from lance_late_fetch.commit.receipt_log import ReceiptLog
from lance_late_fetch.errors import LateFetchError, Superseded
from lance_late_fetch.reading.partition import partition_in
from lance_late_fetch.spec.job import Job
from lance_late_fetch.spec.modes import Overwrite
from lance_late_fetch.spec.scope import PartitionScope
from lance_late_fetch.spec.status import Run
from lance_late_fetch.spec.values import PartitionText
from lance_late_fetch.table import layout
from lance_late_fetch.table.store import Store


class FailedTry(NamedTuple):
    partition: PartitionText
    #: With the version that the table had then. A later one may have published the partition.
    run: Run
    run_key: str
    #: The partitions that a backfill had left to do.
    not_reached: list[PartitionText]


@contextlib.contextmanager
def noting_failure(
    job: Job, log: ReceiptLog, not_reached: Callable[[], list[PartitionText]] = list
) -> Iterator[None]:
    """Notes who failed, but not why: an error may quote rows. Nothing is noted beside a table that is not there."""
    try:
        yield
    except Exception as error:
        mode = job.target.mode
        if (mode.named_partition or isinstance(mode, Overwrite)) and not isinstance(error, Superseded):
            with contextlib.suppress(LateFetchError):
                _note(job, log.store, not_reached())
        raise


def _note(job: Job, target: Store, not_reached: list[PartitionText]) -> None:
    head = target.open()
    if head is None:
        return
    partition = partition_in(head.schema, job.target.mode.named_partition)
    if partition is None:
        return
    note = {
        "partition": partition.text,
        "run": asdict(Run(dict(job.attempt.run), job.attempt.try_number, head.version)),
        "run_key": job.attempt.run_key,
        "not_reached": not_reached,
    }
    target.write_json(_path(partition.text), note)


def failed_tries(log: ReceiptLog) -> list[FailedTry]:
    notes = filter(None, log.store.each(log.store.read_notes, log.store.list(layout.FAILED_TRIES.root)))
    tries = [
        FailedTry(note["partition"], Run(**note["run"]), note["run_key"], note.get("not_reached", []))
        for note in notes
    ]
    # A try can fail after its commit.
    return [each for each in tries if not log.receipt_of(each.run_key)]


def forget_failures(store: Store, partitions: Iterable[PartitionText]) -> None:
    """For partitions that have since been found up to date. It never raises."""
    paths = {_path(partition) for partition in partitions}
    with contextlib.suppress(LateFetchError):
        store.each(store.delete, [*paths.intersection(store.list(layout.FAILED_TRIES.root) if paths else ())])


def _path(partition: PartitionText) -> str:
    return layout.FAILED_TRIES.path(f"{PartitionScope(partition).tag}.json")
