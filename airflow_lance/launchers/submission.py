"""One launch of the Spark app: the files and environment that it needs, and what it reports back."""

import contextlib
import logging
import os
import pickle
import re
import shutil
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

import psutil

from lance_late_fetch import driver_protocol as handover
from lance_late_fetch import events
from lance_late_fetch.archive import write_archive
from lance_late_fetch.errors import JobError, LateFetchError, TransientError
from lance_late_fetch.spec.job import Credentials, Job
from lance_late_fetch.spec.table import redact

_NO_JAVA = re.compile(r"JAVA_HOME is not set|java: (No such file|command not found)|Unable to locate a Java")
_TELLING_LINE = re.compile(r"Error|Exception|ERROR")
_LINES_KEPT = 200


class Submission:
    def __init__(self, job: Job, credentials: Credentials, folder: Path) -> None:
        self._credentials, self._folder = credentials, folder
        #: The last of Spark's own lines.
        self.output: deque[str] = deque(maxlen=_LINES_KEPT)
        #: The last event of each kind from the driver.
        self.reported: dict[events.Kind, dict[str, Any]] = {}
        # Python puts the app's folder first on its path, where nothing may hide the archive.
        self.application = folder / "late_fetch_app.py"
        self.application.write_bytes(
            files("airflow_lance.spark_apps").joinpath(self.application.name).read_bytes()
        )
        self.archive = write_archive(folder, {handover.JOB_FILE: pickle.dumps(job, protocol=4)})

    def environment(self, master: str, given: dict[str, str]) -> dict[str, str]:
        """For a driver on this machine. It uses this Python, and so do the workers of a local Spark."""
        known = {**os.environ, **given}
        python = known.get("PYSPARK_PYTHON", sys.executable)
        defaults = {"PYSPARK_DRIVER_PYTHON": python, "LANCE_LOG": "error"}
        if master.startswith("local"):
            defaults |= {"PYSPARK_PYTHON": python, "SPARK_LOCAL_IP": "127.0.0.1"}
        return defaults | known | {handover.SECRETS_VARIABLE: handover.seal(self._credentials)}

    def properties_file(self, base: str | None) -> Path:
        """For a driver on the cluster: the user's own properties, and the secrets."""
        path = self._folder / "spark.properties"
        path.touch(0o600)
        secrets = f"\n\n{handover.SECRETS_PROPERTY} {handover.seal(self._credentials)}\n"
        path.write_bytes((Path(base).read_bytes() if base else b"") + secrets.encode())
        return path

    def follow(self, lines: Iterable[str], log: Callable[[int, str], None]) -> Iterator[str]:
        """Takes the driver's events out of the output, and yields Spark's own lines without secrets."""
        secrets = [*self._credentials.secrets, handover.seal(self._credentials)]
        for raw in lines:
            line = redact(raw.rstrip(), secrets)
            if event := events.parse(raw):
                kind, data = event
                self.reported[kind] = data
                if kind == "log":
                    log(data.get("level", logging.INFO), data["message"])
            elif line:
                self.output.append(line)
                yield line

    def failure(self, exit_code: int | None) -> LateFetchError:
        if reported := self.reported.get("failure"):
            return (TransientError if reported["retryable"] else JobError)(reported["message"])
        output = "\n".join(self.output)
        if _NO_JAVA.search(output) or "UnsupportedClassVersionError" in output:
            return JobError(
                "Spark found no Java that it can run on. Install Java 17 or 21, or set JAVA_HOME."
            )
        if "java.lang.OutOfMemoryError" in output:
            return TransientError("Spark's JVM ran out of memory. Raise driver_memory or executor_memory.")
        if exit_code == 0:
            return TransientError(
                "spark-submit exited with code 0, but the target has no commit from this run."
            )
        telling = [line for line in self.output if _TELLING_LINE.search(line)] or list(self.output)
        how = (
            f"was killed by signal {-exit_code}"
            if exit_code and exit_code < 0
            else f"ended with code {exit_code}"
        )
        return TransientError("\n".join([f"spark-submit {how} before the job could report.", *telling[-3:]]))


@contextlib.contextmanager
def prepare(job: Job, credentials: Credentials) -> Iterator[Submission]:
    with tempfile.TemporaryDirectory(prefix="airflow-lance-") as folder:
        yield Submission(job, credentials, Path(folder))


def find_spark_submit(name: str = "spark-submit") -> str:
    """On PATH, or else beside this Python, whose environment need not be activated."""
    found = shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent)
    if found is None:
        raise JobError(f"{name} is not on PATH. Install pyspark, or add Spark's bin folder to PATH.")
    return found


@contextlib.contextmanager
def killing_descendants(pid: int) -> Iterator[None]:
    """Ends what a process has started, which killing the JVM alone would leave running."""
    try:
        descendants = psutil.Process(pid).children(recursive=True)
    except psutil.NoSuchProcess:
        descendants = []
    try:
        yield
    finally:
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
