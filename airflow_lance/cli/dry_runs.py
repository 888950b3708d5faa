"""The commands that try a query, and write nothing."""

import json
import tempfile
from dataclasses import asdict

import click

from airflow_lance.cli.catalog import options_of, table_at
from airflow_lance.cli.options import json_option, new_table_options, query_options, spark_options
from airflow_lance.cli.publishing import progress
from airflow_lance.launchers.local import LocalLauncher
from lance_late_fetch.errors import NotInCatalog
from lance_late_fetch.spec.job import Target, credentials_for
from lance_late_fetch.spec.modes import Overwrite, require_fixed_since
from lance_late_fetch.spec.new_table import NewTable
from lance_late_fetch.spec.query import Query
from lance_late_fetch.spec.receipt import size_text

_MOST_ROWS = 10_000

_target_option = click.option(
    "--target", metavar="URI", help="The table that would be written. The default is a new one."
)


@click.command()
@query_options
@_target_option
@new_table_options
@spark_options
@json_option
def explain(
    query: Query, target: str | None, new_table: NewTable | None, spark: LocalLauncher, as_json: bool
) -> None:
    """Say which columns are late and which filters reach Lance. Writes nothing."""
    written = _target(query, target, new_table)
    explanation = spark.explain(query, written, credentials_for(query, written, options_of))
    click.echo(json.dumps(explanation.to_json()) if as_json else str(explanation))


@click.command()
@query_options
@click.option(
    "--limit", type=click.IntRange(0, _MOST_ROWS), default=20, show_default=True, help="How many rows."
)
@_target_option
@new_table_options
@spark_options
@json_option
def preview(
    query: Query,
    limit: int,
    target: str | None,
    new_table: NewTable | None,
    spark: LocalLauncher,
    as_json: bool,
) -> None:
    """Print a query's first rows, with heavy values cut short. It fetches only those, and writes nothing."""
    written = _target(query, target, new_table)
    shown = spark.preview(query, written, credentials_for(query, written, options_of), limit)
    rows = [dict(zip(shown.columns, row, strict=True)) for row in shown.rows]
    click.echo(json.dumps(asdict(shown) | {"rows": rows}) if as_json else str(shown))
    progress(f"{len(rows):,} rows, for which {size_text(shown.fetched_bytes)} were fetched.")


def _target(query: Query, uri: str | None, new_table: NewTable | None) -> Target | None:
    require_fixed_since(query)
    if query.target_as and not uri:
        raise click.UsageError("--target-as needs --target.")
    try:
        return Target(table_at(uri), Overwrite(new_table=new_table)) if uri else None
    except NotInCatalog:  # a dry run declares nothing, so an empty folder stands for the new table
        folder = click.get_current_context().with_resource(tempfile.TemporaryDirectory())
        return Target(table_at(folder), Overwrite(new_table=new_table))
