"""The `airflow-lance` command, and its commands that run Spark."""

import copy
import logging
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from airflow_lance.cli import tables
from airflow_lance.cli.catalog import add_catalog_options, options_of, store_at
from airflow_lance.cli.changing_rows import delete, revert, upsert
from airflow_lance.cli.dry_runs import explain, preview
from airflow_lance.cli.maintenance import maintain
from airflow_lance.cli.option_kinds import pair_option
from airflow_lance.cli.options import (
    TargetOptions,
    check_options,
    json_option,
    new_column_options,
    partition_of,
    partitions_option,
    publish_options,
    query_options,
    report_option,
    target_options,
)
from airflow_lance.cli.publishing import Publisher, progress, tell_outcome
from airflow_lance.launchers.bundle import delete_bundle, job_in
from lance_late_fetch import __version__
from lance_late_fetch.errors import LateFetchError, brief
from lance_late_fetch.spec.backfill import Backfill
from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.job import Job, Target
from lance_late_fetch.spec.modes import (
    AddColumns,
    ReplacePartition,
    parse_mode,
)
from lance_late_fetch.spec.partition_lists import parse_partitions
from lance_late_fetch.spec.query import Query


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        os.environ.setdefault("LANCE_LOG", "error")
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that Spark is stopped
        logger, handler = logging.getLogger("lance_late_fetch"), logging.StreamHandler()
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        try:
            return super().invoke(ctx)
        except (LateFetchError, OSError) as error:
            raise click.ClickException(brief(error)) from None
        finally:
            logger.removeHandler(handler)


@click.group(
    cls=_Commands,
    commands=[explain, preview, upsert, delete, revert, maintain, tables.history, tables.status],
)
@click.version_option(__version__)
def main() -> None:
    """Spark SQL over Lance tables, with heavy columns kept out of the shuffle."""


@main.command()
@query_options
@target_options
@pair_option("--replace-partition", metavar="COLUMN=VALUE", help="Replace the rows that have this value.")
@click.option(
    "--dynamic-partitions",
    multiple=True,
    metavar="COLUMN",
    help="Replace the partitions that the result has.",
)
@click.option("--overwrite", is_flag=True, help="Replace all rows.")
@click.option("--incremental", is_flag=True, help="Add the result for the source that has --since.")
@click.option("--series", help="Tells apart several jobs that add increments to one target.")
@publish_options
def run(
    query: Query,
    target: TargetOptions,
    replace_partition: dict[str, str],
    dynamic_partitions: Sequence[str],
    overwrite: bool,
    incremental: bool,
    series: str | None,
    publisher: Publisher,
) -> None:
    """Run a query and publish its result."""
    if (bool(replace_partition), bool(dynamic_partitions), overwrite, incremental).count(True) != 1:
        raise click.UsageError(
            "Name exactly one way to write: --replace-partition, --dynamic-partitions, --overwrite or --incremental."
        )
    mode = parse_mode(
        partition_of(replace_partition), overwrite, incremental, series, dynamic_partitions, **target.options
    )
    publisher.publish(Job(query, target.written_by(mode)))


@main.command()
@query_options
@target_options
@partitions_option
@click.option("--skip-unchanged", is_flag=True, help="Leave out the partitions that are up to date.")
@publish_options
def backfill(
    query: Query,
    target: TargetOptions,
    partitions: dict[str, list[object]],
    skip_unchanged: bool,
    publisher: Publisher,
) -> None:
    """Run a query for many partitions, in order. Each value is bound as :COLUMN."""
    written = target.written_by(ReplacePartition(**target.options))
    publisher.publish(
        Backfill(query, written, partitions=parse_partitions(partitions), skip_unchanged=skip_unchanged)
    )


@main.command()
@new_column_options
@check_options
@publish_options
def add_columns(query: Query, checks: Checks | None, publisher: Publisher) -> None:
    """Add or refresh columns of the table at URI, without rewriting the others."""
    publisher.publish(Job(query, Target(query.pins["source"].table, AddColumns(), checks)))


@main.command()
@click.argument("bundle")
@report_option
@json_option
def receipt(bundle: str, report: Path | None, as_json: bool) -> None:
    """Read the receipt of the job that was staged at BUNDLE, and delete that. Fails if there is none."""
    from lance_late_fetch import runner

    job, has_work = job_in(store := store_at(bundle))
    credentials = job.credentials(options_of)
    tell_outcome(
        job, lambda: runner.after_submitting(job, credentials) if has_work else None, report, as_json=as_json
    )
    delete_bundle(store)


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


def _bundle_command() -> click.Command:
    """Returns `run` with a --staging that must be given."""
    options = [copy.copy(option) for option in run.params]
    for option in options:
        option.required |= option.name == "staging"
    text = "Stage the job of `run` for another submitter. The other commands that publish take --staging too."
    return click.Command("bundle", callback=run.callback, params=options, help=text)


main.add_command(_bundle_command())
for command in main.commands.values():
    if command is not demo:
        add_catalog_options(command)
