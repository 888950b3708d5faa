"""DAGs for the scheduler's tests. Each run names its tables and its fault in `conf`."""

from datetime import UTC, datetime, timedelta

from airflow.sdk import DAG, CronDataIntervalTimetable

from airflow_lance.operators import (
    LanceLateFetchSparkOperator,
    LanceSnapshotOperator,
)
from tests.support.kills import die_on_order

BEST = """SELECT * FROM crawl WHERE ds = :ds
          QUALIFY row_number() OVER (PARTITION BY url ORDER BY score DESC, id) = 1"""
RETRIES = {"retries": 2, "retry_delay": timedelta(seconds=1)}


def first_try_dies_on_order(context):
    if context["ti"].try_number == 1:
        die_on_order(context["ds"])


with DAG(
    "backfilled",
    schedule=CronDataIntervalTimetable("0 0 * * *", "UTC"),
    start_date=datetime(2026, 1, 1, tzinfo=UTC),
    default_args=RETRIES,
):
    pin = LanceSnapshotOperator(task_id="pin", uri="{{ dag_run.conf.source }}")
    LanceLateFetchSparkOperator(
        task_id="best",
        pre_execute=first_try_dies_on_order,
        sources={"crawl": pin.output},
        sql=BEST,
        parameters={"ds": "{{ ds }}"},
        target_uri="{{ dag_run.conf.target }}",
        target_conn_id="watched",
        replace_partition={"ds": "{{ ds }}"},
        conn_id="local_spark",
    )

for dag_id, timeout in (("manual", None), ("impatient", timedelta(seconds=15))):
    with DAG(dag_id, default_args=RETRIES if timeout is None else {}):
        pin = LanceSnapshotOperator(task_id="pin", uri="{{ dag_run.conf.source }}")
        LanceLateFetchSparkOperator(
            task_id="job",
            sources={"t": pin.output},
            sql="{{ dag_run.conf.sql }}",
            target_uri="{{ dag_run.conf.target }}",
            replace_partition={"day": "{{ ds }}"},
            conn_id="local_spark",
            execution_timeout=timeout,
        )
