"""Runs the real modes, runner and commit loop in this process. A Python function plays the query."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pyarrow as pa

from lance_late_fetch.commit.loop import commit
from lance_late_fetch.modes import dispatch
from lance_late_fetch.reading.addresses import within
from lance_late_fetch.reading.assemble import ROW, Assembler, Output
from lance_late_fetch.reading.source import Table
from lance_late_fetch.table.store import Store
from lance_late_fetch.writing.fragments import stage
from lance_late_fetch.writing.transform import Transform


def all_rows(sources):
    """Plays `SELECT *` from the one source."""
    (table,) = sources.values()
    rows = table.open().to_table(with_row_address=True)
    addresses = np.asarray(rows["_rowaddr"]).astype(np.int64)
    rows = rows.drop_columns("_rowaddr").append_column(ROW, [addresses])
    return rows if table.added is None else rows.filter(within(table.added, addresses))


class LocalStaging:
    """Implements modes.staging.Staging, with two tasks."""

    cores = 2

    def __init__(self, job, credentials, query=all_rows, reads=(), check=None):
        self.job, self.target = job, Store(job.target.table, credentials.target)
        self.sources = {
            name: Table(
                pin, Store(pin.table, credentials.sources.get(name, {})), job.query.added_rows.get(name)
            )
            for name, pin in job.query.pins.items()
        }
        self._rows, self._reads, self.check, self._staged = query(self.sources), list(reads), check, []
        self.schema = pa.schema(field for field in self._rows.schema if field.name != ROW)
        self._outputs = [Output(field, field.name) for field in self.schema]
        self.transform = job.query.transform and Transform(
            job.query.transform, tuple(self.schema), job.attempt.id
        )
        self.cleanup = ExitStack()

    def shape(self):
        return self.transform.shape(Assembler(self._outputs).assemble(self._rows.to_batches()))

    def write(self, destination, transform):
        self._staged = [
            stage(part.combine_chunks().to_batches(), Assembler(self._outputs), destination, transform)
            for part in (self._rows[:2], self._rows[2:])
        ]
        return self._staged

    def map(self, function, items, description):
        return [function(item) for item in items]

    def reads(self, source):
        return self._reads

    def receipt(self):
        return replace(self.job.draft_receipt(), rows=sum(task.rows_produced for task in self._staged))


class StagedRun:
    """A run that has written its files, and has yet to commit."""

    def __init__(self, job, credentials, **staging):
        self._staging = LocalStaging(job, credentials, **staging)
        with ExitStack() as on_failure:
            on_failure.push(self._staging.cleanup)
            self.change = dispatch.stage(self._staging)
            on_failure.pop_all()
        self.receipt, self.files = self.change.receipt, self.change.owned_files

    def commit(self):
        with self._staging.cleanup:
            return commit(self._staging.target, self.change)


class LocalLauncher:
    def __init__(self, **staging):
        self._staging = staging

    def launch(self, job, credentials):
        StagedRun(replace(job, attempt=job.attempt.restarted()), credentials, **self._staging).commit()
