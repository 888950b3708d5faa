"""A backfill under a real scheduler, and on the command line."""

import json
import os
import re
import shlex

import lance
import pyarrow as pa

from tests.support.days import FIRST_SEEN, day, first_seen_by_duckdb, numbers
from tests.support.engine import crawl, page, read, rows
from tests.support.services import airflow_lance, wait_for

#: LANCE_TEST_DAYS=365 makes it a year.
DAYS = int(os.environ.get("LANCE_TEST_DAYS", "12"))


def test_killed_three_times_it_equals_duckdb_and_announces_every_day(airflow, tmp_path):
    source, target = str(tmp_path / "crawl"), str(airflow.home / "first_seen.lance")
    for number in range(DAYS):
        pages = [
            {"id": 20 * number + n, "ds": day(number), "score": n * 7 % 20, "html": page(7 * number + n % 15)}
            for n in range(20)
        ]
        lance.write_dataset(pa.Table.from_pylist(pages), source, mode="append")
    run = airflow.trigger("many_days", source=source, last=day(DAYS - 1))
    for quarter in (1, 2, 3):
        wait_for(
            lambda at=quarter: (
                len(list(airflow.home.glob("first_seen.lance/_versions/*.manifest"))) >= at * DAYS // 4
            ),
            "some days",
            900,
            0.02,
        )
        (order := airflow.home / "kill-days").touch()
        wait_for(lambda order=order: not order.exists(), "the kill", 30)
    assert airflow.finished("many_days", run) == "success"
    assert (airflow.tries("many_days", run, "days"), lance.dataset(target).version) == (4, DAYS)
    assert rows(read(target)) == rows(first_seen_by_duckdb(read(source)))
    assert numbers(airflow.xcom("many_days", run, "days")["published"]) == list(range(DAYS))
    assert re.search(
        rf"Published ds={day(DAYS - 1)} with 7 rows. {DAYS} of {DAYS} done",
        airflow.log("many_days", run, "days"),
    )

    ((following,),) = wait_for(
        lambda: airflow.query("SELECT run_id FROM dag_run WHERE dag_id = 'those_days'"), "the next DAG"
    )
    assert airflow.finished("those_days", following) == "success"
    assert numbers(airflow.xcom("those_days", following, "days")["published"]) == list(range(DAYS))
    assert len(read(str(airflow.home / "counts.lance"))) == DAYS


def test_command_line(tmp_path):
    source = crawl(tmp_path / "t", [day(0), day(1), day(2)], 30)
    command = ["backfill", "--source", "t=t", "--target", "out", "--target-as", "seen", "--sql", FIRST_SEEN]
    command += [
        "--partitions",
        f"ds={day(0)}..{day(1)}",
        "--partitions",
        f"ds={day(2)}",
        "--skip-unchanged",
        "--json",
    ]
    first = airflow_lance(*command, "--report", "report.html", cwd=tmp_path)
    assert numbers(json.loads(first.stdout)["published"]) == [0, 1, 2], first.stderr
    assert f"ds={day(0)}..{day(2)}" in (tmp_path / "report.html").read_text()
    second = airflow_lance(*command, cwd=tmp_path, JAVA_HOME="/no/java")
    assert (numbers(json.loads(second.stdout)["skipped"]), "Spark is not started" in second.stderr) == (
        [0, 1, 2],
        True,
    )

    source.delete("id = 0")
    late = airflow_lance(*command[:9], "--partitions", f"ds={day(0)}", "--json", cwd=tmp_path)
    mend = json.loads(late.stdout)["outdated"]["command"]
    assert mend in late.stderr
    assert airflow_lance(*shlex.split(mend)[1:]).returncode == 0
    assert rows(read(str(tmp_path / "out"))) == rows(first_seen_by_duckdb(read(source)))
