"""The tables that one viewer may see, each by the newest that tasks have recorded of it."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

from airflow_lance.report.contents import Report
from airflow_lance.report.html import age_of
from airflow_lance.report.marks import FAILED, MARKS, OUT_OF_DATE, Mark
from airflow_lance.report.summary import Look, Summary, Upstream, key_of
from lance_late_fetch.spec.receipt import HIDDEN_AUTHOR
from lance_late_fetch.spec.status import PartitionStatus, Run, TableStatus

R = TypeVar("R", bound=Run)
#: A task instance, as `identity_of` gives it.
Task = Mapping[str, Any]
#: Whether the viewer may read a DAG's XComs.
MaySee = Callable[[str], bool]
#: So that a table which is written daily counts as fresh.
_FRESH_FOR = timedelta(hours=26)
#: As `author_label` writes a task's try.
_AUTHOR = re.compile(r"([\w-]+(?:\.[\w-]+)+) \S+ try \d+")


@dataclass(frozen=True)
class Seen:
    """One task's look at a table."""

    key: str
    look: Look
    task: dict[str, Any]
    summary: Summary
    has_failed: bool


@dataclass(frozen=True)
class KnownTable:
    #: What its page shows: the newest look that saw more than its size, if there is one.
    shown: Seen
    #: The version at the newest look of any kind.
    version: int
    #: The status task that has looked last.
    status_task: dict[str, Any] | None
    #: The task that has written it last, if that has failed and no partition shows it. Or one that could not look.
    failed_task: dict[str, Any] | None

    @property
    def key(self) -> str:
        return self.shown.key

    @property
    def summary(self) -> Summary:
        return self.shown.summary

    @property
    def is_only_pinned(self) -> bool:
        return self.shown.look is Look.PIN

    @property
    def is_old(self) -> bool:
        return age_of(self.summary.as_of) > _FRESH_FOR

    @property
    def marked(self) -> list[tuple[Mark, int]]:
        return [(mark, self.summary.marked[mark.name]) for mark in MARKS if mark.name in self.summary.marked]

    @property
    def is_out_of_date(self) -> bool:
        return OUT_OF_DATE.name in self.summary.marked


