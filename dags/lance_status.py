"""Looks at two tables every hour, so that Lance tables in Airflow's navigation shows late rows before any job runs.

A task fails if its table has a day that is failed, out of date or missing, and Airflow's own alerts then fire.
It reads `best.lance` and `first_seen.lance` under LANCE_EXAMPLE_ROOT, needs no Spark, and writes to no table.
"""

import os
from datetime import UTC, datetime

from airflow.sdk import DAG

from airflow_lance.operators import LanceStatusOperator

ROOT = os.environ.get("LANCE_EXAMPLE_ROOT", "s3://lake")
CONNECTION = "lake" if "://" in ROOT else None

with DAG(
    "lance_status",
    schedule="@hourly",
    start_date=datetime(2026, 1, 1, tzinfo=UTC),
    max_active_runs=1,
    doc_md=__doc__,
) as dag:
    for name in ("best", "first_seen"):
        LanceStatusOperator(
            task_id=name,
            uri=f"{ROOT}/{name}.lance",
            lance_conn_id=CONNECTION,
            fail_on=["failed", "out of date", "missing"],
        )
