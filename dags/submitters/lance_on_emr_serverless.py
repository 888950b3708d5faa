"""Deduplicates a day on EMR Serverless.

The application's image needs Python 3.11 or later with pylance, pyarrow, NumPy and pandas.
The role must reach the lake.
"""

from datetime import UTC, datetime

from airflow.providers.amazon.aws.operators.emr import EmrServerlessStartJobOperator
from airflow.sdk import DAG, CronDataIntervalTimetable

from airflow_lance.operators import LanceLateFetchSparkOperator, LanceReceiptOperator, LanceSnapshotOperator

LAKE = "s3://lake"

with DAG(
    "lance_on_emr_serverless",
    schedule=CronDataIntervalTimetable("0 0 * * *", timezone="UTC"),
    start_date=datetime(2026, 1, 1, tzinfo=UTC),
    doc_md=__doc__,
) as dag:
    pin = LanceSnapshotOperator(task_id="pin", uri=f"{LAKE}/crawl.lance", lance_conn_id="lake")
    stage = LanceLateFetchSparkOperator(
        task_id="stage",
        sources={"crawl": pin.output},
        sql="""SELECT id, ds, url, score, html FROM (
                 SELECT *, row_number() OVER (PARTITION BY md5(html) ORDER BY score DESC, id) AS place
                 FROM crawl WHERE ds = :ds
               ) WHERE place = 1""",
        parameters={"ds": "{{ ds }}"},
        target_uri=f"{LAKE}/best.lance",
        target_conn_id="lake",
        replace_partition={"ds": "{{ ds }}"},
        staging_uri=f"{LAKE}/staging",
    )
    submit = EmrServerlessStartJobOperator(
        task_id="submit",
        application_id="your-application-id",
        execution_role_arn="arn:aws:iam::123456789012:role/your-job-role",
        job_driver={
            "sparkSubmit": {
                "entryPoint": stage.output["application"],
                "entryPointArguments": stage.output["arguments"],
                "sparkSubmitParameters": (
                    "--py-files {{ ti.xcom_pull(task_ids='stage', key='py_files') | join(',') }} "
                    "--conf spark.pyspark.python=/usr/bin/python3.11 --conf spark.executor.memoryOverhead=4g"
                ),
            }
        },
    )
    submit >> LanceReceiptOperator(task_id="receipt", bundle=stage.output)
