"""The commands that change rows in place."""

from collections.abc import Sequence

import click

from airflow_lance.cli.catalog import table_at
from airflow_lance.cli.option_kinds import pair_option
from airflow_lance.cli.options import (
    TargetOptions,
    delete_options,
    partition_of,
    publish_options,
    query_options,
    target_options,
)
from airflow_lance.cli.publishing import Publisher
from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.job import Job, Target, revert_job
from lance_late_fetch.spec.modes import MISSING_COLUMNS, Delete, Upsert
from lance_late_fetch.spec.pin import parse_version
from lance_late_fetch.spec.query import Query


@click.command()
@query_options
@target_options
@click.option(
    "--key", required=True, multiple=True, metavar="COLUMN", help="These columns together tell a row."
)
@click.option(
    "--missing-columns",
    type=click.Choice(MISSING_COLUMNS, case_sensitive=False),
    default=MISSING_COLUMNS[0],
    help="For a column of the target that the result lacks.",
)
@click.option("--series", default="", help="Tells apart several jobs that upsert increments into one target.")
@publish_options
def upsert(
    query: Query,
    target: TargetOptions,
    key: Sequence[str],
    missing_columns: str,
    series: str,
    publisher: Publisher,
) -> None:
    """Replace the target's rows that have the result's keys, and add the others."""
    publisher.publish(Job(query, target.written_by(Upsert(key, missing_columns, series, **target.options))))


@click.command()
@click.argument("uri")
@delete_options
@click.option("--allow-empty", is_flag=True, help="Let it remove every row.")
@click.option("--min-rows", type=int, help="Fail if it would remove fewer rows.")
@click.option("--max-rows", type=int, help="Fail if it would remove more rows.")
@publish_options
def delete(
    uri: str,
    query: Query,
    allow_empty: bool,
    min_rows: int | None,
    max_rows: int | None,
    publisher: Publisher,
) -> None:
    """Remove the rows of the table at URI that a Spark SQL condition chooses."""
    publisher.publish(Job(query, Target(table_at(uri), Delete(allow_empty), Checks(min_rows, max_rows))))


@click.command()
@click.argument("uri")
@pair_option("--partition", metavar="COLUMN=VALUE", required=True, help="The rows to put back.")
@click.option(
    "--to-version", required=True, metavar="VERSION", help="The version that has them as they should be."
)
@click.option("--force", is_flag=True, help="Also bring back rows that a delete has removed.")
@publish_options
def revert(uri: str, partition: dict[str, str], to_version: str, force: bool, publisher: Publisher) -> None:
    """Put one partition of the table at URI back as an earlier version had it."""
    publisher.publish(
        revert_job(table_at(uri), partition_of(partition), parse_version(to_version), force=force)
    )
