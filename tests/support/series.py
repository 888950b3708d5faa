"""An incremental `SELECT *` from one table into another, without Spark."""

import shutil
from datetime import timedelta

import lance
import pyarrow as pa

from lance_late_fetch import runner
from lance_late_fetch.maintenance import maintain
from lance_late_fetch.spec.attempt import Attempt
from lance_late_fetch.spec.job import Job, Target
from lance_late_fetch.spec.modes import AddIncrement, Overwrite, ReplacePartition
from lance_late_fetch.spec.query import Query
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.table.pins import pin_version
from lance_late_fetch.table.store import Store
from tests.support.without_spark import LocalLauncher


def rows(ids, ds="a"):
    return pa.table({"id": pa.array(ids, pa.int64()), "ds": pa.array([ds] * len(ids), pa.string())})


def clean(store):
    """The owner's own cleanup, as if two weeks had passed."""
    store.head().cleanup_old_versions(timedelta(0), error_if_tagged_old_versions=False)


def maintain_and_clean(store):
    maintain(store, compaction={}, update_indexes=False, keep_versions_for=timedelta(0))


class Series:
    def __init__(self, folder, stable=False):
        self.source, self.target = Store.at(str(folder / "source")), Store.at(str(folder / "target"))
        self.stable, self.count = stable, 0

    def fresh(self, count):
        self.count += count
        return range(self.count - count, self.count)

    def append(self, count=2, ds="a"):
        mode = "create" if self.source.open() is None else "append"
        return lance.write_dataset(
            rows(self.fresh(count), ds), self.source.uri, mode=mode, enable_stable_row_ids=self.stable
        )

    def publish_day_in_the_source(self, ids, ds):
        job = Job(
            Query({}, frame="rows"), Target(self.source.table, ReplacePartition({"ds": ds}, allow_empty=True))
        )
        runner.run(job, Credentials(), LocalLauncher(query=lambda _: rows(ids, ds)))

    def drop(self, store):
        shutil.rmtree(store.uri, ignore_errors=True)

    def increment(self, since="target", version=None, sql="SELECT * FROM t", parameters=None, **attempt):
        pin = pin_version(self.source, version=version).starting(since)
        job = Job(
            Query({"t": pin}, sql, parameters or {}),
            Target(self.target.table, AddIncrement()),
            Attempt(**attempt),
        )
        return runner.run(job, Credentials(), LocalLauncher())

    def rebuild(self):
        query = Query({"t": pin_version(self.source)}, "SELECT * FROM t")
        return runner.run(
            Job(query, Target(self.target.table, Overwrite(allow_empty=True))), Credentials(), LocalLauncher()
        )

    def ids(self, store=None):
        head = (store or self.target).open()
        return [] if head is None else sorted(head.to_table(["id"])["id"].to_pylist())
