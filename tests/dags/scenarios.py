"""DAGs for the scheduler's tests. Each run names its tables and its fault in `conf`."""

import contextlib
import os
import signal
import threading
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psutil
from airflow.sdk import DAG, CronDataIntervalTimetable

from airflow_lance.assets import lance_asset
from airflow_lance.operators import (
    LanceBackfillOperator,
    LanceLateFetchSparkOperator,
    LanceSnapshotOperator,
    days,
    from_events,
)

BEST = """SELECT * FROM crawl WHERE ds = :ds
          QUALIFY row_number() OVER (PARTITION BY url ORDER BY score DESC, id) = 1"""
HOME = Path(os.environ["AIRFLOW_HOME"])
FIRST_SEEN = """SELECT * FROM t WHERE ds = :ds AND md5(html) NOT IN (SELECT md5(html) FROM seen WHERE ds < :ds)
                QUALIFY row_number() OVER (PARTITION BY md5(html) ORDER BY score DESC, id) = 1"""
RETRIES = {"retries": 2, "retry_delay": timedelta(seconds=1)}


def die_on_order(name):
    """Kills this task, with all that it started, once the test leaves a file of that name."""

    def await_order():
        order = HOME / f"kill-{name}"
        while not order.exists():
            time.sleep(0.02)
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        order.unlink()
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=await_order, daemon=True).start()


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

with DAG("many_days", default_args=RETRIES | {"retries": 3}):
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
