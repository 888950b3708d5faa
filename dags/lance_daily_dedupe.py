"""Each night, keeps the best-scored copy of every page that was crawled on the day that just ended.

Reads `crawl.lance` (id, ds, url, score, html) and writes `best.lance`, both under LANCE_EXAMPLE_ROOT.
"""

import os
from datetime import UTC, datetime

from airflow.sdk import DAG, CronDataIntervalTimetable, Param

from airflow_lance.operators import LanceLateFetchSparkOperator, LanceSnapshotOperator

ROOT = os.environ.get("LANCE_EXAMPLE_ROOT", "s3://lake")
CONNECTION = "lake" if "://" in ROOT else None
DAY = "{{ data_interval_start | ds }}"

with DAG(
    "lance_daily_dedupe",
    # With "@daily", a run's date would be the day that is only beginning.
    schedule=CronDataIntervalTimetable("0 0 * * *", timezone="UTC"),
    start_date=datetime(2026, 1, 1, tzinfo=UTC),
    default_args={"retries": int(os.environ.get("LANCE_EXAMPLE_RETRIES", "2"))},
    params={
        "version": Param(
            None,
            type=["null", "integer", "string"],
            description="A version of the crawl, so that a whole backfill shares one. Empty is the latest.",
        )
    },
    doc_md=__doc__,
):
    pin = LanceSnapshotOperator(
        task_id="pin",
        uri=f"{ROOT}/crawl.lance",
        lance_conn_id=CONNECTION,
        version="{{ params.version }}",
    )
    LanceLateFetchSparkOperator(
        task_id="dedupe",
        sources={"crawl": pin.output},
        sql="""SELECT * FROM crawl WHERE ds = :ds
               QUALIFY row_number() OVER (PARTITION BY md5(html) ORDER BY score DESC, id) = 1""",
        parameters={"ds": DAY},
        target_uri=f"{ROOT}/best.lance",
        target_conn_id=CONNECTION,
        replace_partition={"ds": DAY},
    )
