"""The commands that need no Spark."""

import json
from dataclasses import asdict
from pathlib import Path

import click

from airflow_lance.cli.catalog import options_of
from airflow_lance.cli.shared_options import in_a_folder, json_option, progress
from airflow_lance.cli.verb_options import options_of_verb
from airflow_lance.report.table_page import render_table
from lance_late_fetch import verbs
from lance_late_fetch.spec.receipt import sources_label
from lance_late_fetch.spec.status import PartitionStatus, State, TableStatus
from lance_late_fetch.spec.values import counted, partition_label


@click.command()
@options_of_verb(verbs.Maintain)
@json_option
def maintain(verb: verbs.Maintain, as_json: bool) -> None:
    done = verb.run(options_of)
    click.echo(json.dumps(asdict(done)) if as_json else done.summary())


@click.command()
@options_of_verb(verbs.History)
@json_option
def history(verb: verbs.History, as_json: bool) -> None:
    receipts = verb.run(options_of)
    if as_json:
        click.echo(json.dumps({"receipts": [receipt.to_json() for receipt in receipts]}))
        return
    for receipt in receipts:
        click.echo(
            f"version {receipt.target_version or 'unknown'}  {receipt.started_at[:19]}Z  {receipt.subject}  "
            f"{counted(receipt.rows, 'row')}  by {receipt.author}  from {receipt.inputs}"
        )
    if not receipts:
        progress(f"No run has published to {verb.uri.uri}.")


@click.command()
@options_of_verb(verbs.Status)
@click.option(
    "--page",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    callback=in_a_folder,
    help="Write the table's page, with its calendar, to this HTML file.",
)
@json_option
def status(verb: verbs.Status, page: Path | None, as_json: bool) -> None:
    found = verb.look(options_of)
    if page:
        page.write_text(render_table(found), encoding="utf-8")
    if as_json:
        click.echo(json.dumps(asdict(found) | found.by_state()))
    else:
        click.echo("\n".join([found.headline, *_lines(found)]))
    verb.require(found)


def _lines(found: TableStatus) -> list[str]:
    whole = found.all_rows
    if whole:
        lines = [f"It is {whole.state}. {whole.author} has written it from {sources_label(whole.sources)}."]
        if found.stale_above:
            lines += found.describe([State.OUT_OF_DATE])
        return lines
    if not found.partitions:
        return ["No run has replaced a partition of it. To list its rows by a column, give --by COLUMN."]
    width = max(len(partition_label(each.partition)) for each in found.partitions)
    lines = [_line(each, width) for each in found.partitions]
    lines += found.describe([State.MISSING, State.OUT_OF_DATE])
    if found.failed:
        lines.append(f"Failed at their last try: {found.label(found.failed)}.")
    return lines


def _line(status: PartitionStatus, width: int) -> str:
    noun = "row " if status.rows == 1 else "rows"
    line = f"{partition_label(status.partition):<{width}}  {status.rows:>11,} {noun}  {status.state:<11}"
    if not status.author:
        return line.rstrip()
    return f"{line}  version {status.version or 'unknown'}  by {status.author}  from {sources_label(status.sources)}"
