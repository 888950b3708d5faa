"""A backfill that the test kills, and one that follows its events."""

import os
from datetime import timedelta

from airflow.sdk import DAG

from airflow_lance.assets import lance_asset
from airflow_lance.operators import LanceBackfillOperator, LanceSnapshotOperator, days, from_events
from tests.support.kills import die_on_order

HOME = os.environ["AIRFLOW_HOME"]
FIRST_SEEN = """SELECT * FROM t WHERE ds = :ds AND md5(html) NOT IN (SELECT md5(html) FROM seen WHERE ds < :ds)
                QUALIFY row_number() OVER (PARTITION BY md5(html) ORDER BY score DESC, id) = 1"""

with DAG("many_days", default_args={"retries": 3, "retry_delay": timedelta(seconds=1)}):
    pin = LanceSnapshotOperator(task_id="pin", uri="{{ dag_run.conf.source }}")
    LanceBackfillOperator(
        task_id="days",
        pre_execute=lambda _: die_on_order("days"),
        sources={"t": pin.output},
        target_as="seen",
        sql=FIRST_SEEN,
        partitions={"ds": days("2026-01-01", "{{ dag_run.conf.last }}")},
        target_uri=f"{HOME}/first_seen.lance",
        conn_id="local_spark",
    )

with DAG("those_days", schedule=lance_asset(f"{HOME}/first_seen.lance")):
    pin = LanceSnapshotOperator(task_id="pin", uri=f"{HOME}/first_seen.lance", from_event=True)
    LanceBackfillOperator(
        task_id="days",
        sources={"t": pin.output},
        sql="SELECT count(*) AS pages FROM t WHERE ds = :ds",
        partitions=from_events(),
        target_uri=f"{HOME}/counts.lance",
        conn_id="local_spark",
    )
