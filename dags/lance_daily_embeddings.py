"""Each night, adds an `embedding` to the day's rows of `crawl.lance`, without rewriting their HTML."""

import os
from datetime import UTC, datetime
from pathlib import Path

from airflow.sdk import DAG, CronDataIntervalTimetable

from airflow_lance.operators import Checks, LanceAddColumnsOperator, LanceSnapshotOperator

ROOT = os.environ.get("LANCE_EXAMPLE_ROOT", "s3://lake")
CONNECTION = "lake" if "://" in ROOT else None

with DAG(
    "lance_daily_embeddings",
    schedule=CronDataIntervalTimetable("0 0 * * *", timezone="UTC"),
    start_date=datetime(2026, 1, 1, tzinfo=UTC),
    doc_md=__doc__,
):
    pin = LanceSnapshotOperator(task_id="pin", uri=f"{ROOT}/crawl.lance", lance_conn_id=CONNECTION)
    LanceAddColumnsOperator(
        task_id="embed",
        source=pin.output,
        where="ds = :ds",
        parameters={"ds": "{{ data_interval_start | ds }}"},
        read_columns=["html"],
        transform="lance_steps:Embed",
        py_files=str(Path(__file__).with_name("lance_steps.py")),
        checks=Checks(min_rows=1, not_null=["embedding"]),
    )
