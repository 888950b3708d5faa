"""Replaces the target's rows that have the result's keys, and adds the others.

The result is staged first. Its keys are then matched with the head's, and again with whatever has changed before each
try to commit. So the upsert takes effect as of its commit.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import lance
import pyarrow as pa

from lance_late_fetch.commit.atomicity import require_atomic_commits
from lance_late_fetch.commit.loop import Operation, delete_staged
from lance_late_fetch.commit.order import take_place
from lance_late_fetch.commit.receipt_log import ReceiptLog
from lance_late_fetch.commit.requirements import Requirement, in_order
from lance_late_fetch.errors import ComputeAgain, JobError, Superseded, choices
from lance_late_fetch.modes.increment import increment_of, narrowed, series_particulars
from lance_late_fetch.modes.key_matches import KeyMatches
from lance_late_fetch.modes.rows import Result, RowChange, own_reads, stored_schema, write_unlisted
from lance_late_fetch.modes.staging import Staging, source_stores
from lance_late_fetch.modes.wiped_values import WipedValues
from lance_late_fetch.reading.keys import require_key_type
from lance_late_fetch.reading.source import Table
from lance_late_fetch.reading.takedown_list import ListedKeys, TakedownList
from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.increment import COLUMN as INCREMENT
from lance_late_fetch.spec.job import Job, PreparedJob
from lance_late_fetch.spec.modes import Upsert
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.receipt_formats import Entry
from lance_late_fetch.spec.scope import RowsScope
from lance_late_fetch.spec.values import counted, size_text
from lance_late_fetch.table.columns import find_name
from lance_late_fetch.table.effects import REWRITE_ROWS
from lance_late_fetch.table.fields import layout_of
from lance_late_fetch.table.own_columns import is_own
from lance_late_fetch.table.store import Store
from lance_late_fetch.takedowns.guard import apart_from_kept
from lance_late_fetch.writing.destination import Destination, match_columns
from lance_late_fetch.writing.merged_rows import MergedRows
from lance_late_fetch.writing.new_columns import unmarking_on_success
from lance_late_fetch.writing.scratch import in_scratch, scratch_table, staged_table
from lance_late_fetch.writing.write_task import Staged

logger = logging.getLogger(__name__)


def prepare(mode: Upsert, job: Job, sources: Mapping[str, Store], log: ReceiptLog) -> PreparedJob | None:
    place = take_place(log, job.attempt)
    if not job.query.pins_with_since:
        return PreparedJob(job, place)
    prepared = narrowed(mode.series, job, sources, log, partial(_particulars, mode))
    if prepared is None:
        return None
    increment = increment_of(prepared)
    if increment.until < increment.newest.version:
        raise JobError(
            f"{log.store.uri} already has the upserts of {increment.newest.uri} up to version "
            f"{increment.newest.version}, so those up to version {increment.until} would put older rows over newer "
            "ones. Nothing was changed. To apply all rows again, upsert once from a pin without since."
        )
    # Each try has a new place in its series. Towards other runs, it keeps the place of its first try.
    return replace(prepared, plan={**prepared.plan, "first_sequence": place.sequence})


def stage(mode: Upsert, staging: Staging) -> "UpsertChange":
    target = staging.target
    head = staging.target.open()
    result = Result(staging, mode)
    schema = result.schema
    kept = _kept_columns(mode, schema, stored_schema(head, mode), target.uri)
    kept = kept if head is not None else []
    destination = match_columns(
        pa.schema([*schema, *kept], schema.metadata),
        target,
        {},
        merge_schema=mode.merge_schema,
        may_lack_members=mode.missing_columns == "null",
        new_table=mode.new_table,
    )
    key = _key(mode, schema, destination, head)
    require_atomic_commits(target)

    # What a row takes over from the one that it replaces is known only once both are there.
    is_merged = head is not None and (bool(kept) or head.has_stable_row_ids)
    scratch = staging.cleanup.enter_context(scratch_table(target, staging.job.attempt.id))
    if is_merged:
        first = in_scratch(destination, scratch, [field.name for field in kept])
    else:
        first = destination
    listed = staging.takedowns.keys_to_leave_out(partial(_listed_keys, destination, kept, key))
    staged = write_unlisted(staging, first, result.steps_to(first, listed))
    table = staged_table(scratch, first, staged)
    try:
        _check(staging, table, key)
    except JobError:
        delete_staged(first.store, [file.path for task in staged for file in task.files])
        raise
    rows = sum(task.rows for task in staged)
    size = sum(task.written_bytes for task in staged)
    logger.info("Wrote %s, %s. Finding the rows to replace.", counted(rows, "row"), size_text(size))
    staging.cleanup.enter_context(unmarking_on_success(target, destination.additions))
    matches = KeyMatches(staging, table, key)
    try:
        wiped = WipedValues.of(mode, staging, result.made_columns)
        return UpsertChange(mode, staging, destination, matches, wiped, None if is_merged else staged)
    except JobError:
        delete_staged(first.store, [file.path for task in staged for file in task.files])
        raise


class UpsertChange:
    reads = None
    written_columns = ()

    def __init__(
        self,
        mode: Upsert,
        staging: Staging,
        destination: Destination,
        matches: KeyMatches,
        wiped: WipedValues,
        staged: Sequence[Staged] | None,
    ) -> None:
        """`staged` is None if the rows are still to be merged with those that they replace."""
        self._mode = mode
        self._staging = staging
        self._destination = destination
        self._matches = matches
        self._is_merged = staged is None
        self._staged = staged or []
        self._merged_with: set[str] | None = None
        self._wiped = wiped
        self._checked_with: set[str] | None = None
        self._removed = 0
        self.stable_row_ids = destination.stable_row_ids
        if destination.exists:
            with staging.target.access("read"):
                self._follow(staging.target.head())
        self._draft, self.scope, in_series = _particulars(mode, staging.job, staging.receipt())
        job = staging.job
        job = replace(
            job, place=job.place._replace(sequence=job.plan.get("first_sequence", job.place.sequence))
        )
        stores = source_stores(staging)
        order = _Unpublished(in_order(job, self.scope, stores, self._competes))
        self.requirements = [*in_series, *own_reads(staging, None), order]

    @property
    def receipt(self) -> Receipt:
        size = sum(task.written_bytes for task in self._staged)
        return replace(
            self._draft, key=list(self._matches.new.key), rows_removed=self._removed, written_bytes=size
        )

    @property
    def owned_files(self) -> list[str]:
        return [file.path for task in self._staged for file in task.files]

    def build(self, head: lance.LanceDataset | None) -> Operation | None:
        if head is not None:
            self._follow(head)
        rows = RowChange(
            self._destination,
            self._staged,
            self.receipt,
            self.scope,
            (),
            self._matches,
            True,
            spread=self._staging.spread,
        )
        operation = rows.build(head)
        if head is None or not isinstance(operation, lance.LanceOperation.Update):
            return operation
        # Naming every field keeps Lance from counting the new fragments as indexed.
        return replace(
            operation,
            update_mode=REWRITE_ROWS,
            fields_for_preserving_frag_bitmap=list(layout_of(head.lance_schema)),
        )

    def _follow(self, head: lance.LanceDataset) -> None:
        """Finds the rows to replace in a head, and merges the staged rows with them unless that is done."""
        destination = self._destination
        stored = layout_of(head.lance_schema)
        written = set(destination.schema.names)
        if not (
            destination.exists
            and destination.layout.items() <= stored.items()
            and written >= set(head.schema.names)
        ):
            raise ComputeAgain(
                f"{destination.store.uri} was created, or its columns have changed, meanwhile."
            )
        self._removed = self._matches.plan(head).rows
        old, states = self._matches.old(head)
        if states != self._checked_with:
            self._wiped.refuse(self._matches.new, old)
            self._checked_with = states
        if self._is_merged and states != self._merged_with and self._matches.new.fragment_ids:
            new = self._matches.new
            task = MergedRows.of(new.table, old.table, destination, may_splice=self._staging.may_splice)
            self._staged = self._staging.write_merged(new, old, task)
            self._merged_with = states

    def _competes(self, log: ReceiptLog, other: Entry) -> bool:
        # The increments of one series are in order by their commits.
        is_own_series = (
            self._draft.increment and other.receipt.increment and other.receipt.series == self._mode.series
        )
        return not is_own_series and self._matches.shares_a_key(log, other)


@dataclass(frozen=True)
class _Unpublished:
    """Adds to a refusal that it holds for all the run's rows, and not only for those with the shared keys."""

    requirements: Sequence[Requirement]

    def check(self, log: ReceiptLog) -> None:
        try:
            for requirement in self.requirements:
                requirement.check(log)
        except Superseded as error:
            raise Superseded(
                f"All rows of this upsert are unpublished, because it could undo a newer change to one of "
                f"its keys. {error}"
            ) from None


