"""The manual's page on changing rows, and a delete's secrecy through spark-submit."""

import json
import os
import subprocess
import sys
from pathlib import Path

import lance
import pyarrow as pa
import pytest
from click.testing import CliRunner

from airflow_lance.cli import main
from tests.support.engine import crawl
from tests.support.manual import examples
from tests.support.services import airflow_lance

PAGE = "docs/changing-rows.md"
SECRET = "alice@example.com"


@pytest.mark.slow
def test_the_manuals_examples(tmp_path):
    crawl(tmp_path / "crawl.lance", ["2026-01-01", "2026-01-02"], 22)
    lance.write_dataset(pa.table({"url": ["u3"]}), tmp_path / "takedowns.lance")
    (home := tmp_path / "airflow" / "dags").mkdir(parents=True)
    for number, dag in enumerate(examples(PAGE, "python")):
        (home / f"dag_{number}.py").write_text(dag)
    script = [
        "airflow db migrate\nairflow dags test latest_pages\n",
        "airflow dags test revert_day\n",
        *examples(PAGE, "sh"),
        *examples("docs/takedowns.md", "sh"),
    ]
    environment = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "LAKE": str(tmp_path),
        "AIRFLOW_HOME": str(home.parent),
        "AIRFLOW_CONN_SPARK_DEFAULT": '{"conn_type": "spark", "host": "local[2]"}',
    }
    done = subprocess.run(
        ["bash", "-ec", "".join(script)], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    for said in (
        "Deleted 1 row ",
        "Deleted 11 rows",
        "a revert of ds=2026-01-01",
        "Took down 1 key",
        "are erased",
    ):
        assert said in done.stdout
    latest = lance.dataset(tmp_path / "latest.lance")
    assert (
        latest.count_rows(),
        latest.count_rows("ds = '2026-01-02' AND url != 'u3'"),
        len(latest.versions()),
    ) == (10, 10, 1)
    assert lance.dataset(tmp_path / "crawl.lance").count_rows() == 22


def test_spark_prints_nothing_of_a_condition_that_fails(tmp_path):
    where = f"CAST(concat(url, '{SECRET}') AS INT) > 0 OR raise_error('{SECRET}') IS NULL"
    done = airflow_lance(
        "delete", crawl(tmp_path / "t").uri, "--where", where, "--verbose", "--report", tmp_path / "r.html"
    )
    assert (done.returncode, "[CAST_INVALID_INPUT]" in done.stderr) == (1, True), done.stderr
    assert SECRET not in done.stdout + done.stderr + (tmp_path / "r.html").read_text()


def test_staged_delete_that_fetches_its_own_files_leaves_no_event_log(tmp_path):
    table = crawl(tmp_path / "t")
    (events := tmp_path / "events").mkdir()
    stage = [
        "delete",
        table.uri,
        "--where",
        "url IN ('u3', 'alice')",
        "--staging",
        (tmp_path / "staging").as_uri(),
        "--json",
    ]
    bundle = json.loads(CliRunner().invoke(main, stage).stdout)
    conf = [
        "--conf",
        "spark.eventLog.enabled=true",
        "--conf",
        f"spark.eventLog.dir={events}",
        "--conf",
        "spark.eventLog.compress=false",
    ]
    files = [Path(file).as_uri() for file in bundle["arguments"]]
    done = subprocess.run(
        ["spark-submit", "--master", "local[1]", *conf, bundle["application"], *files],
        capture_output=True,
        text=True,
        check=True,
    )
    assert lance.dataset(table.uri).count_rows("url = 'u3'") == 0
    assert (list(events.iterdir()), "alice" in done.stdout + done.stderr) == ([], False)
