"""The commands that try a query, and write nothing."""

import json
import tempfile
from dataclasses import asdict

import click

from airflow_lance.cli.catalog import options_of, table_at
from airflow_lance.cli.shared_options import in_command_line_terms, json_option, progress, spark_options
from airflow_lance.cli.verb_options import options_of_verb
from airflow_lance.launchers.local import LocalLauncher
from lance_late_fetch.errors import NotInCatalog
from lance_late_fetch.spec.job import Target, credentials_for
from lance_late_fetch.spec.modes import Overwrite
from lance_late_fetch.spec.modes.base import require_fixed_since
from lance_late_fetch.spec.values import counted, size_text
from lance_late_fetch.verbs import DryRun

_MOST_ROWS = 10_000
_target_option = click.option(
    "--target", metavar="URI", help="The table that would be written. The default is a new one."
)


@click.command()
@options_of_verb(DryRun)
@_target_option
@spark_options
@json_option
def explain(verb: DryRun, target: str | None, spark: LocalLauncher, as_json: bool) -> None:
    """Say which columns are late and which filters reach Lance. Writes nothing."""
    written = _target(verb, target)
    explanation = spark.explain(verb.query(), written, credentials_for(verb.query(), written, options_of))
    lines = map(in_command_line_terms, explanation.lines())
    click.echo(json.dumps(explanation.to_json()) if as_json else "\n".join(lines))


@click.command()
@options_of_verb(DryRun)
@click.option(
    "--limit", type=click.IntRange(0, _MOST_ROWS), default=20, show_default=True, help="How many rows."
)
@_target_option
@spark_options
@json_option
def preview(verb: DryRun, limit: int, target: str | None, spark: LocalLauncher, as_json: bool) -> None:
    """Print a query's first rows, with heavy values cut short. It fetches only those, and writes nothing."""
    written = _target(verb, target)
    shown = spark.preview(verb.query(), written, credentials_for(verb.query(), written, options_of), limit)
    rows = [dict(zip(shown.columns, row, strict=True)) for row in shown.rows]
    click.echo(json.dumps(asdict(shown) | {"rows": rows}) if as_json else str(shown))
    progress(f"{counted(len(rows), 'row')}, for which {size_text(shown.fetched_bytes)} were fetched.")


def _target(verb: DryRun, uri: str | None) -> Target | None:
    require_fixed_since(verb.query())
    if not uri:
        if verb.target_as:
            raise click.UsageError("--target-as needs --target.")
        return None
    try:
        table = table_at(uri)
    except NotInCatalog:  # a dry run declares nothing, so an empty folder stands for the new table
        table = table_at(click.get_current_context().with_resource(tempfile.TemporaryDirectory()))
    return Target(table, Overwrite(new_table=verb.new_table))
