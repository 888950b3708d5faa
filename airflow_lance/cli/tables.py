"""The commands that look at a table."""

import contextlib
import json
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import click

from airflow_lance.cli.catalog import store_at, store_of
from airflow_lance.cli.options import in_a_folder, json_option
from airflow_lance.cli.publishing import progress
from airflow_lance.report.table_page import render_table
from lance_late_fetch.errors import LateFetchError
from lance_late_fetch.spec.receipt import size_text, sources_label
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.spec.status import State, TableStatus
from lance_late_fetch.spec.table import TableRef
from lance_late_fetch.spec.values import partition_label, partitions_label

if TYPE_CHECKING:
    from lance_late_fetch.table.history import History


@click.command()
@click.argument("uri")
@json_option
def history(uri: str, as_json: bool) -> None:
    """List who published what to a table, and from which inputs."""
    from lance_late_fetch.commit.receipt_log import ReceiptLog

    store = store_at(uri)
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


@click.command()
@click.argument("uri")
@click.option(
    "--by", "columns", multiple=True, metavar="COLUMN", help="The default is what the last run has named."
)
@click.option(
    "--page",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    callback=in_a_folder,
    help="Write the table's page, with its calendar, to this HTML file.",
)
@json_option
def status(uri: str, columns: tuple[str, ...], page: Path | None, as_json: bool) -> None:
    """List a table's partitions, and say which are missing or out of date. Changes nothing."""
    from lance_late_fetch.commit.receipt_log import ReceiptLog
    from lance_late_fetch.freshness.check import Freshness
    from lance_late_fetch.freshness.publishers import partition_columns
    from lance_late_fetch.freshness.status import table_status
    from lance_late_fetch.reading.listings import hasher_without_spark
    from lance_late_fetch.reading.statistics import Statistics

    store = store_at(uri)
    store.head()
    log = ReceiptLog(store)
    by = columns or partition_columns(log)
    freshness = Freshness(log, lambda _, pin: _latest(pin.table), Statistics(store, by))
    found = table_status(freshness, by, hasher_without_spark(Credentials()))
    if page:
        page.write_text(render_table(found), encoding="utf-8")
    _latest.cache_clear()
    lists = {
        "missing": found.having(State.MISSING),
        "out_of_date": found.having(State.OUT_OF_DATE),
        "failed": found.failed,
    }
    click.echo(json.dumps(asdict(found) | lists) if as_json else "\n".join(_lines(found)))


@cache
def _latest(table: TableRef) -> "History | None":
    from lance_late_fetch.table.history import History

    with contextlib.suppress(LateFetchError):
        return History(store := store_of(table), store.head())
    progress(f"Cannot open the source {table.name}, so it is not checked for changes.")
    return None


def _lines(found: TableStatus) -> list[str]:
    lines = [f"{found.name} has {found.rows:,} rows and {size_text(found.bytes)} at version {found.version}."]
    if not found.columns:
        return [
            *lines,
            "No run has replaced a partition of it. To list its rows by a column, give --by COLUMN.",
        ]
    width = max((len(partition_label(each.partition)) for each in found.partitions), default=0)
    for each in found.partitions:
        run = f"version {each.version or 'unknown'}  by {each.author}  from {sources_label(each.sources)}"
        line = f"{partition_label(each.partition):<{width}}  {each.rows:>11,} rows  {each.state:<11}"
        lines.append(f"{line}  {run}" if each.author else line.rstrip())
    for state in (State.MISSING, State.OUT_OF_DATE):
        if partitions := found.having(state):
            lines.append(f"{state.capitalize()}: {partitions_label(partitions)}.")
    if found.failed:
        lines.append(f"Failed at their last try: {partitions_label(found.failed)}.")
    return lines
