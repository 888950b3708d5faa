"""Under a real scheduler, against S3, and on a cluster whose workers do not have this package."""

import base64
import json
import re
import subprocess
import threading
import time
import urllib.request
from urllib.parse import quote

import lance
import pytest

from lance_late_fetch.commit.receipt_log import ReceiptLog
from lance_late_fetch.table.store import Store
from tests.support import s3
from tests.support.engine import crawl
from tests.support.services import command_lines, get_json, wait_for

DAYS = [f"2026-01-0{day}" for day in range(1, 8)]
NOON = "2026-01-03T12:00:00Z"


def best_rows(table, key):
    best = {}
    for row in sorted(table.to_pylist(), key=lambda row: (-row["score"], row["id"])):
        best.setdefault(row[key], row)
    return sorted(best.values(), key=lambda row: row["id"])


@pytest.mark.slow
def test_backfill_beside_a_busy_source_with_two_tries_killed(airflow, watched, tmp_path):
    source = crawl(tmp_path / "crawl", DAYS, 700, max_rows_per_file=100)
    target = Store.at(f"{s3.new_bucket(watched.upstream)}/best", s3.storage_options(watched.upstream))
    tables = {"source": source.uri, "target": target.uri}
    in_write, after_commit, killed = DAYS[2], DAYS[4], set()

    def kill(day):
        killed.add(day)
        (order := airflow.home / f"kill-{day}").touch()
        wait_for(lambda: not order.exists(), "the kill", 30, pause=0.02)

    def rule(request):
        """Holds a request back while its sender is killed: a data file, and the receipt after a commit."""
        if request.method != "PUT":
            return
        if "/data/" in request.path and in_write.encode() in request.body and in_write not in killed:
            kill(in_write)
        elif "/receipts/" in request.path and after_commit not in killed:
            receipt = json.loads(request.body)
            if receipt["partition"]["ds"] == after_commit and receipt["target_version"]:
                request.refuse = 500
                kill(after_commit)

    def churn():
        table = lance.dataset(source.uri)
        while not done.wait(1):
            table = crawl(source.uri, DAYS, 14, first=1000 * table.version, mode="append")
            table.delete(f"id % 97 = {table.version % 97}")
            table.optimize.compact_files(target_rows_per_fragment=300)

    watched.rule, done = rule, threading.Event()
    (writer := threading.Thread(target=churn)).start()
    try:
        airflow.backfill("backfilled", DAYS[0], DAYS[-1], max_active_runs=3, dag_run_conf=tables)
        runs = dict(
            airflow.query("SELECT date(logical_date), run_id FROM dag_run WHERE dag_id = 'backfilled'")
        )
        assert [airflow.finished("backfilled", runs[day]) for day in DAYS] == ["success"] * 7
    finally:
        done.set()
        writer.join()

    result = lance.dataset(target.uri, storage_options=target.storage_options)
    versions = {day: airflow.xcom("backfilled", runs[day], "pin")["version"] for day in DAYS}
    for day, version in versions.items():
        expected = best_rows(
            lance.dataset(source.uri, version=version).to_table(filter=f"ds = '{day}'"), "url"
        )
        assert result.to_table(filter=f"ds = '{day}'").sort_by("id").to_pylist() == expected
    assert len(set(versions.values())) > 1
    assert result.version == 7 == len(list(ReceiptLog(target).published()))
    assert [day for day in DAYS if airflow.tries("backfilled", runs[day], "best") == 2] == [
        in_write,
        after_commit,
    ]
    assert airflow.xcom("backfilled", runs[in_write], "best")["try_number"] == 2
    assert airflow.xcom("backfilled", runs[after_commit], "best")["try_number"] == 1
    assert airflow.log("backfilled", runs[after_commit], "best").count("Spark-Submit cmd") == 1
    report = airflow.xcom("backfilled", runs[after_commit], "best", "lance_report")
    assert report["measurements"]["written_rows"] == report["receipt"]["rows"]

    wait_for(
        lambda: airflow.query("SELECT 1 FROM backfill WHERE completed_at IS NOT NULL"), "the backfill to end"
    )
    airflow.backfill("backfilled", DAYS[0], DAYS[0], reprocess_behavior="completed", dag_run_conf=tables)
    assert airflow.finished("backfilled", runs[DAYS[0]]) == "success"
    receipt = airflow.xcom("backfilled", runs[DAYS[0]], "best")
    assert (receipt["target_version"], receipt["sources"]["crawl"]["version"] > versions[DAYS[0]]) == (
        8,
        True,
    )


@pytest.mark.slow
def test_clearing_recomputes_and_clearing_the_pin_pins_anew(airflow, tmp_path):
    source, target = crawl(tmp_path / "t"), str(tmp_path / "out")
    run = airflow.trigger("manual", NOON, source=source.uri, target=target, sql="SELECT * FROM t")
    outcomes = []
    for cleared in (None, "job", "pin"):
        if cleared:
            source.delete(f"id = {source.version}")
            airflow.clear("manual", run, cleared)
        assert airflow.finished("manual", run) == "success"
        receipt = airflow.xcom("manual", run, "job")
        outcomes.append(
            (
                receipt["sources"]["t"]["version"],
                receipt["target_version"],
                lance.dataset(target).count_rows(),
            )
        )
    assert outcomes == [(1, 1, 20), (1, 2, 20), (3, 3, 18)]
    assert "Published 18 rows" in airflow.log("manual", run, "job")


