"""The command that computes out-of-date partitions again."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import date, datetime
from decimal import Decimal

from lance_late_fetch.freshness.check import Published
from lance_late_fetch.spec.job import Job, query_hash
from lance_late_fetch.spec.modes import ReplacePartition
from lance_late_fetch.spec.table import folder_of
from lance_late_fetch.spec.values import as_ranges

_TYPES = {
    str: "",
    bool: ":bool",
    int: ":int",
    float: ":float",
    Decimal: ":decimal",
    date: ":date",
    datetime: ":timestamp",
}


def command_to_mend(job: Job, outdated: Sequence[Published]) -> str:
    """Returns a command line. It has the job's own options if this very job has made those partitions."""
    partitions = [each.partition for each in outdated]
    if len(partitions[0]) == 1:
        values = as_ranges(partitions)
    else:
        values = list(
            dict.fromkeys(f"{column}={text}" for each in partitions for column, text in each.items())
        )
    words = ["airflow-lance", "backfill", "--target", job.target.table.name]
    if job.target.table.entry or any(pin.name for pin in job.query.pins.values()):
        words += ["--catalog", "KIND", "--catalog-option", "KEY=VALUE"]
    words += [word for value in values for word in ("--partitions", value)]
    options = _options(job, list(partitions[0])) if all(_is_made_by(job, each) for each in outdated) else None
    return (
        shlex.join([*words, *options])
        if options
        else f"{shlex.join(words)} --target-as NAME --source NAME=URI --sql QUERY"
    )


def _is_made_by(job: Job, published: Published) -> bool:
    """Whether the partition's run was this job, but for the parameters that are named like its columns."""
    if not isinstance(mode := job.target.mode, ReplacePartition):
        return False
    query = replace(job.query, parameters={**job.query.parameters, **published.partition})
    target = replace(job.target, mode=replace(mode, partition=published.partition))
    return query_hash(query, target) == published.entry.receipt.query_hash


def _options(job: Job, columns: Sequence[str]) -> list[str] | None:
    """Returns None for a job that a command line cannot hold, or must not show."""
    query, mode, folder = job.query, job.target.mode, folder_of(job.target.table.uri)
    parameters = {name: value for name, value in query.parameters.items() if name not in columns}
    own = [name for name, source in query.sources.items() if folder_of(source.uri) == folder]
    own += filter(None, [query.target_as])
    if (
        query.has_secrets
        or query.sql is None
        or query.files
        or query.functions
        or any(pin.branch for pin in query.pins.values())
        or len(own) != 1
        or not all(type(v) in _TYPES for v in parameters.values())
    ):
        return None
    uris = {name: source.uri for name, source in query.sources.items()}
    uris |= {name: pin.table.name for name, pin in query.pins.items()}
    options = [("--source", f"{name}={uri}") for name, uri in uris.items() if name not in own]
    options += [("--target-as", own[0]), ("--sql", query.sql)]
    options += [("--param", f"{name}{_TYPES[type(value)]}={value!s}") for name, value in parameters.items()]
    options += [("--transform", query.transform)] if query.transform else []
    options += [("--read-column", name) for name in query.read_columns]
    for name, given in asdict(job.target.checks).items() if job.target.checks else ():
        option = "--" + name.replace("predicates", "predicate").replace("_", "-")
        options += [
            (option, str(v)) for v in (given if isinstance(given, list) else [given]) if v is not None
        ]
    flags = [f"--{name.replace('_', '-')}" for name in ("allow_empty", "merge_schema") if getattr(mode, name)]
    return [*(word for pair in options for word in pair), *flags]
