"""The least that any job of this kind costs: one row through `mapInArrow`."""

import json
import sys
import time

from pyspark.sql import SparkSession

from benchmarks.trial import Trial

if __name__ == "__main__":
    spark = SparkSession.builder.config("spark.log.level", "WARN").getOrCreate()
    start = time.perf_counter()
    spark.range(0, 1, 1, 1).mapInArrow(lambda batches: batches, "id long").collect()
    Trial(**json.loads(sys.argv[1])).report(time.perf_counter() - start)
