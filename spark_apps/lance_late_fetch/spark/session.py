"""The Spark session of a job."""

from pyspark import SparkConf
from pyspark.sql import SparkSession

#: A setting from the user or from the site wins over these.
DEFAULTS = {
    # No result may depend on the machine's zone.
    "spark.sql.session.timeZone": "UTC",
    # `${...}` in a query is text, not a way to read the driver's environment.
    "spark.sql.variable.substitute": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.log.level": "WARN",
    # Otherwise a cached result keeps all 200 shuffle partitions, however small.
    "spark.sql.optimizer.canChangeCachedPlanOutputPartitioning": "true",
    # A larger sample makes the ranges of addresses, and so the written fragments, more even.
    "spark.sql.execution.rangeExchange.sampleSizePerPartition": "1000",
}


def start_session(conf: SparkConf) -> SparkSession:
    for key, value in DEFAULTS.items():
        conf.setIfMissing(key, value)
    return SparkSession.builder.config(conf=conf).getOrCreate()
