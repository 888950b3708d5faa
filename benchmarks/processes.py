"""Starts and times the processes of a benchmark."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import lance
import pyarrow as pa

from airflow_lance.launchers.class_archive import ClassArchive
from airflow_lance.launchers.submission import find_spark_submit

ROOT = Path(__file__).parents[1]
AIRFLOW_LANCE = [str(Path(sys.executable).with_name("airflow-lance"))]
#: The commit of release 0.3.0.
RELEASE = "7d86611"

_SECONDS_FOR_THE_ARCHIVE = 900
_ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DAFT_ANALYTICS_ENABLED": "0",
    "DAFT_PROGRESS_BAR": "0",
    "DO_NOT_TRACK": "1",
    "SCARF_NO_ANALYTICS": "true",
    "LANCE_LOG": "error",
    "PYSPARK_PYTHON": sys.executable,
    # It is this checkout's engine that is timed, even if another is installed.
    "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "spark_apps")]),
    "SPARK_LOCAL_IP": "127.0.0.1",
}


def timed(command: list[str], environment: dict[str, str]) -> tuple[float, str]:
    """Returns a command's seconds and output."""
    os.sync()  # so that no process pays for the writes of the one before
    start = time.perf_counter()
    done = subprocess.run(
        command, env=os.environ | _ENVIRONMENT | environment, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(
            f"{command} failed ({done.returncode}): {done.stderr[-3000:]}{done.stdout[-3000:]}"
        )
    return time.perf_counter() - start, done.stdout


def spread_of(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"


def release(folder: Path) -> dict[str, str]:
    """Installs the last release in a folder, and returns the environment in which the command line is that one's."""
    installed = folder / f"release-{RELEASE}"
    if not installed.exists():
        archive = folder / f"{RELEASE}.tar.gz"
        subprocess.run(["git", "archive", "--output", archive, RELEASE], cwd=ROOT, check=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--target", installed, archive], check=True, stdout=sys.stderr)
    return {"PYTHONPATH": str(installed)}


def wait_for_class_archive() -> None:
    """Has the product make its class-data archive, which would otherwise take a core from the first trials."""
    archive = ClassArchive.of(find_spark_submit(), os.environ)
    if archive is None or archive.file.exists():
        return
    with tempfile.TemporaryDirectory() as folder:
        lance.write_dataset(pa.table({"id": [1, 1], "value": ["x" * 1000] * 2}), f"{folder}/t")
        query = ["--source", f"t={folder}/t", "--sql", "SELECT id, first(value) AS value FROM t GROUP BY id"]
        timed([*AIRFLOW_LANCE, "run", *query, "--target", f"{folder}/out", "--overwrite"], {})
    deadline = time.monotonic() + _SECONDS_FOR_THE_ARCHIVE
    while not archive.file.exists():
        if time.monotonic() > deadline:
            raise RuntimeError(f"No class-data archive was made. Delete {archive.folder}, and try again.")
        time.sleep(1)
