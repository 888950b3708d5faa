"""Submits a job without Airflow."""

import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from airflow_lance.launchers.submission import find_spark_submit, killing_descendants, prepare
from lance_late_fetch.errors import JobError
from lance_late_fetch.spec.job import Credentials, Job


@dataclass(frozen=True)
class SparkOptions:
    master: str = "local[*]"
    conf: Sequence[str] = ()
    py_files: Sequence[str] = ()
    #: Whether to show Spark's own output.
    verbose: bool = False


def submit(job: Job, spark: SparkOptions, say: Callable[[str], None]) -> dict[str, Any]:
    """Returns the receipt, or for a job without a target the explanation."""
    if "spark.submit.deployMode=cluster" in spark.conf:
        raise JobError(
            "The command line runs the driver on this machine. For cluster mode, use the operator."
        )
    with prepare(job, Credentials()) as submission:
        command = [find_spark_submit(), "--master", spark.master, "--name", "airflow-lance"]
        command += [word for setting in spark.conf for word in ("--conf", setting)]
        command += [
            "--py-files",
            ",".join([str(submission.archive), *spark.py_files]),
            str(submission.application),
        ]
        with subprocess.Popen(
            command,
            env=submission.environment(spark.master, {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process:
            try:
                for line in submission.follow(process.stdout or (), lambda _, message: say(message)):
                    if spark.verbose:
                        say(line)
            except BaseException:
                with killing_descendants(process.pid):
                    process.kill()
                raise
        answer = submission.reported.get("explanation" if job.target is None else "receipt")
        if answer is None:
            raise submission.failure(process.returncode)
        return answer
