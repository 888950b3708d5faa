"""A whole job on a given Spark session."""

import contextlib
import time
from dataclasses import asdict
from functools import partial

from pyspark.sql import SparkSession

from lance_late_fetch.commit.receipt_log import FOLDER, Ledger
from lance_late_fetch.driver_protocol import measurements_path
from lance_late_fetch.errors import STORE_ERRORS
from lance_late_fetch.spark.backfill import backfill_columns
from lance_late_fetch.spark.failures import diagnosed
from lance_late_fetch.spark.inputs import open_inputs
from lance_late_fetch.spark.plan import plan_frame
from lance_late_fetch.spark.replace import replace_rows
from lance_late_fetch.spark.staging import Work
from lance_late_fetch.spec.explanation import Explanation
from lance_late_fetch.spec.job import Attempt, Backfill, Credentials, Query, Target, query_hash
from lance_late_fetch.spec.measurements import Measurements
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.table import Location


def explain(spark: SparkSession, query: Query, credentials: Credentials) -> Explanation:
    with diagnosed():
        inputs = open_inputs(spark, query, credentials, {})
        return plan_frame(inputs.frame, inputs.stand_ins, query.require_late).explanation


def run(
    spark: SparkSession,
    query: Query,
    target: Target | Backfill,
    attempt: Attempt,
    credentials: Credentials,
    *,
    for_report: bool = False,
) -> Receipt:
    location, started = Location(target.uri, credentials.target), time.monotonic()
    ledger, listings_path = Ledger(location), f"{FOLDER}/inputs/{attempt.run_key}.json"
    recorded = ledger.get(listings_path) if len(query.pins) < len(query.sources) else None
    with diagnosed():
        inputs = open_inputs(spark, query, credentials, recorded or {})
        if inputs.listings and recorded is None:
            ledger.put(listings_path, inputs.listings)
        work = Work(
            *(inputs, location, attempt, query_hash(query, target), tuple(credentials.secrets)),
            require_late=query.require_late,
            transform=query.transform,
            checks=target.checks,
            started=started,
            on_measured=partial(_leave_measurements, ledger, attempt) if for_report else None,
        )
        receipt = backfill_columns(work) if isinstance(target, Backfill) else replace_rows(work, target)
    if inputs.listings:
        with contextlib.suppress(*STORE_ERRORS):
            ledger.files.delete_file(listings_path)
    return receipt


def _leave_measurements(ledger: Ledger, attempt: Attempt, measurements: Measurements) -> None:
    ledger.put(measurements_path(attempt.id), asdict(measurements))
