"""The driver process that spark-submit starts."""

import contextlib
import json
import logging
import os
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from importlib import import_module
from importlib.resources import files
from types import ModuleType
from typing import Any

from py4j.protocol import Py4JError
from pyspark.sql import SparkSession

from lance_late_fetch import driver_protocol
from lance_late_fetch.catalyst.launch import describe_jvm, submitted_conf
from lance_late_fetch.driver_protocol import EventKind
from lance_late_fetch.errors import JobError, LateFetchError, TransientError, brief
from lance_late_fetch.spark.session import start_session
from lance_late_fetch.spark.warm_up import warm_up
from lance_late_fetch.spark.withheld import SILENT
from lance_late_fetch.spec.backfill import job_from_json
from lance_late_fetch.spec.job import Job, Target
from lance_late_fetch.spec.query import Query
from lance_late_fetch.spec.secrets import Credentials, redact
from lance_late_fetch.supported import (
    REQUIREMENTS,
    require_supported_pylance,
    warn_if_untested,
)

_WATCH_SECONDS = 0.1


def main() -> int:
    threading.Thread(target=_exit_with, args=(os.getppid(),), daemon=True).start()
    warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
    archive = files("lance_late_fetch")
    request = json.loads(archive.joinpath(driver_protocol.REQUEST_FILE).read_bytes())
    conf, pad_on_a_cluster = submitted_conf(withheld=driver_protocol.SECRETS_PROPERTY)
    if staged := request.get("staged"):
        credentials = Credentials(**staged["options"])
        conf.setAll(list(staged["conf"].items()))
    else:
        credentials = driver_protocol.join_secrets(
            archive.joinpath(driver_protocol.SECRETS_FILE).read_bytes(),
            pad_on_a_cluster or os.environ.pop(driver_protocol.SECRETS_VARIABLE),
        )
    emit = _print_plainly if staged else driver_protocol.emit
    _log_as_events(emit, credentials.secrets)
    jobs = [job_from_json(data) for data in request.get("jobs", ())]
    if any(job.query.where is not None for job in jobs):
        conf.setAll(list(SILENT.items()))
    try:
        with ThreadPoolExecutor(1) as pool:  # Lance and Arrow load while the JVM starts Spark
            loading = pool.submit(_load_engine)
            spark = start_session(conf)
            if jobs:
                warm_up(spark)
        engine = loading.result()
        warn_if_untested(spark.version)
        if "query" in request:
            emit(*_try_query(spark, request, credentials))
        while jobs:
            engine.InSession(spark, for_report=True).launch(jobs[0], credentials)
            del jobs[0]
            with contextlib.suppress(Py4JError):
                emit("jvm", describe_jvm())
    except Exception as error:  # noqa: BLE001  Whatever it is, the launcher must hear of it, without secrets.
        if not isinstance(error, LateFetchError):
            print(redact(traceback.format_exc(), credentials.secrets))
        failure = driver_protocol.error_to_json(_diagnosed(error), credentials)
        emit("failure", failure)
        if (pad_on_a_cluster or staged) and jobs:
            _leave_failure(jobs[0], credentials, failure)
        return 1
    return 0


def _load_engine() -> ModuleType:
    require_supported_pylance("Spark's driver")
    return import_module("lance_late_fetch.spark.run")


def _try_query(
    spark: SparkSession, request: dict[str, Any], credentials: Credentials
) -> tuple[EventKind, dict[str, Any]]:
    from lance_late_fetch.spark import dry_run

    query, target = (
        Query.from_json(request["query"]),
        request["target"] and Target.from_json(request["target"]),
    )
    if "limit" in request:
        return "preview", asdict(dry_run.preview(spark, query, credentials, target, request["limit"]))
    return "explanation", dry_run.explain(spark, query, credentials, target).to_json()


def _print_plainly(kind: EventKind, data: dict[str, Any]) -> None:
    """No launcher reads a bundle's events. People read them, in the cluster's log."""
    if "message" in data:
        print(f"airflow-lance: {'Failed: ' * (kind == 'failure')}{data['message']}", flush=True)


def _leave_failure(job: Job, credentials: Credentials, failure: dict[str, object]) -> None:
    """Leaves the error in the target, because a driver on a cluster cannot print to its launcher."""
    with contextlib.suppress(LateFetchError, ImportError):
        from lance_late_fetch.table import layout
        from lance_late_fetch.table.store import Store

        Store(job.target.table, credentials.target).write_json(layout.failure(job.attempt.run_key), failure)


def _diagnosed(error: Exception) -> LateFetchError:
    if isinstance(error, LateFetchError):
        return error
    if isinstance(error, ModuleNotFoundError):
        return JobError(
            f"The Python of Spark's driver ({sys.executable}) has no module {error.name!r}. "
            f"Run `pip install {REQUIREMENTS}` there, or set spark.pyspark.driver.python."
        )
    lines = [line for line in brief(error).splitlines() if not line.startswith("\t")]
    return TransientError(f"{type(error).__name__}: {' '.join(lines[:3])}")


def _exit_with(parent: int) -> None:
    """Ends this process when the JVM has ended. Otherwise a driver whose JVM was killed could still commit."""
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    os._exit(1)


def _log_as_events(emit: Callable[[EventKind, dict[str, Any]], None], secrets: list[str]) -> None:
    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            emit("log", {"level": record.levelno, "message": redact(record.getMessage(), secrets)})

    logger = logging.getLogger("lance_late_fetch")
    logger.setLevel(logging.INFO)
    logger.addHandler(Handler())
    logger.propagate = False
    # PySpark would print each error in the query once more, as JSON with a stack trace.
    for name in ("SQLQueryContextLogger", "DataFrameQueryContextLogger"):
        logging.getLogger(name).disabled = True
