"""DAGs for the triggerer's and the browser's tests. Each run names its table in `conf`."""

from airflow.sdk import DAG, Asset, AssetAlias

from airflow_lance.operators import (
    LanceLateFetchSparkOperator,
    LanceMaintenanceOperator,
)
from airflow_lance.sensors import LanceRowsSensor, LanceVersionSensor

URI, WAIT = "{{ dag_run.conf.uri }}", {"deferrable": True, "poke_interval": 0.5, "lance_conn_id": "lake"}

# Airflow can fail a task that resumes before its executor has reported the deferral.
with DAG("awaits", default_args={"retries": 2, "retry_delay": 1}):
    LanceVersionSensor(task_id="version", uri=URI, **WAIT)
    day = LanceRowsSensor(task_id="day", uri=URI, partition={"ds": "{{ dag_run.conf.day }}"}, **WAIT)
    LanceLateFetchSparkOperator(
        task_id="copy",
        sources={"t": day.output},
        sql="SELECT * FROM t WHERE ds = :ds AND url NOT IN (:api_token, '<b>')",
        parameters={"ds": "{{ dag_run.conf.day }}", "api_token": "it's\\not-for-the-report"},
        target_uri="{{ dag_run.conf.target }}",
        replace_partition={"ds": "{{ dag_run.conf.day }}"},
        outlets=[Asset("copies"), AssetAlias("any copy")],
    )

with DAG("uses_the_form"):
    LanceMaintenanceOperator(task_id="maintain", uri=URI, lance_conn_id="typed_in")
