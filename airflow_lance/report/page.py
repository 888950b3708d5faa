"""A report as one HTML page."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from airflow_lance.report.advice import advice, warnings
from airflow_lance.report.contents import PUBLISHED, PartitionRun, Report
from airflow_lance.report.html import Links, fill
from lance_late_fetch.spec.measurements import Measurements
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.status import FAILED
from lance_late_fetch.spec.values import partition_label, partitions_label

#: The runs that write no rows.
_REMOVING = ("delete", "takedown", "lift")


@dataclass(frozen=True)
class Step:
    """One row of the picture."""

    name: str
    rows: int | None
    size: int | None
    #: What the size is of.
    caption: str
    is_heavy: bool = False
    #: Whether the figures are lower bounds.
    is_partial: bool = False
    #: What became of the rows, where that is not plain.
    fate: str = ""


class Line(NamedTuple):
    """One row of a backfill's table: a partition that ran, or neighbours that were left alone alike."""

    label: str
    run: PartitionRun


def render(report: Report, links: Links | None = None, tries: Sequence[int] = ()) -> str:
    """`tries` are those of its task that have a report."""
    outdated = (report.backfill or {}).get("outdated")
    if report.receipt:
        outdated = report.receipt.outdated
    slowest = _slowest(report.partitions)
    return fill(
        "report.html",
        links,
        tries=tries,
        warnings=[*warnings(report), *report.notes],
        report=report,
        receipt=report.receipt,
        backfill=report.backfill,
        outdated=outdated,
        measured=report.measurements,
        steps=_steps(report),
        advice=advice(report),
        slowest=slowest,
        bars=_bars(report.partitions, slowest),
        lines=_lines(report.partitions),
    )


def _steps(report: Report) -> list[Step]:
    measured = report.measurements
    if measured is None or report.backfill:
        return []
    receipt = report.receipt
    rows = measured.query_rows
    if rows is not None and receipt:
        rows += receipt.rows_kept or 0  # those are not fetched
    query = Step("Query", rows, measured.shuffle_bytes, "shuffled")
    if receipt and receipt.operation in _REMOVING:
        commit = Step(
            "Commit", receipt.rows_removed, None, f"version {receipt.target_version}", fate="removed"
        )
        return [_scan(report, measured), query, commit]
    return [_scan(report, measured), query, *_fetch_and_write(measured, receipt), _commit(receipt)]


def _scan(report: Report, measured: Measurements) -> Step:
    scans = measured.scans
    caption = "from Lance to Spark"
    is_partial = len(scans) < len(report.sources) or not all(scan.is_complete for scan in scans)
    rows = sum(scan.rows for scan in scans)
    if is_partial and not rows:
        return Step("Scan", None, None, caption)
    return Step("Scan", rows, sum(scan.bytes for scan in scans), caption, is_partial=is_partial)


def _fetch_and_write(measured: Measurements, receipt: Receipt | None) -> list[Step]:
    fetched = None
    written = None
    if measured.written_rows is not None:
        fetched = measured.fetched_bytes
        written = (receipt or measured).written_bytes
    return [
        Step("Fetch", measured.query_rows, fetched, "taken by address", is_heavy=True),
        Step("Write", measured.written_rows, written, "on disk", is_heavy=True),
    ]


def _commit(receipt: Receipt | None) -> Step:
    if receipt is None:
        return Step("Commit", None, None, "no commit seen")
    return Step("Commit", receipt.rows, None, f"version {receipt.target_version}")


def _slowest(runs: Sequence[PartitionRun]) -> PartitionRun | None:
    published = [run for run in runs if run.result == PUBLISHED]
    if len(published) < 2:
        return None
    return max(published, key=lambda run: run.seconds)


def _bars(runs: Sequence[PartitionRun], slowest: PartitionRun | None) -> dict[str, list[tuple[float, str]]]:
    """Returns the bars of each plot. That of a failed partition has the full height."""
    plots = {}
    for figure in ("rows", "seconds"):
        most = max((getattr(run, figure) for run in runs), default=0)
        bars = []
        for run in runs:
            if run.result == FAILED:
                bars.append((most or 1, FAILED))
            elif run is slowest and figure == "seconds":
                bars.append((run.seconds, "slowest"))
            else:
                bars.append((getattr(run, figure), ""))
        plots[figure] = bars
    return plots


def _lines(runs: Sequence[PartitionRun]) -> list[Line]:
    lines = []
    for result, group in itertools.groupby(runs, lambda run: run.result):
        neighbours = list(group)
        if result == PUBLISHED:
            lines += [Line(partition_label(run.partition), run) for run in neighbours]
        else:
            lines.append(Line(partitions_label([run.partition for run in neighbours]), neighbours[0]))
    return lines
