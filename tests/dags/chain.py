"""Three tables in a chain, which two DAGs write and a third watches."""

import os

from airflow.sdk import DAG

from airflow_lance.operators import LanceBackfillOperator, LanceSnapshotOperator, LanceStatusOperator, days

LAKE = f"{os.environ['AIRFLOW_HOME']}/lake"


def step(source, target, sql):
    pin = LanceSnapshotOperator(task_id=f"pin_{source}", uri=f"{LAKE}/{source}.lance")
    return pin, LanceBackfillOperator(
        task_id=target,
        sources={source: pin.output},
        sql=sql,
        partitions={"ds": days("2026-01-01", "2026-01-02")},
        skip_unchanged=True,
        target_uri=f"{LAKE}/{target}.lance",
    )


with DAG("cleaning"):
    step("crawl", "clean", "SELECT * FROM crawl WHERE ds = :ds AND score > 0")

with DAG("counting"):
    _, unique = step("clean", "unique", "SELECT DISTINCT ds, id FROM clean WHERE ds = :ds")
    pin, _ = step("unique", "counts", "SELECT count(*) AS pages FROM unique WHERE ds = :ds")
    unique >> pin

with DAG("watching"):
    LanceStatusOperator.partial(task_id="status", fail_on=["out of date"]).expand(
        uri=[f"{LAKE}/{name}.lance" for name in ("clean", "unique", "counts")]
    )
