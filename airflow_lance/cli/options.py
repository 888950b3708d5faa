"""Groups of options that commands share."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from typing import Any

import click

from airflow_lance.cli.catalog import table_at
from airflow_lance.cli.option_kinds import grouped, pair_option, pairs
from airflow_lance.cli.publishing import Publisher, progress
from airflow_lance.cli.sources import pinned, source_options
from airflow_lance.launchers.local import LocalLauncher
from lance_late_fetch.errors import JobError, choices
from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.job import Target
from lance_late_fetch.spec.modes import Mode
from lance_late_fetch.spec.new_table import NewTable
from lance_late_fetch.spec.query import (
    Input,
    Query,
    rows_for_new_columns,
    rows_to_delete,
)
from lance_late_fetch.spec.values import Exactly, Value
from lance_late_fetch.user_code import named_functions

_TYPES: dict[str, Callable[[str], Value]] = {
    "str": str,
    "int": int,
    "float": float,
    "decimal": Decimal,
    "bool": click.BOOL,
    "date": date.fromisoformat,
    "timestamp": datetime.fromisoformat,
}


def partition_of(given: dict[str, str]) -> dict[str, object]:
    """Reads `lang:null=` as null, and `lang:exactly=TEXT` as that text even if it is empty."""
    partition: dict[str, object] = {}
    for name, text in given.items():
        column, _, marker = name.rpartition(":")
        if column and marker.lower() == "exactly":
            partition[column] = Exactly(text)
        elif column and marker.lower() == "null" and not text:
            partition[column] = Exactly(None)
        else:
            partition[name] = text
    return partition


def _values_by_column(
    context: click.Context, option: click.Parameter, given: tuple[str, ...]
) -> dict[str, list[object]]:
    found: dict[str, list[object]] = {}
    for text in given:
        ((column, value),) = partition_of(pairs(context, option, (text,))).items()
        found.setdefault(column, []).append(value)
    return found


partitions_option = click.option(
    "--partitions",
    metavar="COLUMN=VALUE",
    help="A value, or a range such as ds=2026-01-01..2026-01-30.",
    required=True,
    multiple=True,
    callback=_values_by_column,
)


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def in_a_folder(_: click.Context, __: click.Parameter, file: Path | None) -> Path | None:
    if file and not file.parent.is_dir():
        raise click.BadParameter(f"There is no folder {file.parent}.")
    return file


report_option = click.option(
    "--report",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    callback=in_a_folder,
    help="Write the run's report to this HTML file.",
)

_param_option = pair_option(
    "--param", "params", metavar="NAME[:TYPE]=VALUE", help=f"A value for :NAME, as {', '.join(_TYPES)}."
)
_trust_option = click.option(
    "--trust-index", "trust_indexes", multiple=True, metavar="NAME", help="A scalar index that scans may use."
)
_read_option = click.option(
    "--read-column", "read_columns", multiple=True, help="For the transform. The default is all."
)
_run_key_option = click.option(
    "--run-key", help="Commands with one key are tries of one run, which publishes once."
)
_staging_option = click.option(
    "--staging",
    metavar="URI",
    help="Stage the job below this URI for another submitter, in place of running it.",
)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_FUNCTION = "MODULE:NAME"


def _spark(master: str, conf: dict[str, str], py_files: tuple[str, ...], verbose: bool) -> LocalLauncher:
    return LocalLauncher(progress, master, conf, py_files, verbose)


def _checks(
    min_rows: int | None,
    max_rows: int | None,
    unique: tuple[str, ...],
    not_null: tuple[str, ...],
    max_fanout: float | None,
    predicates: tuple[str, ...],
) -> Checks | None:
    checks = Checks(min_rows, max_rows, unique, not_null, max_fanout, predicates)
    return None if checks == Checks() else checks


def _new_table(columns: dict[str, str], stable_row_ids: bool, file_version: str | None) -> NewTable | None:
    table = NewTable(columns or None, stable_row_ids, file_version)
    return None if table == NewTable() else table


@dataclass(frozen=True)
class TargetOptions:
    target: str
    allow_empty: bool
    merge_schema: bool
    new_table: NewTable | None
    checks: Checks | None

    @property
    def options(self) -> dict[str, Any]:
        """Those that every mode has which writes rows."""
        return {
            "allow_empty": self.allow_empty,
            "merge_schema": self.merge_schema,
            "new_table": self.new_table,
        }

    def written_by(self, mode: Mode) -> Target:
        return Target(table_at(self.target, declare=True), mode, self.checks)


def _delete_query(
    sources: dict[str, Input],
    where: str | None,
    where_file: Path | None,
    params: dict[str, str],
    trust_indexes: tuple[str, ...],
) -> Query:
    if (where is None) == (where_file is None):
        raise click.UsageError("Give exactly one of --where and --where-file.")
    try:
        parameters = dict(map(_typed, params, params.values()))
    except JobError:  # its message has the value
        raise JobError(
            f"A --param has an unknown type, or a value that is not of its type: {', '.join(_TYPES)}."
        ) from None
    condition = _read(where_file) if where_file else where or ""
    return rows_to_delete(condition, sources, parameters, trust_indexes)


def _query(
    sources: dict[str, Input],
    functions: tuple[str, ...],
    sql: str | None,
    sql_file: Path | None,
    job: str | None,
    transform: str | None,
    params: dict[str, str],
    require_late: tuple[str, ...],
    trust_indexes: tuple[str, ...],
    read_columns: tuple[str, ...],
    target_as: str | None,
    code_version: str | None,
) -> Query:
    if [sql, sql_file, job].count(None) != 2:
        raise click.UsageError("Give exactly one of --sql, --sql-file and --job.")
    return Query(
        sources,
        _read(sql_file) if sql_file else sql,
        dict(map(_typed, params, params.values())),
        require_late,
        job,
        transform,
        trust_indexes,
        read_columns=read_columns,
        target_as=target_as,
        code_version=code_version,
        functions=named_functions(map(_function, functions)),
    )


def _function(text: str) -> tuple[str | None, str]:
    name, equals, reference = text.rpartition("=")
    return name if equals else None, reference


def _new_column_query(
    uri: str,
    version: str | None,
    where: str | None,
    read_columns: tuple[str, ...],
    transform: str,
    params: dict[str, str],
    trust_indexes: tuple[str, ...],
) -> Query:
    parameters = dict(map(_typed, params, params.values()))
    return rows_for_new_columns(
        pinned(uri, version), where, read_columns, transform, parameters, trust_indexes
    )


spark_options = grouped(
    "spark",
    _spark,
    click.option("--master", default=LocalLauncher.master, show_default=True, help="Spark's master URL."),
    pair_option("--conf", metavar="KEY=VALUE", help="A Spark setting."),
    click.option(
        "--py-files", multiple=True, metavar="FILES", help="Your .py or .zip files, with commas between."
    ),
    click.option("--verbose", is_flag=True, help="Show Spark's own output."),
)
check_options = grouped(
    "checks",
    _checks,
    click.option("--min-rows", type=int, help="Fail with fewer rows."),
    click.option("--max-rows", type=int, help="Fail with more rows."),
    click.option(
        "--unique", multiple=True, metavar="COLUMN", help="Fail unless these columns together are a key."
    ),
    click.option("--not-null", multiple=True, metavar="COLUMN", help="Fail if this column has a null."),
    click.option("--max-fanout", type=float, help="Fail if a row of the first Lance source gives more rows."),
    click.option(
        "--predicate", "predicates", multiple=True, metavar="SQL", help="Fail unless true of every row."
    ),
)
new_table_options = grouped(
    "new_table",
    _new_table,
    pair_option(
        "--new-table-column",
        "columns",
        metavar="NAME=TYPE",
        help="A column of a missing target, such as v=float32[768].",
    ),
    click.option("--stable-row-ids", is_flag=True, help="Create a missing target with stable row ids."),
    click.option("--file-version", help="Create a missing target with this version of Lance's file format."),
)
target_options = grouped(
    "target",
    TargetOptions,
    click.option("--target", required=True, metavar="URI", help="The table to write."),
    click.option("--allow-empty", is_flag=True, help="Let an empty result remove rows."),
    click.option("--merge-schema", is_flag=True, help="Add the result's new columns to the target."),
    new_table_options,
    check_options,
)
publish_options = grouped(
    "publisher", Publisher, spark_options, _run_key_option, report_option, _staging_option, json_option
)
query_options = grouped(
    "query",
    _query,
    source_options,
    click.option("--sql", help="The query."),
    click.option("--sql-file", type=_FILE, help="Or its file."),
    click.option("--job", metavar=_FUNCTION, help="Or a function that returns a DataFrame."),
    click.option(
        "--function",
        "functions",
        multiple=True,
        metavar=f"[NAME=]{_FUNCTION}",
        help="A Python function for the SQL to call.",
    ),
    click.option("--transform", metavar=_FUNCTION, help="A function or class to run on each Arrow batch."),
    _param_option,
    _trust_option,
    click.option(
        "--require-late", multiple=True, metavar="COLUMN", help="Fail if this column would be shuffled."
    ),
    _read_option,
    click.option("--target-as", metavar="NAME", help="Let the query read the target under this name."),
    click.option("--code-version", help="Changes whenever your Python code does, for --skip-unchanged."),
)
delete_options = grouped(
    "query",
    _delete_query,
    click.option("--where", metavar="SQL", help="Chooses the rows. It sees the table as `target`."),
    click.option("--where-file", type=_FILE, help="Or its file, which keeps it out of your shell's history."),
    source_options,
    _param_option,
    _trust_option,
)
new_column_options = grouped(
    "query",
    _new_column_query,
    click.argument("uri"),
    click.option(
        "--pin", "version", metavar="VERSION", help="The version to read. The default is the latest."
    ),
    click.option("--where", metavar="SQL", help="Chooses the rows. The default is all."),
    _read_option,
    click.option(
        "--transform", required=True, metavar=_FUNCTION, help="Computes the columns for an Arrow batch."
    ),
    _param_option,
    _trust_option,
)


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except UnicodeDecodeError:
        raise JobError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _typed(typed_name: str, text: str) -> tuple[str, Value]:
    name, _, kind = typed_name.removeprefix(":").partition(":")
    kind = kind.lower() or "str"
    if kind not in _TYPES:
        raise JobError(f"Parameter {name!r} has the unknown type {kind!r}. {choices(kind, _TYPES)}")
    try:
        return name, _TYPES[kind](text)
    except (ValueError, ArithmeticError, click.BadParameter):
        raise JobError(f"Parameter {name!r} is {text!r}, which is no {kind}.") from None
