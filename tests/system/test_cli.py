import json
import shutil
from datetime import UTC, datetime
from pathlib import Path

import lance
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from airflow_lance.cli import main
from tests.support.engine import crawl, page
from tests.support.services import airflow_lance


def test_run_and_history_on_a_machine_in_another_zone(tmp_path):
    seen = pa.array([datetime(2026, 4, 30, 20, tzinfo=UTC), datetime(2026, 5, 1, 20, tzinfo=UTC)])
    lance.write_dataset(pa.table({"seen": seen, "html": [page(1), page(2)]}), tmp_path / "t").delete("true")
    (tmp_path / "q.sql").write_bytes(
        b"\xef\xbb\xbfselect html, string(date(seen)) day, string(:d) d, :n + 1 n, upper('i') i from t\r\n"
        b"where seen >= TIMESTAMP '2026-05-01 00:00:00Z' limit :n;\r\n"
    )
    done = airflow_lance(
        *("run", "--source", "t=t/", "--pin", "t=1", "--sql-file", "q.sql", "--param", "n:int=3"),
        *("--param", "d:date=2026-01-03", "--target", "out", "--replace-partition", "ds=a", "--json"),
        cwd=tmp_path,
        TZ="Asia/Shanghai",
        JAVA_TOOL_OPTIONS="-Duser.language=tr",
    )
    receipt = json.loads(done.stdout)
    assert "Late: t.html" in done.stderr
    assert lance.dataset(tmp_path / "out").to_table().to_pylist() == [
        {"html": page(2), "day": "2026-05-01", "d": "2026-01-03", "n": 4, "i": "I", "ds": "a"}
    ]
    stored = receipt | {"pin": None}
    assert json.loads(airflow_lance("history", tmp_path / "out", "--json").stdout) == {"receipts": [stored]}
    line = airflow_lance("history", tmp_path / "out").stdout
    assert "ds=a  1 row  by user" in line
    assert f"t={tmp_path}/t@1" in line


def test_explain_writes_nothing(tmp_path):
    crawl(tmp_path / "t")
    before = sorted(tmp_path.rglob("*"))
    done = airflow_lance(
        "explain", "--source", "t=t", "--sql", "SELECT * FROM t ORDER BY id", "--json", cwd=tmp_path
    )
    assert json.loads(done.stdout)["late_columns"] == ["t.html"]
    assert sorted(tmp_path.rglob("*")) == before


def test_failure_in_spark_is_one_short_message(tmp_path):
    crawl(tmp_path / "t")
    done = airflow_lance(
        "run",
        "--source",
        "t=t",
        "--sql",
        "SELECT htm FROM t",
        "--target",
        "o",
        "--overwrite",
        "--json",
        cwd=tmp_path,
    )
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("Error: Spark cannot run the query.")
    assert "`html`" in done.stderr
    assert len(done.stderr) < 400


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--source t=nope --sql x --overwrite", "no Lance table at"),
        ("--source t=t --pin t=7 --sql x --overwrite", "no version 7"),
        ("--source t=t --pin u=1 --sql x --overwrite", "no source"),
        ("--source t --sql x --overwrite", "NAME=VALUE"),
        ("--source t=t --overwrite", "exactly one of --sql"),
        ("--source t=t --sql x", "exactly one way to write"),
        ("--source t=t --sql x --replace-partition ds=", "partition column 'ds' is ''"),
        ("--source t=t --sql x --overwrite --param n:int=three", "no int"),
        ("--source t=t --sql x --overwrite --param n:integer=3", "Did you mean 'int'"),
        ("--source t=s3://id:key@bucket/t --sql x --overwrite", "must hold no password"),
    ],
)
def test_bad_arguments(tmp_path, monkeypatch, arguments, message):
    crawl(tmp_path / "t")
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, ["run", "--target", "out", *arguments.split()])
    assert result.exit_code != 0
    assert message in result.stderr


@pytest.mark.slow
def test_demo_leaves_the_users_airflow_alone(tmp_path):
    (tmp_path / "files").mkdir()
    for number in range(30):
        (tmp_path / "files" / f"{number}.html").write_text(page(number, 2000))
    done = airflow_lance(
        *("demo", tmp_path / "files", "--folder", tmp_path / "demo"),
        AIRFLOW_HOME=str(tmp_path / "mine"),
        AIRFLOW__DATABASE__SQL_ALCHEMY_CONN=f"sqlite:///{tmp_path}/mine/airflow.db",
    )
    assert "holds 30 rows (8, 14, 8 by day)" in done.stdout, done.stderr
    assert (done.stdout.count("published"), done.stdout.count("up to date")) == (5, 1)
    late_days = [line.split() for line in done.stdout.splitlines() if line.endswith("published")][3:]
    kept_added_removed = [cells[3:6] for cells in late_days]
    assert kept_added_removed == [["8", "6", "0"], ["8", "0", "0"]]
    assert not (tmp_path / "mine").exists()


@pytest.mark.slow
def test_pipeline_options(tmp_path):
    crawl(tmp_path / "t")
    pq.write_table(pa.table({"id": [1, 2, 2]}), tmp_path / "labels.parquet")
    shutil.copy(Path(__file__).parents[1] / "steps.py", tmp_path / "mine.py")
    done = airflow_lance(
        *("run", "--source", "t=t", "--source", "labels=labels.parquet", "--job", "mine:with_labels"),
        *("--transform", "mine:size", "--py-files", "mine.py", "--unique", "id", "--predicate", "size < 0"),
        *("--target", "out", "--overwrite"),
        cwd=tmp_path,
    )
    assert (done.returncode, "id=2 2 times" in done.stderr, "not true in 3 rows" in done.stderr) == (
        1,
        True,
        True,
    )
    done = airflow_lance(
        *(
            "add-columns",
            "t",
            "--where",
            "id < :n",
            "--param",
            "n:int=5",
            "--transform",
            "mine:size",
            "--py-files",
            "mine.py",
        ),
        cwd=tmp_path,
    )
    assert "Published 5 rows" in done.stdout, done.stderr
    assert lance.dataset(tmp_path / "t").count_rows("size > 0") == 5
