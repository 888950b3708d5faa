"""The list of tables, and each table's page: a calendar if its partitions are times, and otherwise a list."""

from collections import defaultdict
from typing import NamedTuple

from airflow_lance.report import calendar
from airflow_lance.report.calendar import Cell
from airflow_lance.report.html import Links, fill
from airflow_lance.report.known_tables import KnownTables
from airflow_lance.report.marks import EDITED, FAILED, MARKS, Mark, marks_of
from airflow_lance.report.remedies import InAirflow, Remedies, Remedy, task_label
from lance_late_fetch.spec.status import PartitionStatus, State, TableStatus
from lance_late_fetch.spec.values import PartitionText

#: Each daily run has a remedy of its own, and the calendar leads to them all.
_MOST_REMEDIES = 8


class Finding(NamedTuple):
    """The partitions that have one mark."""

    mark: Mark
    count_of_partitions: int
    label: str
    #: The first few, each with the label of the partitions that it is for.
    remedies: list[tuple[str, Remedy]]
    remedies_left_out: int


def render_list(tables: KnownTables, links: Links) -> str:
    listed = tables.by_urgency()
    return fill(
        "tables.html", links, tables=tables, listed=listed, urgent=sum(map(tables.needs_a_look, listed))
    )


def render_table(status: TableStatus, airflow: InAirflow | None = None) -> str:
    links = airflow.links if airflow else None
    remedies = Remedies(status, airflow)
    cells = [_cell(status, number, remedies, links) for number in range(len(status.partitions))]
    timed = [cell for cell in cells if cell.moment]
    sections = []
    patterns = None
    if status.timeline:
        sections = calendar.sections(timed, status.timeline.grain)
        patterns = calendar.PATTERNS[status.timeline.grain]
    return fill(
        "table.html",
        links,
        table=status,
        airflow=airflow,
        findings=_findings(status, remedies),
        present=sum(each.state is not State.MISSING for each in status.partitions),
        timed=timed,
        sections=sections,
        patterns=patterns,
        days_of_hours=calendar.DAYS_OF_HOURS,
        listed=[cell for cell in cells if cell.anchor],
        task_label=task_label,
    )


def _cell(table: TableStatus, number: int, remedies: Remedies, links: Links | None) -> Cell:
    partition = table.partitions[number]
    moment = table.timeline.moment(partition.partition) if table.timeline else None
    marks = marks_of(partition)
    urgent = [mark for mark in marks if mark.is_urgent]
    task = _task_that_published(partition, links)
    anchor = None
    if not moment or FAILED in marks or not (task or partition.state is State.MISSING):
        anchor = f"p{number}"
    if not urgent:
        return Cell(partition, moment, marks, task or f"#{anchor}", "", anchor)
    # The warning comes before the way to undo an edit.
    mark = EDITED if EDITED in marks else urgent[0]
    remedy, *others = remedies.of(mark, partition)
    if remedy.is_direct and remedy.address and not others:
        return Cell(partition, moment, marks, remedy.address, remedy.text, anchor)
    return Cell(partition, moment, marks, f"#{mark.style}", "", anchor)


def _task_that_published(partition: PartitionStatus, links: Links | None) -> str | None:
    run = partition.published_by
    if links is None or run is None:
        return None
    return links.task(run.run, run.try_number)


def _findings(table: TableStatus, remedies: Remedies) -> list[Finding]:
    by_mark = defaultdict(list)
    for partition in table.parts:
        for mark in marks_of(partition):
            by_mark[mark].append(partition)
    findings = []
    for mark in MARKS:
        marked = by_mark[mark]
        if not marked:
            continue
        by_remedy: defaultdict[Remedy, list[PartitionText]] = defaultdict(list)
        for partition in marked:
            for remedy in remedies.of(mark, partition):
                by_remedy[remedy].append(partition.partition)
        shown = [(table.label(by_remedy[remedy]), remedy) for remedy in list(by_remedy)[:_MOST_REMEDIES]]
        label = table.label([each.partition for each in marked])
        findings.append(Finding(mark, len(marked), label, shown, len(by_remedy) - len(shown)))
    return findings
