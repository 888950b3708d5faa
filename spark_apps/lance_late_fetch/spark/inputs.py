"""From a job's sources and its SQL or function to a plan."""

from dataclasses import dataclass
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark.errors import PythonException
from pyspark.sql import DataFrame, SparkSession

from lance_late_fetch import user_code
from lance_late_fetch.catalyst import leaves, statement
from lance_late_fetch.errors import JobError
from lance_late_fetch.reading.source import Source, Table
from lance_late_fetch.spark.parquet import Listing, read_parquet, size_batches
from lance_late_fetch.spark.scans import runnable_stand_in
from lance_late_fetch.spec.job import Credentials, Parquet, Query, digest, quoted
from lance_late_fetch.spec.table import Location


@dataclass(frozen=True)
class Inputs:
    #: The query's result, over stand-ins.
    frame: DataFrame
    stand_ins: dict[int, Source]
    #: For the receipt.
    described: dict[str, dict[str, Any]]
    listings: dict[str, Listing]


def open_inputs(
    spark: SparkSession, query: Query, credentials: Credentials, recorded: dict[str, Listing]
) -> Inputs:
    if query.sql is not None:
        statement.require_query(spark, query.sql)
    frames, stand_ins, described, listings = {}, {}, {}, {}
    for name, given in query.sources.items():
        if isinstance(given, Parquet):
            frames[name], listings[name] = read_parquet(spark, given, recorded.get(name))
            described[name] = {
                "uri": given.uri,
                "files": len(listings[name]),
                "files_hash": digest(listings[name]),
            }
        else:
            table = Table.of(given, Location(given.uri, credentials.sources.get(name, {})))
            source = Source(name, table, query.require_late)
            rdd_id, frames[name] = (runnable_stand_in if query.job else leaves.stand_in)(spark, source)
            stand_ins[rdd_id], described[name] = source, given.to_json()
        frames[name].createOrReplaceTempView(quoted(name))
    size_batches(spark, list(listings.values()))
    if query.job is not None:
        frame = _call(query.job, {**frames, **query.parameters})
    else:
        frame = spark.sql(query.sql or "", args=dict(query.parameters))
    return Inputs(frame, stand_ins, described, listings)


def _call(job: str, arguments: dict[str, Any]) -> DataFrame:
    function = user_code.load(job)
    try:
        result = function(**arguments)
    except (Py4JJavaError, PythonException):  # an action failed, and its cause tells whether a retry can help
        raise
    except Exception as error:  # noqa: BLE001  The user's code may raise anything.
        raise user_code.failure(
            f"Job {job}, called with the keywords {', '.join(arguments)}, failed", error
        ) from None
    if not isinstance(result, DataFrame):
        raise JobError(
            f"Job {job} returned a {type(result).__name__}. Return a DataFrame: the run writes it."
        )
    return result
