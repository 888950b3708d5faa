"""Keeps the best page of each URL. Each run names its tables in `conf`."""

from airflow.sdk import DAG

from airflow_lance.operators import LanceLateFetchSparkOperator, LanceSnapshotOperator

with DAG("on_celery"):
    pin = LanceSnapshotOperator(task_id="pin", uri="{{ dag_run.conf.source }}", lance_conn_id="lake")
    LanceLateFetchSparkOperator(
        task_id="best",
        sources={"crawl": pin.output},
        sql="""SELECT * FROM crawl WHERE ds = :ds
               QUALIFY row_number() OVER (PARTITION BY url ORDER BY score DESC, id) = 1""",
        parameters={"ds": "{{ ds }}"},
        target_uri="{{ dag_run.conf.target }}",
        target_conn_id="lake",
        replace_partition={"ds": "{{ ds }}"},
    )
