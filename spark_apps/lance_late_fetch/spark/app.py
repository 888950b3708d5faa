"""The driver process."""

import contextlib
import logging
import os
import pickle
import sys
import threading
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from importlib.resources import files

from lance_late_fetch import driver_protocol as handover
from lance_late_fetch import events
from lance_late_fetch.catalyst.launch import submitted_conf
from lance_late_fetch.errors import STORE_ERRORS, JobError, LateFetchError, TransientError, brief
from lance_late_fetch.spark.session import start_session
from lance_late_fetch.spec.job import Job
from lance_late_fetch.spec.table import Location, redact

_WATCH_SECONDS = 0.1


def main() -> int:
    threading.Thread(target=_exit_with, args=(os.getppid(),), daemon=True).start()
    warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
    job: Job = pickle.loads(files("lance_late_fetch").joinpath(handover.JOB_FILE).read_bytes())
    conf, sealed = submitted_conf(withheld=handover.SECRETS_PROPERTY)
    credentials = handover.unseal(sealed or os.environ.pop(handover.SECRETS_VARIABLE))
    _log_as_events(credentials.secrets)
    try:
        with ThreadPoolExecutor(1) as pool:  # Lance and Arrow load while the JVM starts Spark
            loading = pool.submit(import_module, "lance_late_fetch.spark.run")
            spark = start_session(conf)
        engine = loading.result()
        if job.target is None:
            events.emit("explanation", engine.explain(spark, job.query, credentials).to_json())
        else:
            receipt = engine.run(spark, job.query, job.target, job.attempt, credentials, for_report=True)
            events.emit("receipt", receipt.to_json())
    except Exception as error:  # noqa: BLE001  Whatever it is, the launcher must hear it, without secrets.
        if not isinstance(error, LateFetchError):
            print(redact(traceback.format_exc(), credentials.secrets))
        known = _diagnosed(error)
        failure = {"message": redact(str(known), credentials.secrets), "retryable": known.retryable}
        events.emit("failure", failure)
        if sealed and job.target is not None:
            with contextlib.suppress(*STORE_ERRORS, ImportError):
                from lance_late_fetch.commit.receipt_log import Ledger

                ledger = Ledger(Location(job.target.uri, credentials.target))
                ledger.put(handover.failure_path(job.attempt.run_key), failure)
        return 1
    return 0


def _diagnosed(error: Exception) -> LateFetchError:
    if isinstance(error, LateFetchError):
        return error
    if isinstance(error, ModuleNotFoundError):
        return JobError(
            f"The Python of Spark's driver ({sys.executable}) has no module {error.name!r}. "
            "Install pylance and pyarrow there, or set spark.pyspark.driver.python."
        )
    lines = [line for line in brief(error).splitlines() if not line.startswith("\t")]
    return TransientError(f"{type(error).__name__}: {' '.join(lines[:3])}")


def _exit_with(parent: int) -> None:
    """Without this, a driver whose JVM was killed could still commit."""
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    os._exit(1)


def _log_as_events(secrets: list[str]) -> None:
    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            events.emit("log", {"level": record.levelno, "message": redact(record.getMessage(), secrets)})

    logger = logging.getLogger("lance_late_fetch")
    logger.setLevel(logging.INFO)
    logger.addHandler(Handler())
    logger.propagate = False
    # PySpark would print each error in the query once more, as JSON with a stack trace.
    logging.getLogger("SQLQueryContextLogger").disabled = True
