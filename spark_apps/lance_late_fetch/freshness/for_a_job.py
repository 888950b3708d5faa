"""What a job asks of its target's partitions: which it may skip, which it has put out of date, and their status."""

import logging
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from lance_late_fetch.changes.selected_rows import Answer
from lance_late_fetch.commit.receipt_log import ReceiptLog
from lance_late_fetch.errors import LateFetchError
from lance_late_fetch.freshness.check import Freshness, Published
from lance_late_fetch.freshness.publication import Publication
from lance_late_fetch.freshness.status import table_status
from lance_late_fetch.reading.listings import FilesHash
from lance_late_fetch.reading.partition import partition_in
from lance_late_fetch.reading.statistics import Statistics
from lance_late_fetch.spec.backfilled import Skip
from lance_late_fetch.spec.job import Job, query_hash
from lance_late_fetch.spec.modes import ReplacePartition
from lance_late_fetch.spec.pin import Pin
from lance_late_fetch.spec.reads import Reads
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.spec.status import TableStatus
from lance_late_fetch.spec.table import folder_of
from lance_late_fetch.spec.values import PartitionText, in_order_of_values, partitions_label
from lance_late_fetch.table.columns import find_name
from lance_late_fetch.table.history import History
from lance_late_fetch.table.pins import open_pinned
from lance_late_fetch.table.store import Store

log = logging.getLogger(__name__)

#: The check after a run stops then, and the next run goes on with it.
SECONDS_AFTER_A_RUN = 60


class Verdict(NamedTuple):
    """What `skip_unchanged` makes of a partition. It has neither field if no run has published that."""

    skip: Skip | None = None
    reason_to_run: str | None = None


