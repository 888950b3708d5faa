"""A run that replaces rows of its target."""

import contextlib
import logging
from dataclasses import replace
from functools import partial

from pyspark.sql import SparkSession

from lance_late_fetch.commit.receipt_log import Ledger
from lance_late_fetch.errors import STORE_ERRORS, JobError
from lance_late_fetch.modes.replace import Publication, publish
from lance_late_fetch.spark.sizing import cores
from lance_late_fetch.spark.staging import Staging, Work, staging, with_known_types
from lance_late_fetch.spark.workers import RemovalTask, answers
from lance_late_fetch.spec.job import Target
from lance_late_fetch.spec.receipt import Receipt, size_text
from lance_late_fetch.table.pins import open_if_exists, open_latest
from lance_late_fetch.writing.destination import Destination, prepare_destination
from lance_late_fetch.writing.removal import Planned
from lance_late_fetch.writing.scratch import scratch_location, staged_table

log = logging.getLogger(__name__)

_FRAGMENTS_PER_TASK = 500


def replace_rows(work: Work, target: Target) -> Receipt:
    with staging(work) as stage:
        fields, transform = stage.plan.fields, None
        if stage.transform:
            head = open_if_exists(work.target)
            fields = with_known_types(
                stage.shape(), None if head is None else head.schema, stage.transform.name
            )
            transform = partial(stage.transform.apply, fields=fields)
        destination = prepare_destination(fields, target, work.target)
        stage.write(destination, transform)
        _check(stage, destination)
        spark = work.inputs.frame.sparkSession
        planned = {} if target.only_adds else _find_replaced_rows(spark, destination, work.secrets)
    receipt = target.marked(replace(stage.receipt(), partition=destination.partition.text))
    tables = [source.table for source in work.inputs.stand_ins.values()]
    own_pins = [table.pin for table in tables if table.location.is_same_as(work.target)]
    log.info("Wrote %s rows, %s. Committing.", f"{receipt.rows:,}", size_text(receipt.written_bytes))
    return publish(Publication(destination, stage.staged, receipt, target.allow_empty, own_pins, planned))


def _check(stage: Staging, destination: Destination) -> None:
    if stage.work.checks is None:
        return
    with scratch_location(destination.location, stage.work.attempt.id) as scratch:
        try:
            stage.check(stage.work.checks, staged_table(scratch, destination, stage.staged))
        except JobError:
            with contextlib.suppress(*STORE_ERRORS):
                Ledger(destination.location).delete_staged(
                    f.path for task in stage.staged for f in task.files
                )
            raise


def _find_replaced_rows(spark: SparkSession, destination: Destination, secrets: tuple[str, ...]) -> Planned:
    """In a large target, the executors search for the partition. The driver reads only what changes later."""
    if not destination.exists or not destination.partition.values:
        return {}
    tasks = min(cores(spark), len(open_latest(destination.location).get_fragments()) // _FRAGMENTS_PER_TASK)
    if tasks < 2:
        return {}
    spark.sparkContext.setJobDescription("Find the rows to replace")
    parts = answers(spark.range(0, tasks, 1, tasks), RemovalTask(destination, tasks, secrets))
    return {state: plan for part in parts for state, plan in part.items()}
