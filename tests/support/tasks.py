"""Executes operators in this process, for the cases that need no scheduler."""

import json
import uuid
from datetime import UTC, datetime
from types import SimpleNamespace

from airflow_lance.operators import LanceLateFetchSparkOperator, LanceSnapshotOperator
from airflow_lance.report.contents import stored_report
from airflow_lance.report.kept import REPORT_KEY, unpacked
from tests.support import s3


class StateStore(dict):
    def set(self, key, value, retention=None):
        self[key] = value

    def delete(self, key):
        self.pop(key, None)


def context(try_number=1, max_tries=2, store=None):
    instance = SimpleNamespace(
        dag_id="dag",
        task_id="task",
        run_id="run",
        map_index=-1,
        try_number=try_number,
        max_tries=max_tries,
        start_date=datetime.now(UTC),
        stats_tags={},
        xcoms={},
    )
    instance.xcom_push = instance.xcoms.__setitem__
    return {"ti": instance, "task_state_store": StateStore() if store is None else store}


def report_of(context):
    """The report that a try has kept."""
    packed = context["task_state_store"][f"{REPORT_KEY}:{context['ti'].try_number}"]
    return stored_report(json.loads(unpacked(packed)))


def connect(monkeypatch, **fields):
    conn_id = f"conn_{uuid.uuid4().hex}"
    monkeypatch.setenv(f"AIRFLOW_CONN_{conn_id.upper()}", json.dumps(fields))
    return conn_id


def lake_connection(endpoint, **extra):
    return {
        "conn_type": "lance",
        "host": endpoint,
        "login": "dummy-key-id",
        "password": s3.SECRET_KEY,
        "extra": {"session_token": s3.SESSION_TOKEN, **extra},
    }


def pin(uri, **options):
    return LanceSnapshotOperator(task_id="pin", uri=str(uri), **options).execute({})


def late_fetch(source, target, **options):
    defaults = {"sql": "SELECT * FROM t WHERE ds = 'a'", "replace_partition": {"ds": "a"}, "name": "test"}
    return LanceLateFetchSparkOperator(
        task_id="task", sources={"t": source}, target_uri=str(target), **defaults | options
    )