def test_run_without_a_logical_date_fails_at_once(airflow, tmp_path):
    run = airflow.trigger(
        "manual", source=crawl(tmp_path / "t").uri, target=str(tmp_path / "out"), sql="SELECT 1 n"
    )
    assert (airflow.finished("manual", run), airflow.tries("manual", run, "job")) == ("failed", 1)
    assert "this run has no logical date" in airflow.log("manual", run, "job")


def test_timeout_stops_the_whole_job(airflow, tmp_path):
    sql = "SELECT t.* FROM t, range(1000000000000) r WHERE hash(r.id, t.id) = 1"
    run = airflow.trigger(
        "impatient", NOON, source=crawl(tmp_path / "t").uri, target=str(tmp_path / "out"), sql=sql
    )

    def drivers():
        found = [process for process, line in command_lines().items() if "late_fetch_app.py" in line]
        return found if len(found) == 2 else None

    processes = wait_for(drivers, "the JVM and the Python driver")
    assert airflow.finished("impatient", run) == "failed"
    assert "AirflowTaskTimeout" in airflow.log("impatient", run, "job")
    wait_for(
        lambda: all(not p.is_running() or p.status() == "zombie" for p in processes), "the job to end", 5
    )


@pytest.fixture(scope="module")
def lake_crawl(airflow, s3_endpoint):
    options = {"storage_options": s3.storage_options(s3_endpoint), "max_rows_per_file": 90}
    table = crawl("s3://lake/crawl.lance", ["2026-01-02", "2026-01-03"], 400, **options)
    table.delete("id < 100")
    return table


def test_readme_example(airflow, lake_crawl):
    run = airflow.trigger("dedupe_crawl", NOON)
    assert airflow.finished("dedupe_crawl", run) == "success"
    receipt = airflow.xcom("dedupe_crawl", run, "dedupe")
    assert (receipt["rows"], receipt["late_columns"], receipt["partition"]) == (
        13,
        ["crawl.html"],
        {"ds": "2026-01-03"},
    )


def test_example_dag_on_the_cluster_survives_a_lost_executor_and_leaks_no_secret(
    airflow, cluster, watched, lake_crawl, tmp_path
):
    options, dag = s3.storage_options(watched.upstream), "lance_daily_dedupe"
    assert subprocess.run(
        [cluster.python, "-c", "import lance_late_fetch"], cwd=tmp_path, capture_output=True
    ).returncode

    places, faults = {}, []

    def look_around():
        places[f"arguments {time.time()}"] = "\n".join(command_lines().values())
        ui = cluster.state()["activeapps"] and get_json(
            f"http://127.0.0.1:{cluster.app_ui_port}/api/v1/applications"
        )
        api = f"api/v1/applications/{ui[0]['id']}"
        for path in (
            "environment/",
            "jobs/",
            "SQL/",
            "stages/",
            *(f"{api}/{p}" for p in ("environment", "sql", "stages?details=true")),
        ):
            with urllib.request.urlopen(f"http://127.0.0.1:{cluster.app_ui_port}/{path}") as response:
                places[f"UI {path} {len(faults)}"] = response.read().decode()

    def rule(request):
        if request.method == "PUT" and "best.lance/data/" in request.path and len(faults) < 3:
            look_around()
            faults.append(request)
            if len(faults) == 1:
                request.refuse = 403  # a task fails, with the session token in S3's answer
            elif len(faults) == 2:
                for process, line in command_lines(cluster.worker.pid).items():
                    if "CoarseGrainedExecutorBackend" in line:
                        process.kill()

    watched.rule = rule
    run = airflow.trigger(dag, "2026-01-03T00:00:00Z", version="1")
    assert airflow.finished(dag, run) == "success", airflow.log(dag, run, "dedupe")[-3000:]
    assert (len(faults), airflow.tries(dag, run, "dedupe")) == (3, 1)
    result = (
        lance.dataset("s3://lake/best.lance", storage_options=options)
        .to_table(filter="ds = '2026-01-02'")
        .sort_by("id")
    )
    assert result.to_pylist() == best_rows(
        lake_crawl.checkout_version(1).to_table(filter="ds = '2026-01-02'"), "html"
    )
    assert all(request.headers["x-amz-security-token"] == s3.SESSION_TOKEN for request in watched.seen)

    for root in (airflow.home, cluster.folder / "work", cluster.folder / "events"):
        places |= {str(path): path.read_text(errors="replace") for path in root.rglob("*") if path.is_file()}
    places |= {str(path): path.read_text() for path in cluster.folder.glob("*.log")}
    for path in ("", "/xcomEntries/return_value"):
        places[f"API {path}"] = str(airflow.api(f"dags/{dag}/dagRuns/{run}/taskInstances/dedupe{path}"))
    places["receipts"] = str(list(ReceiptLog(Store.at("s3://lake/best.lance", options)).published()))
    for expected in (
        "Injected",
        "SparkListenerTaskEnd",
        "CoarseGrainedExecutorBackend",
        "rendered_fields",
        "Spark Properties",
    ):
        assert any(expected in text for text in places.values()), (
            f"{expected} is in none of the places searched"
        )
    sealed = base64.urlsafe_b64encode(b'{"sources": {"crawl": {"aws_').decode()[:36]
    secrets = re.compile(
        "|".join(map(re.escape, ["dummy/secret", quote("dummy/secret", ""), s3.SESSION_TOKEN, sealed]))
    )
    assert [place for place, text in places.items() if secrets.search(text)] == []
