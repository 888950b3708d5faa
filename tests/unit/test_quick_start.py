"""Which options a local driver gets."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from airflow_lance.launchers.class_archive import ClassArchive
from airflow_lance.launchers.quick_start import SETTING, QuickStart

SPARK_SUBMIT = str(Path(sys.executable).with_name("spark-submit"))
SMALL, MEDIUM, LARGE = (1000, 1 << 20), (5_000_000, 1 << 30), (10**9, 1 << 40)


@pytest.fixture
def environment(tmp_path):
    return {"XDG_CACHE_HOME": str(tmp_path / "cache")}


@pytest.fixture
def archive(environment, tmp_path):
    archive = ClassArchive.of(SPARK_SUBMIT, environment)
    archive.file.touch(0o600)
    known = {"folder": str(tmp_path / "jars"), "resources": ["log4j2.properties"]}
    (archive.folder / "jars.json").write_text(json.dumps(known))
    return archive


@pytest.fixture
def options(environment, tmp_path):
    def chosen(size=SMALL, settings=None, script=SPARK_SUBMIT, **variables):
        quick = QuickStart(str(script), settings or {}, environment | variables, size, tmp_path)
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
        ("-XX:StartFlightRecording", "SharedArchive"),
        ("-javaagent:metrics.jar", "SharedArchive"),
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


def test_wrapper_gets_nothing(options, tmp_path):
    (wrapper := tmp_path / "spark-submit").write_text(f'#!/bin/sh\nexec {SPARK_SUBMIT} "$@"\n')
    assert options(script=wrapper) == ""
    assert options(script=wrapper, SPARK_HOME=str(tmp_path), SPARK_CONF_DIR=str(tmp_path)) == ""


@pytest.mark.parametrize(
    "line",
    [
        ". /etc/site.sh",
        "export A=$(site-options)",
        "A=`cat a`",
        "A=1; . b",
        "export SPARK_CONF_DIR=/etc/spark",
    ],
)
def test_spark_env_that_does_more_than_assign_gets_nothing(options, tmp_path, line):
    plain = '#!/usr/bin/env bash\n\nexport A="b c" # why\n  B=$A\n'
    (tmp_path / "spark-env.sh").write_text(plain)
    assert "ParallelGC" in options(SPARK_CONF_DIR=str(tmp_path))
    (tmp_path / "spark-env.sh").write_text(plain + line)
    assert options(SPARK_CONF_DIR=str(tmp_path)) == ""


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("spark-defaults.conf", "spark.driver.defaultJavaOptions=-XX:+UseG1GC"),
        ("spark-defaults.conf", "# a \\\nspark.driver.extraJavaOptions -Xss4m \\\r\n    -XX:+UseG1GC"),
        ("spark-env.sh", 'SPARK_SUBMIT_OPTS="${SITE_OPTIONS}"'),
        ("spark-env.sh", 'JDK_JAVA_OPTIONS="@/etc/options"'),
        ("java-opts", "-XX:+UseG1GC"),
    ],
)
def test_site_is_found_beside_the_script_that_will_run(options, tmp_path, file, text):
    for folder in ("bin", "conf"):
        (tmp_path / folder).mkdir()
    script = shutil.copy(SPARK_SUBMIT, tmp_path / "bin")
    assert "ParallelGC" in options(script=script, SITE_OPTIONS="-XX:+UseG1GC")
    (tmp_path / "conf" / file).write_text(text)
    chosen = options(script=script, SITE_OPTIONS="-XX:+UseG1GC")
    assert "TieredStop" in chosen
    assert "ParallelGC" not in chosen


def test_pips_spark_in_another_python_gets_nothing(options):
    assert options(PYSPARK_PYTHON=sys.executable) != ""
    assert options(PYSPARK_PYTHON="/opt/other/bin/python") == ""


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
