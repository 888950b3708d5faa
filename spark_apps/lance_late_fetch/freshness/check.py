"""Checks a published partition: is it still in the target, and are the rows that it was made from unchanged?"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

from lance_late_fetch.changes.rows import Rows
from lance_late_fetch.changes.selected_rows import Answer, SelectedRows, rows_of
from lance_late_fetch.changes.walk import Changes, changes_since
from lance_late_fetch.commit.names import ReceiptName
from lance_late_fetch.commit.receipt_log import Outcome, ReceiptLog
from lance_late_fetch.errors import JobError, LateFetchError
from lance_late_fetch.freshness.publication import Publication
from lance_late_fetch.freshness.publishers import Publications, Publishers
from lance_late_fetch.freshness.record import Checked, Record
from lance_late_fetch.freshness.takedowns import Takedowns
from lance_late_fetch.reading.external_blobs import has_external_blob
from lance_late_fetch.reading.partition import Partition, partition_in
from lance_late_fetch.reading.statistics import Statistics
from lance_late_fetch.spec.pin import Pin
from lance_late_fetch.spec.reads import Reads
from lance_late_fetch.spec.receipt_formats import Entry
from lance_late_fetch.spec.scope import ALL_ROWS_TAG, PartitionScope, is_partition_tag, is_series_tag
from lance_late_fetch.spec.values import PartitionText
from lance_late_fetch.table.effects import Effect
from lance_late_fetch.table.history import History

#: Returns the version to compare a run's source with, by its name and pin. None if that table cannot be reached.
Current = Callable[[str, Pin], History | None]
_CHANGES_KEPT = 16


@dataclass(frozen=True)
class Published:
    """The result of a check."""

    partition: PartitionText
    #: Of the last run that replaced it.
    name: ReceiptName
    publication: Publication
    #: False if a cleanup has erased the proof that no restore has undone that run.
    is_proven: bool
    #: Whether something else has changed its rows since, such as a delete or a dropped column.
    is_edited: bool
    #: The first version in which a takedown has deleted rows of it.
    taken_down_at: int | None = None
    #: Whether it lacks rows because of a takedown in the target, which has had a lift since.
    is_lifted: bool = False
    #: Source name → whether the rows that were read have changed.
    inputs: dict[str, Answer] = field(default_factory=dict)
    #: The sources that have other columns than the run saw.
    changed_schemas: list[str] = field(default_factory=list)
    #: Whether it had read its own table, and this very check has found those rows changed.
    newly_outdated_by_target: bool = False

    @property
    def changed_sources(self) -> list[str]:
        changed = [name for name, answer in self.inputs.items() if answer is Answer.CHANGED]
        return list(dict.fromkeys([*changed, *self.changed_schemas]))

    @property
    def input(self) -> Answer:
        """Whether anything that it was made from has changed."""
        reads = self.publication.reads
        if self.changed_sources or self.is_lifted or (reads and reads.has_failed_rows):
            return Answer.CHANGED
        if not self.is_proven or reads is None or reads.is_unrepeatable:
            return Answer.UNKNOWN
        if reads.reads_other_tables and reads.code_version is None:
            return Answer.UNKNOWN
        return Answer.of_all(self.inputs.values())


class Freshness:
    """Checks partitions against the head that the log has. Make calls on it within the target's `access`."""

    def __init__(self, log: ReceiptLog, statistics: Statistics) -> None:
        self.log = log
        self._record = Record.read(log.store)
        if self._record.erasure_number < log.erasure_number:  # a purge is about to take values out of it
            self._record = Record()
        self._saved = dict(self._record.checked)
        self.publications = Publications(log, self._record.publications)
        self.statistics = statistics
        self._publishers: dict[tuple[str, ...], Publishers] = {}
        self._publishers_names = log.names
        # Most partitions have been checked up to the same version, and those of one run share what it read.
        self._changes = lru_cache(_CHANGES_KEPT)(Changes)
        self._takedowns = Takedowns(log)
        self._compared: dict[tuple[str, str, History, Pin], Answer] = {}

    def publishers(self, columns: Sequence[str]) -> Publishers:
        if self._publishers_names is not self.log.names:  # the log has been refreshed
            self._publishers_names = self.log.names
            self._publishers.clear()
            self._compared.clear()
        key = tuple(sorted(columns))
        if key not in self._publishers:
            self._publishers[key] = Publishers(self.publications, columns)
            self.statistics.partition_columns.update(column.lower() for column in columns)
        return self._publishers[key]

    def named(self) -> list[PartitionText]:
        """Returns the partitions that runs have named, as the last of them divides the table.

        A table that was overwritten is one partition, without columns, until increments take over.
        """
        columns = self.publications.partition_columns()
        if columns:
            return self.publishers(columns).partitions()
        for name in reversed(self.log.names):
            if is_series_tag(name.scope_tag):
                break
            if name.scope_tag == ALL_ROWS_TAG:
                return [{}]
        return []

    def check(self, partition: PartitionText, current: Current) -> Published | None:
        """Returns None if the target has nothing that a run has published as this partition."""
        target = self.log.history
        if target is None or (rows := _typed(target, partition)) is None:
            return None
        tag = PartitionScope(partition).tag
        if partition:
            attempts = self.publishers(list(partition)).of(partition)
        else:
            attempts = self.publications.newest_first()
        for name, publication in attempts:
            known = self._record.checked.get(tag)
            if known and known.attempt != name.attempt:
                known = None
            published = self._in_the_target(
                target, rows, Published(partition, name, publication, True, False), known
            )
            if published:
                return self._with_inputs(target, published, known, current)
        return None

    def compare_anew(self, published: Published, name: str, history: History) -> Answer:
        """Compares one source with any of its versions. It neither trusts nor records a change that was found."""
        reads = published.publication.reads or Reads()
        has_had_a_lift = self._takedowns.has_had_a_lift(history, after_lifts=reads.hidden_at.get(name))
        if has_had_a_lift or reads.schemas.get(name) != history.schema_hash:
            return Answer.CHANGED
        known = self._record.checked.get(PartitionScope(published.partition).tag)
        checked_up_to = {}
        if known and known.attempt == published.name.attempt:
            checked_up_to = dict(known.sources)
        return self._check_source(published, name, history, checked_up_to)

    def save(self) -> None:
        """Keeps the checks for the next time. It never raises."""
        if self._record.checked != self._saved:
            self._saved = dict(self._record.checked)
            in_use = {each.attempt for each in self._saved.values()}
            # A receipt whose name does not tell its partitions is needed even if later runs have replaced them.
            if self._publishers:
                in_use |= {name.attempt for name in self.log.names if not is_partition_tag(name.scope_tag)}
            kept = {attempt: each for attempt, each in self.publications.known.items() if attempt in in_use}
            record = Record(self._saved, kept, self.log.erasure_number)
            store = self.log.store
            with contextlib.suppress(LateFetchError):
                self.log.write_unless_erased(partial(record.write, store), partial(Record.delete, store))
        self.statistics.save()

    def _in_the_target(
        self, target: History, rows: Partition, published: Published, known: Checked | None
    ) -> Published | None:
        """Sets `is_proven` and `is_edited`. Returns None if the run's rows are not in the head."""
        selected = rows_of(rows, self.statistics.of(target.store), published.publication.written_columns)
        since_checked = Answer.UNKNOWN
        if known:
            since_checked, taken_down_at = self._takedowns.edits(
                selected, self._changes(target, known.target)
            )
            published = replace(published, taken_down_at=known.taken_down_at or taken_down_at)
        if known and since_checked is Answer.SAME and published.publication.version:
            return replace(published, is_edited=known.is_edited)
        entry = self._entry(published.name)
        if entry is None or not (settled := self.log.settle(entry)).outcome.may_stand:
            return None
        receipt = settled.receipt
        published = replace(published, publication=Publication.of(replace(entry, receipt=receipt)))
        if known and target.descends_from(known.target.version, known.target.commit_id, None):
            stood_at = known.target.version
        elif receipt.target_version is None:
            return replace(published, is_proven=False)
        else:
            stood_at = receipt.target_version
            published = replace(published, is_proven=settled.outcome is Outcome.COMMITTED)
        committed = Pin(
            target.store.uri, receipt.target_version or stood_at, commit_id=receipt.target_commit_id
        )
        since_published, taken_down_at = self._takedowns.edits(selected, self._changes(target, committed))
        published = replace(published, taken_down_at=published.taken_down_at or taken_down_at)
        if since_published is Answer.SAME:
            return replace(published, is_proven=True)
        if changes_since(target, stood_at).has(Effect.OVERWRITTEN):
            return None
        is_edited = Answer.CHANGED in (since_published, since_checked) or bool(known and known.is_edited)
        return replace(published, is_edited=is_edited or _has_another_count(target, selected, published))

    def _with_inputs(
        self, target: History, published: Published, known: Checked | None, current: Current
    ) -> Published:
        """Compares each source, and records how far that came."""
        reads = published.publication.reads or Reads()
        inputs = {}
        checked_up_to = dict(known.sources) if known else {}
        changed_before = known.changed if known else []
        changed_schemas = []
        is_outdated_by_target = False
        for name in reads.selections:
            source = published.publication.sources.get(name)
            is_own = source is None or reads.schemas.get(name) is None
            history: History | None = target
            if source is not None and not is_own:
                history = current(name, Pin.from_json(source))
            if name in changed_before:
                inputs[name] = Answer.CHANGED
            elif history is None:
                inputs[name] = Answer.UNKNOWN
            elif self._takedowns.has_had_a_lift(history, after_lifts=reads.hidden_at.get(name)):
                inputs[name] = Answer.CHANGED
            else:
                inputs[name] = self._check_source(published, name, history, checked_up_to)
                is_outdated_by_target |= is_own and inputs[name] is Answer.CHANGED
            if history and reads.schemas.get(name) not in (None, history.schema_hash):
                changed_schemas.append(name)
        if known:
            columns = known.columns
        else:
            columns = _columns(target, published.publication.version)
        if published.is_proven:
            changed = [name for name, answer in inputs.items() if answer is Answer.CHANGED]
            self._record.checked[PartitionScope(published.partition).tag] = Checked(
                published.name.attempt,
                target.head_pin,
                published.is_edited,
                checked_up_to,
                changed,
                columns,
                published.taken_down_at,
            )
        has_lost_a_column = not set(columns) <= set(_columns(target))
        return replace(
            published,
            is_edited=published.is_edited or has_lost_a_column,
            is_lifted=self._takedowns.has_had_a_lift(
                target, after_lifts=reads.withheld_at, after_version=published.taken_down_at
            ),
            inputs=inputs,
            changed_schemas=changed_schemas,
            newly_outdated_by_target=is_outdated_by_target,
        )

    def _check_source(
        self, published: Published, name: str, history: History, checked_up_to: dict[str, Pin]
    ) -> Answer:
        """Moves `checked_up_to` on if the rows are the same."""
        reads = published.publication.reads
        assert reads is not None
        since = checked_up_to.get(name)
        is_behind = since is not None and history.head.version < since.version
        if since is None or is_behind:
            since = self.pin_that_was_read(published.name, name)
        key = published.name.attempt, name, history, since
        if key not in self._compared:
            with history.store.access("read"):
                self._compared[key] = self._compare(reads, name, self._changes(history, since))
        if self._compared[key] is Answer.SAME and not is_behind:
            checked_up_to[name] = history.head_pin
        return self._compared[key]

    def _compare(self, reads: Reads, name: str, changes: Changes) -> Answer:
        selections = reads.selections[name]
        # A column that has grown has the same values, but a query may make something else of its new type.
        grown = changes.net.columns if changes.net and changes.is_same_table else None
        if grown and any(each.columns is None or grown.intersection(each.columns) for each in selections):
            return Answer.CHANGED
        statistics = self.statistics.of(changes.history.store)
        answer = Answer.of_all(SelectedRows(each, statistics).changed(changes) for each in selections)
        if answer is Answer.SAME:
            answer = self._takedowns.newly_hidden(
                changes.history, selections, statistics, reads.listed_at.get(name, 0)
            )
        if answer is not Answer.SAME:
            return answer
        if reads.external_blobs is None:
            is_external = has_external_blob(changes.history.head, selections)
        else:
            is_external = name in reads.external_blobs
        if is_external:
            return Answer.UNKNOWN
        return Answer.SAME

    def pin_that_was_read(self, receipt_name: ReceiptName, source: str) -> Pin:
        """A run that found its own target missing has no pin of it."""
        entry = self._entry(receipt_name)
        pin = entry and entry.receipt.sources.get(source)
        if pin:
            return Pin.from_json(pin)
        return Pin(self.log.store.uri, 0)

    def _entry(self, name: ReceiptName) -> Entry | None:
        return self.log.read([name]).get(name)


def _has_another_count(target: History, selected: SelectedRows, published: Published) -> bool:
    written = published.publication.rows_of(published.partition)
    head = target.head.version
    if written is None or published.taken_down_at:
        return False
    return written != selected.count(Rows(target, head, target.fragments(head)))


def _columns(history: History, version: int | None = None) -> list[str]:
    """Returns the columns of a version if it is still there, or else those of the head."""
    if version is None or not history.is_readable(version):
        version = history.head.version
    return [f"{number} {name}" for number, name in history.columns(version).items()]


def _typed(history: History, partition: PartitionText) -> Partition | None:
    """Returns None if the table has no such column, or one of another type."""
    try:
        return partition_in(history.head.schema, partition)
    except JobError:
        return None
