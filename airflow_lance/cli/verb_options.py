"""Gives a command the options of one of the engine's verbs."""

from collections.abc import Callable
from datetime import timedelta
from functools import wraps
from pathlib import Path
from typing import Any

import click

from airflow_lance.cli import values
from airflow_lance.cli.catalog import table_at
from airflow_lance.cli.option_kinds import Command, grouped, pair_of, pair_option
from airflow_lance.cli.sources import pinned, source_options
from airflow_lance.flags import flag_of
from lance_late_fetch.spec.calls import Calls
from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.new_table import NewTable
from lance_late_fetch.verbs import Kind, Option, Verb

Decorator = Callable[[Any], Any]
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_CODE = "MODULE:NAME"
_LISTED_LAST = (Kind.NAMES, Kind.NEW_TABLE, Kind.CHECKS, Kind.CALLS)
_SPAN = click.FloatRange(0, 100_000)


def options_of_verb(verb: type[Verb]) -> Callable[[Command], Command]:
    """The command gets the verb as its argument `verb`."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_verb(**given: Any) -> None:
            own = {option.name: given.pop(option.name) for option in verb.options()}
            command(verb=verb.of(own, _convert), **given)

        with_verb.__doc__ = command.__doc__ or verb.__doc__
        in_help_order = sorted(
            verb.options(), key=lambda option: (not option.is_required, option.kind in _LISTED_LAST)
        )
        for option in reversed(in_help_order):
            with_verb = _flags(option)(with_verb)
        return with_verb

    return decorate


def _convert(option: Option, value: Any) -> Any:
    match option.kind:
        case Kind.TABLE | Kind.TARGET:
            return table_at(value, declare=option.kind is Kind.TARGET)
        case Kind.PARAMETERS:
            return values.parameters(value)
        case Kind.SETTINGS:
            return values.settings(value)
        case Kind.PARTITION:
            return values.partition(value)
        case Kind.PARTITIONS:
            return values.partitions(list(map(pair_of, value)))
        case Kind.FUNCTIONS:
            return values.functions(value)
        case Kind.DURATION:
            return value * _unit_of(option)
    return value


def _flags(option: Option) -> Decorator:
    """Returns what adds an option's flags. Together they give the command one argument, of the option's name."""
    flag = flag_of(option)
    usual: dict[str, Any] = {"help": option.help, "required": option.is_required}
    match option.kind:
        case Kind.FLAG:
            if option.default:
                spelled = f"{flag}/--no-{flag.removeprefix('--')}"
            else:
                spelled = flag
            return click.option(spelled, option.name, is_flag=True, default=option.default, **usual)
        case Kind.TEXT | Kind.VERSION | Kind.TARGET | Kind.CODE:
            metavar = {Kind.TARGET: "URI", Kind.CODE: _CODE}.get(option.kind, option.kind.name)
            return click.option(flag, option.name, metavar=metavar, **usual)
        case Kind.CHOICE:
            choice = click.Choice(option.choices, case_sensitive=False)
            return click.option(flag, option.name, type=choice, default=option.default, **usual)
        case Kind.DURATION:
            default = option.default / _unit_of(option)
            return click.option(flag, option.name, type=_SPAN, default=default, show_default=True, **usual)
        case Kind.NAMES | Kind.INDEXES | Kind.FUNCTIONS | Kind.PARTITIONS:
            return click.option(flag, option.name, multiple=True, metavar=_METAVARS[option.kind], **usual)
        case Kind.PARAMETERS | Kind.SETTINGS | Kind.PARTITION:
            return pair_option(flag, option.name, metavar=_METAVARS[option.kind], **usual)
        case Kind.SQL:
            return _text_or_file(option)
        case Kind.TABLE:
            return click.argument(option.name)
    return _GROUPS[option.kind]


def _unit_of(option: Option) -> timedelta:
    if flag_of(option).endswith("-days"):
        return timedelta(days=1)
    return timedelta(hours=1)


def _text_or_file(option: Option) -> Decorator:
    flag = flag_of(option)

    def text(sql_text: str | None, sql_file: Path | None) -> str | None:
        given = [sql_text, sql_file]
        if None not in given or (option.is_required and given == [None, None]):
            raise click.UsageError(f"Give exactly one of {flag} and {flag}-file.")
        if sql_file:
            return values.text_of(sql_file)
        return sql_text

    return grouped(
        option.name,
        text,
        click.option(flag, "sql_text", metavar="SQL", help=option.help),
        click.option(f"{flag}-file", "sql_file", type=_FILE, help="Or its file, in UTF-8."),
    )


def _checks(
    min_rows: int | None,
    max_rows: int | None,
    unique: tuple[str, ...],
    not_null: tuple[str, ...],
    max_fanout: float | None,
    predicates: tuple[str, ...],
) -> Checks | None:
    checks = Checks(min_rows, max_rows, unique, not_null, max_fanout, predicates)
    if checks == Checks():
        return None
    return checks


def _calls(
    batch_rows: int | None, call_retries: int, rows_per_second: float | None, max_failed_rows: int
) -> Calls:
    return Calls(batch_rows, call_retries, rows_per_second, max_failed_rows)


def _new_table(
    columns: dict[str, str],
    stable_row_ids: bool,
    file_version: str | None,
    bucket_by: tuple[str, ...],
    buckets: int | None,
) -> NewTable | None:
    table = NewTable(columns or None, stable_row_ids, file_version, bucket_by, buckets)
    if table == NewTable():
        return None
    return table


_METAVARS = {
    Kind.NAMES: "NAME",
    Kind.INDEXES: "COLUMN[:TYPE]",
    Kind.FUNCTIONS: f"[NAME=]{_CODE}",
    Kind.PARTITIONS: "COLUMN=VALUE|FIRST..LAST",
    Kind.PARAMETERS: "NAME[:TYPE]=VALUE",
    Kind.SETTINGS: "KEY=VALUE",
    Kind.PARTITION: "COLUMN=VALUE",
}
_GROUPS: dict[Kind, Decorator] = {
    Kind.SOURCES: source_options,
    Kind.PIN: grouped(
        "source",
        lambda uri, version: pinned(uri, version),
        click.argument("uri"),
        click.option(
            "--pin", "version", metavar="VERSION", help="The version to read. The default is the latest."
        ),
    ),
    Kind.CHECKS: grouped(
        "checks",
        _checks,
        click.option("--min-rows", type=int, help="Fail with fewer rows."),
        click.option("--max-rows", type=int, help="Fail with more rows."),
        click.option(
            "--unique", multiple=True, metavar="COLUMN", help="Fail unless these columns identify a row."
        ),
        click.option("--not-null", multiple=True, metavar="COLUMN", help="Fail if this column has a null."),
        click.option(
            "--max-fanout", type=float, help="Fail if a row of the first Lance source gives more rows."
        ),
        click.option(
            "--predicate", "predicates", multiple=True, metavar="SQL", help="Fail unless true of every row."
        ),
    ),
    Kind.CALLS: grouped(
        "calls",
        _calls,
        click.option("--batch-rows", type=int, help="The rows in each call of the transform."),
        click.option("--call-retries", type=int, default=0, help="How often a failed call is repeated."),
        click.option(
            "--rows-per-second", type=float, help="The most rows that the whole job gives the transform."
        ),
        click.option(
            "--max-failed-rows", type=int, default=0, help="So many rows may fail without failing the run."
        ),
    ),
    Kind.NEW_TABLE: grouped(
        "new_table",
        _new_table,
        pair_option(
            "--new-table-column",
            "columns",
            metavar="NAME=TYPE",
            help="A column of a missing target, such as v=float32[768].",
        ),
        click.option("--stable-row-ids", is_flag=True, help="Create a missing target with stable row ids."),
        click.option(
            "--file-version", help="Create a missing target with this version of Lance's file format."
        ),
        click.option(
            "--bucket-by",
            multiple=True,
            metavar="COLUMN",
            help="Store a missing target's rows by this key's hash.",
        ),
        click.option("--buckets", type=int, help="How many buckets that key has."),
    ),
}