class KnownTables:
    def __init__(self, looks: Iterable[Seen], may_see: MaySee) -> None:
        self._may_see = may_see
        by_table = defaultdict(list)
        for seen in looks:
            if may_see(seen.task["dag_id"]):
                by_table[seen.key].append(seen)
        self._tables = {key: self._known(each) for key, each in by_table.items()}
        self._by_name = defaultdict(list)
        for table in self._tables.values():
            self._by_name[key_of(table.summary.name)].append(table)
        self._found_stale = {start.key for table in self._tables.values() for start in self._unaware(table)}

    def by_urgency(self) -> list[KnownTable]:
        """Of the tables that are out of date, those come first in which that starts."""

        def order(table: KnownTable) -> tuple[int, bool, str]:
            urgency = min(map(MARKS.index, self._urgent(table)), default=len(MARKS))
            return urgency, bool(self.to_fix_first(table)), table.summary.name

        return sorted(self._tables.values(), key=order)

    def needs_a_look(self, table: KnownTable) -> bool:
        return bool(self._urgent(table))

    def was_found_stale(self, table: KnownTable) -> bool:
        """Whether its own record is fine, but a later look from further down has found it out of date."""
        return table.key in self._found_stale

    def to_fix_first(self, table: KnownTable, starts: Iterable[str] | None = None) -> list[KnownTable]:
        """Returns the tables further up that are still out of date. `starts` is some of its `stale_above`."""
        keys = table.summary.stale_above if starts is None else list(starts)
        if not keys:
            return []
        known = filter(None, map(self.find, keys))
        unfixed = [each for each in known if each.is_out_of_date or each.summary.as_of < table.summary.as_of]
        return unfixed or [each for _, each in self.above(table) if each and each.is_out_of_date]

    def find(self, key: str) -> KnownTable | None:
        """Takes the key of a name in a catalog too, unless several catalogs have that name."""
        if key in self._tables:
            return self._tables[key]
        named = self._by_name.get(key, [])
        if len(named) != 1:
            return None
        return named[0]

    def above(self, table: KnownTable) -> list[tuple[Upstream, KnownTable | None]]:
        """Returns the tables that it is made from, but not those that only hidden DAGs know."""
        pairs = [(each, self._tables.get(each.key)) for each in table.summary.upstream]
        return [(each, known) for each, known in pairs if known or self._has_a_visible_reader(each)]

    def below(self, table: KnownTable) -> list[KnownTable]:
        return [
            other
            for other in self.by_urgency()
            if any(each.key == table.key for each in other.summary.upstream)
        ]

    def changed_since(self, table: KnownTable) -> list[KnownTable]:
        """Returns the tables that have a later version than its page knows: itself, and those above it."""
        changed = []
        if table.version > table.summary.version:
            changed.append(table)
        for upstream, known in self.above(table):
            if known and upstream.version is not None and known.version > upstream.version:
                changed.append(known)
        return changed

    def _urgent(self, table: KnownTable) -> list[Mark]:
        marks = [mark for mark, _ in table.marked if mark.is_urgent]
        if table.failed_task:
            marks.append(FAILED)
        if self.was_found_stale(table):
            marks.append(OUT_OF_DATE)
        return marks

    def _unaware(self, table: KnownTable) -> list[KnownTable]:
        return [each for each in self.to_fix_first(table) if not each.is_out_of_date]

    def _has_a_visible_reader(self, upstream: Upstream) -> bool:
        return any(dag is None or self._may_see(dag) for dag in upstream.readers)

    def _known(self, looks: list[Seen]) -> KnownTable:
        newest_first = sorted(looks, key=lambda seen: seen.summary.as_of, reverse=True)
        newest = newest_first[0]
        shown = next((seen for seen in newest_first if seen.look not in (Look.PIN, Look.NO_STATUS)), newest)
        last_run = _hidden(shown.summary.last_run, self._may_see)
        shown = replace(shown, summary=replace(shown.summary, last_run=last_run))
        status_task = next((seen.task for seen in newest_first if seen.look is Look.STATUS), None)
        writer = next((seen for seen in newest_first if seen.look is Look.RUN), None)
        failed_task = None
        if writer and writer.has_failed and FAILED.name not in shown.summary.marked:
            failed_task = writer.task
        if newest.look is Look.NO_STATUS:
            failed_task = newest.task
        return KnownTable(shown, newest.summary.version, status_task, failed_task)


def with_runs_hidden(status: TableStatus, may_see: MaySee) -> TableStatus:
    """Takes out the names of the DAGs that a viewer may not see, and what those call their sources."""

    def shown(partition: PartitionStatus) -> PartitionStatus:
        published_by = _hidden(partition.published_by, may_see)
        if published_by is not partition.published_by:
            partition = replace(partition, changed=[])
        return replace(
            partition,
            published_by=published_by,
            failed=_hidden(partition.failed, may_see),
            not_reached_by=_hidden(partition.not_reached_by, may_see),
        )

    return replace(
        status,
        partitions=list(map(shown, status.partitions)),
        all_rows=status.all_rows and shown(status.all_rows),
        recent_runs=[_hidden(run, may_see) or run for run in status.recent_runs],
    )


def with_authors_hidden(report: Report, may_see: MaySee) -> Report:
    """A report names the run whose rows stand, or which has superseded its own."""

    def shown(author: re.Match[str]) -> str:
        # The ids of both the DAG and the task may have dots.
        dag_ids = itertools.accumulate(author[1].split(".")[:-1], lambda left, right: f"{left}.{right}")
        return author[0] if any(map(may_see, dag_ids)) else HIDDEN_AUTHOR

    receipt = report.receipt
    if receipt and _is_hidden(receipt.run, may_see):
        receipt = replace(receipt, run={})
    return replace(report, receipt=receipt, error=report.error and _AUTHOR.sub(shown, report.error))


def _hidden(run: R | None, may_see: MaySee) -> R | None:
    if run and _is_hidden(run.run, may_see):
        return replace(run, run={})
    return run


def _is_hidden(task: Task, may_see: MaySee) -> bool:
    return "dag_id" in task and not may_see(str(task["dag_id"]))
