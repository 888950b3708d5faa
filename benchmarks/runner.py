"""Runs one trial and takes its figures."""

import json
import os
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

from airflow_lance.launchers.submission import find_spark_submit
from benchmarks.jobs import JOBS
from benchmarks.meter import metered
from benchmarks.trial import Trial

SPARK_WAYS = ("recipe", "eager_lance", "eager_parquet", "semi_join")
WAYS = ("product", "floor", "daft", *SPARK_WAYS)

_ROOT = Path(__file__).parents[1]
#: The product runs with Spark's default of 1 GB, which the ways that shuffle heavy values cannot.
_OTHERS_MEMORY = "8g"
_ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DAFT_ANALYTICS_ENABLED": "0",
    "DAFT_PROGRESS_BAR": "0",
    "DO_NOT_TRACK": "1",
    "SCARF_NO_ANALYTICS": "true",
    "LANCE_LOG": "error",
    "PYSPARK_PYTHON": sys.executable,
    "PYTHONPATH": str(_ROOT),
    "SPARK_LOCAL_IP": "127.0.0.1",
}


def run_trial(trial: Trial) -> dict[str, float]:
    # Lance reads each storage option from the variable of the same name.
    environment = (
        os.environ | _ENVIRONMENT | {key.upper(): value for key, value in trial.storage_options.items()}
    )
    environment["AWS_ALLOW_HTTP"] = "true"
    os.sync()  # so that no trial pays for the writes of the one before
    with metered() as peaks:
        start = time.perf_counter()
        done = subprocess.run(_command(trial), env=environment, capture_output=True, text=True, check=False)
        whole = time.perf_counter() - start
    if done.returncode:
        output = done.stderr[-3000:] + done.stdout[-3000:]
        raise RuntimeError(f"{trial.way} failed on {trial.job} ({done.returncode}): {output}")
    if trial.way == "product":
        receipt = json.loads(done.stdout)
        trial.report(receipt["seconds"], receipt["shuffle_bytes"], receipt["spilled_bytes"])
    reported = json.loads(trial.report_file.read_text())
    return {**reported, "whole": whole, "memory": peaks.total_bytes, "worker": peaks.worker_bytes}


def _command(trial: Trial) -> list[str]:
    if trial.way == "product":
        job = JOBS[trial.job]
        command = [str(Path(sys.executable).with_name("airflow-lance")), "run", "--json", "--sql", job.sql()]
        command += ["--source", f"t={trial.data}/t.lance", "--target", trial.target, "--overwrite"]
        return command + (["--source", f"labels={trial.data}/{job.labels}.lance"] if job.labels else [])
    argument = json.dumps(asdict(trial))
    if trial.way in ("floor", "daft"):
        return [sys.executable, "-m", "benchmarks.plain_ways", argument]
    if trial.way == "one_row":
        return [
            find_spark_submit(),
            "--master",
            "local[*]",
            str(_ROOT / "benchmarks" / "one_row.py"),
            argument,
        ]
    options = [
        "--master",
        "local[*]",
        "--driver-memory",
        _OTHERS_MEMORY,
        "--conf",
        f"spark.local.dir={trial.scratch}",
    ]
    return [find_spark_submit(), *options, str(_ROOT / "benchmarks" / "spark_ways.py"), argument]
