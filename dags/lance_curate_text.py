"""Each night, turns the day's pages into checked text: without blocked URLs, and without duplicates.

Reads `crawl.lance` and writes `text.lance`, both under LANCE_EXAMPLE_ROOT. LANCE_EXAMPLE_BLOCKLIST is a
Parquet file with a `url` column.
"""

import os
from datetime import UTC, datetime
from pathlib import Path

from airflow.sdk import DAG, CronDataIntervalTimetable

from airflow_lance.operators import Checks, LanceLateFetchSparkOperator, LanceSnapshotOperator

ROOT = os.environ.get("LANCE_EXAMPLE_ROOT", "s3://lake")
BLOCKLIST = os.environ.get("LANCE_EXAMPLE_BLOCKLIST", "/shared/blocklist.parquet")
CONNECTION = "lake" if "://" in ROOT else None
DAY = "{{ data_interval_start | ds }}"

with DAG(
    "lance_curate_text",
    schedule=CronDataIntervalTimetable("0 0 * * *", timezone="UTC"),
    start_date=datetime(2026, 1, 1, tzinfo=UTC),
    doc_md=__doc__,
):
    pin = LanceSnapshotOperator(task_id="pin", uri=f"{ROOT}/crawl.lance", lance_conn_id=CONNECTION)
    LanceLateFetchSparkOperator(
        task_id="curate",
        sources={"crawl": pin.output, "blocked": BLOCKLIST},
        sql="""SELECT * FROM crawl LEFT ANTI JOIN blocked USING (url) WHERE ds = :ds
               QUALIFY row_number() OVER (PARTITION BY md5(html) ORDER BY score DESC, id) = 1""",
        parameters={"ds": DAY},
        transform="lance_steps:to_text",
        py_files=str(Path(__file__).with_name("lance_steps.py")),
        checks=Checks(min_rows=1, unique=["id"], not_null=["url", "text"], predicates=["length(text) > 0"]),
        target_uri=f"{ROOT}/text.lance",
        target_conn_id=CONNECTION,
        replace_partition={"ds": DAY},
    )
