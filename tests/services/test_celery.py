"""One DAG on Airflow with PostgreSQL and Celery, over tables on Ceph."""

import re
import shutil
from pathlib import Path
from urllib.parse import quote

import pytest

from lance_late_fetch.commit.receipt_log import ReceiptLog
from tests.support import celery_airflow
from tests.support.engine import crawl
from tests.support.services import wait_for

DAG, DAY = "on_celery", "2026-01-03"


@pytest.fixture
def airflow(tmp_path, ceph):
    shutil.copytree(Path(__file__).with_name("dags"), tmp_path / "dags")
    with celery_airflow.started(tmp_path, [DAG]) as running:
        # In the database, so that the worker has to ask Airflow for the keys.
        connection = {
            "connection_id": "lake",
            "conn_type": "lance",
            "host": ceph.options["aws_endpoint"],
            "login": ceph.options["aws_access_key_id"],
            "password": ceph.options["aws_secret_access_key"],
        }
        running.api("connections", connection)
        yield running


def test_cleared_task_leaves_one_copy_and_no_key_in_the_logs(airflow, ceph):
    source, target = ceph.child("crawl.lance"), ceph.child("best.lance")
    pages = crawl(source.uri, [DAY, "2026-01-04"], 200, storage_options=source.storage_options)
    best = {}
    for row in sorted(
        pages.to_table(filter=f"ds = '{DAY}'").to_pylist(), key=lambda r: (-r["score"], r["id"])
    ):
        best.setdefault(row["url"], row)

    run = airflow.trigger(DAG, f"{DAY}T12:00:00Z", source=source.uri, target=target.uri)
    for version in (1, 2):
        if version == 2:
            airflow.clear(DAG, run, "best")
        assert airflow.finished(DAG, run) == "success", airflow.log(DAG, run, "best")[-3000:]
        receipt = airflow.xcom(DAG, run, "best")
        assert (receipt["target_version"], receipt["late_columns"]) == (version, ["crawl.html"])
        assert target.head().to_table().sort_by("url").to_pylist() == [best[url] for url in sorted(best)]
    assert len(ReceiptLog(target).published()) == 2
    done_by_celery = "SELECT count(*) FROM celery_taskmeta WHERE status = 'SUCCESS'"
    wait_for(lambda: airflow.query(done_by_celery) == [(3,)], "Celery's three results", 30)

    logs = {str(path): path.read_text(errors="replace") for path in airflow.home.rglob("*.log")}
    assert sum("Published 11 rows" in text for path, text in logs.items() if "task_id=best" in path) == 2
    # The start of the key, which JSON and repr leave as it is.
    start = ceph.options["aws_secret_access_key"][:12]
    key = re.compile("|".join(map(re.escape, [start, quote(start, "")])))
    assert [path for path, text in logs.items() if key.search(text)] == []
