"""A report as one HTML page, which loads nothing and runs no script."""

from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from airflow_lance.report.advice import advice
from airflow_lance.report.contents import Report
from lance_late_fetch.spec.receipt import size_text
from lance_late_fetch.spec.values import as_ranges

CONTENT_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


@dataclass(frozen=True)
class Step:
    """One column of the picture."""

    name: str
    rows: int | None
    size: int | None
    #: What the size is of.
    caption: str
    is_heavy: bool = False
    #: Whether the figures are lower bounds.
    is_partial: bool = False


def render(report: Report) -> str:
    templates = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"size": size_text, "number": "{:,}".format, "ranges": as_ranges}
    return templates.get_template("page.html").render(
        report=report,
        receipt=report.receipt,
        backfill=report.backfill,
        outdated=report.receipt.outdated if report.receipt else (report.backfill or {}).get("outdated"),
        measured=report.measurements,
        steps=_steps(report),
        advice=advice(report),
        content_policy=CONTENT_POLICY,
    )


def _steps(report: Report) -> list[Step]:
    measured, receipt = report.measurements, report.receipt
    if measured is None:
        return []
    scans, was_written = measured.scans, measured.written_rows is not None
    is_partial = len(scans) < len(report.sources) or not all(scan.is_complete for scan in scans)
    was_counted = not is_partial or any(scan.rows for scan in scans)
    written_bytes = receipt.written_bytes if receipt else measured.written_bytes
    return [
        Step(
            "Scan",
            sum(scan.rows for scan in scans) if was_counted else None,
            sum(scan.bytes for scan in scans) if was_counted else None,
            "from Lance to Spark",
            is_partial=is_partial,
        ),
        Step("Query", measured.query_rows, measured.shuffle_bytes, "shuffled"),
        Step(
            "Fetch",
            measured.query_rows,
            measured.fetched_bytes if was_written else None,
            "taken by address",
            True,
        ),
        Step("Write", measured.written_rows, written_bytes if was_written else None, "on disk", True),
        Step(
            "Commit",
            receipt.rows if receipt else None,
            None,
            f"version {receipt.target_version}" if receipt else "" if report.backfill else "no commit seen",
        ),
    ]
