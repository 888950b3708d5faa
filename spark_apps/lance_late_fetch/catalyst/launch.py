"""The settings that spark-submit has passed, and the session that has them."""

from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pyspark import SparkConf, SparkContext
from pyspark.sql import SparkSession

from lance_late_fetch.catalyst import jvm


def submitted_conf(withheld: str) -> tuple[SparkConf, str | None]:
    """Returns the settings, and apart from them one property, which no UI, event log or executor then gets."""
    SparkContext._ensure_initialized()
    value = jvm.java_class("java.lang.System").clearProperty(withheld)
    return SparkConf(), value


def describe_jvm() -> dict[str, Any]:
    """Returns what a launcher needs to make a class-data archive, and whether this JVM uses one."""
    get = jvm.java_class("java.lang.System").getProperty
    core = jvm.java_class("org.apache.spark.SparkConf")._java_lang_class.getProtectionDomain().getCodeSource()
    return {
        "java_home": get("java.home"),
        "jars": str(Path(unquote(core.getLocation().getPath())).parent),
        "is_sharing": "sharing" in get("java.vm.info"),
    }


def as_bytes(memory: str) -> int:
    """Reads a memory setting as Spark does."""
    return int(jvm.java_class("org.apache.spark.network.util.JavaUtils").byteStringAsMb(memory)) << 20


def copy_of(spark: SparkSession) -> SparkSession:
    """Returns a session that starts with the same settings and views. `newSession` would drop them."""
    return SparkSession(spark.sparkContext, spark._jsparkSession.cloneSession())
