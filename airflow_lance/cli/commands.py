"""The `airflow-lance` command."""

import json
import os
import signal
import sys
from pathlib import Path
from typing import Any

import click

from airflow_lance.cli.options import (
    check_options,
    json_option,
    new_column_options,
    pair_option,
    partition_of,
    progress,
    query_options,
    report_option,
    run_key_option,
    spark_options,
)
from airflow_lance.launchers.local import LocalLauncher
from airflow_lance.report.advice import advice
from airflow_lance.report.contents import gather
from airflow_lance.report.page import render
from lance_late_fetch import __version__
from lance_late_fetch.errors import LateFetchError, brief
from lance_late_fetch.spec.attempt import Attempt
from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.job import Job, Target
from lance_late_fetch.spec.modes import AddColumns, mode_to_json, parse_mode, require_fixed_since
from lance_late_fetch.spec.query import Query
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.spec.table import TableRef, clean_uri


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
@run_key_option
@report_option
@json_option
def run(
    query: Query,
    spark: LocalLauncher,
    checks: Checks | None,
    target: str,
    replace_partition: dict[str, str],
    overwrite: bool,
    incremental: bool,
    series: str | None,
    allow_empty: bool,
    merge_schema: bool,
    run_key: str | None,
    report: Path | None,
    as_json: bool,
) -> None:
    """Run a query and publish its result."""
    if (bool(replace_partition), overwrite, incremental).count(True) != 1:
        raise click.UsageError(
            "Name exactly one way to write: --replace-partition, --overwrite or --incremental."
        )
    mode = parse_mode(
        partition_of(replace_partition),
        overwrite,
        incremental,
        series,
        allow_empty=allow_empty,
        merge_schema=merge_schema,
    )
    _publish(query, Target(TableRef(clean_uri(target)), mode, checks), spark, run_key, report, as_json)


@main.command()
@new_column_options
@check_options
@spark_options
@run_key_option
@report_option
@json_option
def add_columns(
    query: Query,
    spark: LocalLauncher,
    checks: Checks | None,
    run_key: str | None,
    report: Path | None,
    as_json: bool,
) -> None:
    """Add or refresh columns of the table at URI, without rewriting the others."""
    _publish(query, Target(query.pins["source"].table, AddColumns(), checks), spark, run_key, report, as_json)


def _publish(
    query: Query,
    target: Target,
    spark: LocalLauncher,
    run_key: str | None,
    report: Path | None,
    as_json: bool,
) -> None:
    from lance_late_fetch import runner

    job = Job(query, target, Attempt.by_user(run_key, mode_to_json(target.mode)))
    try:
        receipt = runner.run(job, Credentials(), spark)
    except LateFetchError as error:
        _report(job, error, report)
        raise
    if receipt is None:
        reason = f"{', '.join(query.pins_with_since)} has no rows that {target.table.uri} lacks."
        click.echo(json.dumps({"rows": 0, "skipped": reason}) if as_json else reason)
        if report:
            progress(f"Nothing ran, so {report} was not written.")
        return
    _report(job, receipt, report)
    click.echo(json.dumps(receipt.to_json()) if as_json else receipt.summary())


def _report(job: Job, outcome: Receipt | LateFetchError, file: Path | None) -> None:
    """Prints the advice and writes the page. Nothing about a report changes how the run ends."""
    try:
        report = gather(job, Credentials(), outcome)
        for line in advice(report):
            progress(f"Advice: {line}")
        if file:
            file.write_text(render(report), encoding="utf-8")
    except Exception as error:  # noqa: BLE001
        if file:
            progress(f"This run has no report: {brief(error)}")


@main.command()
@query_options
@spark_options
@json_option
def explain(query: Query, spark: LocalLauncher, as_json: bool) -> None:
    """Say which columns are late and which filters reach Lance. Writes nothing."""
    require_fixed_since(query)
    explanation = spark.explain(query)
    click.echo(json.dumps(explanation.to_json()) if as_json else str(explanation))


@main.command()
@click.argument("uri")
@json_option
def history(uri: str, as_json: bool) -> None:
    """List who published what to a table, and from which inputs."""
    from lance_late_fetch.commit.receipt_log import ReceiptLog
    from lance_late_fetch.table.store import Store

    store = Store.at(clean_uri(uri))
    store.head()
    receipts = ReceiptLog(store).published(or_may_have=True)
    receipts.sort(key=lambda receipt: receipt.target_version or 0)
    if as_json:
        click.echo(json.dumps({"receipts": [receipt.to_json() for receipt in receipts]}))
        return
    for receipt in receipts:
        click.echo(
            f"version {receipt.target_version or 'unknown'}  {receipt.started_at[:19]}Z  {receipt.subject}  "
            f"{receipt.rows:,} rows  by {receipt.author}  from {receipt.inputs}"
        )
    if not receipts:
        progress(f"No run has published to {store.uri}.")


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

    run_demo(files, folder, click.echo, progress)
