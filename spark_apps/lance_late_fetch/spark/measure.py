"""Gathers a run's figures from Spark, the scans and the write tasks."""

from collections import Counter
from collections.abc import Sequence

from pyspark.sql import DataFrame

from lance_late_fetch.catalyst import metrics
from lance_late_fetch.measurements import Files, LateColumn, Measurements, Scanned
from lance_late_fetch.spark.inputs import Inputs
from lance_late_fetch.spark.plan import Plan
from lance_late_fetch.storage.source import Source
from lance_late_fetch.storage.write import Staged


def measure(
    inputs: Inputs,
    plan: Plan,
    job_group: str,
    written: DataFrame | None,
    staged: Sequence[Staged],
    target: Files | None,
) -> Measurements:
    """`written` is the DataFrame that staged the rows, if the run came that far."""
    sources = [source for source in inputs.stand_ins.values() if source.name in plan.scanned.tasks]
    data_files = [file for task in staged for file in task.files]
    parquet = [
        Files(name, len(listing), sum(size for size, _ in listing.values()), is_lance=False)
        for name, listing in inputs.listings.items()
    ]
    return Measurements(
        plan=plan.explanation.lines(),
        shuffled_columns=plan.explanation.shuffled_columns,
        scans=[_scanned(plan, source) for source in sources],
        late=_late(plan, sources, staged),
        stages=metrics.stages(plan.light.sparkSession, job_group),
        joins=metrics.joins(written) if written is not None and plan.explanation.joins else [],
        files=[*(source.files for source in sources), *parquet, *([target] if target else [])],
        query_rows=None if written is None else sum(task.rows_received for task in staged),
        written_rows=None if written is None else sum(task.rows_produced for task in staged),
        fetched_bytes=sum(task.fetched_bytes for task in staged),
        written_bytes=sum(file.file_size_bytes or 0 for file in data_files),
        written_files=len(data_files),
    )


def _scanned(plan: Plan, source: Source) -> Scanned:
    is_complete = len(plan.scanned.by_task(source.name)) == plan.scanned.tasks[source.name]
    return Scanned(source.name, source.rows, *plan.scanned.total(source.name), is_complete)


def _late(plan: Plan, sources: Sequence[Source], staged: Sequence[Staged]) -> list[LateColumn]:
    fetched: Counter[str] = Counter()
    for key, label in plan.fetched_columns.items():
        fetched[label] += sum(task.fetched[key] for task in staged)
    return [
        LateColumn(
            column.label, fetched[column.label], int(column.width * plan.scanned.total(source.name)[0])
        )
        for source in sources
        for column in source.columns.values()
        if column.label in plan.explanation.late_columns
    ]
