"""What a run's figures suggest. docs/tuning.md has the thresholds."""

from collections.abc import Iterator

from airflow_lance.report.contents import Report
from lance_late_fetch.spec.files import bad_lines_label
from lance_late_fetch.spec.measurements import FileCount, Join, Scanned, Stage
from lance_late_fetch.spec.values import partitions_label, size_text

_SKEW = 4
_NOTABLE_SECONDS = 10
_NOTABLE_ROWS = 100_000
_FANOUT = 2
_NOTABLE_SHUFFLE_BYTES = 100_000_000
_ROWS_WORTH_BUCKETS = 5_000_000
_MANY_FILES = 100
_SMALL_FILE_BYTES = 8 << 20
_ABOUT_WAITING = "To wait for the data, put a LanceRowsSensor before it."
_ABOUT_NO_ROWS = f"To fail such a run, give Checks(min_rows=1). {_ABOUT_WAITING}"


def warnings(report: Report) -> list[str]:
    """Returns what may be wrong with a run that has succeeded: that it left out lines, or found no rows."""
    bad_lines = (report.backfill or {}).get("bad_lines") or bad_lines_label(report.sources.values())
    return [*filter(None, [bad_lines]), *_no_rows(report)]


def _no_rows(report: Report) -> list[str]:
    receipt = report.receipt
    empty = (report.backfill or {}).get("empty")
    if empty:
        return [f"No rows: {partitions_label(empty)} came out empty. {_ABOUT_NO_ROWS}"]
    if receipt is None or receipt.mode.is_often_empty:
        return []
    scans = [
        s for s in (report.measurements.scans if report.measurements else ()) if s.source != report.target_as
    ]
    has_all_scans = len(scans) == len(report.sources.keys() - {report.target_as})
    if scans and has_all_scans and all(scan.is_complete and not scan.rows for scan in scans):
        if receipt.rows:
            remedy = f"min_rows counts only its result. {_ABOUT_WAITING}"
        else:
            remedy = _ABOUT_NO_ROWS
        return [f"No rows: the query read none from {', '.join(scan.source for scan in scans)}. {remedy}"]
    if receipt.rows or receipt.skipped:
        return []
    return [f"No rows: the result is empty. {_ABOUT_NO_ROWS}"]


def advice(report: Report) -> list[str]:
    measured = report.measurements
    if measured is None:
        return []
    binary = [name for name, source in report.sources.items() if source.get("format") == "binary"]
    lines = [
        f"Heavy column in a shuffle: the query needs the bytes of {column} after rows have moved. Join, group or "
        "sort by a hash of it, and compute other functions of it in a subquery on the table."
        for column in measured.shuffled_columns
    ]
    lines += [line for number, stage in enumerate(measured.stages, 1) for line in _skew(number, stage)]
    lines += [line for join in measured.joins for line in _fanout(join)]
    lines += [line for files in measured.files if files.table not in binary for line in _small_files(files)]
    if measured.shuffle_bytes >= _NOTABLE_SHUFFLE_BYTES:
        lines += [line for scan in measured.scans for line in _buckets(scan)]
    if measured.spilled_bytes:
        lines.append(
            f"Spill: Spark wrote {size_text(measured.spilled_bytes)} to disk for want of memory. Raise "
            "spark.sql.shuffle.partitions or executor_memory."
        )
    return lines


def _skew(number: int, stage: Stage) -> Iterator[str]:
    if stage.most_rows >= max(_NOTABLE_ROWS, _SKEW * stage.median_rows):
        yield (
            f"Skew: one task of stage {number} got {stage.most_rows:,} rows, and the median task "
            f"{stage.median_rows:,}. One key has very many rows, often null or a default. Filter it out, or add "
            "a column to the key."
        )
    elif stage.slowest_seconds >= max(_NOTABLE_SECONDS, _SKEW * stage.median_seconds):
        yield (
            f"Skew: the slowest task of stage {number} took {stage.slowest_seconds:.1f} s, and the median task "
            f"{stage.median_seconds:.1f} s. Look for a few very large values, or for a slow machine."
        )


def _fanout(join: Join) -> Iterator[str]:
    # An outer join can give the rows of both sides without repeating one.
    if join.rows > _FANOUT * max(join.left_rows, join.right_rows, 1):
        yield (
            f"A join multiplies rows: {join.left_rows:,} and {join.right_rows:,} rows gave {join.rows:,}. Its key "
            "repeats on both sides. If that is not meant, make one side unique, and guard it with "
            "Checks(max_fanout=...)."
        )


def _buckets(scan: Scanned) -> Iterator[str]:
    if scan.shuffled_by and scan.rows >= _ROWS_WORTH_BUCKETS:
        yield (
            f"Buckets would help: Spark shuffled {scan.source} by {', '.join(scan.shuffled_by)}, after reading "
            f"{scan.rows:,} rows. Write that table with NewTable(bucket_by={scan.shuffled_by}, buckets=64) to spare "
            "this shuffle on every run."
        )


def _small_files(files: FileCount) -> Iterator[str]:
    if files.count >= _MANY_FILES and files.bytes < files.count * _SMALL_FILE_BYTES:
        if files.is_lance:
            kind = "fragments"
            remedy = "Run LanceMaintenanceOperator on it."
        else:
            kind = "files"
            remedy = "Write them as fewer."
        size = size_text(files.bytes / files.count)
        yield f"Many small files: {files.table} has {files.count:,} {kind} of {size} on average. {remedy}"
