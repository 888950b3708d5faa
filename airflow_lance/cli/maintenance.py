"""The command that looks after a table."""

import json
from dataclasses import asdict
from datetime import timedelta

import click

from airflow_lance.cli.catalog import store_at
from airflow_lance.cli.options import json_option
from lance_late_fetch.spec.maintenance import ABANDONED_AFTER, KEEP_VERSIONS_FOR, Index

_SPAN = click.FloatRange(0, 100_000)


@click.command()
@click.argument("uri")
@click.option("--compact/--no-compact", default=True, help="Merge small fragments.")
@click.option("--update-indexes/--no-update-indexes", default=True, help="Add new rows to the indexes.")
@click.option(
    "--index", "indexes", multiple=True, metavar="COLUMN[:TYPE]", help="Create this index if it is missing."
)
@click.option(
    "--keep-days",
    type=_SPAN,
    default=KEEP_VERSIONS_FOR.days,
    show_default=True,
    help="How long old versions stay.",
)
@click.option(
    "--purge",
    is_flag=True,
    help="Erase deleted rows for good. All old versions go, pins and shallow clones break, and it cannot be undone.",
)
@click.option(
    "--abandoned-after-hours",
    type=_SPAN,
    default=ABANDONED_AFTER / timedelta(hours=1),
    show_default=True,
    help="A purge takes younger files that no version refers to for a running job's.",
)
@json_option
def maintain(
    uri: str,
    compact: bool,
    update_indexes: bool,
    indexes: tuple[str, ...],
    keep_days: float,
    purge: bool,
    abandoned_after_hours: float,
    as_json: bool,
) -> None:
    """Compact the table at URI, update its indexes, and remove old versions. It needs no Spark."""
    from lance_late_fetch import maintenance

    done = maintenance.maintain(
        store_at(uri),
        compaction={} if compact else None,
        update_indexes=update_indexes,
        keep_versions_for=timedelta(days=keep_days),
        indexes=list(map(Index.of, indexes)),
        purge=purge,
        abandoned_after=timedelta(hours=abandoned_after_hours),
    )
    click.echo(json.dumps(asdict(done)) if as_json else done.summary())
