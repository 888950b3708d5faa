"""The settings that spark-submit passed."""

from pyspark import SparkConf, SparkContext

from lance_late_fetch.catalyst import jvm


def submitted_conf(withheld: str) -> tuple[SparkConf, str | None]:
    """Takes one property out before a context exists, so that no UI, event log or executor gets it."""
    SparkContext._ensure_initialized()
    value = jvm.java_class("java.lang.System").clearProperty(withheld)
    return SparkConf(), value


def as_bytes(memory: str) -> int:
    """A memory setting, read as Spark reads it."""
    return int(jvm.java_class("org.apache.spark.network.util.JavaUtils").byteStringAsMb(memory)) << 20
