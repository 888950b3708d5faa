"""Runs the real modes, runner and commit loop in this process. A Python function plays the query."""

import re
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lance_late_fetch.arrow.spark_hash import buckets_of
from lance_late_fetch.calling.transform import Transform, transform_inputs
from lance_late_fetch.keeping.relations import Light
from lance_late_fetch.keeping.set_aside import set_aside
from lance_late_fetch.modes import dispatch
from lance_late_fetch.modes.own_target import open_target
from lance_late_fetch.modes.staging import record_reads
from lance_late_fetch.reading.addresses import within
from lance_late_fetch.reading.assemble import ROW, Assembler
from lance_late_fetch.reading.keys import NEW, OLD, ROW_ID
from lance_late_fetch.reading.source import Table
from lance_late_fetch.reading.takedown_list import TakedownList
from lance_late_fetch.runner import Driver, Workspace
from lance_late_fetch.spec.calls import Called
from lance_late_fetch.spec.modes import Revert
from lance_late_fetch.spec.reads import Selection
from lance_late_fetch.takedowns.guard import TakedownGuard
from lance_late_fetch.writing.bucket_sort import SAME_BUCKET, BucketSort
from lance_late_fetch.writing.scratch import scratch_table
from lance_late_fetch.writing.write_task import stage
from tests.support.duck import LIGHT_TYPES, DuckRelations, in_two_tasks, outputs_of, visible


def all_rows(sources):
    """Plays `SELECT *` from the one source."""
    (table,) = sources.values()
    rows = visible(table, with_row_address=True)
    addresses = np.asarray(rows["_rowaddr"]).astype(np.int64)
    rows = rows.drop_columns("_rowaddr").append_column(ROW, [addresses])
    return rows if table.added is None else rows.filter(within(table.added, addresses))


def chosen_rows(where):
    """Plays a delete's condition, which must be one in Lance's SQL too."""
    return lambda sources: visible(sources["target"], where, with_row_address=True).select(["_rowaddr"])


def keys_of(*scans):
    batches = [batch for scan in scans for number in scan.fragment_ids for batch in scan.read(number)]
    return pa.Table.from_batches(batches, scans[0].schema)


def matches(new, old, how):
    these = keys_of(new).drop_columns(ROW_ID).rename_columns({"_rowaddr": NEW})
    those = keys_of(*old).rename_columns({"_rowaddr": OLD})
    return these.join(those, these.column_names[:-1], join_type=how).select([NEW, OLD, ROW_ID]).sort_by(OLD)


def first_matches(new, old):
    pairs = matches(new, [old], "left outer")
    return pairs.take(np.sort(np.unique(pairs[NEW], return_index=True)[1]))


