"""The base of the operators that say how a run has ended: in the log, the asset event, the report and lineage."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowSkipException, AirflowTaskTimeout

from airflow_lance import assets, pinning, templated
from airflow_lance.attempts import identity_of
from airflow_lance.lineage import Described, Lineage, described
from airflow_lance.mending import with_command
from airflow_lance.operators.recording import LanceRecordingOperator
from airflow_lance.report import kept
from airflow_lance.report.advice import advice, warnings
from airflow_lance.report.contents import Outcome, Report, before_a_job, gather
from airflow_lance.report.link import RunReportLink, TableLink, table_argument
from airflow_lance.report.summary import Look
from lance_late_fetch.errors import brief
from lance_late_fetch.spec.backfilled import Backfilled
from lance_late_fetch.spec.job import Job
from lance_late_fetch.spec.pin import Pin
from lance_late_fetch.spec.receipt import Receipt, left_out_of_date_label
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.spec.values import PartitionText

if TYPE_CHECKING:
    from lance_late_fetch.runner import Runner

_LAST_SUCCESS = "lance_last_successful_try"


@dataclass
class Try:
    """What one try of a task knows so far."""

    context: Context
    #: None until its job is known.
    runner: "Runner | None" = None
    #: See `rerun_words`.
    rerun: list[str] | None = None
    may_have_launched: bool = False
    #: Warnings for the top of its report.
    notes: list[str] = field(default_factory=list)
    #: The name of each source that is a pin → the tasks whose clear takes a new one.
    pinned_by: dict[str, pinning.Tasks] = field(default_factory=dict)

    def about_old_pins(self, left_out_of_date: list[PartitionText]) -> str:
        remedy = pinning.how_to_pin_anew(self.pinned_by.values())
        return f"{left_out_of_date_label(left_out_of_date)} To compute that, {remedy}"


class LancePublishingOperator(LanceRecordingOperator):
    operator_extra_links = (RunReportLink(), TableLink())

    @contextlib.contextmanager
    def rendering(self, context: Context) -> Iterator[None]:
        with self._keeping_pages_of_a_failure(Try(context)), super().rendering(context):
            yield

    @contextlib.contextmanager
    def reporting_failure(self, context: Context) -> Iterator[Try]:
        this = Try(context)
        with templated.failing_at_once(), self._keeping_pages_of_a_failure(this), self.logging_failure():
            yield this

    @contextlib.contextmanager
    def _keeping_pages_of_a_failure(self, this: Try) -> Iterator[None]:
        try:
            yield
        except AirflowSkipException:
            raise
        except (Exception, AirflowTaskTimeout) as error:
            self._keep_pages(this, error)
            raise

    def describe_inputs(self, job: Job, credentials: Credentials) -> None:
        from lance_late_fetch.table.store import Store

        pins = job.query.pins
        inputs = described((pin, Store(pin.table, credentials.sources[name])) for name, pin in pins.items())
        files = [Described(source.uri) for name, source in job.query.sources.items() if name not in pins]
        self.lineage = Lineage([*inputs, *files])

    def conclude(self, this: Try, outcome: Receipt | Backfilled) -> dict[str, Any]:
        """Announces what has been published, and returns the task's result."""
        from lance_late_fetch.table.store import Store

        assert this.runner is not None
        job = this.runner.job
        store = Store(job.target.table, this.runner.credentials.target)
        outcome = with_command(outcome, job, this.rerun, self.log.warning)
        if outcome.left_out_of_date:
            note = this.about_old_pins(outcome.left_out_of_date)
            self.log.warning("%s", note)
            this.notes.insert(0, note)
        receipts = _unannounced(this.context, job, outcome)
        assets.announce(this.context, self.outlets, job, receipts)
        last = sorted(receipts, key=lambda receipt: receipt.target_version or 0)[-1:]
        published = [
            Pin(store.uri, each.target_version or 0, commit_id=each.target_commit_id) for each in last
        ]
        self.lineage = Lineage(self.lineage.inputs, described((pin, store) for pin in published))
        self._keep_pages(this, outcome)
        self.log.info("%s", outcome.summary())
        if outcome.pin:
            pin = pinning.handed_on(outcome.pin, this.context, this.pinned_by.values())
            outcome = replace(outcome, pin=pin)
        return outcome.to_json()

    def _keep_pages(self, this: Try, outcome: Outcome) -> None:
        """Nothing about a page may change how the run ends."""
        report = None
        try:
            report = self._report(this, outcome)
            for line in warnings(report):
                self.log.warning("%s", line)
            for line in advice(report):
                self.log.warning("Advice: %s", line)
            if report.aftermath:
                self.log.info("%s", report.aftermath)
            kept.keep_report(report, this.context)
        except Exception as error:  # noqa: BLE001
            self.log.warning("This run has no report: %s", brief(error))
        if this.runner and report and report.has_reached_target:
            with self.recording():
                status = this.runner.status()
                if status is not None:
                    kept.keep_table(status, Look.RUN, this.context)

    def _report(self, this: Try, outcome: Outcome) -> Report:
        instance = this.context["ti"]
        if this.runner is not None:
            report = gather(
                this.runner.job, this.runner.credentials, outcome, may_have_launched=this.may_have_launched
            )
        else:
            assert isinstance(outcome, BaseException)
            target = table_argument(self) or ""
            report = before_a_job(str(target), outcome, may_have_launched=this.may_have_launched)
        return report.of_try(identity_of(instance), instance.try_number, instance.start_date, this.notes)


def _unannounced(context: Context, job: Job, outcome: Receipt | Backfilled) -> list[Receipt]:
    """Returns the outcome's receipts, with those of tries that failed before a clear and so emitted no event."""
    store = context.get("task_state_store")
    announced = store.get(_LAST_SUCCESS) if store is not None else None
    if store is not None:
        store.set(_LAST_SUCCESS, job.attempt.try_number)
    earlier = [
        each
        for each in outcome.before_a_clear
        if not isinstance(announced, int) or each.try_number > announced
    ]
    return [*earlier, *outcome.receipts]