def _particulars(
    mode: Upsert, prepared: PreparedJob, draft: Receipt
) -> tuple[Receipt, RowsScope, list[Requirement]]:
    draft = replace(draft, key=list(mode.key))
    if not prepared.query.pins_with_since:
        return draft, RowsScope(), []
    receipt, requirement = series_particulars(mode.series, prepared, draft)
    return receipt, RowsScope(mode.series), [requirement]


def _kept_columns(mode: Upsert, result: pa.Schema, stored: pa.Schema | None, uri: str) -> list[pa.Field]:
    """Returns the target's columns whose values stay as they are."""
    given = set()
    if stored:
        given = {find_name(name, stored.names) for name in result.names}
    missing = [field for field in stored or () if field.name not in {*given, INCREMENT}]
    if mode.missing_columns == "fail":
        missing = [field for field in missing if not is_own(field)]
    if missing and mode.missing_columns == "fail":
        raise JobError(
            f"The result lacks {', '.join(repr(field.name) for field in missing)} of {uri}, so the upsert would wipe "
            'those values. Add them to the query, or set missing_columns to "keep" or "null".'
        )
    if mode.missing_columns != "keep":
        return []
    return missing


def _key(
    mode: Upsert, result: pa.Schema, destination: Destination, head: lance.LanceDataset | None
) -> tuple[str, ...]:
    """Returns the key's columns as the target spells them."""
    key = []
    for wanted in mode.key:
        given = find_name(wanted, result.names)
        if given is None:
            raise JobError(f"The result has no key column {wanted!r}. {choices(wanted, result.names)}")
        field = destination.schema.field(destination.filled_by.index(given))
        if head is not None and field in destination.additions:
            raise JobError(
                f"{destination.store.uri} has no key column {field.name!r}. {choices(wanted, head.schema.names)}"
            )
        require_key_type(field)
        key.append(field.name)
    return tuple(dict.fromkeys(key))


def _listed_keys(
    destination: Destination, kept: Sequence[pa.Field], key: Sequence[str], takedowns: TakedownList
) -> ListedKeys | None:
    listed = takedowns.in_schema(destination.schema, f"What this run would write to {destination.store.uri}")
    return listed and apart_from_kept(listed, [field.name for field in kept], key)


def _check(staging: Staging, staged: Table, key: tuple[str, ...]) -> None:
    if staging.job.target.checks:
        staging.check(staged, staged.open().count_rows())
    failures = staging.failures(staged, Checks(unique=key, not_null=key))
    if failures:
        raise JobError(
            "\n".join(
                [f"Each row needs a key ({', '.join(key)}) of its own, so nothing was published.", *failures]
            )
        )
