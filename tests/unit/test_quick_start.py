"""Which options a local driver gets."""

import json

import pytest

from airflow_lance.launchers.class_archive import ClassArchive
from airflow_lance.launchers.quick_start import SETTING, QuickStart

SMALL, MEDIUM, LARGE = (1000, 1 << 20), (5_000_000, 1 << 30), (10**9, 1 << 40)


@pytest.fixture
def environment(tmp_path):
    return {"XDG_CACHE_HOME": str(tmp_path / "cache")}


@pytest.fixture
def archive(environment, tmp_path):
    archive = ClassArchive.of("spark-submit", environment)
    archive.file.touch(0o600)
    known = {"folder": str(tmp_path / "jars"), "resources": ["log4j2.properties"]}
    (archive.folder / "jars.json").write_text(json.dumps(known))
    return archive


@pytest.fixture
def options(environment, tmp_path):
    def chosen(size=SMALL, settings=None, **variables):
        quick = QuickStart("spark-submit", settings or {}, environment | variables, size, tmp_path)
        return " ".join([quick.environment.get("SPARK_SUBMIT_OPTS", ""), *quick.conf])

    return chosen


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (SMALL, ["TieredStopAtLevel", "ParallelGC", "spark.ui.enabled"]),
        (MEDIUM, ["Tier4", "ParallelGC"]),
        (LARGE, []),
        (None, []),
    ],
)
def test_options_follow_the_size(options, size, expected):
    words = ("TieredStopAtLevel", "Tier4", "ParallelGC", "spark.ui.enabled")
    assert [word for word in words if word in options(size)] == expected


@pytest.mark.parametrize(
    ("own", "ours"),
    [
        ("-XX:+UseG1GC", "ParallelGC"),
        ("-XX:-TieredCompilation", "TieredStop"),
        ("-Xshare:off", "SharedArchive"),
    ],
)
@pytest.mark.usefixtures("archive")
def test_own_options_win(options, tmp_path, own, ours):
    (tmp_path / "spark-env.sh").write_text(f"SPARK_SUBMIT_OPTS={own}")
    assert ours in options()
    assert ours not in options(settings={"spark.driver.extraJavaOptions": own})
    assert ours not in options(JAVA_TOOL_OPTIONS=own)
    assert ours not in options(SPARK_CONF_DIR=str(tmp_path))


@pytest.mark.usefixtures("archive")
def test_own_settings_win(options):
    assert "spark.ui" not in options(settings={"spark.ui.port": "4050"})
    assert "SharedArchive" not in options(settings={"spark.driver.extraClassPath": "mine.jar"})
    assert options(settings={SETTING: " False"}) == ""


@pytest.mark.parametrize("level", range(4))
def test_archive_that_another_user_could_change_is_not_used(options, archive, level):
    [archive.file, *archive.file.parents][level].chmod(0o777)
    assert "SharedArchive" not in options()


@pytest.mark.usefixtures("archive")
def test_jars_never_hide_a_file_of_the_site(options, tmp_path):
    assert "SharedArchive" in options(SPARK_CONF_DIR=str(tmp_path))
    (tmp_path / "log4j2.properties").touch()
    assert "SharedArchive" not in options(SPARK_CONF_DIR=str(tmp_path))


def test_cache_that_cannot_be_made_is_no_error(options, tmp_path):
    (tmp_path / "file").touch()
    assert options(LARGE, XDG_CACHE_HOME=str(tmp_path / "file")) == ""
