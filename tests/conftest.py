import os
import sys

import pytest
from hypothesis import HealthCheck, settings

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    LANCE_LOG="error",
    PYSPARK_PYTHON=sys.executable,
    SPARK_LOCAL_IP="127.0.0.1",
)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    from pyspark import SparkConf

    from lance_late_fetch.spark.session import start_session

    conf = SparkConf().setMaster("local[2,2]")
    conf.set("spark.ui.enabled", "false").set("spark.sql.shuffle.partitions", "2")
    conf.set("spark.sql.warehouse.dir", str(tmp_path_factory.mktemp("warehouse")))
    conf.set("spark.driver.extraJavaOptions", "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=256m")
    session = start_session(conf)
    yield session
    session.stop()


@pytest.fixture
def engine(spark, tmp_path):
    from tests.engine import Engine

    return Engine(spark.newSession(), tmp_path)
