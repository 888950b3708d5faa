"""Runs jobs in the tests' own Spark session, and answers the same queries the ordinary way."""

import uuid

import lance
import pyarrow.parquet as pq

from lance_late_fetch.job import Attempt, Credentials, Query, Target
from lance_late_fetch.location import Location
from lance_late_fetch.spark.run import explain, run
from lance_late_fetch.storage.tables import pin_version


def pins(sources):
    return {
        name: pin_version(Location(table.uri), version=table.version)
        if hasattr(table, "checkout_version")
        else table
        for name, table in sources.items()
    }


class Engine:
    def __init__(self, spark, folder):
        self.spark, self.folder = spark, folder
        self.target = str(folder / "target.lance")

    def table(self, data, **options):
        return lance.write_dataset(data, self.folder / f"{uuid.uuid4().hex}.lance", **options)

    def explain(self, sql, parameters=None, require_late=(), **sources):
        return explain(self.spark, Query(pins(sources), sql, parameters or {}, require_late), Credentials())

    def run(self, sql, sources, *, parameters=None, partition=None, target=None, **options):
        query = Query(pins(sources), sql, parameters or {})
        target = Target(target or self.target, partition or {}, **options)
        return run(self.spark, query, target, Attempt(), Credentials())

    def result(self, sql, parameters=None, **sources):
        """The query's result, from a new target. Its receipt and dataset are kept for a closer look."""
        target = str(self.folder / f"{uuid.uuid4().hex}.lance")
        self.receipt = self.run(sql, sources, parameters=parameters, target=target)
        self.dataset = lance.dataset(target)
        return read(self.dataset)

    def eager(self, sql, parameters=None, **sources):
        """Plain Spark on Parquet copies, with none of the product's code."""
        session = self.spark.newSession()
        for name, dataset in sources.items():
            path = self.folder / f"{uuid.uuid4().hex}.parquet"
            pq.write_table(read(dataset), path)
            session.read.parquet(str(path)).createOrReplaceTempView(name)
        return session.sql(sql, args=parameters or {}).toArrow()


def read(dataset):
    dataset = lance.dataset(dataset) if isinstance(dataset, str) else dataset
    return dataset.to_table(blob_handling="all_binary")


def rows(table):
    """As a multiset that tells NaN and -0.0 from other values."""
    return sorted(map(repr, table.to_pylist()))


def page(number, size=400):
    return f"<p>{number}</p>".ljust(size + number % 7, "é" if number % 5 == 0 else ".")
