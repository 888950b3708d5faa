"""What a report holds. It is kept as data, and becomes a page only when it is opened."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Self

from pydantic import TypeAdapter

from lance_late_fetch.errors import LateFetchError, TransientError, brief
from lance_late_fetch.spec.backfilled import Backfilled
from lance_late_fetch.spec.job import Job
from lance_late_fetch.spec.measurements import Measurements
from lance_late_fetch.spec.modes import Backfill
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.receipt_formats import upgrade_format_1
from lance_late_fetch.spec.secrets import Credentials, redact
from lance_late_fetch.spec.status import FAILED, NOT_REACHED
from lance_late_fetch.spec.values import PartitionText, counted, in_order_of_values
from lance_late_fetch.user_code import name_of

if TYPE_CHECKING:
    from lance_late_fetch.commit.receipt_log import ReceiptLog
    from lance_late_fetch.table.store import Store

Outcome = Receipt | Backfilled | BaseException

PUBLISHED = "published"
_NOT_KEPT = "A delete's condition and parameters are not kept."


@dataclass(frozen=True)
class Transformed:
    """The rows of the query that a transform was called for, that needed no call, and that it failed on."""

    rows: int
    #: None if the transform may drop or repeat rows, because receipts count only what it has made.
    reused: int | None
    failed: int


@dataclass(frozen=True)
class PartitionRun:
    """What a backfill has done with one partition."""

    partition: PartitionText
    #: PUBLISHED, FAILED, NOT_REACHED, or how it was skipped.
    result: str
    rows: int = 0
    rows_removed: int = 0
    late_bytes: int = 0
    seconds: float = 0
    version: int | None = None


@dataclass(frozen=True)
class Report:
    run: dict[str, str | int]
    try_number: int
    started_at: datetime
    target_uri: str
    #: Name → pin, or else its URI and files.
    sources: dict[str, dict[str, Any]]
    #: The SQL as Spark got it, or the name of the job's function.
    query: str
    transform: str | None
    parameters: dict[str, str]
    receipt: Receipt | None
    error: str | None
    #: None if the run ended before it had any.
    measurements: Measurements | None
    #: For a backfill, what its task returns. The measurements are then those of its last partition.
    backfill: dict[str, Any] | None = None
    #: After a failure, what has become of the table.
    aftermath: str | None = None
    has_reached_target: bool = True
    #: Warnings that the figures do not tell.
    notes: list[str] = field(default_factory=list)
    #: The name under which the query has read its own target.
    target_as: str | None = None
    #: For a backfill, that of all its partitions.
    transformed: Transformed | None = None
    #: For a backfill: what it did as a verb and the rest, its figures as one receipt, and its partitions in order.
    effect: tuple[str, str] | None = None
    totals: Receipt | None = None
    partitions: list[PartitionRun] = field(default_factory=list)

    def of_try(
        self, run: dict[str, Any], try_number: int, started_at: datetime | None, notes: list[str]
    ) -> Self:
        """Returns it as the report of a task's try, which need not be the one that has published."""
        started_at = datetime.fromtimestamp((started_at or self.started_at).timestamp(), UTC)
        return replace(self, run=run, try_number=try_number, started_at=started_at, notes=notes)


def stored_report(data: dict[str, Any]) -> Report:
    """Reads a report from XCom, which may be one of an earlier release."""
    if data["receipt"] and "operation" not in data["receipt"]:
        data = data | {"receipt": upgrade_format_1(data["receipt"])}
    backfill = data.get("backfill")
    if backfill and "effect" not in data:
        what = f"{counted(len(backfill['published']), 'partition')} with {counted(backfill['rows'], 'row')}"
        data = data | {"effect": ("Published", f"{what} to {data['target_uri']}")}
    return TypeAdapter(Report).validate_python(data)


def gather(job: Job, credentials: Credentials, outcome: Outcome, *, may_have_launched: bool = True) -> Report:
    from lance_late_fetch.table.store import Store

    report = _of_the_job(job)
    if isinstance(outcome, Receipt):
        report = replace(report, receipt=outcome, sources=outcome.sources)
    elif isinstance(outcome, Backfilled):
        report = with_backfill(report, outcome)
    else:
        report = replace(report, error=redact(brief(outcome), credentials.secrets))
    if not isinstance(outcome, BaseException):
        report = replace(report, transformed=_transformed(job, outcome.receipts))
    try:
        if report.error:
            report = _after_failure(report, job, credentials)
        target = Store(job.target.table, credentials.target)
        return replace(report, measurements=_measurements(job, target, outcome))
    except LateFetchError:
        if report.error and not report.aftermath:
            report = replace(report, aftermath=_without_a_look(may_have_launched))
        return replace(report, has_reached_target=False)


