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

from airflow_lance.operators import LanceLateFetchSparkOperator, LanceSnapshotOperator

BEST = """SELECT * FROM crawl WHERE ds = :ds
          QUALIFY row_number() OVER (PARTITION BY url ORDER BY score DESC, id) = 1"""
RETRIES = {"retries": 2, "retry_delay": timedelta(seconds=1)}


class KilledOperator(LanceLateFetchSparkOperator):
    """Its first try is killed, with all that it started, once the test leaves a file that names its day."""

    def execute(self, context):
        if context["ti"].try_number == 1:
            threading.Thread(target=self.await_order, args=(context["ds"],), daemon=True).start()
        return super().execute(context)

    @staticmethod
    def await_order(day):
        order = Path(os.environ["AIRFLOW_HOME"], f"kill-{day}")
        while not order.exists():
            time.sleep(0.02)
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        order.unlink()
        os.kill(os.getpid(), signal.SIGKILL)


with DAG(
    "backfilled",
    schedule=CronDataIntervalTimetable("0 0 * * *", "UTC"),
    start_date=datetime(2026, 1, 1, tzinfo=UTC),
    default_args=RETRIES,
):
    pin = LanceSnapshotOperator(task_id="pin", uri="{{ dag_run.conf.source }}")
    KilledOperator(
        task_id="best",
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
