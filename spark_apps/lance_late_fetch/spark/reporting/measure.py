"""Gathers a run's figures from Spark, the scans and the write tasks."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from pyspark.sql import DataFrame

from lance_late_fetch.catalyst import metrics
from lance_late_fetch.reading.source import Column, Source, files_of
from lance_late_fetch.spark.planning.plan import Plan
from lance_late_fetch.spark.sources.inputs import Inputs
from lance_late_fetch.spec.measurements import FileCount, LateColumn, Measurements, Scanned, Stage
from lance_late_fetch.table.store import Store
from lance_late_fetch.writing.splice.outcome import Spliced
from lance_late_fetch.writing.write_task import Staged

FETCH_AND_WRITE = "Fetch and write"
BEFORE_THE_WRITE = "Query and sort"


def measure(
    inputs: Inputs,
    plan: Plan,
    stages: list[Stage],
    written: DataFrame | None,
    staged: Sequence[Staged],
    target: Store,
) -> Measurements:
    """Returns the figures so far. `written` is the DataFrame that staged the rows, if the run came that far."""
    sources = [source for source in inputs.sources if source.name in dict(plan.scanned.steps)]
    files = _files(inputs, sources, target)
    joins = []
    query_rows = None
    written_rows = None
    if written is not None:
        query_rows = sum(task.rows_received for task in staged)
        written_rows = sum(task.rows_produced for task in staged)
        if plan.explanation.joins:
            joins = metrics.joins(written)
    return Measurements(
        plan=plan.explanation.lines(),
        shuffled_columns=plan.explanation.shuffled_columns,
        scans=[_scanned(plan, source) for source in sources],
        late=_late(plan, sources, staged),
        stages=_renamed(stages),
        joins=joins,
        files=files,
        query_rows=query_rows,
        written_rows=written_rows,
        fetched_bytes=sum(task.fetched_bytes for task in staged),
        written_bytes=sum(task.written_bytes for task in staged),
    )


def _files(inputs: Inputs, sources: Sequence[Source], target: Store) -> list[FileCount]:
    files = [files_of(each.name, each.fragments) for each in sources if each.name not in inputs.listings]
    for name, listing in inputs.listings.items():
        total = sum(size for size, _ in listing.values())
        files.append(FileCount(name, len(listing), total, is_lance=False))
    head = target.open()
    if head is not None:
        files.append(files_of("the target", head.get_fragments()))
    return files


def _renamed(stages: list[Stage]) -> list[Stage]:
    """Spark's job for the write also runs the earlier stages that no count has run, and gives them its name."""
    write = None
    for number, stage in enumerate(stages):
        if stage.name == FETCH_AND_WRITE and not stage.shuffle_bytes:
            write = number
    renamed = list(stages)
    for number, stage in enumerate(stages):
        if stage.name == FETCH_AND_WRITE and number != write:
            renamed[number] = replace(stage, name=BEFORE_THE_WRITE)
    return renamed


def _scanned(plan: Plan, source: Source) -> Scanned:
    rows, size = plan.scanned.total(source.name)
    return Scanned(
        source.name,
        source.rows,
        rows,
        size,
        plan.scanned.is_complete(source.name),
        plan.shuffled_by.get(source.name, []),
    )


def _late(plan: Plan, sources: Sequence[Source], staged: Sequence[Staged]) -> list[LateColumn]:
    fetched: Counter[str] = Counter()
    for key, label in plan.fetched_columns.items():
        fetched[label] += sum(task.fetched.get(key, 0) for task in staged)
    spliced = _spliced(plan, staged)
    late = []
    for source in sources:
        for column in source.columns.values():
            if column.label not in plan.explanation.late_columns:
                continue
            outcome = spliced[column.label]
            reasons = [why for why, _ in outcome.reasons.most_common()]
            eager_bytes = _eager_bytes(plan, source, column)
            late.append(
                LateColumn(column.label, fetched[column.label], eager_bytes, outcome.copied_bytes, reasons)
            )
    return late


def _spliced(plan: Plan, staged: Sequence[Staged]) -> defaultdict[str, Spliced]:
    """Returns, by label, the bytes that all tasks have copied as stored, and why they decoded others."""
    totals = defaultdict[str, Spliced](Spliced)
    for label, why in plan.explanation.not_spliced.items():
        totals[label].reasons[why] = 1
    for output in plan.outputs:
        for task in staged:
            outcome = task.spliced.get(output.field.name)
            if outcome:
                total = totals[plan.label_of(output)]
                total.copied_bytes += outcome.copied_bytes
                total.reasons.update(outcome.reasons)
    return totals


def _eager_bytes(plan: Plan, source: Source, column: Column) -> int | None:
    """Returns the size of a column in all the scanned rows. None until the scans are complete."""
    if not plan.scanned.is_complete(source.name):
        return None
    rows, _ = plan.scanned.total(source.name)
    return int(column.width * rows)
