"""Takes each new row of the crawl once, as soon as it arrives, and hands the result to a second DAG.

Reads `crawl.lance` (id, ds, url, score, html), and writes `pages.lance` and `page_sizes.lance`, all under
LANCE_EXAMPLE_ROOT. It needs Airflow's triggerer.
"""

import os

from airflow.sdk import DAG, Param

from airflow_lance.assets import lance_asset, watched_lance_asset
from airflow_lance.operators import LanceLateFetchSparkOperator, LanceSnapshotOperator

ROOT = os.environ.get("LANCE_EXAMPLE_ROOT", "s3://lake")
CONNECTION = "lake" if "://" in ROOT else None
CRAWL, PAGES = f"{ROOT}/crawl.lance", f"{ROOT}/pages.lance"
# For the run that must leave a version's rows out, as an error may ask.
PARAMS = {
    "since": Param("target", type=["integer", "string"]),
    "version": Param(None, type=["null", "integer", "string"]),
}

with DAG(
    "lance_new_pages",
    schedule=watched_lance_asset(CRAWL, lance_conn_id=CONNECTION, poll_interval=5),
    # Two increments at once would make one of them retry.
    max_active_runs=1,
    default_args={"retries": 2},
    params=PARAMS,
    doc_md=__doc__,
):
    pin = LanceSnapshotOperator(
        task_id="pin",
        uri=CRAWL,
        lance_conn_id=CONNECTION,
        since="{{ params.since }}",
        version="{{ params.version }}",
    )
    LanceLateFetchSparkOperator(
        task_id="dedupe",
        sources={"crawl": pin.output},
        sql="""SELECT * FROM crawl
               QUALIFY row_number() OVER (PARTITION BY md5(html) ORDER BY score DESC, id) = 1""",
        target_uri=PAGES,
        target_conn_id=CONNECTION,
        incremental=True,
    )

with DAG(
    "lance_page_sizes",
    schedule=lance_asset(PAGES),
    max_active_runs=1,
    default_args={"retries": 2},
    params=PARAMS,
):
    pin = LanceSnapshotOperator(
        task_id="pin",
        uri=PAGES,
        lance_conn_id=CONNECTION,
        from_event=True,
        since="{{ params.since }}",
        version="{{ params.version }}",
    )
    LanceLateFetchSparkOperator(
        task_id="measure",
        sources={"pages": pin.output},
        sql="SELECT id, url, octet_length(html) AS bytes FROM pages",
        target_uri=f"{ROOT}/page_sizes.lance",
        target_conn_id=CONNECTION,
        incremental=True,
    )
