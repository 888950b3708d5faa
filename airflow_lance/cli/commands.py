"""The `airflow-lance` command."""

import getpass
import json
import os
import signal
import sys
from pathlib import Path
from typing import Any

import click

from airflow_lance.cli.options import (
    backfill_options,
    check_options,
    json_option,
    pair_option,
    query_options,
    report_option,
    spark_options,
)
from airflow_lance.launchers.local import SparkOptions, submit
from airflow_lance.report.advice import advice
from airflow_lance.report.contents import gather
from airflow_lance.report.page import render
from lance_late_fetch import __version__
from lance_late_fetch.errors import LateFetchError, brief
from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.explanation import Explanation
from lance_late_fetch.spec.job import (
    Attempt,
    Backfill,
    Job,
    Query,
    Target,
    partition_to_replace,
    series_named,
)
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.table import Location, clean_uri


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        os.environ.setdefault("LANCE_LOG", "error")
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that Spark is stopped
        try:
            return super().invoke(ctx)
        except (LateFetchError, OSError) as error:
            raise click.ClickException(brief(error)) from None


@click.group(cls=_Commands)
@click.version_option(__version__)
def main() -> None:
    """Spark SQL over Lance tables, with heavy columns kept out of the shuffle."""


@main.command()
@query_options
@click.option("--target", required=True, metavar="URI", help="The table to write.")
@pair_option("--replace-partition", metavar="COLUMN=VALUE", help="Replace the rows that have this value.")
@click.option("--overwrite", is_flag=True, help="Replace all rows.")
@click.option("--incremental", is_flag=True, help="Add the result for the source that has --since.")
@click.option("--series", help="Tells apart several jobs that add increments to one target.")
@click.option("--allow-empty", is_flag=True, help="Let an empty result remove rows.")
@click.option("--merge-schema", is_flag=True, help="Add the result's new columns to the target.")
@check_options
@spark_options
@report_option
@json_option
def run(
    query: Query,
    spark: SparkOptions,
    checks: Checks | None,
    target: str,
    replace_partition: dict[str, str],
    overwrite: bool,
    incremental: bool,
    series: str | None,
    allow_empty: bool,
    merge_schema: bool,
    report: Path | None,
    as_json: bool,
) -> None:
    """Run a query and publish its result."""
    if (bool(replace_partition), overwrite, incremental).count(True) != 1:
        raise click.UsageError(
            "Name exactly one way to write: --replace-partition, --overwrite or --incremental."
        )
    partition = partition_to_replace(replace_partition, overwrite, incremental)
    written = Target(
        clean_uri(target),
        partition,
        allow_empty,
        merge_schema,
        checks,
        incremental,
        series_named(series, partition),
    )
    _publish(query, written, spark, report, as_json)


@main.command()
@backfill_options
@check_options
@spark_options
@report_option
@json_option
def add_columns(
    query: Query, spark: SparkOptions, checks: Checks | None, report: Path | None, as_json: bool
) -> None:
    """Add or refresh columns of the table at URI, without rewriting the others."""
    _publish(query, Backfill(query.pins["source"].uri, checks), spark, report, as_json)


def _publish(
    query: Query, target: Target | Backfill, spark: SparkOptions, report: Path | None, as_json: bool
) -> None:
    from lance_late_fetch.modes.increment import next_increment

    job, location = Job(query, target, Attempt(run={"user": getpass.getuser()})), Location(target.uri)
    try:
        if job.is_incremental:
            ((name, pin),) = query.increments.items()
            if (narrowed := next_increment(job, Location(pin.uri), location)) is None:
                reason = f"{name} has no rows that {target.uri} lacks."
                click.echo(json.dumps({"rows": 0, "skipped": reason}) if as_json else reason)
                if report:
                    _progress(f"Nothing ran, so {report} was not written.")
                return
            job = narrowed
        receipt = Receipt.from_json(submit(job, spark, _progress))
    except LateFetchError as error:
        _report(job, location, error, report)
        raise
    _report(job, location, receipt, report)
    click.echo(json.dumps(receipt.to_json()) if as_json else receipt.summary())


def _report(job: Job, target: Location, outcome: Receipt | LateFetchError, file: Path | None) -> None:
    """Nothing about a report changes how the run ends."""
    try:
        report = gather(job, target, outcome)
        for line in advice(report):
            _progress(f"Advice: {line}")
        if file:
            file.write_text(render(report), encoding="utf-8")
    except Exception as error:  # noqa: BLE001
        if file:
            _progress(f"This run has no report: {brief(error)}")


@main.command()
@query_options
@spark_options
@json_option
def explain(query: Query, spark: SparkOptions, as_json: bool) -> None:
    """Say which columns are late and which filters reach Lance. Writes nothing."""
    explanation = submit(Job(query, None), spark, _progress)
    click.echo(json.dumps(explanation) if as_json else "\n".join(Explanation.from_json(explanation).lines()))


@main.command()
@click.argument("uri")
@json_option
def history(uri: str, as_json: bool) -> None:
    """List who published what to a table, and from which inputs."""
    from lance_late_fetch.commit.receipt_log import Ledger, Outcome
    from lance_late_fetch.table.pins import open_latest

    location = Location(clean_uri(uri))
    open_latest(location)
    receipts = [
        receipt for outcome, receipt in Ledger(location).settled() if outcome is not Outcome.NOT_COMMITTED
    ]
    receipts.sort(key=lambda receipt: receipt.target_version or 0)
    if as_json:
        click.echo(json.dumps({"receipts": [receipt.to_json() for receipt in receipts]}))
        return
    for receipt in receipts:
        click.echo(
            f"version {receipt.target_version or 'unknown'}  {receipt.started_at[:19]}Z  {receipt.scope}  "
            f"{receipt.rows:,} rows  by {receipt.author}  from {receipt.inputs}"
        )
    if not receipts:
        _progress(f"No run has published to {location.uri}.")


@main.command()
@click.argument("files", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--folder",
    type=click.Path(file_okay=False, path_type=Path),
    help="A new or empty folder for the demo's tables and Airflow. The default is a temporary one.",
)
def demo(files: Path | None, folder: Path | None) -> None:
    """Run the example DAG on the text files under FILES, or on Python's standard library."""
    from airflow_lance.cli.demo import run_demo

    run_demo(files, folder, click.echo, _progress)


def _progress(message: str) -> None:
    click.echo(message, err=True)