def in_buckets(rows, outputs, destination, last_if_null=None):
    """Returns the batches of each bucket's task. Two tasks make the chunks."""
    sort = BucketSort(tuple(outputs), destination, last_if_null)
    halves = (rows[: len(rows) // 2], rows[len(rows) // 2 :])
    batches = [batch for half in halves for batch in sort.chunks(half.to_batches(7))]
    return [
        pa.Table.from_batches(merged).to_batches(7) if (merged := list(sort.merged(chunks))) else []
        for chunks in shuffled(sort, batches)
    ]


def shuffled(sort, batches):
    """Returns each bucket's chunks as Spark gives them to its task."""
    chunks = pa.Table.from_batches(batches, sort.chunk_schema)
    chunks = chunks.take(
        pc.sort_indices(chunks, [(name, "ascending", "at_start") for name in sort.order.names])
    )
    count = sort.destination.buckets.count
    buckets = buckets_of([chunks[SAME_BUCKET].combine_chunks()], count)
    return [chunks.filter(buckets == bucket).to_batches(3) for bucket in range(count)]


class Filtered:
    """Plays a query that reads each source through filters with `:name` markers, and combines those rows."""

    def __init__(self, combine=lambda **tables: next(iter(tables.values())), **filters):
        self._combine, self._filters = combine, filters

    def for_job(self, job):
        def bound(text):
            return re.sub(r":(\w+)", lambda marker: repr(job.query.parameters[marker[1]]), text)

        def query(sources):
            return self._combine(**{n: visible(sources[n], bound(f)) for n, f in self._filters.items()})

        return query, {
            name: [Selection(None if name != job.query.target_as else ("ds", "n"), (bound(f),))]
            for name, f in self._filters.items()
        }


class LocalStaging:
    """Implements modes.staging.Staging, with two tasks."""

    may_splice = True
    is_ordered = False
    relations = DuckRelations()

    def __init__(self, job, workspace, target_version=None, query=all_rows, reads=(), check=None):
        self.job, self.target, self.log, self.statistics = (
            job,
            workspace.target,
            workspace.log,
            workspace.statistics,
        )
        self.sources = {
            name: Table(pin, workspace.sources[name], job.added_rows.get(name))
            for name, pin in job.query.pins.items()
        }
        self.cleanup, self.takedowns = ExitStack(), TakedownGuard(self.log, self.spread)
        if job.query.target_as:
            first = next((table.open().schema for table in self.sources.values()), None)
            self.sources[job.query.target_as] = open_target(
                job.target, self.target, target_version, self.cleanup, first
            )
        for name, table in self.sources.items() if not job.query.sees_everything else ():
            takedowns = TakedownList.of(table.store)
            self.sources[name] = replace(table, hidden=takedowns and takedowns.in_version(table.open()))
        if job.query.where:
            query, reads = chosen_rows(job.query.where), [Selection()]
        elif query is all_rows and isinstance(job.target.mode, Revert):
            query = Filtered(old=" AND ".join(f"{k} = {v!r}" for k, v in job.target.mode.partition.items()))
        if hasattr(query, "for_job"):
            query, reads = query.for_job(job)
        self._result = query(self.sources)
        self._outputs, self._rows = outputs_of(self._result, self.sources)
        self._reads = reads
        self._check = check
        self._staged = []
        self.called = Called()
        self.rows_filled_before = 0
        self.schema = pa.schema(output.field for output in self._outputs)
        self.transform = job.query.transform and Transform(
            job.query.transform,
            tuple(transform_inputs(job.query, self.schema)),
            job.attempt.id,
            job.query.transform_arguments,
        )

    def count(self):
        return len(self._rows)

    def sample(self, rows, task):
        return task(Assembler(self._outputs).assemble(self._rows[:rows].to_batches()))

    def tasks_at_once(self):
        return 1

    def light(self):
        widths = {lookup.address: 1 for output in self._outputs for lookup in output.lookups}
        light = Light(self._rows, self._outputs, widths)
        if all(output.field.type in LIGHT_TYPES for output in self._outputs if output.carried):
            return light
        scratch = self.cleanup.enter_context(scratch_table(self.target, f"{self.job.attempt.id}-aside"))
        numbers = [name for name in self._rows.column_names if name in {*widths, ROW}]
        return set_aside(self.relations, light, numbers, scratch)

    def go_on_with(self, light):
        self._outputs = light.outputs
        self._rows, _ = self.relations.placed(light.rows, light.widths)

    def write(self, destination, steps, may_splice=False):
        shares = in_two_tasks(self._rows)
        if destination.buckets and not steps.caller:
            shares = in_buckets(self._rows, self._outputs, destination)
        self._staged = [stage(share, Assembler(self._outputs), destination, steps) for share in shares]
        return self._staged

    def check(self, staged, rows):
        assert staged.open().count_rows() >= rows - self.rows_filled_before
        self._check(staged)

    def failures(self, staged, checks):
        keys = staged.open().to_table(list(checks.unique))
        return ["a key is null or repeats"] * (
            len(keys.drop_null().group_by(keys.column_names).aggregate([])) < len(keys)
        )

    def over_rows(self, columns, task, description):
        outputs = [output for output in self._outputs if output.field.name in columns]
        return [
            task(Assembler(outputs).assemble(part.to_batches(3))) for part in (self._rows[:2], self._rows[2:])
        ]

    def by_fragment(self, task):
        return [task(self._result.to_batches(3))]

    def match(self, new, old, task):
        return [task(matches(new, old, "inner").select([OLD]).to_batches(3))]

    def merge(self, new, old, task):
        rows = first_matches(new, old)
        return [task(rows.take(np.arange(half, len(rows), 2)).to_batches(3)) for half in (0, 1)]

    def write_merged(self, new, old, task):
        if not task.destination.buckets:
            return self.merge(new, old, task)
        rows = first_matches(new, old)
        last_if_null = OLD if task.keeps_row_ids else None
        return list(map(task, in_buckets(rows, task.outputs, task.destination, last_if_null)))

    def count_keys(self, scans, condition):
        keys = pa.concat_tables(
            (table := keys_of(scan).drop_columns(["_rowaddr", ROW_ID])).append_column(
                "scan", pa.repeat(name, len(table))
            )
            for name, group in scans.items()
            for scan in group
        ).drop_null()
        counts = ", ".join(f"count_if(scan = '{name}') AS \"{name}\"" for name in scans)
        grouped = f"SELECT {counts} FROM keys GROUP BY {', '.join(keys.column_names[:-1])}"
        with duckdb.connect() as database:
            sql = f"SELECT count(*) FROM ({grouped}) WHERE {condition.replace('`', chr(34))}"
            return database.register("keys", keys).sql(sql).fetchall()[0][0]

    def distinct(self, columns, limit):
        outputs = [output for output in self._outputs if output.field.name in columns.names]
        parts = [pa.table(rows.columns) for rows in Assembler(outputs).assemble(self._rows.to_batches())]
        rows = pa.concat_tables(
            [columns.empty_table(), *(each.select(columns.names).cast(columns) for each in parts)]
        )
        return rows.group_by(columns.names).aggregate([])[:limit]

    def spread(self, function, items, description=None):
        return [function(share) for share in (items[:1], items[1:]) if share]

    def selections(self):
        return {
            name: [
                Selection(
                    each.columns,
                    tuple(part for text in each.filters for part in text.split(" AND ")),
                    table.open().count_rows(" AND ".join(each.filters) or None),
                )
                for each in (self._reads[name] if isinstance(self._reads, dict) else self._reads)
            ]
            for name, table in self.sources.items()
        }

    def may_have_hidden_rows(self, source):
        table = self.sources[source]
        scans = self.selections()[source]
        return any(len(visible(table, " AND ".join(each.filters) or None)) < each.rows for each in scans)

    def reads(self):
        return record_reads(self)

    def require_same_inputs(self):
        pass

    def receipt(self):
        pins = {
            name: table.pin.to_json()
            for name, table in self.sources.items()
            if "/scratch/" not in table.pin.uri
        }
        return replace(
            self.job.draft_receipt(),
            sources=pins,
            rows=sum(task.rows_produced for task in self._staged),
            rows_withheld=sum(task.rows_withheld for task in self._staged),
            rows_transformed=self.called.rows,
            rows_failed=self.called.failed_rows,
        )


class StagedRun:
    """A run that has written its files, and has yet to commit."""

    def __init__(self, job, credentials, **staging):
        self._staging = LocalStaging(job, Workspace(job.job, credentials), **staging)
        with ExitStack() as on_failure:
            on_failure.push(self._staging.cleanup)
            self.change = dispatch.stage(self._staging)
            on_failure.pop_all()
        self.receipt, self.files = self.change.receipt, self.change.owned_files

    def commit(self):
        with self._staging.cleanup:
            receipt = dispatch.publish(self._staging, self.change)
        self._staging.statistics.save()
        return receipt


class LocalLauncher:
    def __init__(self, **staging):
        self._staging, self.launches = staging, 0

    def launch(self, job, credentials):
        self.launches += 1
        if job.needs_driver:
            Driver(job, credentials).publish(self._opened)

    @contextmanager
    def _opened(self, *arguments):
        staging = LocalStaging(*arguments, **self._staging)
        with staging.cleanup:
            yield staging
