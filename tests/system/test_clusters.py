"""On a standalone cluster against S3, whose workers have only what the manual installs."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import lance
import pytest
from airflow.providers.apache.spark.operators.spark_submit import SparkSubmitOperator
from airflow.sdk.exceptions import AirflowException, AirflowFailException
from structlog.testing import capture_logs

from airflow_lance.operators import (
    Checks,
    LanceBackfillOperator,
    LanceMaintenanceOperator,
    LanceReceiptOperator,
)
from lance_late_fetch.table.store import Store
from tests.support import s3
from tests.support.catalog import TOKEN, vending_catalog
from tests.support.engine import crawl, read, rows
from tests.support.services import Cluster, airflow_lance
from tests.support.tasks import connect, context, lake_connection, late_fetch, pin, report_of

pytestmark = pytest.mark.slow

CORES = 3
SMALL = {"spark.executor.cores": "1", "spark.executor.memory": "512m"}
#: The cluster's own identity, which its driver and executors have in their environment.
IDENTITY = {
    "AWS_ACCESS_KEY_ID": "the-cluster",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), CORES).started() as running:
        yield running


@pytest.fixture
def spark(cluster, monkeypatch):
    """The arguments by which an operator submits to the cluster."""
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    conf = SMALL | {"spark.pyspark.python": cluster.python, "spark.cores.max": "1"}
    return {
        "conn_id": connect(monkeypatch, conn_type="spark", host=cluster.url),
        "conf": conf,
        "name": "test",
    }


def test_staged_job_is_published_once_however_often_it_is_submitted(spark, proxy, monkeypatch, tmp_path):
    lake, options = s3.new_bucket(proxy.upstream), s3.storage_options(proxy.upstream)
    conn_id = connect(monkeypatch, **lake_connection(proxy.endpoint))
    source = crawl(f"{lake}/t", storage_options=options)
    spark["conf"] |= {f"spark.executorEnv.{name}": value for name, value in IDENTITY.items()}

    def stage(given, **more):
        more |= {"target_conn_id": conn_id, "staging_uri": str(tmp_path / "staging")}
        return late_fetch(pin(source.uri, lance_conn_id=conn_id), f"{lake}/out", **more).execute(given)

    def submit(bundle, *, ships_files=True):
        files = {"py_files": ",".join(bundle["py_files"])} if ships_files else {}
        given = {"application": bundle["application"], "application_args": bundle["arguments"], **files}
        SparkSubmitOperator(task_id="submit", env_vars=IDENTITY, **given, **spark).execute(context())

    def versions():
        return lance.dataset(f"{lake}/out", storage_options=options).version

    bundle = stage(context())
    proxy.seen.clear()
    submit(bundle, ships_files=False)
    assert versions() == 1
    submit(bundle)
    assert {request.headers["authorization"].partition("=")[2][:11] for request in proxy.seen} == {
        "the-cluster"
    }
    assert LanceReceiptOperator(task_id="last", bundle=bundle).execute(last := context())["rows"] == 10
    assert (versions(), report_of(last).measurements.written_rows, Path(bundle["uri"]).exists()) == (
        1,
        10,
        False,
    )

    bundle = stage(context(2, max_tries=3))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(submit, [bundle] * 2))
    assert (
        LanceReceiptOperator(task_id="last", bundle=bundle).execute(context())["target_version"]
        == 2
        == versions()
    )
    assert rows(read(lance.dataset(f"{lake}/out", storage_options=options))) == rows(
        source.to_table(filter="ds = 'a'")
    )

    bundle = stage(context(3, max_tries=4), sql="SELECT nope FROM t")
    with pytest.raises(AirflowException):
        submit(bundle)
    with pytest.raises(AirflowFailException, match="`nope` cannot be resolved"):
        LanceReceiptOperator(task_id="last", bundle=bundle).execute(context())


def test_transform_grows_the_cluster_from_no_executor(spark, tmp_path):
    (meeting := tmp_path / "meeting").mkdir()
    del spark["conf"]["spark.cores.max"]
    spark["conf"] |= {
        "spark.pyspark.driver.python": sys.executable,
        "spark.dynamicAllocation.enabled": "true",
        "spark.dynamicAllocation.initialExecutors": "0",
        "spark.executorEnv.MEETING": str(meeting),
        "spark.executorEnv.EXECUTORS": str(CORES),
    }
    source = pin(crawl(tmp_path / "t", "a", 400).uri)
    late_fetch(source, tmp_path / "out", transform="tests.steps:executor", **spark).execute(context())
    assert len(read(str(tmp_path / "out"))["executor"].unique()) == CORES


def test_pin_backfill_and_maintenance_by_name_with_expiring_keys(
    spark, cluster, s3_endpoint, monkeypatch, tmp_path
):
    spark["conf"] |= {
        "spark.pyspark.driver.python": sys.executable,
        "spark.eventLog.enabled": "true",
        "spark.eventLog.compress": "false",
        "spark.eventLog.dir": str(tmp_path),
    }
    with vending_catalog(s3_endpoint, key_seconds=5) as catalog, capture_logs() as logs:
        conn_id = connect(monkeypatch, **catalog.connection)
        source = crawl(None, "abc", 30, namespace_client=catalog.client, table_id=["crawl"])
        expected, pinned = rows(source.to_table()), pin("catalog://crawl", lance_conn_id=conn_id)
        result = LanceBackfillOperator(
            task_id="t",
            sources={"t": pinned},
            sql="SELECT * FROM t WHERE ds = :ds ORDER BY score",
            partitions={"ds": list("abc")},
            checks=Checks(unique=["id"]),
            target_uri="catalog://web.best",
            target_conn_id=conn_id,
            verbose=True,
            **spark,
        ).execute(given := context())
        maintained = LanceMaintenanceOperator(
            task_id="t", uri="catalog://web.best", lance_conn_id=conn_id, keep_versions_for=timedelta(0)
        ).execute(context())
        target = Store.at("catalog://web.best", catalog.options)
        assert (rows(target.head().to_table()), maintained["fragments_removed"]) == (expected, 3)
        assert catalog.commits("best") == list(range(1, maintained["version"] + 1))
        assert [request.path for request in catalog.store.seen if request.refuse] == []
        expiries = [catalog.vended[key] for key in catalog.used]
        assert max(expiries) - min(expiries) > catalog.key_seconds

        by_name = [
            "catalog://web.best",
            "--catalog",
            "rest",
            "--catalog-option",
            f"uri={catalog.endpoint}",
            "--json",
        ]
        status = airflow_lance("status", *by_name, AIRFLOW_LANCE_CATALOG_TOKEN=TOKEN)
        assert [each["state"] for each in json.loads(status.stdout)["partitions"]] == ["up to date"] * 3
        places = [logs, pinned, result, maintained, report_of(given), status]
        places += map(target.read_json, target.list("_airflow_lance"))
    files = [
        path for root in (tmp_path, cluster.folder / "work") for path in root.rglob("*") if path.is_file()
    ]
    texts = [*map(str, places), *(path.read_text(errors="replace") for path in files)]
    assert any("SparkListenerTaskEnd" in text for text in texts)
    assert [text[:200] for text in texts if "dummy-vended" in text or TOKEN in text] == []


def test_command_line_stages_previews_and_pages(tmp_path):
    (tmp_path / "day.jsonl").write_text('{"url": "a", "ds": "2026-01-03"}\n')
    query = [
        "--files",
        "t=json:day.jsonl",
        "--sql",
        "SELECT site(url) AS site FROM t",
        "--function",
        "tests.steps:site",
    ]
    shown = airflow_lance("preview", *query, "--limit", "5", "--json", cwd=tmp_path)
    assert json.loads(shown.stdout)["rows"] == [{"site": "A"}], shown.stderr
    catalog = ["--catalog", "dir", "--catalog-option", "root=lake"]
    write = ["--target", "catalog://web.sites", "--replace-partition", "ds=2026-01-03", *catalog]
    bundle = json.loads(
        airflow_lance("bundle", "--staging", "staging", *query, *write, "--json", cwd=tmp_path).stdout
    )
    assert "lacks a receipt" in airflow_lance("receipt", bundle["uri"], *catalog, cwd=tmp_path).stderr
    submit = [Path(sys.executable).with_name("spark-submit"), "--master", "local[1]"]
    submit += ["--py-files", ",".join(bundle["py_files"]), bundle["application"], *bundle["arguments"]]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(submit, capture_output=True, text=True, env=environment, check=True)
    assert "airflow-lance: Wrote 1 row," in done.stdout
    assert "Added 1 row and" in airflow_lance("receipt", bundle["uri"], *catalog, cwd=tmp_path).stdout
    airflow_lance("status", "catalog://web.sites", *catalog, "--page", "page.html", cwd=tmp_path)
    assert "2026-01-03: 1 row" in (tmp_path / "page.html").read_text()
