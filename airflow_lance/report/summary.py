"""What the list of tables says of one table. It is kept apart from the page, so that the list reads little."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from airflow_lance.report.marks import marks_of
from lance_late_fetch.spec.hashing import digest
from lance_late_fetch.spec.status import RecentRun, Run, TableStatus
from lance_late_fetch.spec.table import folder_of

#: A job may read another table each day.
_MOST_UPSTREAM = 20


class Look(StrEnum):
    """The kind of task that has looked at a table. Each value is one letter of an XCom's key."""

    #: A snapshot task sees only the table's size and version.
    PIN = "p"
    RUN = "r"
    MAINTENANCE = "m"
    STATUS = "s"
    #: A status task that could not look. Its summary has only the table's name.
    NO_STATUS = "n"


@dataclass(frozen=True)
class Upstream:
    """A table that runs have read to write another."""

    key: str
    name: str
    #: The version that the other's partitions were compared with.
    version: int | None
    #: The DAGs of those runs. None stands for a run outside Airflow.
    readers: list[str | None] = field(default_factory=list)


@dataclass(frozen=True)
class Summary:
    name: str
    rows: int
    version: int
    as_of: str
    #: A mark's name → how many partitions have it.
    marked: dict[str, int]
    #: Whether it is written as a whole, so that its marks have nothing to count.
    is_whole: bool
    #: The keys of the names of the tables further up in which its staleness starts.
    stale_above: list[str]
    last_run: RecentRun | None
    upstream: list[Upstream]


def key_of(uri: str) -> str:
    """Returns what names a table in XComs and links."""
    return digest(folder_of(uri))


def summarize(status: TableStatus) -> Summary:
    last_run = None
    if status.recent_runs:
        last_run = replace(status.recent_runs[0], sources={})
    return Summary(
        name=status.name,
        rows=status.rows,
        version=status.version,
        as_of=status.as_of,
        marked=dict(Counter(mark.name for each in status.parts for mark in marks_of(each))),
        is_whole=status.all_rows is not None,
        stale_above=list(map(key_of, status.stale_above)),
        last_run=last_run,
        upstream=_upstream(status),
    )


def _upstream(status: TableStatus) -> list[Upstream]:
    found: dict[str, Upstream] = {}
    for run, pin in _pins_read(status):
        uri = pin["uri"]
        if uri not in found:
            found[uri] = Upstream(key_of(uri), pin.get("name") or uri, status.compared_with.get(uri))
        reader = str(run.run["dag_id"]) if "dag_id" in run.run else None
        if reader not in found[uri].readers:
            found[uri].readers.append(reader)
    others = [each for each in found.values() if each.key != key_of(status.uri)]
    return others[:_MOST_UPSTREAM]


def _pins_read(status: TableStatus) -> Iterator[tuple[Run, Mapping[str, Any]]]:
    """Yields the latest first."""
    reads: list[tuple[Run, dict[str, dict[str, Any]]]] = [(run, run.sources) for run in status.recent_runs]
    reads += [(each.published_by, each.sources) for each in reversed(status.parts) if each.published_by]
    for run, sources in reads:
        yield from ((run, source) for source in sources.values() if "version" in source)
