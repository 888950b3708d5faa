"""The settings that spark-submit has passed, and the session that has them."""

from pyspark import SparkConf, SparkContext
from pyspark.sql import SparkSession

from lance_late_fetch.catalyst import jvm


def submitted_conf(withheld: str) -> tuple[SparkConf, str | None]:
    """Returns the settings, and apart from them one property, which no UI, event log or executor then gets."""
    SparkContext._ensure_initialized()
    value = jvm.java_class("java.lang.System").clearProperty(withheld)
    return SparkConf(), value


def as_bytes(memory: str) -> int:
    """Reads a memory setting as Spark does."""
    return int(jvm.java_class("org.apache.spark.network.util.JavaUtils").byteStringAsMb(memory)) << 20


def copy_of(spark: SparkSession) -> SparkSession:
    """Returns a session that starts with the same settings and views. `newSession` would drop them."""
    return SparkSession(spark.sparkContext, spark._jsparkSession.cloneSession())