class JobFreshness:
    """Compares what earlier runs have read with the job's sources."""

    def __init__(
        self, job: Job, credentials: Credentials, receipts: ReceiptLog, statistics: Statistics
    ) -> None:
        self._job = job
        self._credentials = credentials
        self._target = receipts.store
        self.checks = Freshness(receipts, statistics)
        self._at_pin = cache(self._open_at_pin)
        self._at_head = cache(self._open_at_head)

    def check(self, partition: PartitionText) -> Published | None:
        """Compares with the versions that the job has pinned, or with the latest if it was made from later ones."""
        with self._target.access("check the partitions of"):
            return self.checks.check(partition, self._pinned)

    def result_of_the_job(self) -> list[Published]:
        """Checks the rows that a job of one commit would replace. Returns none unless one run has published all."""
        first = self._first_partition()
        published = None if first is None else self.check(first)
        if published is None:
            return []
        others = [each for each in published.publication.partitions if each != first]
        checked = [published, *map(self.check, others)]
        if any(each is None or each.name != published.name for each in checked):
            return []
        return list(filter(None, checked))

    def judge(self, run: Job, published: Published | None, files_hash: FilesHash) -> Verdict:
        """A change after the job's pin is no reason to run, because the job would publish the old rows again."""
        if published is None:
            return Verdict()
        with self._target.access("check the partitions of"):
            pinned = self._pinned_sources(published)
            rewound = [name for name in pinned if self._goes_back(published, name)]
        if not rewound and any(self._has_read_a_later_version(published, name) for name in pinned):
            return _without_going_back(run, published, files_hash)
        with self._target.access("check the partitions of"):
            changed_later = [name for name in pinned if self._has_changed_after_pin(published, name)]
        up_to_the_pins = replace(
            published,
            inputs=published.inputs | dict.fromkeys(changed_later, Answer.SAME),
            changed_schemas=[name for name in published.changed_schemas if name not in changed_later],
        )
        reason = reason_to_run(run, up_to_the_pins, files_hash)
        if reason:
            return Verdict(reason_to_run=reason)
        if rewound:
            return Verdict(reason_to_run=f"it was made from another version of {rewound[0]}")
        if changed_later:
            return Verdict(Skip.OUT_OF_DATE)
        return _left_alone(published)

    def outdated(self) -> dict[str, Any] | None:
        """Checks all partitions after a run, and returns `Receipt.outdated`. It never raises."""
        outdated = []
        try:
            outdated = self._newly_outdated()
            self.checks.save()
        except LateFetchError as error:
            log.warning("Could not check whether other partitions are out of date. %s", error)
        if not outdated:
            return None
        partitions = [each.partition for each in outdated]
        log.warning(
            "Out of date now, because they had read rows of this table that have changed: %s.",
            partitions_label(partitions),
        )
        is_same_job = all(map(self._is_by_the_same_job, outdated))
        return {"partitions": partitions, "is_same_job": is_same_job, "command": None}

    def status(self) -> TableStatus | None:
        """Returns what the target holds, compared with the latest versions of the sources. None if it is missing."""
        history = self.checks.log.history
        if history is None:
            return None
        columns = self.checks.publications.partition_columns() or self._job.target.mode.partition_columns
        columns = [name for name in columns if find_name(name, history.head.schema.names)]
        deadline = time.monotonic() + SECONDS_AFTER_A_RUN
        self._at_head.cache_clear()  # rows may have arrived while the job ran
        try:
            return table_status(self.checks, columns, self._latest, lambda *_: None, deadline)
        finally:
            self.checks.statistics.save()

    def _first_partition(self) -> PartitionText | None:
        """Only its last run tells the partitions of a job that leaves them to its result."""
        job = self._job
        mode = job.target.mode
        history = self.checks.log.history
        if history is None:
            return None
        if mode.partition_columns and not mode.named_partition:
            last = self.checks.publications.last_of(query_hash(job.query, job.target))
            return last.partitions[0] if last else None
        typed = partition_in(history.head.schema, mode.named_partition)
        return None if typed is None else typed.text

    def _pinned_sources(self, published: Published) -> list[str]:
        """Returns the other tables that both the partition's run and this job read, under the same name."""
        run = published.publication
        schemas = run.reads.schemas if run.reads else {}
        return [
            name
            for name, pin in self._job.query.pins.items()
            if schemas.get(name) and name in published.inputs and self._is_same_table(run.sources[name], pin)
        ]

    @staticmethod
    def _is_same_table(read: Mapping[str, Any], pin: Pin) -> bool:
        return "version" in read and folder_of(read["uri"]) == folder_of(pin.uri)

    def _has_read_a_later_version(self, published: Published, name: str) -> bool:
        return bool(published.publication.sources[name]["version"] > self._job.query.pins[name].version)

    def _goes_back(self, published: Published, name: str) -> bool:
        """Whether the job's pin has a lower version than was read, for another reason than that it is older."""
        if not self._has_read_a_later_version(published, name):
            return False
        pin = self._job.query.pins[name]
        head = self._at_head(name)
        if pin.chosen or head is None:
            return True
        read = self.checks.pin_that_was_read(published.name, name)
        with head.store.access("read"):
            return False in (head.is_table_of(pin), head.is_table_of(read))

    def _has_changed_after_pin(self, published: Published, name: str) -> bool:
        """Whether the rows that were read have changed, but not up to the job's pin."""
        has_changed = name in published.changed_sources
        if self._has_read_a_later_version(published, name):
            return has_changed
        head = self._at_head(name)
        if head is None or head.head.version <= self._job.query.pins[name].version:
            return False
        # A run with a later pin may have recorded the change.
        if has_changed and self.checks.compare_anew(published, name, self._at_pin(name)) is not Answer.SAME:
            return False
        if published.inputs[name] is Answer.UNKNOWN:
            return False
        return self.checks.compare_anew(published, name, head) is Answer.CHANGED

    def _newly_outdated(self) -> list[Published]:
        deadline = time.monotonic() + SECONDS_AFTER_A_RUN
        columns = self.checks.publications.partition_columns()
        partitions = []
        if columns:
            partitions = self.checks.publishers(columns).partitions()
        outdated = []
        for partition in reversed(in_order_of_values(partitions)):
            if time.monotonic() > deadline:
                log.info("Not all partitions have been checked for changes. The next run goes on with that.")
                break
            published = self.check(partition)
            # A run that reads the rows which it replaces always changes its own input.
            if (
                published
                and published.newly_outdated_by_target
                and published.name.run_key != self._job.attempt.run_key
            ):
                outdated.append(published)
        return outdated[::-1]

    def _is_by_the_same_job(self, published: Published) -> bool:
        """Whether the partition's run was this job, but for the parameters that are named like its columns."""
        job = self._job
        mode = job.runs[0].target.mode
        if not isinstance(mode, ReplacePartition):
            return False
        query = replace(job.query, parameters={**job.query.parameters, **published.partition})
        target = replace(job.target, mode=replace(mode, partition=published.partition))
        return query_hash(query, target) == published.publication.query_hash

    def _source_like(self, name: str, read: Pin) -> str | None:
        """Returns the job's source that is the table which another run has read under a name."""
        pins = self._job.query.pins
        alike = [each for each, pin in pins.items() if folder_of(pin.uri) == folder_of(read.uri)]
        return max(alike, key=lambda each: (each == name, pins[each].version), default=None)

    def _pinned(self, name: str, read: Pin) -> History | None:
        source = self._source_like(name, read)
        if source is None:
            return None
        if read.version > self._job.query.pins[source].version:
            return self._at_head(source)
        return self._at_pin(source)

    def _latest(self, name: str, read: Pin) -> History | None:
        source = self._source_like(name, read)
        if source is None:
            return None
        return self._at_head(source)

    def _open_at_pin(self, source: str) -> History:
        store = self._store_of(source)
        return History(store, open_pinned(self._job.query.pins[source], store))

    def _open_at_head(self, source: str) -> History | None:
        store = self._store_of(source)
        head = store.open()
        if head is None:
            return None
        return History(store, head)

    def _store_of(self, source: str) -> Store:
        return Store(self._job.query.pins[source].table, self._credentials.sources.get(source, {}))


