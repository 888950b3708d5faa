"""What a job asks of its target's partitions: which it may skip, and which it has put out of date."""

import logging
import time
from collections.abc import Sequence
from functools import cache
from typing import Any

from lance_late_fetch.commit.receipt_log import ReceiptLog
from lance_late_fetch.errors import LateFetchError
from lance_late_fetch.freshness.check import Freshness, Published
from lance_late_fetch.freshness.mending import command_to_mend
from lance_late_fetch.freshness.publishers import partition_columns
from lance_late_fetch.freshness.status import table_status
from lance_late_fetch.reading.listings import FilesHash
from lance_late_fetch.reading.statistics import Statistics
from lance_late_fetch.spec import modes
from lance_late_fetch.spec.files import files_from_json
from lance_late_fetch.spec.job import Job, query_hash
from lance_late_fetch.spec.pin import Pin
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.spec.status import TableStatus
from lance_late_fetch.spec.table import folder_of
from lance_late_fetch.spec.values import in_order_of_values, partitions_label
from lance_late_fetch.table.columns import find_name
from lance_late_fetch.table.fields import schema_hash
from lance_late_fetch.table.history import History
from lance_late_fetch.table.pins import open_pinned
from lance_late_fetch.table.store import Store

log = logging.getLogger(__name__)

#: The check after a run stops then, and the next run goes on with it.
_SECONDS_AFTER_A_RUN = 60


class JobFreshness(Freshness):
    """Compares what earlier runs have read with the versions that a job has pinned."""

    def __init__(self, job: Job, credentials: Credentials, columns: Sequence[str] = ()) -> None:
        target, pins = Store(job.target.table, credentials.target), job.query.pins

        @cache
        def history_of(name: str) -> History:
            store = Store(pins[name].table, credentials.sources.get(name, {}))
            return History(store, open_pinned(pins[name], store))

        def current(name: str, read: Pin) -> History | None:
            alike = [each for each, pin in pins.items() if folder_of(pin.uri) == folder_of(read.uri)]
            best = max(alike, key=lambda each: (each == name, pins[each].version), default=None)
            return None if best is None else history_of(best)

        self._history_of = history_of
        statistics = Statistics(target, [*columns, *modes.partition_columns(job.target.mode)])
        super().__init__(ReceiptLog(target), current, statistics)

    def reason_to_run(self, job: Job, published: Published, files_hash: FilesHash) -> str | None:
        """Says why a job might give other rows than a partition has. None if it is up to date."""
        receipt, reads, query = published.entry.receipt, published.entry.reads, job.query
        if reads is None or receipt.query_hash != query_hash(query, job.target):
            return "another query, or other parameters, checks or write settings, made it"
        if reads.is_unrepeatable:
            return "the query can give another result each time"
        if reads.code_version != query.code_version:
            return "the code_version has changed"
        if query.code_version is None and (
            query.job or query.transform or query.functions or reads.reads_elsewhere
        ):
            return "the job uses Python code or something outside its sources, and has no code_version"
        if job.settings is None or reads.settings != job.settings:
            return "the Spark settings have changed"
        if receipt.sources.keys() - {reads.target_as} != query.sources.keys():
            return "the job has other sources"
        for name, source in query.sources.items():
            if folder_of(receipt.sources[name]["uri"]) != folder_of(source.uri):
                return f"{name} is another table"
            if not isinstance(source, Pin):
                if files_from_json(receipt.sources[name]) != source:
                    return f"{name} is read in another way"
                if files_hash(name, source) != receipt.sources[name].get("files_hash", ""):
                    return f"the files of {name} may have changed"
            elif reads.schemas.get(name, "") not in (None, schema_hash(self._history_of(name).head.schema)):
                return f"the schema of {name} has changed"
        for name, has_changed in published.inputs.items():
            if has_changed is not False:
                return f"rows that it read from {name} {'have' if has_changed else 'may have'} changed"
        return None if published.is_proven else "a cleanup could hide that a restore has undone it"


def check_after(job: Job, credentials: Credentials) -> dict[str, Any] | None:
    """Checks the target's partitions after a run, and returns `Receipt.outdated`. It never raises."""
    outdated, deadline = [], time.monotonic() + _SECONDS_AFTER_A_RUN
    try:
        columns = partition_columns(ReceiptLog(Store(job.target.table, credentials.target)))
        if not columns:
            return None
        freshness = JobFreshness(job, credentials, columns)
        with freshness.log.store.access("check the partitions of"):
            for partition in reversed(in_order_of_values(freshness.publishers(columns).partitions())):
                if time.monotonic() > deadline:
                    log.info(
                        "Not all partitions have been checked for changes. The next run goes on with that."
                    )
                    break
                published = freshness.check(partition)
                if published and published.newly_outdated_by_target and not _is_by(job, published):
                    outdated.append(published)
        freshness.save()
    except LateFetchError as error:
        log.warning("Could not check whether other partitions are out of date. %s", error)
    if not outdated:
        return None
    outdated.reverse()
    partitions, command = [each.partition for each in outdated], command_to_mend(job, outdated)
    log.warning(
        "Out of date now, because they had read rows of this table that have changed: %s.",
        partitions_label(partitions),
    )
    log.warning("To mend them, clear their tasks in order, or run: %s", command)
    return {"partitions": partitions, "command": command}


def status_after(job: Job, credentials: Credentials) -> TableStatus | None:
    """Returns what the target holds, compared with the latest versions of the job's sources. None if it is missing."""
    log = ReceiptLog(Store(job.target.table, credentials.target))
    if log.history is None:
        return None
    stores = {
        folder_of(pin.uri): Store(pin.table, credentials.sources.get(name, {}))
        for name, pin in job.query.pins.items()
    }

    @cache
    def latest(folder: str) -> History | None:
        head = stores[folder].open() if folder in stores else None
        return None if head is None else History(stores[folder], head)

    columns = partition_columns(log) or modes.partition_columns(job.target.mode)
    columns = [name for name in columns if find_name(name, log.history.head.schema.names)]
    statistics = Statistics(log.store, columns)
    freshness = Freshness(log, lambda _, pin: latest(folder_of(pin.uri)), statistics)
    try:
        return table_status(freshness, columns, lambda *_: None, time.monotonic() + _SECONDS_AFTER_A_RUN)
    finally:
        statistics.save()


def _is_by(job: Job, published: Published) -> bool:
    """A run that reads the rows which it replaces always changes its own input."""
    return published.entry.receipt.run_key == job.attempt.run_key