def _of_the_job(job: Job) -> Report:
    query = job.query
    text = _NOT_KEPT
    parameters = {}
    if not query.is_withheld:
        text = query.sql or name_of(query.job) or ""
        parameters = {name: repr(value) for name, value in query.parameters.items()}
    return Report(
        run=dict(job.attempt.run),
        try_number=job.attempt.try_number,
        started_at=job.attempt.started_at,
        target_uri=job.target.table.name,
        sources={name: source.to_json() for name, source in query.sources.items()},
        query=text,
        transform=name_of(query.transform),
        parameters=parameters,
        receipt=None,
        error=None,
        measurements=None,
        target_as=query.target_as,
    )


def _transformed(job: Job, receipts: Sequence[Receipt]) -> Transformed | None:
    if job.query.transform is None or not receipts:
        return None
    called = sum(receipt.rows_transformed for receipt in receipts)
    failed = sum(receipt.rows_failed for receipt in receipts)
    with_a_result = sum(receipt.rows for receipt in receipts)
    if receipts[0].columns:
        with_a_result += sum(receipt.rows_kept or 0 for receipt in receipts)
    elif not job.query.read_columns:
        return Transformed(called, None, failed)
    return Transformed(called, max(0, with_a_result - called), failed)


def _measurements(job: Job, target: "Store", outcome: Outcome) -> Measurements | None:
    from lance_late_fetch.table import layout

    try_number = job.attempt.try_number
    if isinstance(outcome, Receipt):
        try_number = outcome.try_number
    path = layout.measurements(job.attempt.run_key, try_number)
    # After an error of the store, a retry may yet find this try's commit, and then needs its figures.
    if isinstance(outcome, TransientError):
        measured = target.read_json(path)
    else:
        measured = target.take_json(path)
    if not measured:
        return None
    return TypeAdapter(Measurements).validate_python(measured)


def with_backfill(report: Report, done: Backfilled) -> Report:
    runs = [
        PartitionRun(
            each.partition,
            PUBLISHED,
            each.rows,
            each.rows_removed,
            each.late_bytes,
            each.seconds,
            each.target_version,
        )
        for each in done.receipts
    ]
    runs += [PartitionRun(each, f"skipped as {why}" if why else "skipped") for each, why in done.skipped]
    if done.failed:
        runs.append(PartitionRun(done.failed, FAILED))
    runs += [PartitionRun(each, NOT_REACHED) for each in done.not_reached]
    by_values = {tuple(run.partition.values()): run for run in runs}
    in_order = [by_values[tuple(each.values())] for each in in_order_of_values(run.partition for run in runs)]
    return replace(
        report, backfill=done.to_json(), effect=done.effect, totals=done.totals, partitions=in_order
    )


def _after_failure(report: Report, job: Job, credentials: Credentials) -> Report:
    from lance_late_fetch.runner import Workspace
    from lance_late_fetch.runner.backfill import BackfillRun

    workspace = Workspace(job, credentials)
    if not isinstance(job.target.mode, Backfill):
        return replace(report, aftermath=_aftermath(job, workspace.log))
    done = BackfillRun(job, workspace).so_far()
    report = with_backfill(report, done)
    if done.receipts:
        return replace(report, aftermath=done.aftermath())
    return replace(report, aftermath=" ".join([_aftermath(job, workspace.log), *done.about_the_stop()]))


def before_a_job(target: str, error: BaseException, *, may_have_launched: bool) -> Report:
    """Returns the report of a task that has failed before it knew its job, as on an unknown connection."""
    return Report(
        run={},
        try_number=0,
        started_at=datetime.now(UTC),
        target_uri=target,
        sources={},
        query="",
        transform=None,
        parameters={},
        receipt=None,
        error=brief(error),
        measurements=None,
        aftermath=_without_a_look(may_have_launched),
        has_reached_target=False,
    )


def _without_a_look(may_have_launched: bool) -> str:
    if may_have_launched:
        return "This try could not look at the table, which has all of the run's result or none."
    return "The table is unchanged by this try, which failed before Spark started."


def _aftermath(job: Job, log: "ReceiptLog") -> str:
    from lance_late_fetch.table.layout import NEW_COLUMNS

    keys = [run.attempt.run_key for run in job.runs]
    if any(map(log.receipt_of, keys)):
        return "The run has published all the same. A retry finds its receipt."
    wanted = set(keys)
    entries = log.entries(lambda name: name.run_key in wanted)
    if any(e.receipt.try_number == job.attempt.try_number and not e.receipt.target_version for e in entries):
        return (
            "The table was unchanged when this try ended, but its commit may still arrive. A retry finds out."
        )
    if log.store.list(NEW_COLUMNS.root):
        return "The table's rows are unchanged: this run has published nothing. It may have left new columns, as null."
    return "The table is unchanged: this run has published nothing."
