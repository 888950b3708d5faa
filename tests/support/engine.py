"""Runs jobs in the tests' own Spark session, and answers the same queries the ordinary way."""

import uuid

import lance
import pyarrow as pa
import pyarrow.parquet as pq
import pyspark
import pytest

from lance_late_fetch import runner
from lance_late_fetch.spark.driver.dry_run import _inputs, explain
from lance_late_fetch.spark.driver.run import InSession
from lance_late_fetch.spark.planning.plan import plan_frame
from lance_late_fetch.spec.attempt import Attempt
from lance_late_fetch.spec.job import Job
from lance_late_fetch.spec.query import Query
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.table.pins import pin_version
from lance_late_fetch.table.store import Store
from tests.support import runs

#: SQL that only newer Spark has, with the release that the tests need for it.
NEWER_SQL = {
    "QUALIFY": "4.2",
    "* EXCEPT": "4.0",
    "RECURSIVE": "4.1",
    "|>": "4.0",
    "parse_json": "4.0",
    "make_interval": "4.0",
    " DIV ": "4.0",
    "\u00a0": "4.0",
}


def supported(sql):
    for word, release in NEWER_SQL.items():
        if word in (sql or "") and pyspark.__version__ < release:
            pytest.skip(f"Spark {pyspark.__version__} lacks {word!r}")
    return sql


def pins(sources):
    return {
        name: pin_version(Store.at(table.uri), version=table.version)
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

    def explain(self, sql, parameters=None, require_late=(), trust_indexes=(), **sources):
        return explain(
            self.spark,
            Query(pins(sources), supported(sql), parameters or {}, require_late, trust_indexes=trust_indexes),
            Credentials(),
        )

    def plan(self, sql, **sources):
        with _inputs(self.spark, Query(pins(sources), sql), Credentials(), None) as inputs:
            return plan_frame(inputs.frame, inputs.stand_ins)

    def run(
        self,
        sql,
        sources,
        *,
        parameters=None,
        partition=None,
        target=None,
        job=None,
        transform=None,
        attempt=None,
        trust_indexes=(),
        **options,
    ):
        query = Query(
            pins(sources),
            supported(sql),
            parameters or {},
            job=job,
            transform=transform,
            trust_indexes=trust_indexes,
        )
        target = runs.target(Store.at(target or self.target), partition, **options)
        return self.publish(Job(query, target, attempt or Attempt()))

    def publish(self, job, credentials=None, **launcher):
        return runner.run(job, credentials or Credentials(), InSession(self.spark, **launcher))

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
        frame = session.sql(sql, args=parameters or {})
        if hasattr(frame, "toArrow"):
            return frame.toArrow()
        batches = frame._collect_as_arrow()  # Spark 3.5
        return pa.Table.from_batches(batches) if batches else pa.table({})


def read(dataset):
    dataset = lance.dataset(dataset) if isinstance(dataset, str) else dataset
    return dataset.to_table(blob_handling="all_binary")


def rows(table):
    """As a multiset that tells NaN and -0.0 from other values."""
    return sorted(map(repr, table.to_pylist()))


def page(number, size=400):
    return f"<p>{number}</p>".ljust(size + number % 7, "é" if number % 5 == 0 else ".")


def crawl(uri, days="ab", rows=20, first=0, **options):
    ids = range(first, first + rows)
    table = pa.table(
        {
            "id": ids,
            "ds": [days[n % len(days)] for n in ids],
            "url": [f"u{n % 11}" for n in ids],
            "score": [n * 37 % 101 / 101 for n in ids],
            "html": [page(n % 13) for n in ids],
        }
    )
    return lance.write_dataset(table, uri, **options)