def _without_going_back(job: Job, published: Published, files_hash: FilesHash) -> Verdict:
    """For a job with an older pin than the partition was made from. Only another job is a reason to run on that."""
    reason = _other_job(job, published.publication)
    if reason:
        return Verdict(reason_to_run=reason)
    if _other_files(job, published.publication, files_hash) or _other_rows(published):
        return Verdict(Skip.OUT_OF_DATE)
    return _left_alone(published)


def _left_alone(published: Published) -> Verdict:
    return Verdict(Skip.EDITED if published.is_edited else Skip.UNCHANGED)


def reason_to_run(job: Job, published: Published, files_hash: FilesHash) -> str | None:
    """Says why a job might give other rows than a partition has. None if it is up to date."""
    run = published.publication
    return _other_job(job, run) or _other_files(job, run, files_hash) or _other_rows(published)


def _other_job(job: Job, run: Publication) -> str | None:
    if run.reads is None or run.query_hash != query_hash(job.query, job.target):
        return "another query, or other parameters, checks or write settings, made it"
    return _other_computation(job, run.reads) or _other_sources(job, run)


def _other_computation(job: Job, reads: Reads) -> str | None:
    query = job.query
    if reads.is_unrepeatable:
        return "the query can give another result each time"
    if reads.has_failed_rows:
        return "the transform has failed on some of its rows"
    if reads.code_version != query.code_version:
        return "the code_version has changed"
    if query.code_version is None and (query.code or reads.reads_elsewhere):
        return "the job uses Python code or something outside its sources, and has no code_version"
    if job.settings is None or reads.settings != job.settings:
        return "the Spark settings have changed"
    return None


def _other_sources(job: Job, run: Publication) -> str | None:
    if run.sources.keys() - {job.query.target_as} != job.query.sources.keys():
        return "the job has other sources"
    for name, source in job.query.sources.items():
        read = run.sources[name]
        if folder_of(read["uri"]) != folder_of(source.uri):
            return f"{name} is another table"
        if not isinstance(source, Pin) and not source.reads_as(read):
            return f"{name} is read in another way"
    return None


def _other_files(job: Job, run: Publication, files_hash: FilesHash) -> str | None:
    for name in sorted(job.query.sources.keys() - job.query.pins.keys()):
        read = run.sources[name]
        if files_hash(name, read) != read.get("files_hash", ""):
            return f"the files of {name} may have changed"
    return None


def _other_rows(published: Published) -> str | None:
    if published.is_lifted:
        return "it lacks rows that were taken down, and there has been a lift since"
    for name in published.changed_schemas:
        return f"the schema of {name} has changed"
    for name, answer in published.inputs.items():
        if answer is not Answer.SAME:
            return (
                f"rows that it read from {name} {'have' if answer is Answer.CHANGED else 'may have'} changed"
            )
    return None if published.is_proven else "a cleanup could hide that a restore has undone it"
