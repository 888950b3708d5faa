"""A backfill whose days can come out empty or fail."""

from airflow.sdk import DAG

from airflow_lance.operators import Checks, LanceBackfillOperator, LanceSnapshotOperator, days

with DAG("on_call"):
    pin = LanceSnapshotOperator(task_id="pin", uri="{{ dag_run.conf.source }}", lance_conn_id="lake")
    LanceBackfillOperator(
        task_id="best",
        sources={"crawl": pin.output},
        sql="""SELECT * FROM crawl WHERE ds = :ds
               QUALIFY row_number() OVER (PARTITION BY md5(html) ORDER BY score DESC, id) = 1""",
        partitions={"ds": days("{{ dag_run.conf.first }}", "{{ dag_run.conf.last }}")},
        checks=Checks(max_rows="{{ var.value.get('most_rows', 1000) }}"),
        target_uri="{{ dag_run.conf.target }}",
        target_conn_id="lake",
    )
