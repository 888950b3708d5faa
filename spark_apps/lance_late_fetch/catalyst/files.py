"""Files as Spark's own file systems see them."""

from pyspark.sql import SparkSession

from lance_late_fetch.catalyst import jvm
from lance_late_fetch.catalyst.jvm import Node


def _path(uri: str) -> Node:
    return jvm.java_class("org.apache.hadoop.fs.Path")(jvm.java_class("java.net.URI")(uri))


def plain_path(uri: str) -> str:
    """`inputFiles` gives escaped URIs, whereas a reader takes paths, and reads them as patterns."""
    return "".join(f"\\{c}" if c in "*?[]{}\\" else c for c in _path(uri).toString())


def describe(spark: SparkSession, uris: list[str]) -> dict[str, list[int]]:
    """Each file's size and time of change. One that is gone is left out."""
    conf, found = spark._jsparkSession.sessionState().newHadoopConf(), {}
    for folder in map(_path, {uri.rpartition("/")[0] for uri in uris}):
        system = folder.getFileSystem(conf)
        for status in system.listStatus(folder) if system.exists(folder) else ():
            found[status.getPath().toUri().getRawPath()] = [status.getLen(), status.getModificationTime()]
    return {uri: found[path] for uri in uris if (path := _path(uri).toUri().getRawPath()) in found}


def row_bytes(spark: SparkSession, uri: str) -> float:
    """The average size of a Parquet file's rows before compression, in its widest row group."""
    conf = spark._jsparkSession.sessionState().newHadoopConf()
    file = jvm.java_class("org.apache.parquet.hadoop.util.HadoopInputFile").fromPath(_path(uri), conf)
    reader = jvm.java_class("org.apache.parquet.hadoop.ParquetFileReader").open(file)
    try:
        groups = list(reader.getRowGroups())
        return float(max((g.getTotalByteSize() / max(g.getRowCount(), 1) for g in groups), default=0))
    finally:
        reader.close()


def is_set(spark: SparkSession, setting: str) -> bool:
    return bool(spark._jsparkSession.sessionState().conf().contains(setting))
