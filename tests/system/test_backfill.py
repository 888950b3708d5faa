"""A backfill on the command line."""

import json
import shlex

import pytest

from tests.support.days import FIRST_SEEN, day, first_seen_by_duckdb, numbers
from tests.support.engine import crawl, read, rows
from tests.support.services import airflow_lance


@pytest.mark.slow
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
    report = (tmp_path / "report.html").read_text()
    assert [n for n in range(4) if f'<td class="uri">ds={day(n)}</td>' in report] == [0, 1, 2]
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
