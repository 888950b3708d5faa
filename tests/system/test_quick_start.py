"""The class-data archive, with a real JVM."""

import json

import pytest

from tests.support.engine import crawl
from tests.support.services import airflow_lance, wait_for


@pytest.mark.slow
def test_archive_is_made_and_used_and_a_bad_one_is_dropped(tmp_path):
    crawl(tmp_path / "t")

    def loads_from_the_archive():
        command = [
            "run",
            "--source",
            "t=t",
            "--sql",
            "SELECT * FROM t",
            "--target",
            "out",
            "--overwrite",
            "--json",
        ]
        command += ["--conf", "spark.driver.defaultJavaOptions=-Xlog:class+load:file=loaded.txt"]
        done = airflow_lance(*command, cwd=tmp_path, XDG_CACHE_HOME=str(tmp_path / "cache"))
        assert json.loads(done.stdout)["rows"] == 20, done.stderr
        return "org.apache.spark.SparkContext source: shared" in (tmp_path / "loaded.txt").read_text()

    assert not loads_from_the_archive()
    (archive,) = wait_for(
        lambda: list(tmp_path.glob("cache/airflow-lance/*/classes.jsa")), "the archive", 900
    )
    assert loads_from_the_archive()

    whole = archive.read_bytes()
    middle = len(whole) // 2
    for bad in (whole[:middle], whole[:middle] + bytes(1 << 20) + whole[middle + (1 << 20) :]):
        archive.touch(0o600)
        archive.chmod(0o600)
        archive.write_bytes(bad)
        assert (loads_from_the_archive(), archive.exists()) == (False, False)
