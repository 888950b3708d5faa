"""The options that `run` and `explain` share."""

from collections.abc import Callable
from datetime import date, datetime
from decimal import Decimal
from functools import reduce, wraps
from pathlib import Path
from typing import Any

import click

from airflow_lance.local_run import SparkOptions
from lance_late_fetch.errors import JobError, choices
from lance_late_fetch.job import Query, Value
from lance_late_fetch.location import Location, clean_uri
from lance_late_fetch.snapshot import parse_version

_TYPES: dict[str, Callable[[str], Value]] = {
    "str": str,
    "int": int,
    "float": float,
    "decimal": Decimal,
    "bool": click.BOOL,
    "date": date.fromisoformat,
    "timestamp": datetime.fromisoformat,
}


def pairs(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in values:
        name, equals, value = text.partition("=")
        if not equals or not name.strip():
            raise click.BadParameter(f"{text!r} is not of the form NAME=VALUE.")
        if name.strip() in found:
            raise click.BadParameter(f"{name!r} is given twice.")
        found[name.strip()] = value
    return found


def pair_option(*names: str, metavar: str, help: str, required: bool = False) -> Callable[[Any], Any]:
    return click.option(*names, metavar=metavar, help=help, required=required, multiple=True, callback=pairs)


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")

_QUERY_OPTIONS = [
    pair_option(
        "--source", "sources", metavar="NAME=URI", required=True, help="A table that the query reads."
    ),
    pair_option(
        "--pin", "pins", metavar="NAME=VERSION", help="A source's version. The default is its latest."
    ),
    click.option("--sql", help="The query."),
    click.option(
        "--sql-file", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="Or its file."
    ),
    pair_option(
        "--param", "params", metavar="NAME[:TYPE]=VALUE", help=f"A value for :NAME, as {', '.join(_TYPES)}."
    ),
    click.option(
        "--require-late", multiple=True, metavar="COLUMN", help="Fail if this column would be shuffled."
    ),
    click.option("--master", default=SparkOptions.master, show_default=True, help="Spark's master URL."),
    pair_option("--conf", metavar="KEY=VALUE", help="A Spark setting."),
    click.option("--verbose", is_flag=True, help="Show Spark's own output."),
]


def query_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command `make_query` and `spark` in place of the single options."""

    @wraps(command)
    def grouped(master: str, conf: dict[str, str], verbose: bool, **options: Any) -> None:
        names = ("sources", "pins", "sql", "sql_file", "params", "require_late")
        given = {name: options.pop(name) for name in names}
        spark = SparkOptions(master, [f"{key}={value}" for key, value in conf.items()], verbose)
        command(make_query=lambda: _query(**given), spark=spark, **options)

    return reduce(lambda decorated, option: option(decorated), reversed(_QUERY_OPTIONS), grouped)


def _query(
    sources: dict[str, str],
    pins: dict[str, str],
    sql: str | None,
    sql_file: Path | None,
    params: dict[str, str],
    require_late: tuple[str, ...],
) -> Query:
    from lance_late_fetch.storage.tables import pin_version

    if (sql is None) == (sql_file is None):
        raise click.UsageError("Give exactly one of --sql and --sql-file.")
    known = {name.lower() for name in sources}
    for name in pins:
        if name.lower() not in known:
            raise JobError(f"--pin names {name!r}, which is no source. {choices(name, sources)}")
    versions = {name.lower(): parse_version(version) for name, version in pins.items()}
    return Query(
        {
            name: pin_version(Location(clean_uri(uri)), version=versions.get(name.lower()))
            for name, uri in sources.items()
        },
        _read(sql_file) if sql_file else sql or "",
        dict(_typed(name, text) for name, text in params.items()),
        require_late,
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
