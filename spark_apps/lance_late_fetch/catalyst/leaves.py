"""Stand-ins for Lance scans. Catalyst cannot prune a Python scan, so it plans over these first."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import from_arrow_type
from pyspark.sql.types import StructField, StructType

from lance_late_fetch.catalyst import jvm
from lance_late_fetch.catalyst.jvm import Node
from lance_late_fetch.catalyst.partitioning import Partitioning, declared
from lance_late_fetch.reading.scan import Form, ScanColumn
from lance_late_fetch.reading.source import Source

_RDD = "org.apache.spark.sql.execution.LogicalRDD"
_LONG_BYTES = 8


@dataclass
class Leaf:
    """One place in a plan that reads a source. Its RDD's id finds it again after optimisation."""

    source: Source
    node: Node
    #: What each of the node's attributes holds.
    columns: list[ScanColumn]


def source_columns(source: Source) -> list[ScanColumn]:
    return [ScanColumn(Form.VALUE, column) for column in source.columns.values()]


def stand_in(spark: SparkSession, source: Source) -> tuple[int, DataFrame]:
    """Returns a DataFrame with a source's columns that can only be planned, and the id that marks it in a plan."""
    fields = [
        StructField(name, from_arrow_type(column.type, prefer_timestamp_ntz=True))
        for name, column in zip(source.columns, source_columns(source), strict=True)
    ]
    schema = jvm.java_class("org.apache.spark.sql.types.DataType").fromJson(StructType(fields).json())
    attributes = jvm.catalyst("types.DataTypeUtils").toAttributes(schema)
    return marked(jvm.frame_of(spark, jvm.project(attributes, unbound_leaf(spark, attributes))))


def opaque(scan: DataFrame, size: int) -> DataFrame:
    """Returns the same rows, behind a leaf that Catalyst does not look into."""
    spark = scan.sparkSession
    attributes = jvm.analyzed(scan).output()
    return jvm.frame_of(spark, logical_rdd(spark, attributes, scan._jdf.queryExecution().toRdd(), size))


def marked(frame: DataFrame) -> tuple[int, DataFrame]:
    """Returns a stand-in with its id. It is a projection right over a leaf, and starts with the source's columns."""
    return jvm.analyzed(frame).child().rdd().id(), frame


def source_at(node: Node, sources: Mapping[int, Source]) -> Source | None:
    if node.nodeName() != "Project":
        return None
    found = rdd_id(node.child())
    if found is None:
        return None
    return sources.get(found)


def unbound_leaf(spark: SparkSession, attributes: Node) -> Node:
    """Returns a leaf whose RDD fails if it is run. An empty one would hide a leaf that was overlooked."""
    missing = jvm.java_class("org.apache.spark.storage.TestBlockId")("unbound-lance-scan")
    blocks = jvm.array("org.apache.spark.storage.BlockId", [missing])
    any_class = jvm.java_class("scala.reflect.ClassTag").AnyRef()
    rdd = jvm.java_class("org.apache.spark.rdd.BlockRDD")(spark.sparkContext._jsc.sc(), blocks, any_class)
    return logical_rdd(spark, attributes, rdd, size=None)


def logical_rdd(
    spark: SparkSession,
    attributes: Node,
    rdd: Node,
    size: int | None,
    partitioning: Partitioning | None = None,
) -> Node:
    session = spark._jsparkSession
    statistics = None
    if size is not None:  # Statistics cannot be built through Py4J, but a range of that size has them
        statistics = session.range(max(1, size // _LONG_BYTES)).logicalPlan().computeStats()
    partitions, order = declared(partitioning, attributes)
    return jvm.new(_RDD, attributes, rdd, partitions, order, False, session, jvm.option(statistics))


def rdd_id(node: Node) -> int | None:
    if node.nodeName() != "LogicalRDD":
        return None
    return int(node.rdd().id())


def spark_data_type(kind: pa.DataType) -> Node:
    return _parse_type(jvm.java_class("org.apache.spark.sql.types.DataType"), kind)


@cache
def _parse_type(data_type: Node, kind: pa.DataType) -> Node:
    return data_type.fromJson(from_arrow_type(kind, prefer_timestamp_ntz=True).json())
