"""Runs one trial and takes its figures."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import click

from airflow_lance.launchers.quick_start import QuickStart
from airflow_lance.launchers.submission import find_spark_submit
from benchmarks.figures import Figures
from benchmarks.jobs import JOBS
from benchmarks.meter import metered
from benchmarks.processes import AIRFLOW_LANCE, ROOT, release, timed
from benchmarks.slow_s3 import environment_for
from benchmarks.trial import Trial

SPARK_WAYS = ("recipe", "eager_lance", "eager_parquet", "semi_join")
WAYS = ("product", "release", "copy", "daft", "duckdb", *SPARK_WAYS)
#: The other engines, and the module that runs each.
PEERS = {"daft": "benchmarks.plain_ways", "duckdb": "benchmarks.duckdb_way"}

#: The product runs with Spark's default of 1 GB, which the ways that shuffle heavy values cannot.
_OTHERS_MEMORY = "8g"

peers_python_option = click.option(
    "--peers-python",
    default=sys.executable,
    type=click.Path(exists=True, dir_okay=False),
    help="The Python that has Daft and DuckDB. Default: this one.",
)


def run_trial(trial: Trial, peers_python: str) -> Figures:
    if trial.way in PEERS:
        return run_peer(trial, peers_python)
    if trial.way == "copy":
        return _run_reporting(trial, [sys.executable, "-m", "benchmarks.plain_ways"], {})
    if trial.way in SPARK_WAYS:
        return _run_on_spark(trial)
    job = JOBS[trial.job]
    sources = {"t": f"{trial.data}/t.lance"}
    if job.labels:
        sources["labels"] = f"{trial.data}/{job.labels}.lance"
    return run_product(trial, job.sql(), sources)


def run_product(trial: Trial, sql: str, sources: dict[str, str], flags: Sequence[str] = ()) -> Figures:
    """Runs `airflow-lance run`: the last release's if the way is `release`, and else today's."""
    command = [*AIRFLOW_LANCE, "run", "--json", "--sql", sql, "--target", trial.target, "--overwrite", *flags]
    for name, uri in sources.items():
        command += ["--source", f"{name}={uri}"]
    environment = release(Path(trial.scratch).parent) if trial.way == "release" else {}
    figures, output = _measure(trial, command, environment)
    receipt = json.loads(output)
    figures["job"] = receipt["seconds"]
    figures["shuffled"] = receipt["shuffle_bytes"]
    figures["spilled"] = receipt["spilled_bytes"]
    return figures


def run_peer(trial: Trial, python: str) -> Figures:
    return _run_reporting(trial, [python, "-m", PEERS[trial.way]], {})


def _run_on_spark(trial: Trial) -> Figures:
    # A job of unknown size gets the product's class-data archive, and the JVM's own defaults.
    quick = QuickStart(find_spark_submit(), {}, os.environ, None, Path(trial.scratch))
    conf = quick.conf | {"spark.local.dir": trial.scratch, "spark.driver.memory": _OTHERS_MEMORY}
    options = [word for key, value in conf.items() for word in ("--conf", f"{key}={value}")]
    app = str(ROOT / "benchmarks" / "spark_ways.py")
    command = [find_spark_submit(), "--master", "local[*]", *options, app]
    return _run_reporting(trial, command, quick.environment)


def _run_reporting(trial: Trial, command: list[str], environment: dict[str, str]) -> Figures:
    """Runs a program that takes the trial as its last argument, and writes the trial's report."""
    figures, _ = _measure(trial, [*command, json.dumps(asdict(trial))], environment)
    figures.update(json.loads(trial.report_file.read_text()))
    return figures


def _measure(trial: Trial, command: list[str], environment: dict[str, str]) -> tuple[Figures, str]:
    """Returns the figures that can be seen from outside, and the command's output."""
    with metered() as peaks:
        whole, output = timed(command, environment | environment_for(trial.storage_options))
    return {"whole": whole, "memory": peaks.total_bytes, "worker": peaks.worker_bytes}, output
